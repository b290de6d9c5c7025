"""Inputs that other libraries hold on the GPU."""

import copy
from typing import Any

import numpy as np
from pytensor.tensor import TensorType

from pytensor_ops.cuda import _device, _dlpack, _driver
from pytensor_ops.cuda._arrays import DeviceArray
from pytensor_ops.program._arrays import dense_strides


def on_device(value: Any) -> Any:
    """The value as an object with `__cuda_array_interface__`, or None if it is not on a GPU."""
    if isinstance(value, np.ndarray):
        return None
    if not isinstance(value, DeviceArray) and _dlpack.is_offered(value):
        return _dlpack.Imported(value)
    return value if hasattr(value, "__cuda_array_interface__") else None


class AlsoOnDevice:
    """Stands for an input's type in its container, so that arrays on the GPU pass as they are."""

    def __init__(self, kind: TensorType) -> None:
        self._kind = kind

    def filter(self, value: Any, strict: bool = False, allow_downcast: bool | None = None) -> Any:
        if isinstance(value, np.generic) and not strict and value.dtype == self._kind.dtype:
            value = np.asarray(value)  # PyTensor would take long to see that this loses nothing.
        if (array := on_device(value)) is None:
            return self._kind.filter(value, strict=strict, allow_downcast=allow_downcast)
        interface, wanted = array.__cuda_array_interface__, self._kind.numpy_dtype
        given = np.dtype(interface["typestr"])
        if given != wanted and (strict or not (allow_downcast or np.can_cast(given, wanted))):
            raise TypeError(
                f"{self._kind} cannot take an array of {given} without losing precision"
            )
        self._kind.filter(np.broadcast_to(np.zeros((), wanted), interface["shape"]))
        return array

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kind, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copy.copy, (self._kind,)


def borrow(value: Any) -> DeviceArray:
    """The same memory, once whatever produces it has finished."""
    gpu, interface = _device.current(), value.__cuda_array_interface__
    dtype, shape = np.dtype(interface["typestr"]), tuple(map(int, interface["shape"]))
    pointer = int(interface["data"][0] or 0)
    strides = tuple(map(int, interface.get("strides") or dense_strides(shape, dtype)))
    if interface.get("mask") is not None or not dtype.isnative:
        raise TypeError("an array on the GPU must have no mask, and the machine's byte order")
    if 0 not in shape:
        if any(number % dtype.itemsize for number in (pointer, *strides)):
            raise TypeError("an array on the GPU must be aligned to its elements")
        if (device := _driver.device_of(pointer)) != gpu.index:
            where = "in no GPU's memory" if device is None else f"on device {device}"
            raise ValueError(f"the function runs on device {gpu.index}, but an input is {where}")
    # PyCUDA names no stream, though its work may be on any.
    if (stream := interface.get("stream")) != _driver.LEGACY_STREAM:
        _driver.wait(stream)
    return DeviceArray(gpu, value, pointer, dtype, shape, strides)
