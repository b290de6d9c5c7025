"""Loads the core, and the kernels for this processor's instruction set."""

import ctypes
import os
import re
import sys
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

FOLDER = Path(__file__).parent
# The headers and CUDA sources that are compiled at run time, laid out as in the repository.
INCLUDE = FOLDER / "include"
ISAS = ("avx512", "avx2", "baseline")


def find(name: str) -> Path | None:
    paths = (FOLDER / f"{name}{suffix}" for suffix in EXTENSION_SUFFIXES)
    return next((path for path in paths if path.exists()), None)


def included_files(*names: str) -> dict[str, str]:
    """The text of some files and of all that they include, except the launchers' headers."""
    files: dict[str, str] = {}
    waiting = list(names)
    while waiting:
        if (name := waiting.pop()) not in files and (INCLUDE / name).exists():
            files[name] = (INCLUDE / name).read_text()
            waiting += re.findall(r'^#include "(.+)"', files[name], re.MULTILINE)
    return files


def _load_core() -> ctypes.CDLL:
    path = find("core")
    if path is None:
        raise ImportError(
            f"pytensor_ops has no native library for this Python in {FOLDER}. If that is a source "
            "checkout, run `pip install -e .` in it, or start Python from another folder."
        )
    # Global, so that the kernels, C-linker modules and Numba find its symbols by name.
    library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    library.po_error_message.restype = ctypes.c_char_p
    library.po_release_memory.restype = ctypes.c_int64
    library.po_set_pool_limit.argtypes = [ctypes.c_int64]
    library.po_add_body.argtypes = [ctypes.c_char_p, ctypes.c_void_p]
    library.po_hold_constant.argtypes = library.po_drop_constant.argtypes = [ctypes.c_void_p]
    library.po_use_kernels.argtypes = [ctypes.c_void_p]
    # In the order of PythonFunctions in common_src/python.h.
    names = ["PyGILState_Check", "PyGILState_Ensure", "PyEval_SaveThread", "PyEval_RestoreThread"]
    names += ["PyGILState_Release", "PyErr_CheckSignals", "PyErr_Clear"]
    names += ["PyTuple_Size", "PyTuple_GetItem"]
    functions = [ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p) for name in names]
    functions.append(ctypes.c_void_p(object.__basicsize__))
    library.po_use_python((ctypes.c_void_p * len(functions))(*functions))
    return library


core = _load_core()
isa = ""
kernels: ctypes.CDLL  # Those of `isa`.


def available_isas() -> tuple[str, ...]:
    """The instruction sets that were built and that this processor has, fastest first."""
    return tuple(n for n in ISAS if core.po_cpu_supports(n.encode()) and find(f"kernels_{n}"))


def use_isa(name: str) -> None:
    """Send every later call, from functions already compiled too, to these kernels."""
    global isa, kernels
    if name not in available_isas():
        raise ValueError(
            f"PYTENSOR_OPS_ISA must be one of {', '.join(available_isas())} on this machine, "
            f"got {name!r}"
        )
    kernels = ctypes.CDLL(str(find(f"kernels_{name}")), ctypes.RTLD_LOCAL)
    kernels.po_kernels.restype = ctypes.c_void_p
    core.po_use_kernels(kernels.po_kernels())
    isa = name


def _apply_settings() -> None:
    fastest = next(iter(available_isas()), "baseline")
    use_isa(os.environ.get("PYTENSOR_OPS_ISA", "").lower() or fastest)
    if limit := os.environ.get("PYTENSOR_OPS_POOL_MB"):
        if not limit.isdecimal():
            raise ValueError(f"PYTENSOR_OPS_POOL_MB must be a whole number, got {limit!r}")
        core.po_set_pool_limit(min(int(limit) << 20, 1 << 62))


def _adopt_workers_limit() -> None:
    """A spawned PyMC chain limits its threads first, and only then unpickles what imports us."""
    processes, control = sys.modules.get("multiprocessing"), sys.modules.get("threadpoolctl")
    if processes and control and processes.parent_process() and "OMP_NUM_THREADS" not in os.environ:
        counts = [library["num_threads"] for library in control.threadpool_info()]
        core.po_adopt_thread_limit(min(counts, default=core.po_thread_count()))


_apply_settings()
_adopt_workers_limit()
