"""The norms as formulas, for higher derivatives and for JAX and PyTorch.

They use only operators and methods that PyTensor's tensors share with those frameworks' arrays.
"""

import math
from itertools import accumulate
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pytensor_ops.ops._base import sizes_of, wide_integers

Array = Any
_WITHIN_A_SET = 2, 4, 5


def split_by_role(shape: Any, axes: tuple[int, ...]) -> list[list[Any]]:
    """The sizes of the stack, sample, outer, channel and inner axes, given an Op's `axes`."""
    ends = list(accumulate(axes, initial=len(shape) - sum(axes)))
    return [list(shape[begin:end]) for begin, end in zip([0, *ends], ends, strict=False)]


class Formulas:
    """Works on x as (stacks, samples, outer, groups, channels of a group, inner)."""

    @wide_integers()
    def __init__(self, op: Any, x: Array) -> None:
        self.op, is_symbolic = op, isinstance(x, TensorVariable)
        self.x_shape = tuple(sizes_of(x) if is_symbolic else x.shape)
        roles = split_by_role(self.x_shape, op.axes)
        stacks, samples, outer, channels, inner = map(math.prod, roles)
        groups, members = (op.groups, channels // op.groups) if op.groups else (channels, 1)
        self.full = stacks, samples, outer, groups, members, inner
        self.per_set = stacks, samples, 1, groups, 1, 1
        self.per_channel = stacks, 1, 1, groups, members, 1
        self.statistics_shape = *roles[0], *roles[1], groups
        self.weight_shape = *roles[0], *roles[3]
        self.x, count = x.reshape(self.full), outer * members * inner
        self.count = pt.maximum(count, 1).astype(x.dtype) if is_symbolic else max(count, 1)
        # A Python float could make a graph float64.
        self.number = np.dtype(x.dtype).type if is_symbolic else float

    def _mean(self, values: Array) -> Array:
        return values.sum(_WITHIN_A_SET).reshape(self.per_set) / self.count

    def _measured(self) -> list[Array]:
        if not self.op.centered:
            square = self._mean(self.x * self.x)
            zero = self._mean(self.x[:, :, :0])
            return [zero, square, zero]
        mean = self._mean(self.x)
        remainder = self._mean(self.x - mean)
        deviation = (self.x - mean) - remainder
        return [mean, self._mean(deviation * deviation), remainder]

    def _normalized(self, statistics: Any) -> tuple[Array, Array]:
        """Also 1 / deviation. Own statistics are found again, so that derivatives pass through."""
        given = (statistic.reshape(self.per_set) for statistic in statistics)
        mean, variance, remainder = self._measured() if self.op.own else given
        inverse = (variance + self.number(self.op.epsilon)) ** self.number(-0.5)
        return ((self.x - mean) - remainder) * inverse, inverse

    def moments(self) -> list[Array]:
        return [statistic.reshape(self.statistics_shape) for statistic in self._measured()]

    def normalize(self, weight: Array, bias: Array, *statistics: Array) -> list[Array]:
        y = self._normalized(statistics)[0] * weight.reshape(self.per_channel)
        return [(y + bias.reshape(self.per_channel)).reshape(self.x_shape)]

    def normalize_grad(self, weight: Array, bias: Array, *others: Array) -> list[Array]:
        normalized, inverse = self._normalized(others[:3])
        dy = others[3].reshape(self.full)
        results = [v.sum((1, 2, 5)).reshape(self.weight_shape) for v in (dy * normalized, dy)]
        if not self.op.gives_dx:
            return results
        dx = direct = dy * weight.reshape(self.per_channel)
        if self.op.own:
            dx = dx - normalized * self._mean(direct * normalized)
        if self.op.own and self.op.centered:
            dx = dx - self._mean(direct)
        return [*results, (dx * inverse).reshape(self.x_shape)]
