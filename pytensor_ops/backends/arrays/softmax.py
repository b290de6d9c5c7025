"""Softmax and cross-entropy."""

import math
from typing import Any

import numpy as np

from pytensor_ops.backends.arrays._framework import Array, Framework, Shape, formula
from pytensor_ops.ops import softmax


def _sum(op: Any, x: Array) -> Array:
    return x.sum(op.axis, keepdims=True)


@formula(softmax.LogSoftmax)
def _log_softmax(fw: Framework, op: Any, shape: Shape, x: Array) -> Array:
    shifted = x - fw.xp.amax(x, op.axis, keepdims=True) if x.shape[op.axis] else x
    return shifted - fw.xp.log(_sum(op, fw.xp.exp(shifted)))


@formula(softmax.Softmax)
def _softmax(fw: Framework, op: Any, shape: Shape, x: Array) -> Array:
    powers = fw.xp.exp(x - fw.xp.amax(x, op.axis, keepdims=True))
    return powers / _sum(op, powers)


@formula(softmax.SoftmaxGrad)
def _softmax_gradient(fw: Framework, op: Any, shape: Shape, y: Array, dy: Array) -> Array:
    return y * (dy - _sum(op, y * dy))


@formula(softmax.LogSoftmaxGrad)
def _log_softmax_gradient(fw: Framework, op: Any, shape: Shape, y: Array, dy: Array) -> Array:
    return dy - fw.xp.exp(y) * _sum(op, dy)


def _as_rows(op: Any, per_row: Array, like: Array) -> Array:
    sizes = list(like.shape)
    sizes[op.axis] = 1
    return per_row.reshape(sizes)


def _targets(fw: Framework, op: softmax.LossOp, x: Array, given: Array) -> Array:
    """A label that JAX could not check, and that is out of range, gives a row of NaN."""
    if not op.sparse:
        return given
    classes = fw.array(np.arange(x.shape[op.axis]).reshape(-1, *[1] * (-1 - op.axis)), x)
    hit = classes == _as_rows(op, given, x)
    return fw.xp.where(hit.any(op.axis, keepdims=True), fw.cast(hit, x.dtype), math.nan)


@formula(softmax.CrossEntropy)
def _loss(fw: Framework, op: softmax.LossOp, shape: Shape, x: Array, given: Array) -> Array:
    log_y, targets = _log_softmax(fw, op, shape, x), _targets(fw, op, x, given)
    # A zero target hides a logit of -inf, but not a row of NaN.
    return (targets * fw.xp.where((targets == 0) & (log_y < 0), 0, -log_y)).sum(op.axis)


@formula(softmax.CrossEntropyGrad)
def _loss_gradient(
    fw: Framework, op: softmax.LossOp, shape: Shape, x: Array, given: Array, upstream: Array
) -> Array:
    targets = _targets(fw, op, x, given)
    return (_softmax(fw, op, shape, x) * _sum(op, targets) - targets) * _as_rows(op, upstream, x)


@formula(softmax.CrossEntropyGradAndLoss)
def _both(fw: Framework, op: softmax.LossOp, shape: Shape, *inputs: Array) -> list[Array]:
    return [_loss_gradient(fw, op, shape, *inputs), _loss(fw, op, shape, *inputs[:2])]
