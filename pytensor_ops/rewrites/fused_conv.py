"""Gives a convolution the residual sum and the activation after it, in "NATIVE" and on a GPU."""

from collections.abc import Sequence
from typing import Any

import pytensor.scalar as ps
from pytensor.compile import optdb
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import copy_stack_trace, in2out, node_rewriter
from pytensor.tensor.elemwise import Elemwise

from pytensor_ops.ops.activations import Activation, Relu
from pytensor_ops.ops.fused_conv import FusedConv
from pytensor_ops.ops.gelu import Gelu
from pytensor_ops.rewrites.activations import activation_props
from pytensor_ops.rewrites.constant_norm import po_fold_norm
from pytensor_ops.rewrites.conv import po_fold_bias, private_conv


def _instead_of(node: Apply, op: FusedConv, inputs: list[Variable]) -> Sequence[Variable]:
    return copy_stack_trace(node.outputs, Apply(op, inputs, [node.outputs[0].type()]).outputs)


@node_rewriter([Elemwise])
def po_fold_residual(fgraph: FunctionGraph, node: Apply) -> Sequence[Variable] | None:
    [total, *_] = node.outputs
    if not isinstance(node.op.scalar_op, ps.Add) or len(node.inputs) != 2:
        return None
    if len({(v.dtype, v.type.broadcastable) for v in (*node.inputs, total)}) > 1:
        return None
    for y, added in (node.inputs, node.inputs[::-1]):
        if op := private_conv(fgraph, y):
            return _instead_of(node, op.relative(FusedConv), [*y.owner.inputs, added])
    return None


@node_rewriter([Activation, Gelu, Relu])
def po_fold_any_activation(fgraph: FunctionGraph, node: Apply) -> Sequence[Variable] | None:
    [total] = node.inputs
    op: Any = total.owner.op if total.owner and len(fgraph.clients[total]) == 1 else None
    if not (op.then == "none" if isinstance(op, FusedConv) else private_conv(fgraph, total)):
        return None
    props: Any = activation_props(node.op)
    fused = op.relative(FusedConv, then=props.pop("activation"), **props)
    return _instead_of(node, fused, total.owner.inputs)


# PyTensor would make each sum of a residual stream again from all the terms before it.
_first = in2out(po_fold_bias, po_fold_norm, po_fold_residual)
optdb.register("po_fold_residual", _first, "po_native", "cuda_ops", position=0.026)
# After a bias and a ReLU alone, which every method takes itself, and after the norms' own fusion.
_rewrites = in2out(po_fold_residual, po_fold_any_activation)
optdb.register("po_finish_conv", _rewrites, "po_native", "cuda_ops", position=48.66)
