"""Ops that hold other Ops: OpFromGraph and Blockwise; and `ifelse` and assertions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.math import Dot

from pytensor_ops import _compat
from pytensor_ops.program._arrays import Array, subarray
from pytensor_ops.program._graph import Branches, Graph, Group, Node
from pytensor_ops.program._steps import Context, Place, Step, dtype_of, lower


def passed_in(node: Node, context: Context) -> tuple[list[Place], list[int]]:
    """Where an inner graph gets each input, and those inputs that are not moved to the device."""

    def inside(variable: Variable) -> Place:
        place = context.places[variable]
        # An integer is probably a size or an index, and a float something to compute with.
        if place is Place.HOST or (place is Place.SETTING and dtype_of(variable).kind != "f"):
            return Place.HOST
        return Place.DEVICE if hasattr(variable.type, "dtype") else Place.EITHER

    places = list(map(inside, node.inputs))
    return places, [i for i, place in enumerate(places) if place is not Place.DEVICE]


@lower.register
def _call(op: OpFromGraph, node: Apply, context: Context) -> Step:
    places, unmoved = passed_in(node, context)
    program = context.compile(context.inner_graph(op), places)
    return Step(program, as_they_are=unmoved, gives=program.gives, may_view=True)


@lower.register
def _choose(op: Branches, node: Group, context: Context) -> Step:
    places, unmoved = passed_in(node, context)
    if_true, if_false = (context.compile(graph, places[1:]) for graph in (op.if_true, op.if_false))

    def run(condition: Any, *given: Any) -> Any:
        return (if_true if context.device.is_true(condition) else if_false)(*given)

    gives = [Place.EITHER] * len(node.outputs)
    return Step(run, as_they_are=[0, *unmoved], gives=gives, may_view=True)


@lower.register
def _assertion(op: CheckAndRaise, node: Apply, context: Context) -> Step:
    def fail() -> None:
        raise op.exc_type(op.msg)

    def run(x: Any, *conditions: Any) -> list[Any]:
        for condition in conditions:
            if isinstance(condition, Array):
                context.device.require(condition, fail)
            elif not condition:
                fail()
        return [x]

    # A shape that passes through stays on the host.
    place = context.places[node.inputs[0]]
    return Step(run, as_they_are=range(len(node.inputs)), gives=[place], may_view=True)


@lower.register
def _blockwise(op: Blockwise, node: Apply, context: Context) -> Step:
    rank, device = op.batch_ndim(node), context.device
    if isinstance(op.core_op, Dot):
        if min(v.ndim for v in node.inputs) < rank + 2:
            raise NotImplementedError("its operands are not matrices")
        # A device's product takes any leading axes.
        product = device.lower(Group(op.core_op, node.inputs, node.outputs, [node]), context).run

        def multiply(*inputs: Any) -> Sequence[Any]:
            _compat.check_broadcast(op, node, inputs)
            return product(*inputs)

        return Step(multiply)
    # The core Op may wrap its operands, as an index is turned from a tensor into a scalar.
    core, operands = _compat.core_node(node)
    places, unmoved = passed_in(node, context)
    inner = Context(device, dict(zip(core.inputs, places, strict=True)), context.compile)
    device.lower(core, inner)  # If that has no kernel, all of the loop is performed.
    program = context.compile(Graph(operands, core.outputs), places)
    dtypes = list(map(dtype_of, node.outputs))

    def element(x: Any, at: tuple[int, ...]) -> Any:
        at = tuple(i if size > 1 else 0 for i, size in zip(at, x.shape, strict=False))
        return subarray(x, *at) if isinstance(x, Array) else x[(*at, ...)]

    def run(*inputs: Any) -> Sequence[Any]:
        _compat.check_broadcast(op, node, inputs)
        batch = np.broadcast_shapes(*(x.shape[:rank] for x in inputs))
        if 0 in batch:  # No element shows the outputs' shapes, and there is nothing to compute.
            outputs: list[list[Any]] = [[None] for _ in dtypes]
            op.perform(node, [x.get() if isinstance(x, Array) else x for x in inputs], outputs)
            return [device.on_device(cell[0]) for cell in outputs]
        results: list[Array] = []
        for at in np.ndindex(*batch):
            values = program(*(element(x, at) for x in inputs))
            results = results or [
                device.arrays.empty(batch + np.shape(value), dtype)
                for value, dtype in zip(values, dtypes, strict=True)
            ]
            for result, value in zip(results, values, strict=True):
                subarray(result, *at).assign(device.on_device(value))
        return results

    return Step(run, as_they_are=unmoved)
