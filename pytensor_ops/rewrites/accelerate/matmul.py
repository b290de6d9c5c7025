"""Runs the matrix products between our Ops on our threads.

BLAS has threads of its own, which spin for a while after each product and so take cores from ours.
That made a small network's step half as long again. But where our threads would stay asleep, or
where a factorisation wakes BLAS's anyway, the products are better left alone.
"""

from math import prod

import pytensor.tensor as pt
from pytensor.graph.basic import Apply
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import copy_stack_trace
from pytensor.tensor import TensorVariable, blas
from pytensor.tensor.math import Dot

from pytensor_ops import _compat
from pytensor_ops.ops._base import NativeOp
from pytensor_ops.ops.convolve import Convolve
from pytensor_ops.ops.matmul import product
from pytensor_ops.rewrites._inner import all_nodes, core_op

_PLAIN = Dot, blas.BatchedDot, blas.Dot22
_SCALED = blas.Dot22Scalar, blas.Gemm, blas.Gemv, _compat.Ger
# An Op whose arrays are smaller than this, in elements, wakes no thread, ours or BLAS's.
_LEAST_THREADED = 1 << 10


def _may_be_large(node: Apply) -> bool:
    shapes = [variable.type.shape for variable in (*node.inputs, *node.outputs)]
    return any(None in shape or prod(shape) >= _LEAST_THREADED for shape in shapes)


def _may_use_threads(node: Apply) -> bool:
    op = core_op(node)
    if not isinstance(op, NativeOp) or op.device != "cpu":
        return False
    # A user who wrote `convolve1d` did not ask for our products, and most signals are short.
    if isinstance(op, Convolve):
        return "summed" in op.roles and op.rank > 1
    return _may_be_large(node)


def is_wanted(fgraph: FunctionGraph) -> bool:
    """Decided once for a whole function, so that the products in its inner graphs go along."""
    nodes = list(all_nodes(fgraph))
    factorises = any(
        type(core_op(node)).__module__.startswith("pytensor.tensor.linalg") for node in nodes
    )
    return not factorises and any(map(_may_use_threads, nodes))


def suits(node: Apply) -> bool:
    dtypes = {getattr(variable.type, "dtype", None) for variable in (*node.inputs, *node.outputs)}
    is_product = isinstance(core_op(node), _PLAIN) or isinstance(node.op, _SCALED)
    return is_product and dtypes in ({"float32"}, {"float64"}) and _may_be_large(node)


def _scaled_sum(old: TensorVariable, keep: TensorVariable, new: TensorVariable) -> TensorVariable:
    """As in BLAS, `old` is not read where `keep` is 0, since it may be uninitialised."""
    if isinstance(keep, pt.TensorConstant):
        return new if keep.data == 0 else keep * old + new
    return pt.switch(pt.eq(keep, 0), 0, keep * old) + new


def _replacement(node: Apply) -> TensorVariable:
    op = core_op(node)
    if isinstance(op, blas.Dot22Scalar):
        return node.inputs[2] * product(*node.inputs[:2])
    if isinstance(op, blas.Gemm):
        old, scale, a, b, keep = node.inputs
        return _scaled_sum(old, keep, scale * product(a, b))
    if isinstance(op, blas.Gemv):
        old, scale, a, x, keep = node.inputs
        return _scaled_sum(old, keep, scale * product(a, x[:, None]).squeeze(1))
    if isinstance(op, _compat.Ger):
        old, scale, x, y = node.inputs
        return old + scale * x[:, None] * y
    return product(*node.inputs)


def change(fgraph: FunctionGraph, linker: str) -> None:
    for node in filter(suits, fgraph.toposort()):
        [old] = node.outputs
        fgraph.replace(old, copy_stack_trace(old, _replacement(node)), reason="po_matmul")
