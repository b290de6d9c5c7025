"""Builds the native library: a core, and one set of CPU kernels per instruction set.

The core holds the CUDA launchers. Their kernels ship as source, so building needs no CUDA.
"""

import os
import platform
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError

FLAGS = [
    "-std=c++17",
    "-O3",
    "-g0",
    "-Wall",
    "-Wextra",
    "-Wno-psabi",
    "-ffp-contract=fast",
    "-fno-math-errno",
    # Tiles of floats also carry integer labels.
    "-fno-strict-aliasing",
    "-fvisibility=hidden",
]
# po_cpu_supports in cpu_src/core/dispatch.cpp checks for the same features.
ISA_FLAGS: dict[str, list[str]] = {"baseline": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    ISA_FLAGS["avx2"] = ["-mavx2", "-mfma"]
    ISA_FLAGS["avx512"] = ["-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", "-mfma"]

if chosen := os.environ.get("PYTENSOR_OPS_BUILD_ISAS"):
    if not set(chosen.split(",")) <= set(ISA_FLAGS):
        sys.exit(f"PYTENSOR_OPS_BUILD_ISAS must list some of {list(ISA_FLAGS)}, got {chosen!r}")
    ISA_FLAGS = {isa: ISA_FLAGS[isa] for isa in chosen.split(",")}
# After ours, so that they win, which CXXFLAGS would not.
EXTRA_FLAGS = os.environ.get("PYTENSOR_OPS_CXXFLAGS", "").split()

TREES = "common_src", "cpu_src", "cuda_src"
CORE = "pytensor_ops._native.core"


def files(folder: str, pattern: str) -> list[str]:
    return sorted(path.as_posix() for path in Path(folder).rglob(pattern))


def library(name: str, sources: list[str], flags: list[str]) -> Extension:
    headers = [name for tree in TREES for name in files(tree, "*.h")]
    return Extension(
        name,
        sources=sources,
        depends=[*headers, "setup.py"],
        include_dirs=["."],
        extra_compile_args=FLAGS + flags + EXTRA_FLAGS,
        extra_link_args=[*EXTRA_FLAGS],
        language="c++",
    )


class BuildLibraries(build_ext):
    """Compiles in parallel, keeping apart the objects that share a source file."""

    def run(self) -> None:
        super().run()
        # Beside the launchers that were built against them.
        shipped = Path(self.get_ext_fullpath(CORE)).with_name("include")
        shutil.rmtree(shipped, ignore_errors=True)
        for tree in ("common_src", "cuda_src"):
            shutil.copytree(tree, shipped / tree, ignore=shutil.ignore_patterns("*.cpp", "host"))

    def has_openmp(self) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "openmp.cpp")
            source.write_text("#include <omp.h>\nint main() { return omp_get_max_threads(); }\n")
            try:
                objects = self.compiler.compile([str(source)], folder, extra_postargs=["-fopenmp"])
                self.compiler.link_executable(
                    objects, "openmp", folder, extra_postargs=["-fopenmp"], target_lang="c++"
                )
            except (CompileError, LinkError):
                return False
        return True

    def compile_source(self, extension: Extension, source: str) -> str:
        folder = str(Path(os.environ.get("PYTENSOR_OPS_OBJECTS", self.build_temp), extension.name))
        newest = max(os.path.getmtime(path) for path in [source, *extension.depends])
        if source.endswith(".cu"):  # Neither setuptools nor the compiler takes that for C++.
            wrapper = Path(folder, f"{Path(source).name}.cpp")
            wrapper.parent.mkdir(parents=True, exist_ok=True)
            wrapper.write_text(f'#include "{source}"\n')
            source = str(wrapper)
        [target] = self.compiler.object_filenames([source], output_dir=folder)
        if self.force or not os.path.exists(target) or os.path.getmtime(target) < newest:
            Path(target).parent.mkdir(parents=True, exist_ok=True)
            self.compiler.compile(
                [source],
                folder,
                include_dirs=extension.include_dirs,
                extra_postargs=extension.extra_compile_args,
            )
        return str(target)

    def build_extensions(self) -> None:
        [core] = [extension for extension in self.extensions if extension.name == CORE]
        core.extra_link_args.append("-ldl")
        if os.environ.get("PYTENSOR_OPS_OPENMP") != "0" and self.has_openmp():
            core.extra_compile_args.append("-fopenmp")
            core.extra_link_args.append("-fopenmp")
        else:
            print("pytensor_ops: without OpenMP, kernels use one thread", file=sys.stderr)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            jobs = [
                [pool.submit(self.compile_source, extension, str(s)) for s in extension.sources]
                for extension in self.extensions
            ]
        for extension, objects in zip(self.extensions, jobs, strict=True):
            self.compiler.link_shared_object(
                [job.result() for job in objects],
                self.get_ext_fullpath(extension.name),
                extra_postargs=extension.extra_link_args,
                target_lang="c++",
            )


CORE_SOURCES = [
    *files("common_src", "*.cpp"),
    *files("cpu_src/runtime", "*.cpp"),
    *files("cuda_src", "*.cpp"),
    # A .cu file holds its own launchers, unless they are long enough for a .cpp file beside it.
    *(name for name in files("cuda_src", "*.cu") if not Path(name).with_suffix(".cpp").exists()),
    "cpu_src/simd/copy.cpp",
]
KERNEL_SOURCES = [
    *(name for name in files("cpu_src", "*.cpp") if "/runtime/" not in name),
    "common_src/shape.cpp",
    "common_src/window.cpp",
]

setup(
    ext_modules=[
        # Launchers only fill in structs, and build faster with less optimisation.
        library(CORE, CORE_SOURCES, ["-O2"]),
        *(
            library(f"pytensor_ops._native.kernels_{isa}", KERNEL_SOURCES, flags)
            for isa, flags in ISA_FLAGS.items()
        ),
    ],
    cmdclass={"build_ext": BuildLibraries},
)
