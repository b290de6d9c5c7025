"""Builds the library in other ways, and checks each: `python -m tests.builds NAME...`."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from pytensor_ops._native import library
from tests.builds import calls
from tests.cuda_sim.build import cxx
from tests.support.processes import ROOT

SANITIZERS = "-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
# Quicker to compile. ASan reports what these three would.
SANITIZERS += (
    " -fno-sanitize=null,object-size,vptr --param=asan-instrumentation-with-call-threshold=0"
)
# Every test of the CPU kernels that has nothing to compile around them, and one of each linker.
TESTS = [
    "tests/native",
    "tests/ops",
    "tests/program",
    "tests/every_op/test_errors.py",
    "tests/rewrites/test_accelerate.py",
    "tests/rewrites/test_products.py",
    "tests/test_runtime.py",
]
CHOSEN = (
    "perform or test_conv_algorithms and not numba or test_lrn and test_linkers and not jax"
    " or same_bits_on or huge_filter or signals_long or random_matrices or random_stacks"
    " or filling_vectors or not_staged or spans_an_axis or native and not fork_and"
)


def run(*command, **environment):
    subprocess.run(list(map(str, command)), cwd=ROOT, env=os.environ | environment, check=True)


def build_and_test(name, building, testing=None):
    """A copy of the package in build/, which the tests import in place of the checkout's."""
    folder = ROOT / "build" / name
    steps = ["build_py", "-d", folder, "build_ext", "-b", folder]
    isas = os.environ.get("PYTENSOR_OPS_BUILD_ISAS") or ",".join(library.available_isas())
    run(sys.executable, "setup.py", "--quiet", *steps, PYTENSOR_OPS_BUILD_ISAS=isas, **building)
    # Nothing may put the checkout ahead of the copy.
    pytest = [sys.executable, "-P", "-m", "pytest", "-o", "pythonpath=", "--import-mode=append"]
    options = [f"--package-in={folder}", "-q", "-n", "auto", "--dist", "worksteal"]
    chosen = ["-m", "not cuda and not pytorch", "-k", CHOSEN, "--hypothesis-profile=quick"]
    run(*pytest, *options, *chosen, *TESTS, PYTHONPATH=f"{folder}:{ROOT}", **testing or {})


def sanitized():
    # ASan must come first, and finds the C++ library's functions only if that is there too.
    first = [cxx(f"-print-file-name={name}").strip() for name in ("libasan.so", "libstdc++.so")]
    build_and_test(
        "sanitized",
        {"PYTENSOR_OPS_CXXFLAGS": SANITIZERS},
        # A report goes to a file, as pytest would swallow it with the process.
        {
            "LD_PRELOAD": ":".join(first),
            "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1:log_path=build/report",
            "UBSAN_OPTIONS": "print_stacktrace=1:log_path=build/report",
        },
    )


def clang():
    """Without OpenMP, as on macOS."""
    build_and_test("clang", {"CXX": "clang++", "PYTENSOR_OPS_OPENMP": "0"})


def aarch64():
    """There is no Python for it here, so a program repeats calls that were recorded on the host."""
    folder, compiler = ROOT / "build" / "aarch64", "aarch64-linux-gnu-g++"
    folder.mkdir(parents=True, exist_ok=True)
    sources = [
        source for tree in ("common_src", "cpu_src") for source in (ROOT / tree).rglob("*.cpp")
    ]
    # As CMakeLists.txt does.
    headers = "".join(f'#include "{path}"\n' for path in (ROOT / "common_src/ops").glob("*.h"))
    (folder / "validation.cpp").write_text(f"#define PO_COMPILING_VALIDATION\n{headers}")
    sources += [folder / "validation.cpp", ROOT / "tests/builds/replay.cpp"]
    objects = [folder / f"{'-'.join(source.relative_to(ROOT).parts)}.o" for source in sources]
    flags = ["-std=c++17", "-O3", "-I.", "-fopenmp", "-fwrapv", "-Wno-psabi"]
    flags += ["-fno-strict-aliasing", "-fno-math-errno"]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda s, o: run(compiler, *flags, "-c", s, "-o", o), sources, objects))
    run(compiler, "-fopenmp", *objects, "-o", folder / "replay")
    calls.record(folder / "calls")
    run("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", folder / "replay", folder / "calls")


BUILDS = {build.__name__: build for build in (sanitized, clang, aarch64)}

if __name__ == "__main__":
    if not sys.argv[1:] or not set(sys.argv[1:]) <= set(BUILDS):
        sys.exit(f"usage: python -m tests.builds NAME..., each one of {', '.join(BUILDS)}")
    for chosen in sys.argv[1:]:
        try:
            BUILDS[chosen]()
        except FileNotFoundError as error:
            sys.exit(f"{error.filename} is missing: CONTRIBUTING.md lists the packages to install")
        except subprocess.CalledProcessError:
            for report in (ROOT / "build").glob("report.*"):
                print(report.read_text())
                report.unlink()
            sys.exit(f"the {chosen} build failed")
