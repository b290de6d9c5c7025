"""Build and install PyCUDA, with no CUDA toolkit: `python -m pytensor_ops.cuda.build_pycuda`.

PyCUDA has no wheel. This builds one with a C++ compiler and the headers in NVIDIA's wheels, and
keeps it for the next environment.
"""

import argparse
import ctypes
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from pathlib import Path

__all__: list[str] = []

_VERSION = "2026.1"
# Old headers, so that the result asks for no symbol that an early driver of that CUDA lacks.
_HEADERS = {
    12: ["nvidia-cuda-runtime-cu12==12.2.*", "nvidia-cuda-profiler-api-cu12==12.2.*"],
    13: ["nvidia-cuda-runtime==13.0.*", "nvidia-cuda-profiler-api==13.0.*"],
}


def _driver_major() -> int:
    """The CUDA that the driver supports, or with no driver the newest."""
    version = ctypes.c_int(1000 * max(_HEADERS))
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return max(_HEADERS)
    return min(max(version.value // 1000, min(_HEADERS)), max(_HEADERS))


def _run(*command: str | Path, cwd: Path | None = None) -> None:
    try:
        done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, errors="replace")
    except OSError as error:
        sys.exit(
            f"Cannot run {command[0]}: {error.strerror}. Building PyCUDA needs a C++ compiler."
        )
    if done.returncode:
        sys.exit(
            f"{done.stdout[-3000:]}{done.stderr[-3000:]}\nFailed: {shlex.join(map(str, command))}"
        )


def _pip(*arguments: str | Path) -> None:
    _run(sys.executable, "-m", "pip", *arguments)


def _build(cuda: int, work: Path) -> Path:
    _pip("install", "--no-deps", "--target", work / "nvidia", *_HEADERS[cuda])
    # CUDA 12's wheels have a folder each.
    for folder in (work / "nvidia").rglob("include"):
        shutil.copytree(folder, work / "include", dirs_exist_ok=True)
    # Linking needs only the driver's name.
    (work / "empty.cpp").touch()
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    _run(*compiler, "-shared", "-Wl,-soname,libcuda.so.1", "empty.cpp", "-olibcuda.so", cwd=work)

    _pip("download", "--no-deps", "--no-binary=pycuda", "--dest", work, f"pycuda=={_VERSION}")
    with tarfile.open(work / f"pycuda-{_VERSION}.tar.gz") as archive:
        # Python has filters from 3.11.4 on.
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(work)
    source = work / f"pycuda-{_VERSION}"
    settings = {
        "CUDA_ROOT": str(work),
        "CUDA_ENABLE_CURAND": False,
        "CUDADRV_LIB_DIR": [str(work)],
        # It only forwards calls, so a quick build matters more than quick code.
        "CXXFLAGS": ["-O1", "-g0", "-w"],
        "LDFLAGS": ["-Wl,--no-as-needed", str(work / "libcuda.so")],
    }
    (source / "siteconf.py").write_text("".join(f"{k} = {v!r}\n" for k, v in settings.items()))
    _pip("wheel", "--no-deps", "--wheel-dir", work, source)
    return next(work.glob("pycuda-*.whl"))


def _wheel(cuda: int) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pytensor_ops")
    folder = cache / f"pycuda-{_VERSION}-cuda{cuda}-{sysconfig.get_config_var('SOABI')}"
    if not any(folder.glob("*.whl")):
        print(f"Building PyCUDA {_VERSION} for CUDA {cuda}; this takes a few minutes.", flush=True)
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as work:
            built = _build(cuda, Path(work))
            built.replace(folder / built.name)
    return next(folder.glob("*.whl"))


def _main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cuda", type=int, choices=list(_HEADERS), help="default: the driver's")
    parser.add_argument("--wheel-dir", type=Path, help="put the wheel there, and install nothing")
    options = parser.parse_args()
    if sys.platform != "linux":
        parser.error("the CUDA backend needs Linux, or WSL")
    wheel = _wheel(options.cuda or _driver_major())
    if options.wheel_dir:
        options.wheel_dir.mkdir(parents=True, exist_ok=True)
        print(shutil.copy(wheel, options.wheel_dir))
        return
    # A build for another CUDA has the same version number.
    _pip("install", "--force-reinstall", "--no-deps", wheel)
    _pip("install", wheel)
    print("PyCUDA is installed. `python -m pytensor_ops` says whether the GPU is usable.")


if __name__ == "__main__":
    _main()
