"""The kernels for indexing by integer arrays. program/_steps.py says what each does."""

import struct
from math import gcd
from typing import Any

import numpy as np

from pytensor_ops.cuda._arrays import DeviceArray, empty
from pytensor_ops.cuda._generated import GeneratedKernel, mapping
from pytensor_ops.cuda._status import Status
from pytensor_ops.cuda._walks import LARGE
from pytensor_ops.program._arrays import Shape, out_of_bounds, parts, reshape, subarray, view
from pytensor_ops.program._lower.indexing import by_key

_INT = np.dtype("int64")
# As in graph/sort.cuh.
_RUN, _WAYS = 2048, 8
_SORT_RUNS = GeneratedKernel(["sort"], "", "sort_runs", "SortArguments", "long")
# As in graph/index.cuh. Up to _FEW_KEYS, a tree of sums would save less than its launch costs.
_FAN_IN, _FEW_KEYS = 16, 32
_PACK_BYTES, _WARP = 16, 32
# For a kernel whose first values are the sorted keys and their count, and whose a2 is its own key.
_SORTED = "Sorted{(const i64*)v0, v1}, &a2 - (const i64*)v0"


class Keys(DeviceArray):
    """Offsets in bytes, all of them multiples of `step`."""

    __slots__ = ("step",)
    step: int


def find_keys(x: DeviceArray, indices: dict[int, Any], shape: Shape, status: Status) -> Keys:
    room = empty(shape, _INT)
    keys = Keys(room.gpu, room.memory, room.pointer, _INT, room.shape, room.strides)
    keys.step = gcd(*(x.strides[axis] for axis in indices))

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


def _moves_in_packs(keys: Keys, rest: DeviceArray, other: DeviceArray) -> bool:
    """Whether a thread can take 16 bytes of the last axis. That changes the order of no sum."""
    size = rest.dtype.itemsize
    return (
        other.size >= LARGE
        and other.dtype == rest.dtype
        and size >= 4
        and rest.strides[-1:] == other.strides[-1:] == (size,)
        and all(
            gcd(keys.step, x.pointer, x.shape[-1] * size, *x.strides[:-1]) % _PACK_BYTES == 0
            for x in (rest, other)
        )
    )


def _launch(
    name: str, code: str, shape: Shape, arrays: list[Any], values: list[int], packs: bool
) -> None:
    """In `code`, {0}, {1}... are the arrays' elements or packs. The third array has the keys."""
    names = [f"several(a{k})" if packs else f"a{k}" for k in range(len(arrays))]
    if packs:
        width = _PACK_BYTES // arrays[0].dtype.itemsize
        firsts = *[slice(None)] * (len(shape) - 1), slice(None, None, width)
        arrays = [subarray(x, *firsts[len(shape) - x.ndim :]) for x in arrays]
        shape = *shape[:-1], shape[-1] // width
    dtypes = tuple(x.dtype.name for x in arrays)
    code = code.format(*names, sorted=_SORTED)
    mapping(name, dtypes, ("int64",) * len(values), code, ("index",))(shape, arrays, values)


def gather(result: DeviceArray, rest: DeviceArray, keys: Keys) -> None:
    arrays, packs = [result, rest, by_key(keys, rest)], _moves_in_packs(keys, rest, result)
    _launch("GatherByKey", "{0} = shifted({1}, a2);", result.shape, arrays, [], packs)


def _sorted(keys: Keys) -> DeviceArray:
    """The keys in order. Their positions follow them in memory."""
    count, width = keys.size, _RUN
    runs = empty((2, count), _INT)
    threads = max(_WARP, (1 << (min(count, _RUN) - 1).bit_length()) // 2)
    argument = struct.pack("2Qq", keys.pointer, runs.pointer, count)
    _SORT_RUNS.launch_as((-(-count // _RUN), 1, 1), (threads, 1, 1), argument)
    while width < count:
        index = "unsigned" if count * _WAYS < 2**31 else "i64"
        code = f"merge_runs<{index}>((const i64*)v0, &a0 - i, v1, v2, i);"
        kernel = mapping("MergeRuns", ("int64",), ("int64",) * 3, code, ("sort",))
        merged = empty((2, count), _INT)
        kernel((count,), [subarray(merged, 0)], [runs.pointer, count, width])
        runs, width = merged, width * _WAYS
    return subarray(runs, 0)


def _tree_of_sums(
    rest: DeviceArray, keys: DeviceArray, y: DeviceArray, packs: bool
) -> tuple[DeviceArray, int]:
    """The levels that graph/index.cuh describes, one after another, and how many there are."""
    # Where each addition would truncate, as from floats to integers, their order matters.
    if keys.size <= _FEW_KEYS or not np.can_cast(y.dtype, rest.dtype, "same_kind"):
        return view(rest, (1, *rest.shape), (0, *rest.strides)), 0
    counts = [keys.size // _FAN_IN]
    while counts[-1] >= _FAN_IN:
        counts.append(counts[-1] // _FAN_IN)
    tree = empty((sum(counts), *rest.shape), rest.dtype)
    code = "sum_run({0}, {1}, v2, v3, {sorted});"
    below, stride = subarray(y, 0), y.strides[0]
    for level, sums in enumerate(parts(tree, 0, counts), 1):
        starts = by_key(_first_of_each_run(keys, _FAN_IN**level), rest)
        values = [keys.pointer, keys.size, stride, level]
        _launch("SumRuns", code, sums.shape, [sums, below, starts], values, packs)
        below, stride = _first_of_each_run(sums, _FAN_IN), sums.strides[0]
    return tree, len(counts)


def _first_of_each_run(x: DeviceArray, length: int) -> DeviceArray:
    return subarray(x, slice(0, x.shape[0] // length * length, length))


def scatter(rest: DeviceArray, keys: Keys, y: DeviceArray, how: str) -> None:
    y, ordered = reshape(y, (keys.size, *rest.shape)), _sorted(keys)
    arrays, packs = [rest, subarray(y, 0), by_key(ordered, rest)], _moves_in_packs(keys, rest, y)
    values = [ordered.pointer, keys.size, y.strides[0]]
    if how == "add":
        tree, levels = _tree_of_sums(rest, ordered, y, packs)
        arrays, values = [*arrays, subarray(tree, 0)], [*values, tree.strides[0], levels]
        code = "scatter_sum({0}, {1}, v2, {3}, v3, v4, {sorted});"
    else:
        code = f"scatter_last<{int(how == 'add once')}>" + "({0}, {1}, v2, {sorted});"
    _launch("ScatterByKey", code, y.shape, arrays, values, packs)
