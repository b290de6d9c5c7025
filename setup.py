"""Builds the native library with CMake and Ninja, and puts it in the package."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from zlib import crc32

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


def widest_instruction_set() -> str:
    """The widest that this machine runs, according to the compiler."""
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    macros = subprocess.check_output([*compiler, "-march=native", "-dM", "-E", "-xc++", os.devnull])
    if b"__AVX512VL__" in macros:
        return "avx512"
    return "avx2" if b"__AVX2__" in macros else "baseline"


def instruction_sets() -> list[str]:
    """Those to build kernels for: all that the platform has, unless a variable says otherwise."""
    known = ["baseline"]
    if platform.machine().lower() in ("x86_64", "amd64"):
        known += ["avx2", "avx512"]
    chosen = os.environ.get("PYTENSOR_OPS_BUILD_ISAS")
    if not chosen:
        return known
    if chosen == "native":
        return known if len(known) == 1 else [widest_instruction_set()]
    if not set(chosen.split(",")) <= set(known):
        sys.exit(f"PYTENSOR_OPS_BUILD_ISAS must be native or list some of {known}, got {chosen!r}")
    return chosen.split(",")


ISAS = instruction_sets()
NATIVE = "pytensor_ops._native"
LIBRARIES = ["core", *(f"kernels_{isa}" for isa in ISAS)]


def build_folder() -> Path:
    """One for each compiler and set of flags. Every Python shares it, since none is linked."""
    names = "CXX", "CXXFLAGS", "LDFLAGS", "PYTENSOR_OPS_CXXFLAGS"
    settings = repr([os.getcwd(), *map(os.environ.get, names)])
    return Path(
        os.environ.get("PYTENSOR_OPS_OBJECTS", "build/native"), f"{crc32(settings.encode()):x}"
    )


class BuildWithCMake(build_ext):
    def build_extensions(self) -> None:
        from cmake import CMAKE_BIN_DIR
        from ninja import BIN_DIR

        cmake, folder = Path(CMAKE_BIN_DIR, "cmake"), build_folder()
        settings = {
            "CMAKE_MAKE_PROGRAM": Path(BIN_DIR, "ninja"),
            "PO_ISAS": ";".join(ISAS),
            "PO_FLAGS": os.environ.get("PYTENSOR_OPS_CXXFLAGS", ""),
            "PO_OPENMP": os.environ.get("PYTENSOR_OPS_OPENMP") != "0",
        }
        definitions = [f"-D{name}={value}" for name, value in settings.items()]
        subprocess.run([cmake, "-GNinja", "-S", ".", "-B", folder, *definitions], check=True)
        subprocess.run([cmake, "--build", folder], check=True)
        for name in LIBRARIES:
            target = Path(self.get_ext_fullpath(f"{NATIVE}.{name}"))
            target.parent.mkdir(parents=True, exist_ok=True)
            target.unlink(missing_ok=True)  # A running process may have it loaded.
            shutil.copy(folder / f"{name}.so", target)

    def run(self) -> None:
        super().run()
        core = Path(self.get_ext_fullpath(f"{NATIVE}.core"))
        # Kernels from an earlier build must not stay beside a new core.
        for path in core.parent.glob(core.name.replace("core", "kernels_*")):
            if path.name.partition(".")[0] not in LIBRARIES:
                path.unlink()
        # What is compiled at run time must match the library, so it is copied with it.
        include = core.with_name("include")
        shutil.rmtree(include, ignore_errors=True)
        for tree in ("common_src", "cuda_src"):
            shutil.copytree(tree, include / tree, ignore=shutil.ignore_patterns("*.cpp", "host"))


setup(
    ext_modules=[Extension(f"{NATIVE}.{name}", sources=[]) for name in LIBRARIES],
    cmdclass={"build_ext": BuildWithCMake},
)
