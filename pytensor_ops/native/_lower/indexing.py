"""The kernels for indexing by integer arrays. program/_steps.py says what each does."""

from functools import lru_cache
from typing import Any

import numpy as np

from pytensor_ops._native.options import pack
from pytensor_ops.native._arrays import NativeArray, run_kernel
from pytensor_ops.native._encoding import Kernel
from pytensor_ops.program._arrays import Shape, astype, broadcast_to, dense, transpose
from pytensor_ops.program._lower.indexing import by_key

_INT = np.dtype("int64")
_GATHER, _SET, _ADD = map(Kernel, ["gather", "scatter_set", "scatter_add"])


@lru_cache(1024)
def _key_finder(axis: int, size: int, stride: int) -> Kernel:
    options = pack({"axis": axis, "size": size, "stride": stride})
    return Kernel("find_keys", options, function="indexing", may_fail=True)


def find_keys(x: Any, indices: dict[int, Any], shape: Shape) -> Any:
    total = None
    for axis, index in indices.items():
        given, keys = dense(broadcast_to(astype(index, _INT), shape)), x.empty(shape, _INT)
        run_kernel(_key_finder(axis, x.shape[axis], x.strides[axis]), [given], [keys], [(0, 0)])
        if total is not None:
            keys.add(total)
        total = keys
    return total


def _aligned(plain: Any, rest: Any, keys: Any) -> list[Any]:
    """With one rank, and with the axes in the order in which `plain` has them in memory."""
    rest_axes = [*"x" * keys.ndim, *range(rest.ndim)]
    arrays = plain, transpose(rest, rest_axes), by_key(keys, rest)
    # The keys' own axes keep their order, which decides the last of several writes.
    order = sorted(range(plain.ndim), key=lambda d: -abs(plain.strides[d]))
    of_keys = iter(range(keys.ndim))
    order = [next(of_keys) if d < keys.ndim else d for d in order]
    return [transpose(x, order) for x in arrays]


def gather(result: NativeArray, rest: NativeArray, keys: NativeArray) -> None:
    result, rest, keys = _aligned(result, rest, keys)
    run_kernel(_GATHER, [rest, keys], [result])


def scatter(rest: NativeArray, keys: NativeArray, y: NativeArray, how: str) -> None:
    if how == "add once":
        gather(old := y.empty(y.shape, rest.dtype), rest, keys)
        old.add(y)
        y = old
    y, rest, keys = _aligned(astype(y, rest.dtype), rest, keys)
    run_kernel(_ADD if how == "add" else _SET, [y, keys], [rest])
