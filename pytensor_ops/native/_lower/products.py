"""Matrix products, with any leading axes."""

from functools import cache
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply
from pytensor.tensor.blas import BatchedDot, Dot22
from pytensor.tensor.math import Dot

from pytensor_ops.native._arrays import NativeArray, run_kernel
from pytensor_ops.native._encoding import Kernel
from pytensor_ops.native._lower._base import lower
from pytensor_ops.program._arrays import astype, broadcast_to, transpose
from pytensor_ops.program._graph import Graph
from pytensor_ops.program._steps import Context, Place, Step, dtype_of

_MATMUL = Kernel("matmul", function="dot", may_fail=True)


@lower.register(Dot)
@lower.register(Dot22)
@lower.register(BatchedDot)
def _dot(op: Any, node: Apply, context: Context) -> Step:
    dtype, rank = dtype_of(node.outputs[0]), node.outputs[0].ndim
    context.device.require_kernels([*node.inputs, *node.outputs])
    if any(v.ndim != rank or rank < 2 for v in node.inputs):
        raise NotImplementedError("its operands are not matrices")

    @cache
    def in_a_loop() -> Any:
        """For integers, over the axes (..., row, step, column)."""
        a, b = (pt.tensor(dtype=dtype.name, shape=(None,) * (rank + 1)) for _ in range(2))
        total = (a * b).sum(-2, dtype="int64").astype(dtype.name)
        return context.compile(Graph([a, b], [total]), [Place.DEVICE] * 2)

    def run(a: NativeArray, b: NativeArray) -> list[Any]:
        (*_, rows, depth), columns = a.shape, b.shape[-1]
        if b.shape[-2] != depth or (isinstance(op, BatchedDot) and a.shape[0] != b.shape[0]):
            raise ValueError(f"dot: shapes {a.shape} and {b.shape} are not aligned")
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = astype(a, dtype), astype(b, dtype)
        if dtype.kind != "f":
            a = transpose(a, [*range(rank), "x"])
            b = transpose(b, [*range(rank - 2), "x", rank - 2, rank - 1])
            return in_a_loop()(*(broadcast_to(x, (*batch, rows, depth, columns)) for x in (a, b)))
        result = NativeArray.empty((*batch, rows, columns), dtype)
        run_kernel(_MATMUL, [a, b], [result])
        return [result]

    return Step(run)
