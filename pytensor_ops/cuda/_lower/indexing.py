"""The kernels for indexing by integer arrays. program/_steps.py says what each does."""

from typing import Any

import numpy as np

from pytensor_ops.cuda._arrays import DeviceArray, empty
from pytensor_ops.cuda._generated import mapping
from pytensor_ops.cuda._status import Status
from pytensor_ops.program._arrays import Shape, out_of_bounds, parts, reshape, subarray, view
from pytensor_ops.program._lower.indexing import by_key

_INT = np.dtype("int64")
# The runs that a pass of the sort merges. The first pass's are single elements, and need no search.
_FIRST_WAYS, _WAYS = 256, 16
# As in graph/index.cuh. Up to _FEW_KEYS, a tree of sums would save less than its launch costs.
_FAN_IN, _FEW_KEYS = 16, 32
_SORTED = "Sorted{(const i64*)v0, (const i64*)v1, v2}, &a2 - (const i64*)v1"


def find_keys(x: DeviceArray, indices: dict[int, Any], shape: Shape, status: Status) -> DeviceArray:
    keys = empty(shape, _INT)

    def explain() -> None:
        for axis, index in indices.items():
            values, size = index.get().ravel(), x.shape[axis]
            if (bad := values[(values < -size) | (values >= size)]).size:
                raise out_of_bounds(bad[0], axis, size)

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


def gather(result: DeviceArray, rest: DeviceArray, keys: DeviceArray) -> None:
    dtypes = (result.dtype.name, result.dtype.name, "int64")
    kernel = mapping("GatherByKey", dtypes, (), "a0 = shifted(a1, a2);", ("index",))
    kernel(result.shape, [result, rest, by_key(keys, rest)])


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


def _tree_of_sums(
    rest: DeviceArray, keys: DeviceArray, order: DeviceArray, y: DeviceArray
) -> tuple[DeviceArray, int]:
    """The levels that graph/index.cuh describes, one after another, and how many there are."""
    # Where each addition would truncate, as from floats to integers, their order matters.
    if keys.size <= _FEW_KEYS or not np.can_cast(y.dtype, rest.dtype, "same_kind"):
        return view(rest, (1, *rest.shape), (0, *rest.strides)), 0
    counts = [keys.size // _FAN_IN]
    while counts[-1] >= _FAN_IN:
        counts.append(counts[-1] // _FAN_IN)
    tree = empty((sum(counts), *rest.shape), rest.dtype)
    code = "sum_run(a0, a1, v0, (const i64*)v1, &a2, v2);"
    below, stride = subarray(y, 0), y.strides[0]
    for level, sums in enumerate(parts(tree, 0, counts), 1):
        dtypes = (rest.dtype.name, below.dtype.name, "int64")
        kernel = mapping("SumRuns", dtypes, ("int64",) * 3, code, ("index",))
        starts = by_key(_first_of_each_run(order, _FAN_IN**level), rest)
        kernel(sums.shape, [sums, below, starts], [stride, keys.pointer, level])
        below, stride = _first_of_each_run(sums, _FAN_IN), sums.strides[0]
    return tree, len(counts)


def _first_of_each_run(x: DeviceArray, length: int) -> DeviceArray:
    return subarray(x, slice(0, x.shape[0] // length * length, length))


def scatter(rest: DeviceArray, keys: DeviceArray, y: DeviceArray, how: str) -> None:
    y, order = reshape(y, (keys.size, *rest.shape)), _sorted_positions(keys)
    arrays = [rest, subarray(y, 0), by_key(order, rest)]
    values = [keys.pointer, order.pointer, keys.size, y.strides[0]]
    if how == "add":
        tree, levels = _tree_of_sums(rest, keys, order, y)
        arrays, values = [*arrays, subarray(tree, 0)], [*values, tree.strides[0], levels]
        code = f"scatter_sum(a0, a1, v3, a3, v4, v5, {_SORTED});"
    else:
        code = f"scatter_last<{int(how == 'add once')}>(a0, a1, v3, {_SORTED});"
    dtypes = tuple(array.dtype.name for array in arrays)
    kernel = mapping("ScatterByKey", dtypes, ("int64",) * len(values), code, ("index",))
    kernel(y.shape, arrays, values)
