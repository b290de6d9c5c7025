"""What the native library is doing in this process."""

import platform
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import pytensor

from pytensor_ops._native import library
from pytensor_ops._version import __version__
from pytensor_ops.cuda import _device

__all__ = ["release_memory", "runtime_info"]


def _installed(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"


def runtime_info() -> dict[str, Any]:
    """Report the versions, the instruction set and the threads in use.

    ``python -m pytensor_ops`` prints the same, for a bug report.

    Returns
    -------
    dict
        Among others, ``"isa"`` is the kernels' instruction set, and ``"threads"`` is how many a
        call from this thread may use. That is 1 in a forked child, or if the package was built
        without OpenMP.

    Examples
    --------
    >>> import pytensor_ops as po
    >>> po.runtime_info()["isa"] in ("avx512", "avx2", "baseline")
    True
    """
    return {
        "pytensor_ops": __version__,
        **{package: _installed(package) for package in ("pytensor", "numba", "numpy")},
        "python": platform.python_version(),
        "platform": platform.platform(),
        "linker": pytensor.config.linker,
        "floatX": pytensor.config.floatX,
        "isa": library.isa,
        "available_isas": library.available_isas(),
        "openmp": bool(library.core.po_has_openmp()),
        "threads": library.core.po_thread_count(),
    }


def release_memory() -> int:
    """Free the memory that is kept for reuse by later calls, on the CPU and the GPU.

    That is the pool of freed arrays, and the working memory of functions in the "NATIVE" and "CUDA"
    modes. It does not include the index tables that `pad` and `resize` cache: each calling thread
    keeps at most 8 MB of those for each of the two functions and each float type.

    Returns
    -------
    int
        The number of bytes released.

    Examples
    --------
    >>> import pytensor_ops as po
    >>> _ = po.release_memory()
    >>> po.release_memory()
    0
    """
    from pytensor_ops.native import _call  # Only now, to keep importing the package quick.

    return int(library.core.po_release_memory()) + _call.release_memory() + _device.release_memory()
