"""Norms with the passes around them: ``y = activation(norm(x) + residual)``.

Only rewrites/norm.py makes these Ops. Each one's `graph` is the Ops that it stands for.
"""

from typing import Any

from pytensor.gradient import grad
from pytensor.graph.basic import Apply

from pytensor_ops._native.call import Result
from pytensor_ops.ops._activated import activated
from pytensor_ops.ops._base import SymbolicShape, Variables, with_props
from pytensor_ops.ops.norm import Moments, Normalize, NormalizeGrad, NormalizeOp


@with_props
class FusedNormOp(NormalizeOp):
    activation: str = "none"  # One of kKindNames in common_src/ops/activations.h.
    parameter: float = 0.0

    def options(self) -> dict[str, Any]:
        return super().options() | {"activation": self.activation, "parameter": self.parameter}

    def before_and_after(self, operands: Variables, residuals: Variables) -> Variables:
        """The activation's input and its output."""
        z = sum(residuals, self.relative(Normalize)(*operands))
        return z, activated(self, self.activation, self.parameter, z)


class FusedNormalize(FusedNormOp):
    """x, weight, bias, statistics, [residual] -> y"""

    operation = "normalize"

    def may_overwrite(self, node: Apply) -> list[tuple[int, int]]:
        return [(0, i) for i in (0, 6) if i < len(node.inputs)]

    def graph(self, inputs: Variables) -> Variables:
        return self.before_and_after(inputs[:6], inputs[6:])[1:]


class MeasureAndNormalize(FusedNormOp):
    """x, weight, bias, [residual] -> y, statistics"""

    operation = "measure_and_normalize"

    def results(self, inputs: Variables) -> list[Result]:
        return super().results(inputs) + self.statistics_results(inputs[0])

    def output_shapes(self, shapes: list[SymbolicShape]) -> list[SymbolicShape]:
        return [shapes[0], *self.statistics_shapes(shapes[0])]

    def may_overwrite(self, node: Apply) -> list[tuple[int, int]]:
        return [(0, i) for i in (0, 3) if i < len(node.inputs)]

    def is_connected(self, position: int) -> bool:
        return True

    def graph(self, inputs: Variables) -> Variables:
        statistics = self.relative(Moments)(inputs[0])
        return [self.before_and_after([*inputs[:3], *statistics], inputs[3:])[1], *statistics]


class FusedNormalizeGrad(FusedNormOp):
    """x, weight, bias, statistics, dy, [residual] -> dweight, dbias, dx, [dresidual]"""

    operation = "normalize_grad"

    def results(self, inputs: Variables) -> list[Result]:
        likes = inputs[1], inputs[1], inputs[0], *inputs[7:]
        return [Result(like.dtype, like.ndim) for like in likes]

    def output_shapes(self, shapes: list[SymbolicShape]) -> list[SymbolicShape]:
        return [shapes[1], shapes[1], shapes[0], *shapes[7:]]

    def may_overwrite(self, node: Apply) -> list[tuple[int, int]]:
        # The activation's gradient waits in the last output while x is read again.
        return [(3, 6), (2, 0)] if len(node.outputs) == 4 else [(2, 6)]

    def graph(self, inputs: Variables) -> Variables:
        operands, dy, residuals = inputs[:6], inputs[6], inputs[7:]
        z, y = self.before_and_after(operands, residuals)
        dz = grad(None, z, known_grads={y: dy})
        return [*self.relative(NormalizeGrad)(*operands, dz), *[dz] * len(residuals)]
