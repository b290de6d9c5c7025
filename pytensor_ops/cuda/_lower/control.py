"""Ops that hold other Ops: OpFromGraph, Blockwise and scan; and IfElse."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply
from pytensor.graph.fg import FunctionGraph
from pytensor.scan.op import Scan
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.math import Dot

from pytensor_ops.cuda import _arrays
from pytensor_ops.cuda._arrays import DeviceArray, assign, empty, subarray
from pytensor_ops.cuda._lower._base import Context, Place, Step, dtype_of, lower
from pytensor_ops.cuda._lower.products import product_step
from pytensor_ops.cuda._lower.shapes import concatenate

try:
    from pytensor.conditional.op import IfElse
except ImportError:  # PyTensor 3.0
    from pytensor.ifelse import IfElse


def _on_device(value: Any) -> DeviceArray:
    return value if isinstance(value, DeviceArray) else _arrays.send(np.asarray(value))


def _passed_in(node: Apply, context: Context) -> tuple[list[Place], list[int]]:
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
    places, unmoved = _passed_in(node, context)
    program = context.compile(context.settings.inner_graph(op), places)
    return Step(program, as_they_are=unmoved, gives=program.gives, may_view=True)


@lower.register
def _choose(op: IfElse, node: Apply, context: Context) -> Step:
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
            op._check_runtime_broadcast(node, inputs)
            return product(*inputs)

        return Step(multiply)
    core = op._create_dummy_core_node(node.inputs)
    places, unmoved = _passed_in(node, context)
    inner = Context(
        context.settings,
        context.status,
        dict(zip(core.inputs, places, strict=True)),
        context.compile,
    )
    lower(core.op, core, inner)  # If that is for the host, all of the loop is.
    program = context.compile(FunctionGraph(core.inputs, core.outputs, clone=False), places)
    dtypes = list(map(dtype_of, node.outputs))

    def element(x: Any, at: tuple[int, ...]) -> Any:
        at = tuple(i if size > 1 else 0 for i, size in zip(at, x.shape, strict=False))
        return subarray(x, *at) if isinstance(x, DeviceArray) else x[(*at, ...)]

    def run(*inputs: Any) -> Sequence[Any]:
        op._check_runtime_broadcast(node, inputs)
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
                assign(subarray(result, *at), _on_device(value))
        return results

    return Step(run, as_they_are=unmoved)


def _store(buffer: DeviceArray, row: int, value: Any) -> None:
    if np.shape(value) != buffer.shape[1:]:
        shapes = f"from {buffer.shape[1:]} to {np.shape(value)}"
        raise ValueError(f"an output of the scan has changed its shape {shapes}")
    assign(subarray(buffer, row % buffer.shape[0]), _on_device(value))


def _unrolled(buffer: DeviceArray, written: int, skipped: int) -> DeviceArray:
    """A ring buffer from its oldest row on, without the rows of the steps that never ran."""
    rows = buffer.shape[0]
    if written >= rows:
        oldest = written % rows if rows else 0
        parts = [subarray(buffer, slice(oldest, None)), subarray(buffer, slice(oldest))]
        return concatenate(parts, 0, buffer.dtype) if oldest else buffer
    buffer = subarray(buffer, slice(-skipped or None))
    if written < buffer.shape[0]:
        assign(subarray(buffer, slice(written, None)), _on_device(np.zeros((), buffer.dtype)))
    return buffer


@lower.register
def _scan(op: Scan, node: Apply, context: Context) -> Step:
    """The host runs the loop, and queues each step's kernels. Only `until` makes it wait."""
    info, numbers = op.info, list(range(len(node.inputs)))
    sequences, untraced = op.outer_seqs(numbers), op.outer_untraced_sit_sot(numbers)
    lengths, fixed = op.outer_nitsot(numbers), op.outer_non_seqs(numbers)
    recurrent = [*op.outer_mitmot(numbers), *op.outer_mitsot(numbers), *op.outer_sitsot(numbers)]
    # Rows are counted from a buffer's oldest tap.
    firsts = [-min(0, *taps) for taps in info.tap_array] + [0] * info.n_nit_sot
    written = [*info.mit_mot_out_slices, *[(0,)] * (len(firsts) - info.n_mit_mot)]
    reads = [(k, firsts[k] + tap) for k, taps in enumerate(info.tap_array) for tap in taps]
    writes = [(k, firsts[k] + tap) for k, taps in enumerate(written) for tap in taps]
    dtypes = [dtype_of(output) for output in node.outputs[: len(firsts)]]

    outer, unmoved = _passed_in(node, context)
    places = [outer[i] for i in sequences] + [Place.DEVICE] * len(reads)
    places += [Place.EITHER] * len(untraced) + [outer[i] for i in fixed]
    program = context.compile(context.settings.inner_graph(op), places)

    def run(*inputs: Any) -> list[Any]:
        steps, done = int(inputs[0]), 0
        if steps < 0:
            raise IndexError(f"Scan was asked to run for negative number of step {steps}")
        if any(inputs[i].shape[0] < steps for i in sequences):
            shapes = [inputs[i].shape for i in sequences]
            raise ValueError(f"a scan of {steps} steps got sequences of shapes {shapes}")
        buffers = [_arrays.copy(inputs[i]) for i in recurrent]
        carried, others = [inputs[i] for i in untraced], [inputs[i] for i in fixed]
        while done < steps:
            rows = [
                subarray(x, done) if isinstance(x, DeviceArray) else x[done, ...]
                for x in map(inputs.__getitem__, sequences)
            ]
            taps = [subarray(buffers[k], (done + row) % buffers[k].shape[0]) for k, row in reads]
            results = program(*rows, *taps, *carried, *others)
            # A result that is a view of a tap could be written over before it is stored.
            owners = {id(buffer.memory) for buffer in buffers}
            results = [
                _arrays.copy(x) if isinstance(x, DeviceArray) and id(x.memory) in owners else x
                for x in results
            ]
            for (k, row), value in zip(writes, results, strict=False):
                if k == len(buffers):
                    rows_kept = int(inputs[lengths[k - len(recurrent)]])
                    buffers.append(empty((rows_kept, *np.shape(value)), dtypes[k]))
                if buffers[k].shape[0]:
                    _store(buffers[k], done + row, value)
            carried, done = results[len(writes) : len(writes) + len(untraced)], done + 1
            if info.as_while:
                context.status.settle()
                if np.asarray(results[-1]):
                    break
        if not done:
            unseen = node.outputs[len(recurrent) : len(firsts)]
            return [*buffers, *(empty((0,) * v.ndim, dtype_of(v)) for v in unseen), *carried]
        for k in range(info.n_mit_mot, len(buffers)):
            buffers[k] = _unrolled(buffers[k], firsts[k] + done, steps - done)
        return [*buffers, *carried]

    return Step(
        run,
        from_host=[0, *lengths],
        as_they_are=[i for i in unmoved if i in (*sequences, *fixed)],
        gives=[Place.DEVICE] * len(firsts) + [Place.EITHER] * len(untraced),
        may_view=bool(untraced),
    )
