"""Ops that only make, view or rearrange arrays."""

from typing import Any

import numpy as np
from pytensor.compile.ops import DeepCopyOp, TypeCastingOp
from pytensor.graph.basic import Apply
from pytensor.tensor import basic
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape, SpecifyShape

from pytensor_ops import _compat
from pytensor_ops.program import _arrays
from pytensor_ops.program._arrays import Array, concatenate
from pytensor_ops.program._steps import Context, Step, dtype_of, integers, lower


def _after_first(node: Apply) -> range:
    return range(1, len(node.inputs))


def _outline(x: Any) -> np.ndarray:
    """An array of this shape in no memory, on which an Op's own checks can run."""
    return np.broadcast_to(False, x.shape)


# No step writes to its inputs, and what leaves a function is copied if it is shared.
@lower.register(DeepCopyOp)
@lower.register(TypeCastingOp)
@lower.register(basic.ScalarFromTensor)
@lower.register(basic.TensorFromScalar)
def _same(op: Any, node: Apply, context: Context) -> Step:
    if not hasattr(node.inputs[0].type, "dtype"):
        raise NotImplementedError
    return Step(lambda x: [x], may_view=True)


@lower.register
def _shuffle(op: DimShuffle, node: Apply, context: Context) -> Step:
    def run(x: Array) -> list[Any]:
        if any(x.shape[d] != 1 for d in op.drop):
            raise ValueError(f"cannot drop the axes {op.drop} of an array of shape {x.shape}")
        return [_arrays.transpose(x, op.new_order)]

    return Step(run, may_view=True)


@lower.register
def _reshape(op: Reshape, node: Apply, context: Context) -> Step:
    def run(x: Array, shape: np.ndarray) -> list[Any]:
        if len(shape) != op.ndim:
            raise ValueError(f"Reshape needs {op.ndim} sizes, got {shape}")
        return [_arrays.reshape(x, tuple(shape.tolist()))]

    return Step(run, from_host=[1], may_view=True)


@lower.register(JoinDims)
@lower.register(SpecifyShape)
@lower.register(SplitDims)
def _by_outline(op: Any, node: Apply, context: Context) -> Step:
    def run(x: Array, *sizes: Any) -> list[Any]:
        result: list[Any] = [None]
        op.perform(node, [_outline(x), *sizes], [result])
        return [x if result[0].shape == x.shape else _arrays.reshape(x, result[0].shape)]

    return Step(run, from_host=_after_first(node), may_view=True)


@lower.register
def _broadcast(op: basic.Alloc, node: Apply, context: Context) -> Step:
    def run(x: Array, *sizes: Any) -> list[Any]:
        shape = integers(sizes)
        _compat.check_broadcast(op, node, x, shape)
        return [_arrays.broadcast_to(x, shape)]

    return Step(run, from_host=_after_first(node), may_view=True)


@lower.register
def _empty(op: basic.AllocEmpty, node: Apply, context: Context) -> Step:
    dtype, empty = np.dtype(op.dtype), context.device.arrays.empty
    return Step(lambda *sizes: [empty(integers(sizes), dtype)], from_host=range(len(node.inputs)))


@lower.register
def _diagonal(op: basic.ExtractDiag, node: Apply, context: Context) -> Step:
    def run(x: Array) -> list[Any]:
        shape = _outline(x).diagonal(op.offset, op.axis1, op.axis2).shape
        down, right = x.strides[op.axis1], x.strides[op.axis2]
        rest = [s for d, s in enumerate(x.strides) if d not in (op.axis1, op.axis2)]
        offset = op.offset * (right if op.offset > 0 else -down)
        return [_arrays.view(x, shape, [*rest, down + right], offset if shape[-1] else 0)]

    return Step(run, may_view=True)


@lower.register
def _join(op: basic.Join, node: Apply, context: Context) -> Step:
    dtype = dtype_of(node.outputs[0])
    if converted := [v for v in node.inputs if v.ndim and dtype_of(v) != dtype]:
        context.device.require_kernels([*converted, *node.outputs])
    if (fixed := _compat.fixed_axis(op)) is not None:
        return Step(lambda *arrays: [concatenate(arrays, fixed, dtype)])
    return Step(lambda axis, *arrays: [concatenate(arrays, int(axis), dtype)], from_host=[0])


@lower.register
def _vector(op: basic.MakeVector, node: Apply, context: Context) -> Step:
    dtype = np.dtype(op.dtype)
    return Step(lambda *xs: [concatenate([_arrays.transpose(x, "x") for x in xs], 0, dtype)])


@lower.register
def _split(op: basic.Split, node: Apply, context: Context) -> Step:
    def run(x: Array, *rest: Any) -> list[Any]:
        op.perform(node, [_outline(x), *rest], [[None] for _ in node.outputs])
        axis = int(rest[0]) if (fixed := _compat.fixed_axis(op)) is None else fixed
        return _arrays.parts(x, axis % x.ndim, rest[-1].tolist())

    return Step(run, from_host=_after_first(node), may_view=True)
