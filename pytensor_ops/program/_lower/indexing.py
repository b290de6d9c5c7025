"""Indexing by slices, integers and integer arrays, and writing through each."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
from pytensor.graph.basic import Apply
from pytensor.tensor import subtensor
from pytensor.tensor.subtensor import unflatten_index_variables

from pytensor_ops import _compat
from pytensor_ops.program._arrays import Array, Shape, broadcast_to, copy, subarray, transpose, view
from pytensor_ops.program._steps import Context, Step, dtype_of, lower


@lower.register
def _slice(op: subtensor.Subtensor, node: Apply, context: Context) -> Step:
    def run(x: Array, *indices: Any) -> list[Any]:
        return [subarray(x, *unflatten_index_variables(indices, op.idx_list))]

    return Step(run, from_host=range(1, len(node.inputs)), may_view=True)


@lower.register
def _write_slice(op: subtensor.IncSubtensor, node: Apply, context: Context) -> Step:
    context.device.require_kernels(node.inputs[:2])

    def run(x: Array, y: Array, *indices: Any) -> list[Any]:
        result = copy(x)
        part = subarray(result, *unflatten_index_variables(indices, op.idx_list))
        (part.assign if op.set_instead_of_inc else part.add)(y)
        return [result]

    return Step(run, from_host=range(2, len(node.inputs)))


class _Selection(NamedTuple):
    """x[indices]. With the indices' axes first, its elements are `rest`'s shifted by `keys`."""

    keys: Array  # In bytes.
    rest: Array
    shape: Shape  # In NumPy's order of axes.
    order: list[int]  # From that order to ours.


def _select(x: Array, entries: Sequence[Any], device: Any) -> _Selection:
    indices = {d: entry for d, entry in enumerate(entries) if not isinstance(entry, slice)}
    x = subarray(x, *(slice(None) if d in indices else entry for d, entry in enumerate(entries)))
    try:
        together = np.broadcast_shapes(*(index.shape for index in indices.values()))
    except ValueError as error:
        raise IndexError(f"the indexing arrays cannot be broadcast together: {error}") from None
    keys, others = device.keys(x, indices, together), [d for d in range(x.ndim) if d not in indices]
    rest = view(x, [x.shape[d] for d in others], [x.strides[d] for d in others])
    # NumPy leaves the indices' axes where they were, if they were neighbours.
    at = min(indices) if max(indices) - min(indices) < len(indices) else 0
    shape, end = (*rest.shape[:at], *keys.shape, *rest.shape[at:]), at + keys.ndim
    return _Selection(keys, rest, shape, [*range(at, end), *range(at), *range(end, len(shape))])


def by_key(keys: Array, rest: Array) -> Any:
    """`keys`, with axes that broadcast along those of `rest`."""
    return transpose(keys, [*range(keys.ndim), *"x" * rest.ndim])


def _layout(op: Any, node: Apply, first: int) -> tuple[Sequence[Any], list[int]]:
    """The Op's `idx_list`, and the inputs that are the limits of its slices."""
    entries = _compat.index_entries(op)
    arrays = [first + entry for entry in entries if not isinstance(entry, slice)]
    if any(dtype_of(node.inputs[i]).kind not in "iu" for i in arrays) or not arrays:
        raise NotImplementedError("a mask makes the shape depend on values")
    return entries, [i for i in range(first, len(node.inputs)) if i not in arrays]


def _gather(op: Any, node: Apply, context: Context) -> Step:
    (entries, limits), device = _layout(op, node, 1), context.device
    device.require_kernels(node.outputs)

    def run(x: Array, *indices: Any) -> list[Any]:
        keys, rest, shape, order = _select(x, unflatten_index_variables(indices, entries), device)
        result = x.empty(shape, x.dtype)
        device.gather(transpose(result, order), rest, keys)
        return [result]

    return Step(run, from_host=limits)


def _scatter(op: Any, node: Apply, context: Context) -> Step:
    (entries, limits), device = _layout(op, node, 2), context.device
    device.require_kernels(node.inputs[:2])
    adding = "add once" if getattr(op, "ignore_duplicates", False) else "add"
    how = "set" if op.set_instead_of_inc else adding

    def run(x: Array, y: Array, *indices: Any) -> list[Any]:
        result, entries_now = copy(x), unflatten_index_variables(indices, entries)
        keys, rest, shape, order = _select(result, entries_now, device)
        y = transpose(broadcast_to(y, shape), order)
        if prod(shape):
            device.scatter(rest, keys, y, how)
        return [result]

    return Step(run, from_host=limits)


for _writer, _reader in _compat.ADVANCED_READERS.items():
    lower.register(_reader, _gather)
    lower.register(_writer, _scatter)
