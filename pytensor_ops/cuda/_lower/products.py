"""Matrix products, by cuBLAS or by our own kernel."""

import struct
from functools import cache
from math import prod
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply
from pytensor.tensor.blas import BatchedDot, Dot22
from pytensor.tensor.math import Dot

from pytensor_ops.cuda import _cublas, _device
from pytensor_ops.cuda._arrays import DeviceArray, empty, upload
from pytensor_ops.cuda._generated import GeneratedKernel, c_type
from pytensor_ops.cuda._libraries import Choice, Failure, self_check
from pytensor_ops.cuda._lower._base import lower
from pytensor_ops.program._arrays import astype, broadcast_to, reshape, transpose
from pytensor_ops.program._steps import Context, Step, dtype_of

_TILE = 64  # kProductTile


@cache
def _kernel(dtype: np.dtype) -> GeneratedKernel:
    return GeneratedKernel(["product"], "", "product", "ProductArguments", c_type(dtype))


def _own_product(a: DeviceArray, b: DeviceArray, result: DeviceArray) -> None:
    (batches, rows, depth), columns = a.shape, b.shape[2]
    packed = struct.pack("Qqq", result.pointer, batches, depth)
    for x in (a, transpose(b, (0, 2, 1))):
        strides = (stride // x.dtype.itemsize for stride in x.strides)
        packed += struct.pack("Q4q", x.pointer, x.shape[1], *strides)
    _kernel(a.dtype).launch(batches * -(-rows // _TILE) * -(-columns // _TILE), packed)


@cache
def _check_cublas(gpu: _device.Gpu, dtype: np.dtype) -> Failure | None:
    """On a single product and a batch, with each operand transposed once."""

    def results(multiply: Any) -> list[np.ndarray]:
        rng, products = np.random.default_rng(0), [empty((n, 33, 17), dtype) for n in (1, 2)]
        a, b = (upload(rng.standard_normal(s).astype(dtype)) for s in [(1, 33, 40), (1, 17, 40)])
        multiply(a, transpose(b, (0, 2, 1)), products[0])
        a, b = (upload(rng.standard_normal(s).astype(dtype)) for s in [(2, 40, 33), (2, 40, 17)])
        multiply(transpose(a, (0, 2, 1)), b, products[1])
        return [product.get() for product in products]

    return self_check(f"cuBLAS's {dtype} product", results, _cublas.multiply, _own_product)


def matmul(
    a: DeviceArray, b: DeviceArray, dtype: np.dtype, cublas: Choice, tf32: bool
) -> DeviceArray:
    """As NumPy's, for operands that both have two or more axes."""
    (*_, rows, depth), columns = a.shape, b.shape[-1]
    if b.shape[-2] != depth:
        raise ValueError(f"matmul: shapes {a.shape} and {b.shape} are not aligned")
    batch = (
        a.shape[:-2]
        if a.shape[:-2] == b.shape[:-2]
        else np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    )
    a, b = astype(a, dtype), astype(b, dtype)
    result = empty((*batch, rows, columns), dtype)
    if not result.size:
        return result
    if prod(b.shape[:-2]) == 1:  # One tall product is faster than a batch.
        a, b = reshape(a, (1, result.size // columns, depth)), reshape(b, (1, depth, columns))
    else:
        a, b = (
            reshape(broadcast_to(x, (*batch, *x.shape[-2:])), (prod(batch), *x.shape[-2:]))
            for x in (a, b)
        )
    library = _cublas.LIBRARY
    use_cublas = (
        dtype.kind == "f"
        and depth
        and library.is_chosen(cublas)
        and library.passes(cublas, _check_cublas(a.gpu, dtype))
    )
    if use_cublas:
        _cublas.multiply(a, b, result, tf32)
    else:
        _own_product(a, b, result)
    return result


@lower.register(Dot)
@lower.register(Dot22)
@lower.register(BatchedDot)
def _dot(op: Any, node: Apply, context: Context) -> Step:
    dtype, linker = dtype_of(node.outputs[0]), context.device.linker
    context.device.require_kernels([*node.inputs, *node.outputs])
    if min(v.ndim for v in node.inputs) < 2:
        raise NotImplementedError("its operands are not matrices")
    return Step(lambda a, b: [matmul(a, b, dtype, linker.cublas, linker.precision == "tf32")])
