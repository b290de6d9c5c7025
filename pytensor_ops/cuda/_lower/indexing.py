"""The kernels for indexing by integer arrays. program/_steps.py says what each does."""

from typing import Any

import numpy as np

from pytensor_ops.cuda._arrays import DeviceArray, empty
from pytensor_ops.cuda._generated import c_type, mapping
from pytensor_ops.cuda._status import Status
from pytensor_ops.program._arrays import Shape, out_of_bounds, reshape, subarray
from pytensor_ops.program._lower.indexing import by_key

_INT = np.dtype("int64")
# The runs that a pass of the sort merges. The first pass's are single elements, and need no search.
_FIRST_WAYS, _WAYS = 256, 16
_NEW_VALUE = {"set": "y", "add": "total + y", "add once": "old + y"}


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


def scatter(rest: DeviceArray, keys: DeviceArray, y: DeviceArray, how: str) -> None:
    x_type, y_type = c_type(rest.dtype), c_type(y.dtype)
    code = f"""scatter(a0, a1, v0, (const i64*)v1, (const i64*)v2, v3, &a2,
        []({x_type} old, {x_type} total, {y_type} y) {{ return {_NEW_VALUE[how]}; }});"""
    dtypes = (rest.dtype.name, y.dtype.name, "int64")
    kernel = mapping("ScatterByKey", dtypes, ("int64",) * 4, code, ("index",))
    y, order = reshape(y, (keys.size, *rest.shape)), _sorted_positions(keys)
    values = [y.strides[0], keys.pointer, order.pointer, keys.size]
    kernel(y.shape, [rest, subarray(y, 0), by_key(order, rest)], values)
