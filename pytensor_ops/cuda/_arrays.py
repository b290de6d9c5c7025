"""Strided arrays on the GPU. All but `DeviceArray.get` need their device to be current."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from pytensor_ops._shared import Storage
from pytensor_ops.cuda import _device, _discovery, _dlpack, _driver
from pytensor_ops.cuda._generated import Map, mapping
from pytensor_ops.program._arrays import Array, Shape, copy, dense, dense_layout, is_dense, view

# A host array up to this size travels as a kernel's argument, which unlike a copy does not wait.
_WORDS_BY_VALUE = 8


class Kept(NamedTuple):
    """The `memory` of an array that a function keeps between calls, and so must not hand out."""

    block: Any


class DeviceArray(Array):
    """An array on the GPU, as a function gives with ``device_outputs=True``.

    `get` and `numpy.asarray` download it. CuPy, PyTorch, JAX and functions in the "CUDA" mode take
    it without a copy, through DLPack or `__cuda_array_interface__`.
    """

    __slots__ = "__weakref__", "gpu"

    def __init__(
        self, gpu: Any, memory: Any, pointer: int, dtype: np.dtype, shape: Shape, strides: Shape
    ) -> None:
        self.gpu, self.memory, self.pointer = gpu, memory, pointer
        self.dtype, self.shape, self.strides = dtype, shape, strides

    @classmethod
    def empty(cls, shape: Shape, dtype: np.dtype) -> Any:
        return empty(shape, dtype)

    @classmethod
    def from_host(cls, value: np.ndarray, kept: bool = False) -> Any:
        if _device.entered.capture:  # To a graph it is a constant, which is sent only once.
            with _device.outside_capture():
                array = cls.from_host(value, kept=True)
            return array.note_use()
        array = send(value)
        array.memory = Kept(array.memory) if kept else array.memory
        return array

    def note_use(self) -> Any:
        if capture := _device.entered.capture:
            capture.held.append(self)
        return self

    def viewed(self, pointer: int, shape: Shape, strides: Shape) -> Any:
        return DeviceArray(self.gpu, self.memory, pointer, self.dtype, shape, strides)

    def assign(self, source: Any) -> Any:
        _assignment(self.dtype, source.dtype)(self.shape, (self, source))
        return self

    def add(self, source: Any) -> None:
        kernel = mapping("Add", (self.dtype.name, source.dtype.name), (), "a0 = a0 + a1;", (), "ur")
        kernel(self.shape, (self, source))

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": (self.pointer if self.size else 0, False),
            "strides": None if is_dense(self) else self.strides,
            "stream": _driver.LEGACY_STREAM,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return _dlpack.CUDA, self.gpu.index

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """The consumer's `stream` waits for the array. All versions read this capsule."""
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            raise BufferError(f"the array is on GPU {self.gpu.index}; get() copies it to the host")
        if stream == 0:
            raise ValueError("DLPack forbids stream 0 as ambiguous; the legacy stream is 1")
        _discovery.pycuda_driver()  # Which refuses a forked child.
        with self.gpu:
            array = empty(self.shape, self.dtype).assign(self) if copy else self
            if stream not in (None, -1, _driver.LEGACY_STREAM):  # -1 asks for no waiting.
                _driver.follow_our_stream(stream)
        return _dlpack.export(array)

    def get(self) -> np.ndarray:
        """Wait for the array, and download it."""
        result = np.empty(self.shape, self.dtype)
        if result.size:
            if _device.entered.capture:
                raise _device.NotCapturable(
                    "an array or a value from the GPU is used as a size, an index or a condition"
                )
            _discovery.pycuda_driver()  # Which refuses a forked child.
            with self.gpu:
                source = dense(self)
                copy = _driver.library().cuMemcpyDtoH_v2
                _driver.check(copy(result.ctypes.data, source.pointer, result.nbytes), "download")
        return result

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("an array on the GPU has to be copied to reach NumPy")
        return self.get().astype(dtype or self.dtype, copy=False)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.asarray, (self.get(),)

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, device={self.gpu.index})"


def empty(shape: Shape, dtype: np.dtype) -> DeviceArray:
    gpu, (strides, size) = _device.current(), dense_layout(shape, dtype.itemsize)
    memory = gpu.block(size) if size else None
    return DeviceArray(gpu, memory, memory.pointer if memory else 0, dtype, shape, strides)


def aligned(x: DeviceArray) -> DeviceArray:
    """Dense, and at an address from which a kernel can load 16 bytes at a time."""
    return copy(x) if x.pointer % 16 else dense(x)


def upload(value: np.ndarray) -> DeviceArray:
    array, source = empty(value.shape, value.dtype), np.ascontiguousarray(value)
    if value.size:
        copy = _driver.library().cuMemcpyHtoD_v2
        _driver.check(copy(array.pointer, source.ctypes.data, source.nbytes), "upload")
    return array


def stored(cell: Storage, gpu: _device.Gpu) -> DeviceArray:
    """A `po.shared` variable's value, which is uploaded unless it is on this GPU."""
    array = cell.on_device()
    if array is None or array.gpu is not gpu:
        cell.keep(array := upload(cell.peek()), newer=False)
    return array


def send(value: np.ndarray) -> DeviceArray:
    """`upload`, for what the host computes in the middle of a call."""
    if not 0 < value.nbytes <= 8 * _WORDS_BY_VALUE:
        return upload(value)
    array, words = empty(value.shape, value.dtype), ("int64",) * _WORDS_BY_VALUE
    payload = np.frombuffer(value.tobytes().ljust(8 * _WORDS_BY_VALUE, b"\0"), "int64")
    store = mapping("Store", ("uint8",), words, "a0 = ((const unsigned char*)values)[i];")
    store((value.nbytes,), [view(array, (value.nbytes,), (1,))], payload.tolist())
    return array


@cache
def _assignment(to: np.dtype, source: np.dtype) -> Map:
    if to != source:
        return mapping("Convert", (to.name, source.name), (), "a0 = a1;", access="wr")
    # A word for each size, or two for complex128, so that Ops on the host can have any type.
    word = f"uint{8 * min(to.itemsize, 8)}"
    second = "(&a0)[1] = (&a1)[1];" * (to.itemsize == 16)
    return mapping("Copy", (word, word), (), f"a0 = a1;{second}", access="" if second else "wr")
