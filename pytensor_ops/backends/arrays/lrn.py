"""Local response normalisation."""

from pytensor_ops.backends.arrays._framework import Array, Axis, Framework, Shape, formula
from pytensor_ops.backends.arrays.windows import windows_along
from pytensor_ops.ops import lrn


@formula(lrn.ChannelWindowSum)
def _window_sum(fw: Framework, op: lrn.ChannelWindowOp, shape: Shape, x: Array) -> Array:
    d = x.ndim - 1 if op.channels_last else 1
    below, above = min(op.below, shape[d] - 1), min(op.above, shape[d] - 1)
    axis = Axis(shape[d], shape[d], below + above + 1, 1, 1, below, above)
    return windows_along(fw, x, axis, d).sum(d + 1)


@formula(lrn.LRN)
def _lrn(fw: Framework, op: lrn.LRNOp, shape: Shape, x: Array) -> Array:
    return x * (op.k + op.gain * _window_sum(fw, op, shape, x * x)) ** -op.beta


@formula(lrn.LRNGrad)
def _lrn_gradient(fw: Framework, op: lrn.LRNOp, shape: Shape, x: Array, dy: Array) -> Array:
    return fw.pullback(lambda x: _lrn(fw, op, shape, x), x)(dy)[0]
