"""Indexing by slices, integers and integer arrays, and writing through each."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
from pytensor.graph.basic import Apply
from pytensor.tensor import subtensor
from pytensor.tensor.subtensor import unflatten_index_variables

from pytensor_ops import _compat
from pytensor_ops.cuda import _arrays
from pytensor_ops.cuda._arrays import DeviceArray, empty, subarray, transpose, view
from pytensor_ops.cuda._generated import Shape, c_type, mapping
from pytensor_ops.cuda._status import Status
from pytensor_ops.program._steps import Context, Step, dtype_of, lower

_INT = np.dtype("int64")
# The runs that a pass of the sort merges. The first pass's are single elements, and need no search.
_FIRST_WAYS, _WAYS = 256, 16


@lower.register
def _slice(op: subtensor.Subtensor, node: Apply, context: Context) -> Step:
    def run(x: DeviceArray, *indices: Any) -> list[Any]:
        return [subarray(x, *unflatten_index_variables(indices, op.idx_list))]

    return Step(run, from_host=range(1, len(node.inputs)), may_view=True)


@lower.register
def _write_slice(op: subtensor.IncSubtensor, node: Apply, context: Context) -> Step:
    code = "a0 = a1;" if op.set_instead_of_inc else "a0 = a0 + a1;"
    kernel = mapping("WriteSlice", tuple(v.dtype for v in node.inputs[:2]), (), code)

    def run(x: DeviceArray, y: DeviceArray, *indices: Any) -> list[Any]:
        result = _arrays.copy(x)
        part = subarray(result, *unflatten_index_variables(indices, op.idx_list))
        kernel(part.shape, [part, y])
        return [result]

    return Step(run, from_host=range(2, len(node.inputs)))


class _Selection(NamedTuple):
    """x[indices]. With the indices' axes first, its elements are `rest`'s shifted by `keys`."""

    keys: DeviceArray
    rest: DeviceArray
    shape: Shape  # In NumPy's order of axes.
    order: list[int]  # From that order to ours.


def _keys(x: DeviceArray, indices: dict[int, DeviceArray], status: Status) -> DeviceArray:
    try:
        keys = empty(np.broadcast_shapes(*(index.shape for index in indices.values())), _INT)
    except ValueError as error:
        raise IndexError(f"the indexing arrays cannot be broadcast together: {error}") from None

    def explain() -> None:
        for axis, index in indices.items():
            values, size = index.get().ravel(), x.shape[axis]
            if (bad := values[(values < -size) | (values >= size)]).size:
                raise _arrays.out_of_bounds(bad[0], axis, size)

    if keys.size and not all(x.shape[axis] for axis in indices):
        explain()  # There is no element to carry on with.
    lines = ["a0 = 0;"]
    for k in range(1, len(indices) + 1):
        size, stride = f"v{2 * k}", f"v{2 * k + 1}"
        lines += [
            f"{{ const i64 at = (i64)a{k} < 0 ? (i64)a{k} + {size} : (i64)a{k};",
            f"if (at < 0 || at >= {size}) report(v0, v1); else a0 += at * {stride}; }}",
        ]
    dtypes = ("int64", *(index.dtype.name for index in indices.values()))
    kernel = mapping("Keys", dtypes, ("int64",) * (2 + 2 * len(indices)), "\n".join(lines))
    axes = [number for axis in indices for number in (x.shape[axis], x.strides[axis])]
    kernel(keys.shape, [keys, *indices.values()], [*status.expect(explain), *axes])
    return keys


def _select(x: DeviceArray, entries: Sequence[Any], status: Status) -> _Selection:
    indices = {d: entry for d, entry in enumerate(entries) if not isinstance(entry, slice)}
    x = subarray(x, *(slice(None) if d in indices else entry for d, entry in enumerate(entries)))
    keys, others = _keys(x, indices, status), [d for d in range(x.ndim) if d not in indices]
    rest = view(x, [x.shape[d] for d in others], [x.strides[d] for d in others])
    # NumPy leaves the indices' axes where they were, if they were neighbours.
    at = min(indices) if max(indices) - min(indices) < len(indices) else 0
    shape, end = (*rest.shape[:at], *keys.shape, *rest.shape[at:]), at + keys.ndim
    return _Selection(keys, rest, shape, [*range(at, end), *range(at), *range(end, len(shape))])


def _by_key(keys: DeviceArray, rest: DeviceArray) -> DeviceArray:
    return transpose(keys, [*range(keys.ndim), *"x" * rest.ndim])


def _layout(op: Any, node: Apply, first: int) -> tuple[Sequence[Any], list[int]]:
    """The Op's `idx_list`, and the inputs that are the limits of its slices."""
    entries = _compat.index_entries(op)
    arrays = [first + entry for entry in entries if not isinstance(entry, slice)]
    if any(dtype_of(node.inputs[i]).kind not in "iu" for i in arrays) or not arrays:
        raise NotImplementedError("a mask makes the shape depend on values")
    return entries, [i for i in range(first, len(node.inputs)) if i not in arrays]


