"""scan, as a loop on the host over ring buffers on the device."""

from typing import Any

import numpy as np
from pytensor.graph.basic import Apply
from pytensor.scan.op import Scan

from pytensor_ops.program._arrays import Array, concatenate, copy, subarray
from pytensor_ops.program._lower.control import passed_in
from pytensor_ops.program._steps import Context, Place, Step, dtype_of, lower


def _store(buffer: Array, row: int, value: Array) -> None:
    if value.shape != buffer.shape[1:]:
        shapes = f"from {buffer.shape[1:]} to {value.shape}"
        raise ValueError(f"an output of the scan has changed its shape {shapes}")
    subarray(buffer, row % buffer.shape[0]).assign(value)


def _unrolled(buffer: Array, written: int, skipped: int) -> Array:
    """A ring buffer from its oldest row on, without the rows of the steps that never ran."""
    rows = buffer.shape[0]
    if written >= rows:
        oldest = written % rows if rows else 0
        parts = [subarray(buffer, slice(oldest, None)), subarray(buffer, slice(oldest))]
        return concatenate(parts, 0, buffer.dtype) if oldest else buffer
    buffer = subarray(buffer, slice(-skipped or None))
    if written < buffer.shape[0]:
        subarray(buffer, slice(written, None)).assign(buffer.from_host(np.zeros((), buffer.dtype)))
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

    device, empty = context.device, context.device.arrays.empty
    outer, unmoved = passed_in(node, context)
    places = [outer[i] for i in sequences] + [Place.DEVICE] * len(reads)
    places += [Place.EITHER] * len(untraced) + [outer[i] for i in fixed]
    program = context.compile(context.inner_graph(op), places)

    def run(*inputs: Any) -> list[Any]:
        steps, done = int(inputs[0]), 0
        if steps < 0:
            raise IndexError(f"Scan was asked to run for negative number of step {steps}")
        if any(inputs[i].shape[0] < steps for i in sequences):
            shapes = [inputs[i].shape for i in sequences]
            raise ValueError(f"a scan of {steps} steps got sequences of shapes {shapes}")
        buffers = [copy(inputs[i]) for i in recurrent]
        carried, others = [inputs[i] for i in untraced], [inputs[i] for i in fixed]
        while done < steps:
            rows = [
                subarray(x, done) if isinstance(x, Array) else x[done, ...]
                for x in map(inputs.__getitem__, sequences)
            ]
            taps = [subarray(buffers[k], (done + row) % buffers[k].shape[0]) for k, row in reads]
            results = program(*rows, *taps, *carried, *others)
            # A result that is a view of a tap could be written over before it is stored.
            owners = {id(buffer.memory) for buffer in buffers}
            results = [
                copy(x) if isinstance(x, Array) and id(x.memory) in owners else x for x in results
            ]
            for (k, row), value in zip(writes, results, strict=False):
                if k == len(buffers):
                    rows_kept = int(inputs[lengths[k - len(recurrent)]])
                    buffers.append(empty((rows_kept, *np.shape(value)), dtypes[k]))
                if buffers[k].shape[0]:
                    _store(buffers[k], done + row, device.on_device(value))
            carried, done = results[len(writes) : len(writes) + len(untraced)], done + 1
            if info.as_while and device.is_true(results[-1]):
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
