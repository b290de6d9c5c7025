"""Strided arrays on the GPU. All but `DeviceArray.get` need their device to be current."""

from collections.abc import Sequence
from functools import cache, lru_cache
from math import prod
from operator import index
from typing import Any, NamedTuple

import numpy as np

from pytensor_ops.cuda import _device, _discovery, _driver
from pytensor_ops.cuda._generated import Map, Shape, broadcast_strides, mapping

# A host array up to this size travels as a kernel's argument, which unlike a copy does not wait.
_WORDS_BY_VALUE = 8


@lru_cache(4096)
def _dense(shape: Shape, itemsize: int) -> tuple[Shape, int]:
    """The strides of C's order, and the size in bytes."""
    if min(shape, default=0) < 0:
        raise ValueError(f"negative dimensions are not allowed, got shape {shape}")
    strides = tuple(itemsize * prod(shape[d + 1 :]) for d in range(len(shape)))
    return strides, itemsize * prod(shape)


def dense_strides(shape: Shape, dtype: np.dtype) -> Shape:
    return _dense(shape, dtype.itemsize)[0]


class Kept(NamedTuple):
    """The `memory` of an array that a function keeps between calls, and so must not hand out."""

    block: Any


class DeviceArray:
    """An array on the GPU, as a function gives with ``device_outputs=True``.

    `get` and `numpy.asarray` download it. CuPy, PyTorch and functions in the "CUDA" mode take it
    without a copy, through `__cuda_array_interface__`.
    """

    __slots__ = "__weakref__", "dtype", "gpu", "memory", "pointer", "shape", "strides"

    def __init__(
        self, gpu: Any, memory: Any, pointer: int, dtype: np.dtype, shape: Shape, strides: Shape
    ) -> None:
        # Views have the same `memory`, which keeps the elements alive.
        self.gpu, self.memory, self.pointer = gpu, memory, pointer
        self.dtype, self.shape, self.strides = dtype, shape, strides

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": (self.pointer if self.size else 0, False),
            "strides": None if is_dense(self) else self.strides,
            "stream": 1,  # The legacy default stream.
        }

    def get(self) -> np.ndarray:
        """Wait for the array, and download it."""
        result = np.empty(self.shape, self.dtype)
        if result.size:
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
    gpu, (strides, size) = _device.current(), _dense(shape, dtype.itemsize)
    memory = gpu.block(size) if size else None
    return DeviceArray(gpu, memory, memory.pointer if memory else 0, dtype, shape, strides)


def view(x: DeviceArray, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Any:
    return DeviceArray(x.gpu, x.memory, x.pointer + offset, x.dtype, tuple(shape), tuple(strides))


def is_dense(x: DeviceArray) -> bool:
    strides, size = _dense(x.shape, x.dtype.itemsize)
    if x.strides == strides or not size:
        return True
    return all(n == 1 or a == b for n, a, b in zip(x.shape, x.strides, strides, strict=True))


def upload(value: np.ndarray) -> DeviceArray:
    array, source = empty(value.shape, value.dtype), np.ascontiguousarray(value)
    if value.size:
        copy = _driver.library().cuMemcpyHtoD_v2
        _driver.check(copy(array.pointer, source.ctypes.data, source.nbytes), "upload")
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
        return mapping("Convert", (to.name, source.name), (), "a0 = a1;")
    # A word for each size, or two for complex128, so that Ops on the host can have any type.
    word = f"uint{8 * min(to.itemsize, 8)}"
    second = "(&a0)[1] = (&a1)[1];" * (to.itemsize == 16)
    return mapping("Copy", (word, word), (), f"a0 = a1;{second}")


def assign(to: DeviceArray, source: DeviceArray) -> DeviceArray:
    """`to[...] = source`. The two must not overlap."""
    _assignment(to.dtype, source.dtype)(to.shape, (to, source))
    return to


def copy(x: DeviceArray, dtype: np.dtype | None = None) -> DeviceArray:
    return assign(empty(x.shape, dtype or x.dtype), x)


def dense(x: DeviceArray) -> DeviceArray:
    return x if is_dense(x) else copy(x)


def astype(x: DeviceArray, dtype: np.dtype) -> DeviceArray:
    return x if x.dtype == dtype else copy(x, dtype)


def broadcast_to(x: DeviceArray, shape: Shape) -> DeviceArray:
    _dense(shape, 1)
    return view(x, shape, broadcast_strides(shape, x.shape, x.strides))


def transpose(x: DeviceArray, order: Sequence[Any]) -> DeviceArray:
    """As DimShuffle: "x" adds an axis, and one that is left out must have size 1."""
    shape = [1 if d == "x" else x.shape[d] for d in order]
    return view(x, shape, [0 if d == "x" else x.strides[d] for d in order])


@lru_cache(4096)
def _resolved(old: Shape, new: Shape) -> Shape:
    """With any -1 filled in, and NumPy's errors."""
    return np.broadcast_to(False, old).reshape(new).shape


def reshape(x: DeviceArray, shape: Shape) -> DeviceArray:
    shape = _resolved(x.shape, shape)
    if not is_dense(x):
        axes = [d for d, size in enumerate(x.shape) if size != 1]
        if [x.shape[d] for d in axes] == [size for size in shape if size != 1]:
            return transpose(x, ["x" if size == 1 else axes.pop(0) for size in shape])
        x = copy(x)
    return view(x, shape, dense_strides(shape, x.dtype))


def out_of_bounds(position: int, axis: int, size: int) -> IndexError:
    return IndexError(f"index {position} is out of bounds for axis {axis} with size {size}")


def subarray(x: DeviceArray, *entries: Any) -> DeviceArray:
    """`x[entries]`, for integers and slices."""
    shape, strides, offset = [], [], 0
    for axis, (entry, size, stride) in enumerate(zip(entries, x.shape, x.strides, strict=False)):
        if isinstance(entry, slice):
            taken = range(size)[entry]
            shape.append(len(taken))
            strides.append(stride * taken.step if len(taken) > 1 else stride)
            offset += stride * taken.start if taken else 0
        elif -size <= (position := index(entry)) < size:
            offset += stride * (position % size)
        else:
            raise out_of_bounds(position, axis, size)
    rest = len(entries)
    return view(x, (*shape, *x.shape[rest:]), (*strides, *x.strides[rest:]), offset)
