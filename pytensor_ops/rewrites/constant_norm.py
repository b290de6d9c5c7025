"""Folds a batch norm with constant statistics into the convolution before it, for inference."""

from collections.abc import Sequence

import numpy as np
import pytensor.tensor as pt
from pytensor.compile import optdb
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import copy_stack_trace, in2out, node_rewriter

from pytensor_ops.ops.norm import Normalize
from pytensor_ops.rewrites.conv import private_conv


@node_rewriter([Normalize])
def po_fold_norm(fgraph: FunctionGraph, node: Apply) -> Sequence[Variable] | None:
    norm, (y, *given) = node.op, node.inputs
    if (conv := private_conv(fgraph, y)) is None:
        return None
    x, *filters = y.owner.inputs
    axes = (0, y.ndim - 1, 1, 0) if conv.channels_last else (0, 1, 1, y.ndim - 2)
    if norm.own or norm.axes != axes or not all(isinstance(v, Constant) for v in given + filters):
        return None
    w, *old_bias = (v.data for v in filters)
    weight, bias, mean, variance, remainder = (v.data.astype("float64") for v in given)
    with np.errstate(all="ignore"):
        scale = weight / np.sqrt(variance + norm.epsilon)
        by_channel = scale if conv.channels_last else scale.reshape((-1,) + (1,) * (w.ndim - 1))
        folded = w * by_channel, bias + (sum(old_bias) - mean - remainder) * scale
        new_w, new_bias = (value.astype(y.dtype) for value in folded)
    # An infinite weight would turn the padding into NaN.
    if not np.isfinite(new_w).all():
        return None
    return [copy_stack_trace(node.outputs[0], conv(x, pt.constant(new_w), pt.constant(new_bias)))]


# Before the norm takes on an activation, which the convolution can then have.
optdb.register("po_fold_norm", in2out(po_fold_norm), "fast_run", position=48.2)
