"""Padding, resizing and adaptive pooling, one axis at a time."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from pytensor_ops._native import call
from pytensor_ops.backends.arrays._framework import Array, Framework, Shape, formula
from pytensor_ops.ops.adaptive_pool import AdaptiveMaxPool, AdaptiveMaxRouting, GlobalAvgPool
from pytensor_ops.ops.pad import Pad
from pytensor_ops.ops.resize import Resample

_NUMPY_MODES: dict[str, Any] = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def _on_each_axis(along: Callable[..., Array]) -> Callable[..., Array]:
    """Makes a formula, for both directions, of along(fw, op, x, an axis, its new size)."""

    def whole(fw: Framework, op: Any, shape: Shape, x: Array) -> Array:
        def forward(sizes: Shape, x: Array) -> Array:
            for axis in range(x.ndim)[op.spatial]:
                x = along(fw, op, x, axis, sizes[axis])
            return x

        if op.transposed:
            return fw.transposed(partial(forward, x.shape), shape, x)
        return forward(shape, x)

    return whole


@formula(Pad)
@_on_each_axis
def _pad(fw: Framework, op: Pad, x: Array, axis: int, size: int) -> Array:
    amount = size - x.shape[axis]
    if isinstance(op.before, str):
        before = amount // 2 if op.before == "half" else amount
    else:
        before = op.before[axis - op.spatial.start]
    ends = before, amount - before
    if op.mode != "zeros":
        return fw.take(x, np.pad(np.arange(x.shape[axis]), ends, _NUMPY_MODES[op.mode]), axis)
    first, last = (fw.zeros((*x.shape[:axis], n, *x.shape[axis + 1 :]), x) for n in ends)
    return fw.xp.concatenate([first, x, last], axis)


@formula(Resample, GlobalAvgPool)
@_on_each_axis
def _resample(fw: Framework, op: Resample, x: Array, axis: int, size: int) -> Array:
    # The library has the weights, so they need no second definition.
    spec = op.spec([])._replace(operation="resample_taps", device="cpu")
    results = [call.Result("int64", 1), call.Result("float64", 2)]
    first, weights = call.run(spec, [np.array([x.shape[axis], size], "int64")], results)
    taps = np.minimum(first[:, None] + np.arange(weights.shape[1]), x.shape[axis] - 1)
    weights = fw.cast(
        fw.array(weights.reshape(*taps.shape, *[1] * (x.ndim - axis - 1)), x), x.dtype
    )
    return (fw.xp.where(weights != 0, fw.take(x, taps, axis), 0) * weights).sum(axis + 1)


@formula(AdaptiveMaxPool)
def _maxima(fw: Framework, op: AdaptiveMaxPool, shape: Shape, x: Array) -> list[Array]:
    y = fw.cast(x, fw.dtype("uint8")) if x.dtype == fw.dtype("bool") else x
    sizes, trailing = x.shape[op.spatial], [1] * op.channels_last
    indices = fw.array(np.arange(math.prod(sizes)).reshape(*sizes, *trailing), x)
    indices = fw.xp.broadcast_to(indices, x.shape)
    # From the last axis, which keeps the first of tied maxima in row-major order.
    for axis in reversed(range(x.ndim)[op.spatial]):
        n, out, j = x.shape[axis], shape[axis], np.arange(shape[axis])[:, None]
        first, last = j * n // out, ((j + 1) * n - 1) // out
        taps = np.minimum(first + np.arange((last - first).max() + 1), last)
        y, indices = (fw.take(v, taps, axis) for v in (y, indices))
        winner = y.argmax(axis + 1, keepdims=True)
        y, indices = (fw.take_along(v, winner, axis + 1).squeeze(axis + 1) for v in (y, indices))
    return [y, indices]


@formula(AdaptiveMaxRouting)
def _route(fw: Framework, op: AdaptiveMaxRouting, shape: Shape, data: Array, at: Array) -> Array:
    flat = list(at.shape)
    flat[op.spatial] = [-1]

    def select(x: Array) -> Array:
        return fw.take_along(x.reshape(flat), at.reshape(flat), op.spatial.start).reshape(at.shape)

    return fw.transposed(select, shape, data) if op.transposed else select(data)
