"""Hands an activation to a neighbour, where that saves a pass over the data."""

from collections.abc import Sequence
from typing import Any

import pytensor.tensor as pt
from pytensor.compile import optdb
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import copy_stack_trace, in2out, node_rewriter
from pytensor.graph.traversal import ancestors
from pytensor.tensor.elemwise import DimShuffle, Elemwise

from pytensor_ops import _compat
from pytensor_ops.ops.activations import Activation, ActivationOp, RectifierOp, Relu, ReluGrad
from pytensor_ops.ops.gelu import Gelu, GeluOp


def activation_props(op: Any) -> dict[str, Any] | None:
    """The props that make another kernel do this activation's work, or its gradient's."""
    if isinstance(op, ActivationOp):
        return {"activation": op.activation, "parameter": op.parameter}
    if isinstance(op, RectifierOp):
        return {"activation": "relu6" if op.capped else "relu"}
    if isinstance(op, GeluOp):
        return {"activation": "gelu" if op.approximate == "none" else "gelu_tanh"}
    return None


def _meets_a_loop(fgraph: FunctionGraph, x: Variable, y: Variable, may_share: bool) -> bool:
    """Whether a step from x to y could join the elementwise Op before it, or those after it."""
    made_by_loop = x.owner and isinstance(x.owner.op, Elemwise)
    if made_by_loop and (may_share or len(fgraph.clients[x]) == 1):
        return True
    return all(isinstance(client.op, Elemwise) for client, _ in fgraph.clients[y])


def _spelt_out(node: Apply) -> Sequence[Variable]:
    [y] = map(pt.as_tensor_variable, node.op.graph(node.inputs))
    # It is too late for PyTensor to fold the DimShuffles of the formula's numbers, and only
    # constants become part of a loop's code.
    for step in {v.owner for v in ancestors([y], node.inputs) if v.owner and v not in node.inputs}:
        for i, v in enumerate(step.inputs):
            if v not in node.inputs and v.owner and isinstance(v.owner.op, DimShuffle):
                step.inputs[i] = pt.constant(v.owner.inputs[0].data.reshape(v.type.shape))
    return [copy_stack_trace(node.outputs[0], y)]


@node_rewriter([Relu])
def po_fuse_relu(fgraph: FunctionGraph, node: Apply) -> Sequence[Variable] | None:
    [x], [y] = node.inputs, node.outputs
    joins = node.op.device == "cpu" and _meets_a_loop(fgraph, x, y, may_share=False)
    return _spelt_out(node) if joins else None


@node_rewriter([Activation, Gelu, Relu, ReluGrad])
def po_fuse_activation(fgraph: FunctionGraph, node: Apply) -> Sequence[Variable] | None:
    """In the "CUDA" mode a generated loop is as quick as our kernel, whatever the formula."""
    if getattr(_compat.mode_of(fgraph).linker, "po_name", None) != "cuda":
        return None
    # The gradient of most activations needs x too, which the loop then gives as a second output.
    joins = _meets_a_loop(fgraph, node.inputs[-1], node.outputs[0], may_share=True)
    return _spelt_out(node) if joins else None


# After cuda_ops has taken its Ops, and just before the fusion, whose tag this shares.
_rewrites = in2out(po_fuse_relu, po_fuse_activation)
optdb.register("po_fuse_relu", _rewrites, "fast_run", "fusion", position=48.7)