def _gather(op: Any, node: Apply, context: Context) -> Step:
    entries, limits = _layout(op, node, 1)
    dtypes = (*[node.inputs[0].dtype] * 2, "int64")
    kernel = mapping("GatherByKey", dtypes, (), "a0 = shifted(a1, a2);", ("index",))

    def run(x: DeviceArray, *indices: Any) -> list[Any]:
        keys, rest, shape, order = _select(
            x, unflatten_index_variables(indices, entries), context.status
        )
        result = empty(shape, x.dtype)
        kernel(keys.shape + rest.shape, [transpose(result, order), rest, _by_key(keys, rest)])
        return [result]

    return Step(run, from_host=limits)


def _sorted_positions(keys: DeviceArray) -> DeviceArray:
    code = "merge_runs((const i64*)v0, (const i64*)v1, &a0 - i, v2, v3, v4, i);"
    kernel = mapping("MergeRuns", ("int64",), ("int64",) * 5, code, ("index",))
    order, width = None, 1
    while order is None or width < keys.size:
        merged, ways = empty((keys.size,), _INT), _WAYS if order else _FIRST_WAYS
        values = [keys.pointer, order.pointer if order else 0, keys.size, width, ways]
        kernel(merged.shape, [merged], values)
        order, width = merged, width * ways
    return order


def _scatter(op: Any, node: Apply, context: Context) -> Step:
    entries, limits = _layout(op, node, 2)
    fold = "old + y" if getattr(op, "ignore_duplicates", False) else "total + y"
    x_type, y_type = (c_type(v.dtype) for v in node.inputs[:2])
    code = f"""scatter(a0, a1, v0, (const i64*)v1, (const i64*)v2, v3, &a2,
        []({x_type} old, {x_type} total, {y_type} y) {{
            return {"y" if op.set_instead_of_inc else fold};
        }});"""
    dtypes = (*(v.dtype for v in node.inputs[:2]), "int64")
    kernel = mapping("ScatterByKey", dtypes, ("int64",) * 4, code, ("index",))

    def run(x: DeviceArray, y: DeviceArray, *indices: Any) -> list[Any]:
        result = _arrays.copy(x)
        keys, rest, shape, axes = _select(
            result, unflatten_index_variables(indices, entries), context.status
        )
        y = transpose(_arrays.broadcast_to(y, shape), axes)
        if prod(shape):
            y, order = _arrays.reshape(y, (keys.size, *rest.shape)), _sorted_positions(keys)
            values = [y.strides[0], keys.pointer, order.pointer, keys.size]
            kernel(y.shape, [rest, subarray(y, 0), _by_key(order, rest)], values)
        return [result]

    return Step(run, from_host=limits)


for _writer, _reader in _compat.ADVANCED_READERS.items():
    lower.register(_reader, _gather)
    lower.register(_writer, _scatter)
