"""Hands an activation to a neighbour, where that saves a pass over the data."""

from collections.abc import Sequence
from typing import Any

import pytensor.tensor as pt
from pytensor.compile import optdb
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import copy_stack_trace, in2out, node_rewriter
from pytensor.tensor.elemwise import Elemwise

from pytensor_ops.ops.activations import ActivationOp, RectifierOp, Relu
from pytensor_ops.ops.gelu import GeluOp


def activation_props(op: Any) -> dict[str, Any] | None:
    """The props that make another kernel do this activation's work, or its gradient's."""
    if isinstance(op, ActivationOp):
        return {"activation": op.activation, "parameter": op.parameter}
    if isinstance(op, RectifierOp):
        return {"activation": "relu6" if op.capped else "relu"}
    if isinstance(op, GeluOp):
        return {"activation": "gelu" if op.approximate == "none" else "gelu_tanh"}
    return None


@node_rewriter([Relu])
def po_fuse_relu(fgraph: FunctionGraph, node: Apply) -> Sequence[Variable] | None:
    [x], [y] = node.inputs, node.outputs
    made_by_loop = x.owner and isinstance(x.owner.op, Elemwise) and len(fgraph.clients[x]) == 1
    used_by_loops = all(isinstance(client.op, Elemwise) for client, _ in fgraph.clients[y])
    if node.op.device != "cpu" or not (made_by_loop or used_by_loops):
        return None
    outputs = [pt.as_tensor_variable(output) for output in node.op.graph(node.inputs)]
    copy_stack_trace(y, outputs)
    return outputs


# After cuda_ops has taken its Ops, and just before the fusion, whose tag this shares.
optdb.register("po_fuse_relu", in2out(po_fuse_relu), "fast_run", "fusion", position=48.7)
