"""The tag "cuda_ops", which moves our Ops to the GPU."""

from collections.abc import Sequence
from dataclasses import replace

from pytensor.compile import optdb
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.graph.rewriting.basic import copy_stack_trace, in2out, node_rewriter
from pytensor.tensor.blockwise import Blockwise

from pytensor_ops import _compat
from pytensor_ops.ops._base import NativeOp
from pytensor_ops.rewrites._inner import has_inner_graph


def _on_gpu(op: Op) -> Op:
    """The Op itself, if nothing in it has to move."""
    if isinstance(op, NativeOp):
        return op if op.device == "cuda" or not op.has_cuda else replace(op, device="cuda")
    if isinstance(op, Blockwise):
        core = _on_gpu(op.core_op)
        return op if core is op.core_op else type(op)(core, op.signature, name=op.name)
    # Done from here, because an inner graph is not always compiled in the outer one's mode.
    if has_inner_graph(op) and any(_on_gpu(n.op) is not n.op for n in op.fgraph.apply_nodes):
        return _compat.with_inner_graph(op, _move_graph.rewrite)
    return op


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
