"""Elemwise, fused or not, as one kernel; and assertions."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply
from pytensor.scalar import Composite, ScalarOp
from pytensor.tensor.elemwise import Elemwise

from pytensor_ops import _compat
from pytensor_ops.cuda._arrays import empty
from pytensor_ops.cuda._generated import Shape, mapping
from pytensor_ops.cuda._lower._base import lower
from pytensor_ops.cuda._lower._scalar import statements
from pytensor_ops.program._graph import Graph
from pytensor_ops.program._steps import Context, Step, dtype_of

# These fit a kernel's arguments with up to 24 axes.
_OPERANDS_AT_ONCE = 16


def operand_names(count: int, scalars: Sequence[int], first_array: int) -> list[str]:
    arrays = [i for i in range(count) if i not in scalars]
    return [
        f"v{scalars.index(i)}" if i in scalars else f"a{first_array + arrays.index(i)}"
        for i in range(count)
    ]


def _in_parts(node: Apply, context: Context) -> Step:
    """For more operands than a kernel's arguments can hold: one scalar Op at a time."""

    def apply(op: Any, operands: list[Any]) -> list[Any]:
        if not isinstance(op, Composite):  # Only sums, products and their kin have so many.
            while len(operands) > _OPERANDS_AT_ONCE:
                some, operands = operands[:_OPERANDS_AT_ONCE], operands[_OPERANDS_AT_ONCE:]
                operands.insert(0, Elemwise(op)(*some))
            return Elemwise(op)(*operands, return_list=True)
        made = dict(zip(op.fgraph.inputs, operands, strict=True))
        for inner in op.fgraph.toposort():
            given = [
                made[v] if v in made else pt.constant(v.data, dtype=v.dtype) for v in inner.inputs
            ]
            made.update(zip(inner.outputs, apply(inner.op, given), strict=True))
        return [made[v] for v in op.fgraph.outputs]

    inputs = [variable.type() for variable in node.inputs]
    graph = Graph(inputs, apply(node.op.scalar_op, inputs))
    program = context.compile(graph, [context.places[variable] for variable in node.inputs])
    return Step(program, as_they_are=range(len(inputs)), gives=program.gives, may_view=True)


@lower.register(Elemwise)
@lower.register(ScalarOp)
def _elementwise(op: Any, node: Apply, context: Context) -> Step:
    scalar_op, scalars = getattr(op, "scalar_op", op), context.scalars(node)
    arrays = [i for i in range(len(node.inputs)) if i not in scalars]
    given, wanted = ([v.dtype for v in side] for side in (node.inputs, node.outputs))
    lines: list[str] = []
    names = operand_names(len(given), scalars, len(wanted))
    results = statements(scalar_op, names, given, wanted, lines)
    lines += [f"a{k} = {result};" for k, result in enumerate(results)]
    kernel = mapping(
        f"Elementwise{type(scalar_op).__name__}",
        (*wanted, *(given[i] for i in arrays)),
        tuple(given[i] for i in scalars),
        "\n".join(lines),
        ("scalar",),
        access="w" * len(wanted) + "r" * len(arrays),
    )
    rank, dtypes = getattr(node.outputs[0], "ndim", 0), list(map(dtype_of, node.outputs))
    if not kernel.fits(rank):
        if len(given) <= _OPERANDS_AT_ONCE:
            raise NotImplementedError("it has too many axes or outputs for one kernel")
        return _in_parts(node, context)

    @lru_cache(64)
    def output_shape(*shapes: Shape) -> Shape:
        if rank:
            _compat.check_elementwise_broadcast(node, [np.broadcast_to(0, s) for s in shapes])
        return np.broadcast_shapes(*shapes)

    def run(*inputs: Any) -> list[Any]:
        shape = output_shape(*[x.shape for x in inputs])
        outputs = [empty(shape, dtype) for dtype in dtypes]
        kernel(shape, outputs + [inputs[i] for i in arrays], [inputs[i].item() for i in scalars])
        return outputs

    return Step(run, from_host=scalars)
