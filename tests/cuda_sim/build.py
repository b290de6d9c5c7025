"""Builds the simulated driver, and our kernels for it, on demand."""

import os
import re
import shlex
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from importlib.metadata import distribution
from pathlib import Path

from filelock import FileLock

from pytensor_ops._native.library import INCLUDE, included_files
from pytensor_ops.cuda import _kernels

HERE = Path(__file__).parent
BUILT = HERE.parents[1] / "build" / "cuda_sim"
CXX = [*shlex.split(os.environ.get("CXX", "c++")), "-std=c++17"]
# Kernels reinterpret arrays as vectors. Clang's and nvcc's pragmas mean nothing to GCC.
KERNEL_FLAGS = ["-fno-strict-aliasing", "-Wno-unknown-pragmas", "-Wno-attributes"]
# By what they check. races.cpp takes the place of ThreadSanitizer's own library.
CHECKS = {
    "memory": ["-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"],
    "races": ["-O1", "-fsanitize=thread", "-nodefaultlibs"],
}


def nvidia_headers(package):
    """The folder of headers in one of NVIDIA's wheels."""
    return next(f for f in distribution(package).files if f.suffix == ".h").locate().parent


def cxx(*arguments, source=""):
    done = subprocess.run(
        [*CXX, *map(str, arguments)], input=source, capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(done.stderr)
    return done.stdout


def library(name, depends, build):
    """The library that `build(path)` makes, kept for as long as `depends` stays the same."""
    folder = BUILT / sha256(repr((CXX, name, depends)).encode()).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / name).exists():
            with tempfile.TemporaryDirectory(dir=folder) as work:
                build(Path(work, name))
                Path(work, name).replace(folder / name)
    return folder / name


def driver():
    headers, sources = nvidia_headers("nvidia-cuda-runtime"), sorted(HERE.glob("*.cpp"))

    def build(path):
        # PyCUDA needs every symbol at load. Ours take the place of these weak ones.
        declared = cxx("-E", "-P", "-xc++", headers / "cuda.h")
        names = {*re.findall(r"CUresult\s+(cu\w+)\s*\(", declared)}
        names |= {"cuProfilerInitialize", "cuProfilerStart", "cuProfilerStop"}
        stubs = [f'extern "C" __attribute__((weak)) int {n}() {{ return 801; }}' for n in names]
        flags = ["-O2", "-Wall", "-Wno-deprecated-declarations", f"-isystem{headers}", "-fPIC"]
        flags += ["-shared", "-Wl,-soname,libcuda.so.1", "-U_FORTIFY_SOURCE", "-o", path]
        cxx(*flags, *sources, "-xc++", "-", "-ldl", source="\n".join(stubs))

    depends = [
        path.read_text() for path in [*sources, *sorted(HERE.glob("*.h")), headers / "cuda.h"]
    ]
    return library("libcuda.so.1", depends, build)


def language():
    """All of the simulator that a kernel's code depends on, so that any driver build can run it."""
    return [(HERE / name).read_text() for name in ("cuda_language.h", "threads.h")]


def kernel_flags(check, level):
    flags = [*KERNEL_FLAGS, *(CHECKS[check] if check else [level]), "-fPIC"]
    # Generated kernels, and those with a planted fault, share their symbols with others.
    return flags + (["-fno-gnu-unique"] if "clang" not in cxx("--version") else [])


def for_generated_kernels(check):
    """The command with which the driver builds them, and where to."""
    flags, against = [*kernel_flags(check, "-O1"), "-fwrapv"], driver()
    headers = [p.read_text() for p in sorted(INCLUDE.rglob("*.*h"))]

    def precompile(path):
        cxx(*flags, "-c", "-xc++-header", HERE / "cuda_language.h", "-o", path)

    folder = library("cuda_language.h.gch", [flags, headers, language()], precompile).parent
    command = [*CXX, *flags, "-shared", *(f"-I{f}" for f in (folder, HERE, INCLUDE))]
    command += ["-include", "cuda_language.h", "-xc++", "-", "-xnone", str(against)]
    return {"CUDA_SIM_COMPILE": f"LD_PRELOAD= {shlex.join(command)}", "CUDA_SIM_BUILT": str(folder)}


def kernels(file, check=None, edit=None, only=""):
    """Every kernel of a .cu file whose expression holds `only`. `edit` may plant a fault."""
    files = included_files(file)
    text = edit(files[file]) if edit else files[file]
    own = [k.expression for k in _kernels.all_kernels() if k.file == file and only in k.expression]
    entries = "".join(f"sim::entry(&{expression}), " for expression in sorted(own))
    source = f"""#include "cuda_language.h"\n#line 1 "{file}"\n{text}
        extern "C" {{ sim::Entry sim_entries[] = {{{entries}{{}}}}; }}"""
    flags, against = [*kernel_flags(check, "-O2"), "-shared"], driver()

    def build(path):
        folders = [f"-I{HERE}", f"-I{INCLUDE}"]
        cxx(*flags, *folders, "-o", path, "-xc++", "-", "-xnone", against, source=source)

    return library(f"{Path(file).name}.so", [source, files, flags, language()], build)


def environment(check=None):
    """The variables with which a process finds the simulator in place of NVIDIA's driver."""
    files = sorted({kernel.file for kernel in _kernels.all_kernels()})
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        libraries = list(pool.map(lambda file: str(kernels(file, check)), files))
    search = [str(driver().parent), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    variables = {"LD_LIBRARY_PATH": ":".join(search), "CUDA_SIM_KERNELS": ":".join(libraries)}
    variables |= for_generated_kernels(check)
    variables |= dict.fromkeys(["PYTENSOR_OPS_CUBLAS", "PYTENSOR_OPS_CUDNN"], str(driver()))
    if check == "memory":
        # ASan must come first, and finds the C++ library's functions only if that is there too.
        first = [cxx(f"-print-file-name={name}").strip() for name in ("libasan.so", "libstdc++.so")]
        variables["LD_PRELOAD"] = ":".join(first)
        # ASan's dlopen ignores the run path by which NVRTC finds its builtins.
        variables["LD_LIBRARY_PATH"] += f":{nvidia_headers('nvidia-cuda-nvrtc').with_name('lib')}"
        variables["ASAN_OPTIONS"] = "detect_leaks=0:detect_stack_use_after_return=0"
    return variables
