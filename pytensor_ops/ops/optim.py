"""The Ops behind `po.optim`."""

from typing import Any

import pytensor.tensor as pt
from pytensor.gradient import grad_undefined
from pytensor.graph.basic import Apply
from pytensor.tensor import TensorVariable

from pytensor_ops._native.call import Result
from pytensor_ops.ops._base import NativeOp, SymbolicShape, Variables, with_props
from pytensor_ops.ops._declarations import (
    Batching,
    Integers,
    TableRow,
    Uses,
)


class OptimiserOp(NativeOp):
    """Input 0 is the settings, in the order of Setting in common_src/ops/optim.h."""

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

    def as_table_row(self, node: Apply) -> TableRow:
        arrays = len(node.outputs) - len(self.integer_inputs())
        rule = f"po::optim::Rule::k{self.rule.title().replace(' ', '')}"
        return TableRow("optimise", f"po::cuda::OptimiserRow<{{}}, {rule}, {arrays - 1}>", arrays)


class GlobalNorm(NativeOp):
    """A float64 scalar, some arrays of one type -> the L2 norm of them all, in float64

    So a chain of these takes any number of arrays.
    """

    operation = "global_norm"
    batching = Batching.LOOP

    def gradients(self, inputs: Variables, upstream: TensorVariable) -> Variables:
        norm = self(*inputs)
        weight = upstream / pt.switch(pt.eq(norm, 0), 1, norm)
        return [value * weight.astype(value.dtype) for value in inputs]


Step = OptimiserStep  # The name in pickles of formats 2 and 3.
