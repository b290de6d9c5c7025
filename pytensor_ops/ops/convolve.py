"""What a rewrite puts in place of PyTensor's `convolve1d` and `convolve2d`."""

from typing import Any

import pytensor.tensor as pt
from pytensor.graph.basic import Apply
from pytensor.tensor import TensorVariable
from pytensor.tensor.blockwise import Blockwise

from pytensor_ops import _compat
from pytensor_ops.ops._base import NativeOp, Variables, wide_integers, with_props
from pytensor_ops.ops._declarations import (
    Batching,
    Integers,
    Shortcut,
    Uses,
)


def is_quicker_inline(signals: int, n: int, k: int, full: bool, is_static: bool) -> bool:
    """Whether Numba's own loop beats a call to our library. Numba also compiles this function."""
    taps = min(n, k)
    outputs = n + k - 1 if full else abs(n - k) + 1
    # Measured, in the time of one product. A static length unrolls the "valid" loop.
    loop = signals * outputs * (taps / 4 if is_static and not full else taps + 40)
    return taps > 0 and loop <= 3400


@with_props
class Convolve(NativeOp):
    """a, b, whether the mode is "full" -> their convolution over the last `rank` axes"""

    operation = "convolve"
    batching = Batching.LOOP

    rank: int
    may_transform: bool
    # For each leading axis: "shared" by both operands, "summed" over, or of the "first" or the
    # "second" alone. The other operand has size 1 there, as the output has on a summed one.
    roles: tuple[str, ...]

    def integer_inputs(self) -> Uses:
        return {2: Integers.SETTING}

    def numba_shortcut(self, node: Apply) -> Shortcut | None:
        """Two short signals keep PyTensor's own loop."""
        from pytensor.tensor.signal import conv

        if node.outputs[0].ndim > 1:
            return None
        is_static = any(v.type.shape != (None,) for v in node.inputs[:2])
        return Shortcut(
            conv.Convolve1d(), is_quicker_inline, f"1, x0.size, x1.size, x2.item(), {is_static}"
        )

    def graph(self, inputs: Variables) -> Variables:
        from pytensor.tensor.signal import conv  # Only now, as it may import SciPy.

        method = "auto" if self.may_transform else "direct"
        core = conv.Convolve1d() if self.rank == 1 else conv.Convolve2d(method)
        y = (Blockwise(core) if self.roles else core)(*inputs)
        summed = [d for d, role in enumerate(self.roles) if role == "summed"]
        return [y.sum(summed, keepdims=True) if summed else y]

    def gradients(self, inputs: Variables, upstream: TensorVariable) -> Variables:
        return super().gradients(inputs, upstream)[:2]

    @wide_integers()
    def infer_shape(self, *args: Any) -> list[tuple[Any, ...]]:
        node, (a, b, _) = _compat.node_and_shapes(args)
        leading = [
            1 if role == "summed" else k if role == "second" else n
            for role, n, k in zip(self.roles, a, b, strict=False)
        ]
        pairs = zip(a[-self.rank :], b[-self.rank :], strict=True)
        return [
            (*leading, *(pt.switch(node.inputs[2], n + k - 1, abs(n - k) + 1) for n, k in pairs))
        ]
