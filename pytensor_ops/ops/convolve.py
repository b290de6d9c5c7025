"""What a rewrite puts in place of PyTensor's `convolve1d` and `convolve2d`."""

from collections.abc import Sequence
from typing import Any

import pytensor.tensor as pt

from pytensor_ops.ops._base import NativeOp, with_props

# What a leading axis is to the two operands, in the order of Role in convolve/plan.h. An operand
# has size 1 on an axis of the other alone, and the output on a summed one.
ROLES = ("shared", "summed", "first", "second")


@with_props
class Convolve(NativeOp):
    """a, b, whether the mode is "full" -> their convolution over the last `rank` axes

    It is made after gradients have been taken, and so has none.
    """

    kernel = "convolve"
    per_sample = ()
    mode_input = 2

    rank: int
    may_transform: bool
    roles: tuple[str, ...]

    def integers(self) -> Sequence[int]:
        return self.rank, self.may_transform, *map(ROLES.index, self.roles)

    def infer_shape(self, *args: Any) -> list[tuple[Any, ...]]:
        node, (a, b, _) = args[-2:]
        leading = [
            1 if role == "summed" else k if role == "second" else n
            for role, n, k in zip(self.roles, a, b, strict=False)
        ]
        pairs = zip(a[-self.rank :], b[-self.rank :], strict=True)
        return [
            (*leading, *(pt.switch(node.inputs[2], n + k - 1, abs(n - k) + 1) for n, k in pairs))
        ]
