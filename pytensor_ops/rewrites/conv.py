"""Folds a bias and an activation into a convolution, and shortens the way back through them."""

from collections.abc import Sequence
from dataclasses import replace

import pytensor.scalar as ps
from pytensor.compile import optdb
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import copy_stack_trace, in2out, node_rewriter
from pytensor.tensor import TensorVariable
from pytensor.tensor.elemwise import Elemwise

from pytensor_ops.ops.activations import Relu, ReluGrad
from pytensor_ops.ops.conv import Conv
from pytensor_ops.ops.pool import MaxPool, MaxPoolGrad


def private_conv(fgraph: FunctionGraph, y: TensorVariable) -> Conv | None:
    """The convolution that gives y, if that has one use and nothing folded in after its sum."""
    op = y.owner.op if y.owner and len(fgraph.clients[y]) == 1 else None
    return op if type(op) is Conv and not op.activation else None


def _instead_of(node: Apply, result: TensorVariable) -> Sequence[Variable]:
    copy_stack_trace(node.outputs, result)
    return [result]


@node_rewriter([Elemwise])
def po_fold_bias(fgraph: FunctionGraph, node: Apply) -> Sequence[Variable] | None:
    if not isinstance(node.op.scalar_op, ps.Add) or len(node.inputs) != 2:
        return None
    for y, bias in (node.inputs, node.inputs[::-1]):
        op = private_conv(fgraph, y)
        if op is None or len(y.owner.inputs) > 2 or bias.dtype != y.dtype:
            continue
        axis = y.ndim - 1 if op.channels_last else 1
        # One value for each channel, and no broadcasting of y.
        per_channel = tuple(d != axis for d in range(y.ndim))
        if bias.type.broadcastable == per_channel and not y.type.broadcastable[axis]:
            return _instead_of(node, op(*y.owner.inputs, bias.dimshuffle(axis)))
    return None


@node_rewriter([Relu])
def po_fold_activation(fgraph: FunctionGraph, node: Apply) -> Sequence[Variable] | None:
    [y] = node.inputs
    if (op := private_conv(fgraph, y)) is None:
        return None
    activation = "relu6" if node.op.capped else "relu"
    return _instead_of(node, replace(op, activation=activation)(*y.owner.inputs))


@node_rewriter([ReluGrad])
def po_rectify_before_unpooling(fgraph: FunctionGraph, node: Apply) -> Sequence[Variable] | None:
    """Only the maxima get a gradient, and the pooled array has their values in less memory."""
    y, dy = node.inputs
    if not dy.owner or not isinstance(dy.owner.op, MaxPoolGrad) or len(fgraph.clients[dy]) > 1:
        return None
    upstream, positions, shape = dy.owner.inputs
    pool = positions.owner
    if not pool or not isinstance(pool.op, MaxPool) or pool.inputs[0] is not y:
        return None
    return _instead_of(node, dy.owner.op(node.op(pool.outputs[0], upstream), positions, shape))


# Before a ReLU joins PyTensor's loops.
_rewrites = in2out(po_fold_bias, po_fold_activation, po_rectify_before_unpooling)
optdb.register("po_fuse_conv", _rewrites, "fast_run", position=48.6)
