"""The driver calls that PyCUDA lacks, or makes too slowly for each Op of a graph."""

import ctypes
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_ulonglong, c_void_p
from functools import cache
from typing import Any

_Handles = POINTER(c_void_p)
# Each returns a status. tests/cuda/test_declarations.py checks them against cuda.h.
PARAMETERS: dict[str, list[Any]] = {
    "cuCtxSynchronize": [],
    "cuGetErrorName": [c_int, POINTER(c_char_p)],
    "cuLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, _Handles, _Handles],
    "cuMemcpyDtoH_v2": [c_void_p, c_ulonglong, c_size_t],
    "cuMemcpyHtoD_v2": [c_ulonglong, c_void_p, c_size_t],
    "cuModuleGetFunction": [_Handles, c_void_p, c_char_p],
    "cuModuleLoadData": [_Handles, c_void_p],
    "cuPointerGetAttribute": [c_void_p, c_int, c_ulonglong],
    "cuStreamSynchronize": [c_void_p],
}
CONSTANTS = {"CUDA_ERROR_OUT_OF_MEMORY": 2, "CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL": 9}


def declare(library: Any, parameters: dict[str, list[Any]]) -> Any:
    for name, types in parameters.items():
        getattr(library, name).argtypes = types
    return library


@cache
def library() -> Any:
    return declare(ctypes.CDLL("libcuda.so.1"), PARAMETERS)


def check(status: int, action: str) -> None:
    if not status:
        return
    if status == CONSTANTS["CUDA_ERROR_OUT_OF_MEMORY"]:
        raise MemoryError(f"the GPU has too little free memory to {action}")
    name = c_char_p()
    library().cuGetErrorName(status, ctypes.byref(name))
    raise RuntimeError(
        f"cannot {action}: {(name.value or b'an unknown error').decode()} ({status}). If a kernel "
        "has failed, CUDA is unusable until the process restarts. Run on the CPU meanwhile, and "
        "report this with the output of `python -m pytensor_ops`."
    )


def device_of(pointer: int) -> int | None:
    ordinal, attribute = c_int(), CONSTANTS["CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL"]
    failed = library().cuPointerGetAttribute(ctypes.byref(ordinal), attribute, pointer)
    return None if failed else ordinal.value


def wait(stream: int | None = None) -> None:
    """For a stream, or for everything in the context."""
    status = library().cuStreamSynchronize(stream) if stream else library().cuCtxSynchronize()
    check(status, "wait for the GPU")
