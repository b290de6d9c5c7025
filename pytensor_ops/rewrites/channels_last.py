"""Runs a network of depthwise and 1x1 convolutions with its channels last, for the "NATIVE" mode.

Such layers do little arithmetic for each value, so they gain most from vectors that run along the
channels. Each Op that has a channel axis gets transposed views of its inputs, and hands on
transposed views of its outputs. The views cost nothing, and a loop keeps the memory order of its
operands, so the data is only moved where it enters the network.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile import optdb
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import copy_stack_trace, graph_rewriter
from pytensor.tensor.elemwise import DimShuffle

from pytensor_ops.ops._base import NativeOp
from pytensor_ops.ops._spatial_map import SpatialMapOp
from pytensor_ops.ops.activations import ActivationOp, RectifierOp
from pytensor_ops.ops.conv import ChannelSum, Conv, ConvOp
from pytensor_ops.ops.gelu import GeluOp
from pytensor_ops.ops.lrn import ChannelWindowOp
from pytensor_ops.ops.norm import NormOp
from pytensor_ops.ops.pool import PoolOp

# Fewer layers would not repay transposing the input, and fewer channels would not fill vectors.
_LEAST_LAYERS, _LEAST_CHANNELS = 4, 16

Order = tuple[int, ...]


def _is_light(node: Apply) -> bool:
    """Whether a convolution is depthwise, or known to have one tap."""
    kernel = node.inputs[1].type.shape[2:]
    return node.op.groups >= _LEAST_CHANNELS or all(size == 1 for size in kernel)


def _pays(fgraph: FunctionGraph) -> bool:
    layers = [n for n in fgraph.apply_nodes if isinstance(n.op, Conv) and not n.op.channels_last]
    light = [node for node in layers if _is_light(node)]
    # Where the filters' shapes are not static, a depthwise layer's 1x1 neighbours go uncounted.
    return len(layers) >= _LEAST_LAYERS and 4 * len(light) >= len(layers)


def _with_channels_last(op: Any, rank: int) -> NativeOp | None:
    if isinstance(op, ConvOp | PoolOp | ChannelSum | ChannelWindowOp | SpatialMapOp):
        return None if op.channels_last else op.changed(channels_last=True)
    if isinstance(op, NormOp):
        samples, outer, channels, inner = op.axes
        is_usual = (samples + outer, channels, inner) == (1, 1, rank - 2)
        return op.changed(axes=(samples, outer + inner, 1, 0)) if is_usual else None
    return op if isinstance(op, ActivationOp | GeluOp | RectifierOp) else None


def _orders(node: Apply, rank: int) -> list[Order | None]:
    """The new order of each input's axes and then each output's. None leaves one as it is."""
    data, weights = (0, *range(2, rank), 1), (*range(2, rank), 1, 0)
    orders = [data if v.ndim == rank else None for v in (*node.inputs, *node.outputs)]
    if isinstance(node.op, ConvOp):
        orders[(0, 1, -1)[node.op.roles.index("w")]] = weights
    return [*orders]


def _transposed(x: Variable, order: Sequence[int]) -> Variable:
    if isinstance(x, Constant):
        return pt.constant(np.ascontiguousarray(x.data.transpose(order)))
    if x.owner and isinstance(x.owner.op, DimShuffle) and x.owner.op.is_transpose:
        order, x = [x.owner.op.new_order[d] for d in order], x.owner.inputs[0]
    return x if list(order) == sorted(order) else x.dimshuffle(order)


def _permuted(shape: Variable, order: Order) -> Variable:
    if isinstance(shape, Constant):
        return pt.constant(shape.data[list(order)])
    return shape[list(order)]


def _turn(fgraph: FunctionGraph, node: Apply, op: NativeOp, rank: int) -> None:
    orders, count = _orders(node, rank), len(node.inputs)
    inputs = [_transposed(x, o) if o else x for x, o in zip(node.inputs, orders, strict=False)]
    if (i := op.shape_index(inputs)) is not None and (order := orders[count]):
        inputs[i] = _permuted(inputs[i], order)
    pairs = list(zip(node.outputs, orders[count:], strict=True))
    types = [y.type.clone(shape=[y.type.shape[d] for d in o]) if o else y.type for y, o in pairs]
    turned = Apply(op, inputs, [kind() for kind in types])
    copy_stack_trace(node.outputs, turned.outputs)
    for (old, order), new in zip(pairs, turned.outputs, strict=True):
        fgraph.replace(old, new.dimshuffle(list(np.argsort(order))) if order else new, __name__)


@graph_rewriter
def po_channels_last(fgraph: FunctionGraph) -> None:
    if not _pays(fgraph):
        return
    ranks = {node.inputs[0].ndim for node in fgraph.apply_nodes if isinstance(node.op, Conv)}
    for node in fgraph.toposort():
        rank = node.inputs[0].ndim if isinstance(node.op, NativeOp) else 0
        if rank in ranks and (op := _with_channels_last(node.op, rank)):
            _turn(fgraph, node, op, rank)


# After every rewrite that joins our Ops, since those would not see past the views.
optdb.register("po_channels_last", po_channels_last, "po_native", position=48.95)
