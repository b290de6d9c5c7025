"""pytensor-ml's convolution and pooling layers. Their gradients are named Ops too."""

from typing import Any

import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Constant
from pytensor.graph.fg import FunctionGraph
from pytensor.tensor import TensorVariable
from pytensor.tensor.pad import Pad

from pytensor_ops.ops.conv import Conv, ConvGradInput, ConvGradWeight
from pytensor_ops.ops.norm import NormalizeGrad
from pytensor_ops.ops.pool import (
    AvgPool,
    AvgPoolGrad,
    MaxPool,
    MaxPoolByComparison,
    MaxPoolGrad,
    least_positions,
)
from pytensor_ops.rewrites.accelerate.pytensor_ml.gradients import Replacements, gradients_of

_MEASURING = "BatchNormLayer", "NoRunningStatsBatchNormLayer"


def _window(op: Any, kind: str) -> dict[str, Any]:
    rank = len(op.kernel_size)
    return {
        "function": f"{kind}{rank}d",
        "stride": tuple(map(int, op.stride)),
        "dilation": tuple(map(int, op.dilation)),
        "padding_mode": "explicit",
        "padding": ((0, 0),) * rank,
        "channels_last": True,
    }


def _unpadded(x: TensorVariable) -> tuple[TensorVariable, dict[str, Any]]:
    """x without the zeros that a kernel can add by itself, and the prop that says so."""
    pad = x.owner.op if x.owner and isinstance(x.owner.op, Pad) else None
    widths = getattr(pad, "static_pad_width", None)
    if pad is None or widths is None or pad.pad_mode != "constant":
        return x, {}
    inner, _, fill = x.owner.inputs
    zeros = isinstance(fill, Constant) and not fill.data.any()
    if not zeros or any((*widths[0], *widths[-1])) or min(map(min, widths)) < 0:
        return x, {}
    return inner, {"padding": tuple((int(a), int(b)) for a, b in widths[1:-1])}


def _only_meets_a_batch_norm(fgraph: FunctionGraph, node: Apply) -> bool:
    """Whether a convolution feeds a batch norm that measures it, or a gradient comes from one."""
    if type(node.op).__name__ == "ConvLayerGrad":
        op = getattr(node.inputs[2].owner, "op", None)  # The norm has been replaced by now.
        return isinstance(op, NormalizeGrad) and op.own and op.function == "batch_norm"
    users = {user for user, _ in fgraph.clients[node.outputs[0]]}
    norms = [user for user in users if type(user.op).__name__ in _MEASURING]
    gradients = {
        r.owner for n in norms for g in gradients_of(fgraph, n) for r in g.results.values()
    }
    return users <= {*norms, *gradients}


def convolution(fgraph: FunctionGraph, node: Apply) -> Replacements:
    op, dtype = node.op, max(variable.dtype for variable in node.inputs)
    props = _window(op, "conv")
    # The original is a matrix product, so its zeros are exact and a NaN stays in its window. A
    # transform is faster but keeps neither promise. Nor does a batch norm, so there it is allowed.
    algorithm = "auto" if _only_meets_a_batch_norm(fgraph, node) else "direct"
    props.update(groups=1, flip=False, algorithm=algorithm)
    padded = node.inputs[0]
    x, padding = _unpadded(padded)
    x, w, *rest = (variable.astype(dtype) for variable in (x, *node.inputs[1:]))
    if type(op).__name__ == "ConvLayer":
        y = Conv(**props | padding)(x, w)
        # The bias may broadcast. po_fuse_conv folds it in where it does not.
        return {node.outputs[0]: pt.add(y, *rest) if rest else y}
    [dy], new = rest, {}
    if op.compute_dX:
        # The padding's gradient would only cut off the border, so that is never computed.
        for gradient in gradients_of(fgraph, padded.owner) if padding else []:
            if gradient.upstreams[0] is node.outputs[0]:
                new[gradient.results[0]] = ConvGradInput(**props | padding)(dy, w, x.shape)
        new[node.outputs[0]] = ConvGradInput(**props)(dy, w, padded.shape)
    if op.compute_dW:
        new[node.outputs[-1]] = ConvGradWeight(**props | padding)(x, dy, w.shape)
    return new


def pooling(node: Apply, linker: str) -> Replacements:
    op, (x, *upstream), [old] = node.op, node.inputs, node.outputs
    upstream = [dy.astype(x.dtype) for dy in upstream]
    props = _window(op, "max_pool" if op.reduction == "max" else "avg_pool")
    props |= {"kernel_size": tuple(map(int, op.kernel_size)), "ceil_mode": False}
    if op.reduction != "max":
        return {old: AvgPoolGrad(**props)(*upstream, x.shape) if upstream else AvgPool(**props)(x)}
    # The original's own linkers differ on NaN.
    pool = MaxPoolByComparison if linker == "numba" else MaxPool
    y, positions = pool(**props, positions=least_positions(props))(x)
    return {old: MaxPoolGrad(**props)(*upstream, positions, x.shape) if upstream else y}
