"""pytensor-ml's norms as ours. Its channels come last, and its shift comes before its scale."""

from typing import Any

from pytensor.tensor import TensorVariable

from pytensor_ops.ops import norm
from pytensor_ops.ops._arguments import promote


def _operands(x: TensorVariable, *vectors: TensorVariable) -> list[TensorVariable]:
    if any(vector.type.broadcastable != x.type.broadcastable[-1:] for vector in vectors):
        raise ValueError("a norm's kernel does not broadcast along the channels")
    return list(promote(x, *vectors))


def batch_norm(op: Any, *inputs: TensorVariable) -> list[TensorVariable]:
    x, *affine = _operands(*inputs)
    y = norm.batch_norm(x, *affine[::-1], epsilon=op.epsilon, channels_last=True)
    return [y, *norm.batch_statistics(x, channels_last=True)]


def tracking_batch_norm(op: Any, *inputs: TensorVariable) -> list[TensorVariable]:
    y, *statistics = batch_norm(op, *inputs[:-2])
    # Unlike `batch_norm_updates`, it tracks the biased variance.
    pairs = zip(statistics, inputs[-2:], strict=True)
    return [y, *(op.momentum * new + (1 - op.momentum) * old for new, old in pairs)]


def predicting_batch_norm(op: Any, *inputs: TensorVariable) -> list[TensorVariable]:
    x, *affine, mean, variance = _operands(*inputs)
    options = {"statistics": (mean, variance), "epsilon": op.epsilon, "channels_last": True}
    return [norm.batch_norm(x, *affine[::-1], **options)]


def layer_norm(op: Any, *inputs: TensorVariable) -> list[TensorVariable]:
    x, *affine = _operands(*inputs)
    return [norm.layer_norm(x, *affine[::-1], epsilon=op.epsilon)]


def rms_norm(op: Any, *inputs: TensorVariable) -> list[TensorVariable]:
    return [norm.rms_norm(*_operands(*inputs), epsilon=op.epsilon)]


def group_norm(op: Any, *inputs: TensorVariable) -> list[TensorVariable]:
    x, *affine = _operands(*inputs)
    return [norm.group_norm(x, op.n_groups, *affine[::-1], epsilon=op.epsilon, channels_last=True)]
