"""Steps that Python computes, also during a replay."""

from typing import Any

import numpy as np
from pytensor.compile.ops import DeepCopyOp, TypeCastingOp
from pytensor.graph.basic import Apply
from pytensor.scalar import ScalarType
from pytensor.tensor import basic, subtensor

from pytensor_ops.native._arrays import NativeArray, call_python
from pytensor_ops.native._lower._base import lower
from pytensor_ops.program import _steps
from pytensor_ops.program._host_steps import is_array, performer
from pytensor_ops.program._steps import Context, Place, Step


def performed(node: Apply, copies: bool = True) -> Step:
    """By the node's `perform`. It gets copies, since it might keep an input, or write to it."""
    perform = performer(node)

    def operand(x: Any, kind: Any) -> Any:
        if isinstance(kind, ScalarType):
            return np.asarray(x)[()]
        return x.copy() if copies and isinstance(x, np.ndarray) else x

    def function(*inputs: Any) -> list[Any]:
        return perform(*(operand(x, v.type) for x, v in zip(inputs, node.inputs, strict=True)))

    are_arrays = list(map(is_array, node.outputs))
    return Step(
        lambda *xs: call_python(function, xs, are_arrays), as_they_are=range(len(node.inputs))
    )


@lower.register(subtensor.IncSubtensor)
@lower.register(subtensor.Subtensor)
def _slice(op: Any, node: Apply, context: Context) -> Step:
    """A plan holds fixed offsets, so it would be of no use to an index that the data chooses."""
    indices = node.inputs[1 + isinstance(op, subtensor.IncSubtensor) :]
    if all(context.places[v] is Place.HOST for v in indices):
        return _steps.lower(op, node, context)
    return performed(node, copies=False)


@lower.register(DeepCopyOp)
@lower.register(TypeCastingOp)
def _same(op: Any, node: Apply, context: Context) -> Step:
    return _steps.lower(op, node, context) if is_array(node.inputs[0]) else performed(node)


@lower.register(basic.ARange)
@lower.register(basic.Eye)
def _constant(op: Any, node: Apply, context: Context) -> Step:
    """These follow from their sizes alone, so a plan keeps them."""
    if any(context.places[v] is not Place.HOST for v in node.inputs):
        return performed(node)
    perform = performer(node)
    return Step(lambda *sizes: [NativeArray.from_host(*perform(*sizes))], from_host=range(3))
