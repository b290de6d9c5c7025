"""Convolution, pooling and columns. Each formula moves the channels to axis 1 first."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pytensor_ops.backends.arrays._framework import Array, Axis, Framework, Shape, Slide, formula
from pytensor_ops.ops import conv, im2col, pool
from pytensor_ops.ops._window import WindowOp


def _first(fw: Framework, op: Any, x: Array) -> Array:
    return fw.xp.moveaxis(x, -1, 1) if op.channels_last else x


def _back(fw: Framework, op: Any, x: Array) -> Array:
    return fw.xp.moveaxis(x, 1, -1) if op.channels_last else x


def _channels_first(op: WindowOp, shape: Sequence[int]) -> Shape:
    batch, channels, sizes = op.split_shape(shape)
    return batch, channels, *sizes


def _slide(op: WindowOp, x: Sequence[int], y: Sequence[int], kernel: Sequence[int]) -> Slide:
    """From the shapes of x and y, with channels first."""
    axes = []
    for d, (size, out, taps) in enumerate(zip(x[2:], y[2:], kernel, strict=True)):
        before, after = op.padding_at(d, size, out, taps)
        axes.append(Axis(size, out, taps, op.stride[d], op.dilation[d], before, after))
    return axes


def _weights(fw: Framework, op: conv.ConvOp, w: Array, back: bool = False) -> Array:
    """To (out, in, *kernel) for a cross-correlation, or back."""
    if op.channels_last and not back:
        w = fw.xp.moveaxis(w, (-1, -2), (0, 1))
    w = fw.xp.flip(w, tuple(range(2, w.ndim))) if op.flip else w
    return fw.xp.moveaxis(w, (0, 1), (-1, -2)) if op.channels_last and back else w


def _finish(fw: Framework, op: conv.ConvOp, y: Array, bias: Sequence[Array]) -> Array:
    y = y + bias[0].reshape(-1, *[1] * op.rank) if bias else y
    if op.activation:
        y = fw.xp.clip(y, 0, 6 if op.activation == "relu6" else None)
    return _back(fw, op, y)


@formula(conv.Conv)
def _conv(fw: Framework, op: conv.Conv, shape: Shape, x: Array, w: Array, *bias: Array) -> Array:
    x, w, shape = _first(fw, op, x), _weights(fw, op, w), _channels_first(op, shape)
    slide = _slide(op, x.shape, shape, w.shape[2:])
    y = fw.conv(x, w, slide, op.groups) if x.shape[1] else fw.zeros(shape, x)
    return _finish(fw, op, y, bias)


@formula(conv.ConvGradInput, conv.ConvTranspose)
def _conv_back(fw: Framework, op: Any, shape: Shape, dy: Array, w: Array, *bias: Array) -> Array:
    dy, w, shape = _first(fw, op, dy), _weights(fw, op, w), _channels_first(op, shape)
    x, slide = fw.zeros(shape, dy), _slide(op, shape, dy.shape, w.shape[2:])
    dx = fw.conv_gradient(x, w, dy, slide, op.groups, 0) if dy.shape[1] else x
    return _finish(fw, op, dx, bias)


@formula(conv.ConvGradWeight)
def _conv_weight(fw: Framework, op: conv.ConvOp, shape: Shape, x: Array, dy: Array) -> Array:
    x, dy = _first(fw, op, x), _first(fw, op, dy)
    out, channels, kernel = op.split_weight_shape(shape)
    w, slide = fw.zeros((out, channels, *kernel), x), _slide(op, x.shape, dy.shape, kernel)
    dw = fw.conv_gradient(x, w, dy, slide, op.groups, 1) if len(x) else w
    return _weights(fw, op, dw, back=True)


@formula(conv.ChannelSum)
def _channel_sum(fw: Framework, op: conv.ChannelSum, shape: Shape, dy: Array) -> Array:
    return _first(fw, op, dy).sum((0, *range(2, dy.ndim)))


def _inputs_of(axis: Axis) -> tuple[np.ndarray, np.ndarray]:
    """Two (out, kernel) tables: each tap's input, or the nearest real tap's; and if it is real."""
    at = np.arange(axis.out)[:, None] * axis.stride - axis.before
    at = at + np.arange(axis.kernel) * axis.dilation
    real = (at >= 0) & (at < axis.size)
    least = np.where(real, at, axis.size - 1).min(1, keepdims=True)
    return np.clip(at, least, np.maximum(np.where(real, at, 0).max(1, keepdims=True), least)), real


def windows_along(fw: Framework, x: Array, axis: Axis, d: int) -> Array:
    """x with axis d split into (out, kernel), and zeros for the padding."""
    at, real = _inputs_of(axis)
    taken = fw.take(x, at, d)
    if real.all():
        return taken
    return fw.xp.where(fw.array(real.reshape(*real.shape, *[1] * (x.ndim - d - 1)), x), taken, 0)


def _windows(fw: Framework, x: Array, slide: Slide) -> Array:
    """(batch, channels, *kernel, *out)"""
    for d, axis in enumerate(slide):
        x = fw.xp.moveaxis(windows_along(fw, x, axis, 2 + 2 * d), 3 + 2 * d, 2 + d)
    return x


def _column_slide(op: im2col.ColumnOp, x: Shape) -> Slide:
    out = [op.output_size(d, size, op.kernel_size[d]) for d, size in enumerate(x[2:])]
    return _slide(op, x, [0, 0, *out], op.kernel_size)


@formula(im2col.Im2Col)
def _im2col(fw: Framework, op: im2col.ColumnOp, shape: Shape, x: Array) -> Array:
    return _windows(fw, x, _column_slide(op, x.shape)).reshape(shape)


@formula(im2col.Col2Im)
def _col2im(fw: Framework, op: im2col.ColumnOp, shape: Shape, cols: Array) -> Array:
    return fw.transposed(lambda x: _im2col(fw, op, cols.shape, x), shape, cols)


def _pool_slide(op: pool.PoolOp, x: Sequence[int], y: Sequence[int]) -> Slide:
    return _slide(op, _channels_first(op, x), _channels_first(op, y), op.kernel_size)


def _starts(fw: Framework, slide: Slide, d: int, like: Array) -> Array:
    """Where each window starts on one axis, to broadcast against the output."""
    starts = np.arange(slide[d].out) * slide[d].stride - slide[d].before
    return fw.array(starts.reshape(-1, *[1] * (len(slide) - d - 1)), like)


@formula(pool.MaxPool, pool.TiedMaxPool)
def _max_pool(fw: Framework, op: pool.PoolOp, shape: Shape, x: Array) -> Sequence[Array]:
    # One axis at a time from the last, which keeps the first of tied maxima in row-major order.
    slide, y = _pool_slide(op, x.shape, shape), _first(fw, op, x)
    y = fw.cast(y, fw.dtype("uint8")) if y.dtype == fw.dtype("bool") else y
    offsets = fw.array(np.arange(math.prod(y.shape[2:])).reshape(y.shape[2:]), y)
    offsets = fw.xp.broadcast_to(offsets, y.shape)
    for d in reversed(range(2, y.ndim)):
        y, offsets = (fw.take(v, _inputs_of(slide[d - 2])[0], d) for v in (y, offsets))
        winner = y.argmax(d + 1, keepdims=True)
        y, offsets = (fw.take_along(v, winner, d + 1).squeeze(d + 1) for v in (y, offsets))
    if (form := getattr(op, "positions", None)) == "taps":
        rest, offsets, pitch = offsets, 0, 1
        for d, axis in reversed(list(enumerate(slide))):
            tap = (rest % axis.size - _starts(fw, slide, d, y)) // axis.dilation
            rest, offsets, pitch = rest // axis.size, offsets + tap * pitch, pitch * axis.kernel
    return [_back(fw, op, v) for v in ([y, offsets] if form else [y])]


@formula(pool.MaxPoolSelect)
def _select(fw: Framework, op: pool.PoolOp, shape: Shape, x: Array, positions: Array) -> Array:
    slide, x, offsets = (
        _pool_slide(op, x.shape, shape),
        _first(fw, op, x),
        _first(fw, op, positions),
    )
    if positions.dtype == fw.dtype("uint8"):
        rest, offsets, pitch = fw.cast(offsets, fw.dtype("int64")), 0, 1
        for d, axis in reversed(list(enumerate(slide))):
            at = rest % axis.kernel * axis.dilation + _starts(fw, slide, d, x)
            rest, offsets, pitch = rest // axis.kernel, offsets + at * pitch, pitch * axis.size
    planes = (*x.shape[:2], -1)
    picked = fw.take_along(x.reshape(planes), offsets.reshape(planes), 2)
    return _back(fw, op, picked.reshape(offsets.shape))


@formula(pool.MaxPoolGrad)
def _unpool(fw: Framework, op: pool.PoolOp, shape: Shape, dy: Array, positions: Array) -> Array:
    return fw.transposed(lambda x: _select(fw, op, dy.shape, x, positions), shape, dy)


@formula(pool.TiedMaxPoolSelect)
def _ties(fw: Framework, op: pool.PoolOp, shape: Shape, v: Array, x: Array, y: Array) -> Array:
    slide = _pool_slide(op, x.shape, shape)
    tied = _windows(fw, x, slide) == y.reshape(*shape[:2], *[1] * op.rank, *shape[2:])
    return fw.xp.where(tied, _windows(fw, v, slide), 0).sum(tuple(range(2, 2 + op.rank)))


@formula(pool.TiedMaxPoolGrad)
def _to_ties(fw: Framework, op: pool.PoolOp, shape: Shape, dy: Array, x: Array, y: Array) -> Array:
    return fw.transposed(lambda v: _ties(fw, op, y.shape, v, x, y), shape, dy)


@formula(pool.AvgPool)
def _average(fw: Framework, op: pool.PoolOp, shape: Shape, x: Array) -> Array:
    slide, y, counts = _pool_slide(op, x.shape, shape), _first(fw, op, x), np.ones(())
    for d, axis in enumerate(slide, start=2):
        y = windows_along(fw, y, axis, d).sum(d + 1)
        if op.count_include_pad:
            axis = axis._replace(size=axis.before + axis.size + axis.after, before=0)
        counts = counts[..., None] * _inputs_of(axis)[1].sum(1)
    return _back(fw, op, y if op.summed else y / fw.cast(fw.array(counts, y), y.dtype))


@formula(pool.AvgPoolGrad)
def _spread(fw: Framework, op: pool.PoolOp, shape: Shape, dy: Array) -> Array:
    return fw.transposed(lambda x: _average(fw, op, dy.shape, x), shape, dy)
