"""The driver calls that PyCUDA lacks, or makes too slowly for each Op of a graph."""

import ctypes
import threading
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_ulonglong, c_void_p
from functools import cache
from typing import Any

_Handles = POINTER(c_void_p)
# Each returns a status. tests/cuda/test_declarations.py checks them against cuda.h.
PARAMETERS: dict[str, list[Any]] = {
    "cuCtxSynchronize": [],
    "cuEventCreate": [_Handles, c_uint],
    "cuEventDestroy_v2": [c_void_p],
    "cuEventRecord": [c_void_p, c_void_p],
    "cuGetErrorName": [c_int, POINTER(c_char_p)],
    "cuGraphDestroy": [c_void_p],
    "cuGraphExecDestroy": [c_void_p],
    "cuGraphInstantiateWithFlags": [_Handles, c_void_p, c_ulonglong],
    "cuGraphLaunch": [c_void_p, c_void_p],
    "cuLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, _Handles, _Handles],
    "cuMemFreeHost": [c_void_p],
    "cuMemHostAlloc": [_Handles, c_size_t, c_uint],
    "cuMemcpyDtoHAsync_v2": [c_void_p, c_ulonglong, c_size_t, c_void_p],
    "cuMemcpyDtoH_v2": [c_void_p, c_ulonglong, c_size_t],
    "cuMemcpyHtoDAsync_v2": [c_ulonglong, c_void_p, c_size_t, c_void_p],
    "cuMemcpyHtoD_v2": [c_ulonglong, c_void_p, c_size_t],
    "cuModuleGetFunction": [_Handles, c_void_p, c_char_p],
    "cuModuleLoadData": [_Handles, c_void_p],
    "cuPointerGetAttribute": [c_void_p, c_int, c_ulonglong],
    "cuStreamBeginCapture_v2": [c_void_p, c_int],
    "cuStreamCreate": [_Handles, c_uint],
    "cuStreamEndCapture": [c_void_p, _Handles],
    "cuStreamSynchronize": [c_void_p],
    "cuStreamWaitEvent": [c_void_p, c_void_p, c_uint],
}
CONSTANTS = {
    "CUDA_ERROR_OUT_OF_MEMORY": 2,
    "CU_EVENT_DISABLE_TIMING": 2,
    "CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL": 9,
    "CU_STREAM_CAPTURE_MODE_RELAXED": 2,
    "CU_STREAM_NON_BLOCKING": 1,
}
LEGACY_STREAM = 1
# Held during a capture. Waiting for a whole context, as freeing memory does too, would spoil one.
not_capturing = threading.RLock()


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
    if stream:
        return check(library().cuStreamSynchronize(stream), "wait for the GPU")
    with not_capturing:
        check(library().cuCtxSynchronize(), "wait for the GPU")


def follow_our_stream(stream: int | None) -> None:
    """Makes a stream wait for what we have queued so far. The host does not wait."""
    driver, event = library(), c_void_p()
    check(
        driver.cuEventCreate(ctypes.byref(event), CONSTANTS["CU_EVENT_DISABLE_TIMING"]),
        "add an event",
    )
    status = driver.cuEventRecord(event, None) or driver.cuStreamWaitEvent(stream, event, 0)
    driver.cuEventDestroy_v2(event)
    check(status, "make a stream wait for ours")
