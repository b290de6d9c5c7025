"""The matrix product that a rewrite puts in place of PyTensor's, on the CPU."""

from typing import Any

import pytensor.tensor as pt
from pytensor.graph.basic import Apply
from pytensor.tensor import TensorVariable

from pytensor_ops._native.call import Result
from pytensor_ops.ops._base import NativeOp, SymbolicShape, Variables, with_props
from pytensor_ops.ops._declarations import Batching


@with_props
class MatMul(NativeOp):
    """a, b -> a @ b, for matrices or for stacks of them with equally many axes"""

    operation = "matmul"
    batching = Batching.LOOP
    has_cuda = False

    # For each leading axis, whether a has it and whether b has. One that has not is broadcast.
    stacked: tuple[tuple[bool, bool], ...] = ()

    def options(self) -> dict[str, Any]:
        return {"in_first": [a for a, _ in self.stacked], "in_second": [b for _, b in self.stacked]}

    def output_shapes(self, shapes: list[SymbolicShape]) -> list[SymbolicShape]:
        a, b = shapes
        leading = [a[d] if in_a else b[d] for d, (in_a, _) in enumerate(self.stacked)]
        return [(*leading, a[-2], b[-1])]

    def graph(self, inputs: Variables) -> Variables:
        return [pt.matmul(*inputs)]


@with_props
class FusedMatMul(MatMul):
    """a, b, the `operands` -> activation(total), and with `keeps_total` that total too

    The total is a @ b + bias + added. With "slope_at", the activation's slope there multiplies the
    total instead. Only the "NATIVE" mode makes this Op, after any gradients have been taken.
    """

    operation = "fused_matmul"

    operands: tuple[str, ...] = ()  # Of "bias", "added" and "slope_at".
    activation: str = "none"  # One of kKindNames in common_src/ops/activations.h.
    parameter: float = 0.0
    keeps_total: bool = False

    def options(self) -> dict[str, Any]:
        positions = dict.fromkeys(["bias", "added", "slope_at"], 0)
        positions |= {name: i for i, name in enumerate(self.operands, start=2)}
        activation = {"activation": self.activation, "parameter": self.parameter}
        return super().options() | positions | activation

    def results(self, inputs: Variables) -> list[Result]:
        return super().results(inputs) * (1 + self.keeps_total)

    def output_shapes(self, shapes: list[SymbolicShape]) -> list[SymbolicShape]:
        return super().output_shapes(shapes[:2]) * (1 + self.keeps_total)

    def graph(self, inputs: Variables) -> Variables:
        raise NotImplementedError


def stacked_axes(a: TensorVariable, b: TensorVariable) -> tuple[tuple[bool, bool], ...]:
    pairs = zip(a.type.broadcastable[:-2], b.type.broadcastable[:-2], strict=True)
    return tuple((not m or n, not n) for m, n in pairs)


def product(a: TensorVariable, b: TensorVariable) -> TensorVariable:
    """`a @ b`. As with PyTensor's own, sizes that do not fit are an error at the call."""
    op = MatMul(function="dot", stacked=stacked_axes(a, b))
    shapes: list[Any] = [a.type.shape, b.type.shape]
    [shape] = op.output_shapes(shapes)
    return Apply(op, [a, b], [pt.tensor(dtype=a.dtype, shape=shape)]).outputs[0]
