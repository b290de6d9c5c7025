"""Ops that hold other Ops: OpFromGraph and Blockwise; and IfElse."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply
from pytensor.graph.fg import FunctionGraph
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.math import Dot

from pytensor_ops import _compat
from pytensor_ops.cuda import _arrays
from pytensor_ops.cuda._arrays import DeviceArray, assign, empty, subarray
from pytensor_ops.cuda._lower.products import product_step
from pytensor_ops.program._steps import Context, Place, Step, dtype_of, lower


def on_device(value: Any) -> DeviceArray:
    return value if isinstance(value, DeviceArray) else _arrays.send(np.asarray(value))


def passed_in(node: Apply, context: Context) -> tuple[list[Place], list[int]]:
    """Where an inner graph gets each input, and those inputs that are not moved to the device."""
    places = [
        Place.HOST
        if context.places[v] is Place.HOST
        else Place.DEVICE
        if hasattr(v.type, "dtype")
        else Place.EITHER
        for v in node.inputs
    ]
    return places, [i for i, place in enumerate(places) if place is not Place.DEVICE]


@lower.register
def _call(op: OpFromGraph, node: Apply, context: Context) -> Step:
    places, unmoved = passed_in(node, context)
    program = context.compile(context.settings.inner_graph(op), places)
    return Step(program, as_they_are=unmoved, gives=program.gives, may_view=True)


@lower.register
def _choose(op: _compat.IfElse, node: Apply, context: Context) -> Step:
    count = len(node.outputs)
    return Step(
        lambda condition, *branches: branches[:count] if condition else branches[count:],
        from_host=[0],
        as_they_are=range(1, len(node.inputs)),
        gives=[Place.EITHER] * count,
        may_view=True,
    )


@lower.register
def _blockwise(op: Blockwise, node: Apply, context: Context) -> Step:
    rank = op.batch_ndim(node)
    if isinstance(op.core_op, Dot):
        product = product_step(node, [v.ndim - rank for v in node.inputs], context).run

        def multiply(*inputs: Any) -> Sequence[Any]:
            _compat.check_broadcast(op, node, inputs)
            return product(*inputs)

        return Step(multiply)
    # The core Op may wrap its operands, as an index is turned from a tensor into a scalar.
    core, operands = _compat.core_node(node)
    places, unmoved = passed_in(node, context)
    inner = Context(
        context.settings,
        context.status,
        dict(zip(core.inputs, places, strict=True)),
        context.compile,
    )
    lower(core.op, core, inner)  # If that is for the host, all of the loop is.
    program = context.compile(FunctionGraph(operands, core.outputs, clone=False), places)
    dtypes = list(map(dtype_of, node.outputs))

    def element(x: Any, at: tuple[int, ...]) -> Any:
        at = tuple(i if size > 1 else 0 for i, size in zip(at, x.shape, strict=False))
        return subarray(x, *at) if isinstance(x, DeviceArray) else x[(*at, ...)]

    def run(*inputs: Any) -> Sequence[Any]:
        _compat.check_broadcast(op, node, inputs)
        batch = np.broadcast_shapes(*(x.shape[:rank] for x in inputs))
        if 0 in batch:  # No element shows the outputs' shapes, and there is nothing to compute.
            outputs: list[list[Any]] = [[None] for _ in dtypes]
            op.perform(node, [np.asarray(x) for x in inputs], outputs)
            return [_arrays.upload(cell[0]) for cell in outputs]
        results: list[DeviceArray] = []
        for at in np.ndindex(*batch):
            values = program(*(element(x, at) for x in inputs))
            results = results or [
                empty(batch + np.shape(value), dtype)
                for value, dtype in zip(values, dtypes, strict=True)
            ]
            for result, value in zip(results, values, strict=True):
                assign(subarray(result, *at), on_device(value))
        return results

    return Step(run, as_they_are=unmoved)
