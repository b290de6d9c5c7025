"""Running sums and products, and Argmax."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import Argmax

from pytensor_ops.native._arrays import NativeArray, run_kernel
from pytensor_ops.native._assembler import computed_in
from pytensor_ops.native._encoding import Kernel
from pytensor_ops.native._lower._base import lower
from pytensor_ops.program._arrays import astype, dense, reshape, transpose
from pytensor_ops.program._steps import Context, Step, dtype_of

_ARGMAX = Kernel("argmax")


def _around(x: NativeArray, axes: Sequence[int]) -> Any:
    """As a dense (outer, along, inner), in a type that the kernels take."""
    first = min(axes, default=0)
    others = [d for d in range(x.ndim) if d not in axes]
    parts = others[:first], sorted(axes), others[first:]
    shape = tuple(prod(x.shape[d] for d in part) for part in parts)
    x = transpose(x, [d for part in parts for d in part])
    return reshape(dense(astype(x, np.dtype(computed_in(x.dtype.name)))), shape)


@lower.register
def _accumulate(op: CumOp, node: Apply, context: Context) -> Step:
    context.device.require_kernels(node.outputs)
    kernel, dtype = Kernel(f"cumulative_{op.mode}"), dtype_of(node.outputs[0])

    def run(x: NativeArray) -> list[Any]:
        given = _around(x, range(x.ndim) if op.axis is None else [op.axis % x.ndim])
        run_kernel(kernel, [given], [result := x.empty(given.shape, given.dtype)])
        return [reshape(astype(result, dtype), (x.size,) if op.axis is None else x.shape)]

    return Step(run)


@lower.register
def _argmax(op: Argmax, node: Apply, context: Context) -> Step:
    context.device.require_kernels(node.inputs)
    axes = range(node.inputs[0].ndim) if op.axis is None else op.axis

    def run(x: NativeArray) -> list[Any]:
        if not all(x.shape[d] for d in axes):
            raise ValueError("attempt to get argmax of an empty sequence")
        shape = tuple(size for d, size in enumerate(x.shape) if d not in axes)
        run_kernel(_ARGMAX, [_around(x, axes)], [result := x.empty(shape, np.dtype("int64"))])
        return [result]

    return Step(run)
