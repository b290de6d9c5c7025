"""Softmax and cross-entropy."""

import math
from typing import Any

import numpy as np

from pytensor_ops.backends.arrays._framework import Array, Framework, Shape, formula
from pytensor_ops.ops import softmax


def _sum(op: Any, x: Array) -> Array:
    return x.sum(op.axis, keepdims=True)


def _shifted_and_rest(fw: Framework, op: Any, x: Array) -> tuple[Array, Array]:
    """x less its maximum, and the sum of exp of that less 1, as in common_src/ops/softmax.h."""
    shifted = x - fw.xp.amax(x, op.axis, keepdims=True) if x.shape[op.axis] else x
    is_maximum = shifted == 0
    # expm1 is 0 there, but has the derivative that the framework needs to differentiate this.
    terms = fw.xp.where(is_maximum, fw.xp.expm1(shifted), fw.xp.exp(shifted))
    return shifted, _sum(op, terms) + (_sum(op, fw.cast(is_maximum, x.dtype)) - 1)


@formula(softmax.LogSoftmax)
def _log_softmax(fw: Framework, op: Any, shape: Shape, x: Array) -> Array:
    shifted, rest = _shifted_and_rest(fw, op, x)
    return shifted - fw.xp.log1p(rest)


@formula(softmax.Softmax)
def _softmax(fw: Framework, op: Any, shape: Shape, x: Array) -> Array:
    powers = fw.xp.exp(x - fw.xp.amax(x, op.axis, keepdims=True))
    return powers / _sum(op, powers)


@formula(softmax.SoftmaxGrad)
def _softmax_gradient(fw: Framework, op: Any, shape: Shape, y: Array, dy: Array) -> Array:
    return y * (dy - _sum(op, y * dy))


@formula(softmax.LogSoftmaxGrad)
def _log_softmax_gradient(fw: Framework, op: Any, shape: Shape, y: Array, dy: Array) -> Array:
    total = _sum(op, dy)
    return fw.xp.where(y > -0.5, (dy - total) - fw.xp.expm1(y) * total, dy - fw.xp.exp(y) * total)


def _as_rows(op: Any, per_row: Array, like: Array) -> Array:
    sizes = list(like.shape)
    sizes[op.axis] = 1
    return per_row.reshape(sizes)


def _unless_ignored(fw: Framework, op: softmax.LossOp, labels: Array, x: Array) -> Array:
    if op.ignore_index is None:
        return x
    return fw.xp.where(_as_rows(op, labels, x) == op.ignore_index, 0, x)


def _targets(fw: Framework, op: softmax.LossOp, x: Array, given: Array) -> Array:
    """A label that JAX could not check, and that is out of range, gives a row of NaN."""
    if not op.sparse:
        return given
    classes = fw.array(np.arange(x.shape[op.axis]).reshape(-1, *[1] * (-1 - op.axis)), x)
    hit = classes == _as_rows(op, given, x)
    shared = op.label_smoothing / max(len(classes), 1)
    targets = fw.cast(hit, x.dtype) * (1 - op.label_smoothing) + shared
    valid = hit.any(op.axis, keepdims=True)
    return _unless_ignored(fw, op, given, fw.xp.where(valid, targets, math.nan))


def _weighted_losses(fw: Framework, op: softmax.LossOp, x: Array, weights: Array) -> Array:
    """A weight of zero hides a logit of -inf, but not a row of NaN."""
    log_y = _log_softmax(fw, op, x.shape, x)
    return weights * fw.xp.where((weights == 0) & fw.xp.isinf(log_y), 0, -log_y)


@formula(softmax.CrossEntropy)
def _loss(fw: Framework, op: softmax.LossOp, shape: Shape, x: Array, given: Array) -> Array:
    x = _unless_ignored(fw, op, given, x)
    return _weighted_losses(fw, op, x, _targets(fw, op, x, given)).sum(op.axis)


@formula(softmax.CrossEntropyGradTargets)
def _targets_gradient(
    fw: Framework, op: softmax.LossOp, shape: Shape, x: Array, given: Array, upstream: Array
) -> Array:
    return _weighted_losses(fw, op, x, _as_rows(op, upstream, x))


@formula(softmax.CrossEntropyGrad)
def _loss_gradient(
    fw: Framework, op: softmax.LossOp, shape: Shape, x: Array, given: Array, upstream: Array
) -> Array:
    x = _unless_ignored(fw, op, given, x)
    targets, (shifted, rest) = _targets(fw, op, x, given), _shifted_and_rest(fw, op, x)
    excess = (fw.xp.exp(shifted) * _sum(op, targets) - targets) - targets * rest
    return excess / (1 + rest) * _as_rows(op, upstream, x)


@formula(softmax.CrossEntropyGradAndLoss)
def _both(fw: Framework, op: softmax.LossOp, shape: Shape, *inputs: Array) -> list[Array]:
    return [_loss_gradient(fw, op, shape, *inputs), _loss(fw, op, shape, *inputs[:2])]
