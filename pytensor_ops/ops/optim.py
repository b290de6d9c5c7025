"""The Ops behind `po.optim`."""

from typing import Any

from pytensor.gradient import grad_undefined
from pytensor.graph.basic import Apply

from pytensor_ops._native.call import Result
from pytensor_ops.ops._base import NativeOp, SymbolicShape, Variables, with_props
from pytensor_ops.ops._declarations import (
    Batching,
    Integers,
    Uses,
)


class OptimiserOp(NativeOp):
    """Input 0 is the settings: the rate, the momentum, the decay of squares, and epsilon."""

    batching = Batching.LOOP

    def joint_gradients(self, inputs: Variables, upstreams: Variables) -> Variables:
        reason = f"po.optim.{self.function} is not differentiable"
        return [
            grad_undefined(self, i, value, reason) if value.dtype.startswith("float") else None
            for i, value in enumerate(inputs)
        ]


class CheckGradients(OptimiserOp):
    """settings, a parameter's number, pairs from there on of (an array like it, its gradient)
    -> settings

    Every step waits for this. So an error in any gradient comes before any parameter changes.
    """

    operation = "check_gradients"
    only_checks = True

    def integer_inputs(self) -> Uses:
        return {1: Integers.SETTING}


@with_props
class OptimiserStep(OptimiserOp):
    """settings, gradient, parameter, *state -> parameter, *state"""

    operation = "optimiser_step"
    is_update = True

    rule: str  # One of kRuleNames in common_src/ops/optim.h.

    def integer_inputs(self) -> Uses:
        return {-1: Integers.DATA} if self.rule == "adam" else {}  # Its count of steps.

    def make_node(self, *inputs: Any) -> Apply:
        # An update must have its variable's type, not one that knows more of the shape.
        checked = super().make_node(*inputs).inputs
        return Apply(self, checked, [variable.type() for variable in checked[2:]])

    def results(self, inputs: Variables) -> list[Result]:
        return [Result(value.dtype, value.ndim) for value in inputs[2:]]

    def output_shapes(self, shapes: list[SymbolicShape]) -> list[SymbolicShape]:
        return shapes[2:]

    def may_overwrite(self, node: Apply) -> list[tuple[int, int]]:
        return [(i, i + 2) for i in range(len(node.outputs))]


Step = OptimiserStep  # The name in pickles of formats 2 and 3.
