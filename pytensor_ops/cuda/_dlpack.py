"""Arrays on the GPU to and from other libraries, through DLPack. Nothing is copied."""

import ctypes
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from types import SimpleNamespace
from typing import Any

import numpy as np

from pytensor_ops.cuda._driver import LEGACY_STREAM

CUDA, _CUDA_MANAGED = 2, 13  # Of DLDeviceType.
_KINDS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}  # By DLDataTypeCode.
_contents = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    """A DLTensor, with which a capsule's contents start."""

    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


def tensor_in(capsule: Any) -> _Tensor:
    return _Tensor.from_address(_contents(capsule, b"dltensor"))


def export(array: Any) -> Any:
    """NumPy makes the capsule, as if the array were on the host. It never reads the elements."""
    holder = SimpleNamespace(__array_interface__=array.__cuda_array_interface__, owner=array)
    stand_in = np.asarray(holder) if array.size else np.empty(array.shape, array.dtype)
    tensor = tensor_in(capsule := stand_in.__dlpack__())
    tensor.data = array.pointer if array.size else None
    tensor.device_type, tensor.device_id = array.__dlpack_device__()
    return capsule


def is_offered(value: Any) -> bool:
    return hasattr(value, "__dlpack__") and value.__dlpack_device__()[0] in (CUDA, _CUDA_MANAGED)


class Imported:
    """Another library's array, which our stream now waits for. Dropping this gives it back."""

    def __init__(self, value: Any) -> None:
        tensor = tensor_in(capsule := value.__dlpack__(stream=LEGACY_STREAM))
        if tensor.code not in _KINDS or tensor.lanes != 1:
            raise TypeError(f"NumPy has no type for this array on the GPU: {value.dtype}")
        dtype, rank = np.dtype(f"{_KINDS[tensor.code]}{tensor.bits // 8}"), tensor.ndim
        strides = (
            [step * dtype.itemsize for step in tensor.strides[:rank]] if tensor.strides else None
        )
        self._capsule = capsule
        self.__cuda_array_interface__ = {
            "shape": tuple(tensor.shape[:rank]),
            "typestr": dtype.str,
            "data": ((tensor.data or 0) + tensor.byte_offset, False),
            "strides": strides,
            "stream": LEGACY_STREAM,
        }
