"""Arrays whose elements follow from their positions."""

from math import ceil
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply
from pytensor.tensor import basic

from pytensor_ops.cuda._arrays import empty
from pytensor_ops.cuda._generated import mapping
from pytensor_ops.cuda._lower._base import lower
from pytensor_ops.program._steps import Context, Step, dtype_of, integers


@lower.register
def _arange(op: basic.ARange, node: Apply, context: Context) -> Step:
    exact = all(dtype_of(v).kind != "f" for v in node.inputs)
    values = ("int64" if exact else "float64",) * 2
    kernel = mapping("ARange", (op.dtype,), values, "a0 = v0 + i * v1;", access="w")

    def run(*limits: Any) -> list[Any]:
        start, stop, step = (limit.item() for limit in limits)
        count = -((start - stop) // step) if exact else ceil((stop - start) / step)
        result = empty((max(count, 0),), np.dtype(op.dtype))
        kernel(result.shape, [result], [start, step])
        return [result]

    return Step(run, from_host=range(3))


@lower.register
def _eye(op: basic.Eye, node: Apply, context: Context) -> Step:
    kernel = mapping("Eye", (op.dtype,), ("int64",) * 2, "a0 = i % v0 - i / v0 == v1;")

    def run(*sizes: Any) -> list[Any]:
        rows, columns, diagonal = integers(sizes)
        result = empty((rows, columns), np.dtype(op.dtype))
        kernel(result.shape, [result], [columns, diagonal])
        return [result]

    return Step(run, from_host=range(3))
