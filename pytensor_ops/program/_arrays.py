"""Strided arrays on any device, and the views of them."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from math import prod
from operator import index
from typing import Any, Self

import numpy as np

Shape = tuple[int, ...]


@lru_cache(4096)
def dense_layout(shape: Shape, itemsize: int) -> tuple[Shape, int]:
    """The strides of C's order, and the size in bytes."""
    if min(shape, default=0) < 0:
        raise ValueError(f"negative dimensions are not allowed, got shape {shape}")
    strides = tuple(itemsize * prod(shape[d + 1 :]) for d in range(len(shape)))
    return strides, itemsize * prod(shape)


def dense_strides(shape: Shape, dtype: np.dtype) -> Shape:
    return dense_layout(shape, dtype.itemsize)[0]


def broadcast_strides(shape: Shape, own: Shape, strides: Shape) -> Shape:
    tail = shape[len(shape) - len(own) :]
    if len(own) > len(shape) or any(n not in (1, m) for n, m in zip(own, tail, strict=True)):
        raise ValueError(f"could not broadcast an array of shape {own} into shape {shape}")
    kept = (0 if size == 1 else stride for size, stride in zip(own, strides, strict=True))
    return (0,) * (len(shape) - len(own)) + tuple(kept)


class Array:
    """Each device has a subclass, which gives the methods that touch memory."""

    __slots__ = "dtype", "memory", "pointer", "shape", "strides"

    def __init__(
        self, memory: Any, pointer: int, dtype: np.dtype, shape: Shape, strides: Shape
    ) -> None:
        # Views have the same `memory`, which keeps the elements alive.
        self.memory, self.pointer = memory, pointer
        self.dtype, self.shape, self.strides = dtype, shape, strides

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @classmethod
    def empty(cls, shape: Shape, dtype: np.dtype) -> Self:
        raise NotImplementedError

    @classmethod
    def from_host(cls, value: np.ndarray, kept: bool = False) -> Self:
        """`kept` says that a function keeps the array between calls."""
        raise NotImplementedError

    @classmethod
    def empty_like(cls, others: Sequence["Array"], shape: Shape, dtype: np.dtype) -> Self:
        """For what is computed from `others`. A device may lay it out as they are."""
        return cls.empty(shape, dtype)

    def viewed(self, pointer: int, shape: Shape, strides: Shape) -> Self:
        return type(self)(self.memory, pointer, self.dtype, shape, strides)

    def note_use(self) -> Self:
        """For an array that is kept between calls. A captured step must keep it alive too."""
        return self

    def assign(self, source: Self) -> Self:
        """`self[...] = source`. The two must not overlap."""
        raise NotImplementedError

    def add(self, source: Self) -> None:
        """`self[...] += source`"""
        raise NotImplementedError

    def get(self) -> np.ndarray:
        """A copy on the host."""
        raise NotImplementedError


def view(x: Array, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Any:
    return x.viewed(x.pointer + offset, tuple(shape), tuple(strides))


def is_dense(x: Any) -> bool:
    strides, size = dense_layout(x.shape, x.dtype.itemsize)
    if x.strides == strides or not size:
        return True
    return all(n == 1 or a == b for n, a, b in zip(x.shape, x.strides, strides, strict=True))


def memory_order(x: Any) -> Shape | None:
    """The axes from the outermost in memory inwards, or None if x is broadcast along one."""
    long = [d for d, size in enumerate(x.shape) if size > 1]
    if not all(x.strides[d] for d in long):
        return None
    by_stride = iter(sorted(long, key=lambda d: -abs(x.strides[d])))
    return tuple(next(by_stride) if d in long else d for d in range(len(x.shape)))


def inverse(order: Shape) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def copy(x: Array, dtype: np.dtype | None = None) -> Any:
    return x.empty(x.shape, dtype or x.dtype).assign(x)


def dense(x: Array) -> Any:
    return x if is_dense(x) else copy(x)


def astype(x: Array, dtype: np.dtype) -> Any:
    return x if x.dtype == dtype else copy(x, dtype)


def broadcast_to(x: Array, shape: Shape) -> Any:
    dense_layout(shape, 1)
    return view(x, shape, broadcast_strides(shape, x.shape, x.strides))


def transpose(x: Array, order: Sequence[Any]) -> Any:
    """As DimShuffle: "x" adds an axis, and one that is left out must have size 1."""
    shape = [1 if d == "x" else x.shape[d] for d in order]
    return view(x, shape, [0 if d == "x" else x.strides[d] for d in order])


@lru_cache(4096)
def _resolved(old: Shape, new: Shape) -> Shape:
    """With any -1 filled in, and NumPy's errors."""
    return np.broadcast_to(False, old).reshape(new).shape


def reshape(x: Array, shape: Shape) -> Any:
    shape = _resolved(x.shape, shape)
    if not is_dense(x):
        axes = [d for d, size in enumerate(x.shape) if size != 1]
        if [x.shape[d] for d in axes] == [size for size in shape if size != 1]:
            return transpose(x, ["x" if size == 1 else axes.pop(0) for size in shape])
        x = copy(x)
    return view(x, shape, dense_strides(shape, x.dtype))


def out_of_bounds(position: int, axis: int, size: int) -> IndexError:
    return IndexError(f"index {position} is out of bounds for axis {axis} with size {size}")


def subarray(x: Array, *entries: Any) -> Any:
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


def parts(x: Array, axis: int, sizes: Sequence[int]) -> list[Any]:
    ends = zip(accumulate(sizes), sizes, strict=True)
    return [subarray(x, *[slice(None)] * axis, slice(end - size, end)) for end, size in ends]


def concatenate(arrays: Sequence[Array], axis: int, dtype: np.dtype) -> Any:
    axis = np.lib.array_utils.normalize_axis_index(axis, arrays[0].ndim)
    if len({(x.shape[:axis], x.shape[axis + 1 :]) for x in arrays}) > 1:
        shapes = [x.shape for x in arrays]
        raise ValueError(f"arrays joined on axis {axis} must match on the others, got {shapes}")
    sizes, shape = [x.shape[axis] for x in arrays], arrays[0].shape
    result = arrays[0].empty_like(arrays, (*shape[:axis], sum(sizes), *shape[axis + 1 :]), dtype)
    for part, x in zip(parts(result, axis, sizes), arrays, strict=True):
        part.assign(x)
    return result
