"""The axes of strided arrays, as the Walk of cuda_src/graph/walk.cuh takes them."""

import struct
from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from pytensor_ops.program._arrays import Shape

# Each axis's size, and each array's stride along it, from the innermost axis outwards.
Axes = list[tuple[int, Shape]]
# From this many elements, a kernel is compiled for the arrays' rank and layout. Fewer cannot keep
# a card busy, so all their layouts share one kernel.
LARGE = 1 << 14
# That kernel has room for this many axes. Few arrays have more once they are collapsed.
_USUAL_RANK = 4
# The widths of strip to try, in elements.
_STRIPS = (16, 8, 4)
# With room for a loop's last step past the end.
_MOST_IN_32_BITS = 2**31 - 2**20


def collapse(shape: Shape, strides: Sequence[Shape]) -> Axes:
    """With as few axes as the arrays allow."""
    axes: Axes = []
    for size, steps in reversed(list(zip(shape, zip(*strides, strict=True), strict=True))):
        if axes and steps == tuple(step * axes[-1][0] for step in axes[-1][1]):
            axes[-1] = size * axes[-1][0], axes[-1][1]
        elif size != 1:
            axes.append((size, steps))
    return axes


def in_strips(axes: Axes, itemsizes: Shape) -> Axes:
    """If an array is contiguous along a later axis, goes along that in strips of the first axis.

    A warp then takes a tile of the two, and uses whole sectors of the arrays in either order.
    """
    (length, steps), others = axes[0], axes[1:]
    strip = next((n for n in _STRIPS if length % n == 0), length)
    for k, itemsize in enumerate(itemsizes):
        for d, (_, strides) in enumerate(others):
            if strides[k] == itemsize and abs(steps[k]) > itemsize and strip <= max(_STRIPS):
                strips = [(length // strip, tuple(strip * step for step in steps))]
                turned = others.pop(d)
                return [(strip, steps), turned, *strips * (length > strip), *others]
    return axes


def count(axes: Axes) -> int:
    return prod(size for size, _ in axes)


def capacity(rank: int) -> int:
    return max(rank, _USUAL_RANK)


def index_type(axes: Axes) -> str:
    """The C++ type that holds every index, and every offset in bytes."""
    reaches = zip(*([size * abs(step) for step in steps] for size, steps in axes), strict=True)
    elements = prod(size or 1 for size, _ in axes)
    return "int" if max([elements, *map(sum, reaches)]) <= _MOST_IN_32_BITS else "i64"


def pack_width(itemsize: int) -> int:
    """The elements in one load. More than four would unroll a kernel's code too far."""
    return min(4, 16 // itemsize)


def step_in_packs(strides: Sequence[int], itemsize: int, width: int) -> bool:
    """Whether an array's first axis is contiguous, and its rows are whole packs apart."""
    return strides[0] == itemsize and not any(step % (width * itemsize) for step in strides[1:])


def pack_divisor(value: int, index: str) -> bytes:
    """A PackedDivisor, by the method of host/launch.h."""
    shift, bits = (max(value, 1) - 1).bit_length(), 32 if index == "int" else 64
    multiplier = (((1 << shift) - value) << bits) // value + 1 if value else 0
    return struct.pack("qQq", value, multiplier, shift)


class Walk(NamedTuple):
    axes: Axes
    arrays: int
    index_type: str
    exact: bool  # Whether the kernel is compiled for this number of axes alone.

    @property
    def room(self) -> int:
        return max(len(self.axes), 1) if self.exact else capacity(len(self.axes))

    @property
    def c_type(self) -> str:
        return f"Walk<{self.index_type}, {self.arrays}, {self.room}, {str(self.exact).lower()}>"

    def packed(self) -> bytes:
        packed = struct.pack("q", len(self.axes))
        for size, strides in self.axes:
            packed += pack_divisor(size, self.index_type) + struct.pack(f"{self.arrays}q", *strides)
        return packed.ljust(8 + self.room * 8 * (3 + self.arrays), b"\0")
