"""pytensor-ml's linear and attention layers."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.scalar import upcast
from pytensor.tensor import TensorVariable

from pytensor_ops.ops.attention import scaled_dot_product_attention
from pytensor_ops.rewrites.accelerate.pytensor_ml.gradients import Gradient, Replacements


def linear(op: Any, x: TensorVariable, w: TensorVariable, *bias: TensorVariable) -> list[Any]:
    """Outside the layer's Op, the product can take in the bias and a residual sum."""
    if w.ndim != 2 or any(b.type.broadcastable != w.type.broadcastable[1:] for b in bias):
        raise ValueError("these are not the weights and the bias of a linear layer")
    return [x @ w + bias[0] if op.bias else x @ w]


def linear_gradient(gradient: Gradient) -> Replacements:
    """The original makes a whole gradient of the weights for each sample, and then sums them."""
    (x, w, *_), dy = gradient.inputs, gradient.upstreams[0]
    leading = list(range(x.ndim - 1))
    x_rows, dy_rows = (pt.join_dims(v, 0, len(leading)) for v in (x, dy))
    results = dy @ w.T, x_rows.T @ dy_rows, dy.sum(leading)
    return {old: results[i] for i, old in gradient.results.items()}


def _for_each_head(x: TensorVariable, q: TensorVariable) -> TensorVariable:
    repeats = q.type.shape[-3] // x.type.shape[-3]
    # The kernel broadcasts a single head by itself.
    return x if 1 in (repeats, x.type.shape[-3]) else pt.repeat(x, repeats, axis=-3)


def attention(op: Any, *inputs: TensorVariable) -> list[TensorVariable]:
    dtype = upcast(*(variable.dtype for variable in inputs))
    # Its mask is always added, even a boolean one.
    q, k, v, *masks = (variable.astype(dtype) for variable in inputs)
    k, v, number = _for_each_head(k, q), _for_each_head(v, q), np.dtype(dtype).type
    (queries, _), (keys, _) = q.type.shape[-2:], k.type.shape[-2:]
    # Its triangle ends at the last key, and ours starts at the first. They agree if it is square.
    causal = bool(op.is_causal and queries is not None and queries == keys and not masks)
    if op.is_causal and not causal:
        last = pt.arange(q.shape[-2])[:, None] + (k.shape[-2] - q.shape[-2])
        masks.append(pt.switch(pt.arange(k.shape[-2]) <= last, number(0), number(-np.inf)))
    if not masks:
        return [scaled_dot_product_attention(q, k, v, causal=causal, scale=op.scale)]
    mask = pt.atleast_2d(sum(masks[1:], start=masks[0]))
    if any(n == 1 != m for n, m in zip((queries, keys), mask.type.shape[-2:], strict=True)):
        raise ValueError("the kernel does not broadcast the scores to the mask")
    # A query with no key gives NaN there, and would give 0 here.
    has_keys = pt.neq(disconnected_grad(mask), number(-np.inf)).any(-1, keepdims=True)
    mask = mask + disconnected_grad(pt.switch(has_keys, number(0), number(np.nan)))
    return [scaled_dot_product_attention(q, k, v, mask, scale=op.scale)]
