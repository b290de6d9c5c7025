"""The tag "cuda_ops", which moves our Ops to the GPU."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import Any

from pytensor.compile import optdb
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import HasInnerGraph, Op
from pytensor.graph.rewriting.basic import copy_stack_trace, in2out, node_rewriter
from pytensor.scalar import ScalarOp
from pytensor.tensor.blockwise import Blockwise

from pytensor_ops.ops._base import NativeOp


def _on_gpu(op: Op) -> Op:
    """The Op itself, if nothing in it has to move."""
    if isinstance(op, NativeOp):
        return op if op.device == "cuda" or not op.has_cuda else replace(op, device="cuda")
    if isinstance(op, Blockwise):
        core = _on_gpu(op.core_op)
        return op if core is op.core_op else Blockwise(core, op.signature, name=op.name)
    if isinstance(op, HasInnerGraph) and not isinstance(op, ScalarOp):
        return _with_inner_graph_on_gpu(op)
    return op


def _with_inner_graph_on_gpu(op: Any) -> Op:
    # Done from here, because an inner graph is not always compiled in the outer one's mode.
    if all(_on_gpu(node.op) is node.op for node in op.fgraph.apply_nodes):
        return op
    if hasattr(op, "clone_with_inner_graph"):
        inner = op.fgraph.unfreeze()
        _move_graph.rewrite(inner)
        return op.clone_with_inner_graph(inner)
    # PyTensor 3.0 keeps a mutable graph, a frozen copy for equality, and any compiled function.
    moved = copy(op)
    moved.fgraph = op.fgraph.clone()
    _move_graph.rewrite(moved.fgraph)
    moved._frozen_fgraph = moved.fgraph.freeze()
    moved._fn = moved._fn_wrapped = None
    return moved


@node_rewriter(None)
def po_move_to_gpu(fgraph: FunctionGraph, node: Apply) -> Sequence[Variable] | None:
    op = _on_gpu(node.op)
    if op is node.op:
        return None
    outputs = Apply(op, node.inputs, [output.type() for output in node.outputs]).outputs
    copy_stack_trace(node.outputs, outputs)
    return outputs


# No callback, so that a failure raises and cannot leave the Op on the CPU.
_move_graph = in2out(po_move_to_gpu, failure_callback=None)

# After the rewrites that simplify, and before those that work in place or compile inner graphs.
optdb.register("po_cuda_ops", _move_graph, "cuda_ops", position=48.5)
