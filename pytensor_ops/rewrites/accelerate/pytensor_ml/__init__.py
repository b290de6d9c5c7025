"""pytensor-ml's convolution and pooling layers, whose channels come last."""

import sys
from typing import Any

import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Constant
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import copy_stack_trace
from pytensor.tensor import TensorVariable
from pytensor.tensor.pad import Pad

from pytensor_ops.ops.conv import Conv, ConvGradInput, ConvGradWeight
from pytensor_ops.ops.pool import (
    AvgPool,
    AvgPoolGrad,
    MaxPool,
    MaxPoolByComparison,
    MaxPoolGrad,
    least_positions,
)

_WINDOW = {"kernel_size", "stride", "dilation"}
# The layers, with the props that we know. Any other prop could change what a layer computes.
_LAYERS = {
    "ConvLayer": _WINDOW,
    "ConvLayerGrad": _WINDOW | {"compute_dX", "compute_dW"},
    "PoolLayer": _WINDOW | {"reduction"},
    "PoolLayerGrad": _WINDOW | {"reduction"},
}


def suits(node: Apply) -> bool:
    module, name = sys.modules.get("pytensor_ml.layers.conv"), type(node.op).__name__
    return (
        name in _LAYERS
        and type(node.op) is getattr(module, name, None)
        and set(node.op.__props__) == _LAYERS[name]
        and getattr(node.op, "reduction", "max") in ("max", "mean")
        and len(node.op.kernel_size) <= 3
        and all(v.dtype in ("float32", "float64") for v in (*node.inputs, *node.outputs))
    )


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


def _convolution(node: Apply) -> list[TensorVariable]:
    op, dtype = node.op, max(variable.dtype for variable in node.inputs)
    props = _window(op, "conv")
    # The original is a matrix product, so its zeros are exact.
    props.update(groups=1, flip=False, algorithm="direct")
    x, padding = _unpadded(node.inputs[0])
    x, w, *rest = (variable.astype(dtype) for variable in (x, *node.inputs[1:]))
    if type(op).__name__ == "ConvLayer":
        # The bias may broadcast. po_fuse_conv folds it in where it does not.
        return [
            pt.add(Conv(**props | padding)(x, w), *rest) if rest else Conv(**props | padding)(x, w)
        ]
    gradients = [
        ConvGradInput(**props)(rest[0], w, node.inputs[0].shape),
        ConvGradWeight(**props | padding)(x, rest[0], w.shape),
    ]
    return [
        g for g, wanted in zip(gradients, (op.compute_dX, op.compute_dW), strict=True) if wanted
    ]


def _pooling(node: Apply, linker: str) -> list[TensorVariable]:
    op, (x, *upstream) = node.op, node.inputs
    upstream = [dy.astype(x.dtype) for dy in upstream]
    props = _window(op, "max_pool" if op.reduction == "max" else "avg_pool")
    props |= {"kernel_size": tuple(map(int, op.kernel_size)), "ceil_mode": False}
    if op.reduction != "max":
        return [AvgPoolGrad(**props)(*upstream, x.shape) if upstream else AvgPool(**props)(x)]
    # The original's own linkers differ on NaN.
    pool = MaxPoolByComparison if linker == "numba" else MaxPool
    y, positions = pool(**props, positions=least_positions(props))(x)
    return [MaxPoolGrad(**props)(*upstream, positions, x.shape) if upstream else y]


def change(fgraph: FunctionGraph, linker: str) -> None:
    for node in filter(suits, fgraph.toposort()):
        try:
            new = _pooling(node, linker) if hasattr(node.op, "reduction") else _convolution(node)
        except ValueError:  # Such as a window that does not fit, which the original may allow.
            continue
        new = [value.astype(old.dtype) for value, old in zip(new, node.outputs, strict=True)]
        copy_stack_trace(node.outputs, new)
        fgraph.replace_all(zip(node.outputs, new, strict=True), reason="po_pytensor_ml")
