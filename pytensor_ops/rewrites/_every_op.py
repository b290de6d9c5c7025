"""A rewrite that changes a setting on each of our Ops, wherever in a graph it is."""

from collections.abc import Callable, Sequence
from typing import Any

from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.graph.rewriting.basic import copy_stack_trace, in2out, node_rewriter
from pytensor.tensor.blockwise import Blockwise

from pytensor_ops import _compat
from pytensor_ops.ops._base import NativeOp
from pytensor_ops.rewrites._inner import has_inner_graph


def changing_every_op(change: Callable[[NativeOp], NativeOp]) -> Any:
    """`change` returns the Op itself if there is nothing to do."""

    def changed(op: Op) -> Op:
        if isinstance(op, NativeOp):
            return change(op)
        if isinstance(op, Blockwise):
            core = changed(op.core_op)
            return op if core is op.core_op else type(op)(core, op.signature, name=op.name)
        # Done from here, because an inner graph is not always compiled in the outer one's mode.
        if has_inner_graph(op) and any(changed(n.op) is not n.op for n in op.fgraph.apply_nodes):
            return _compat.with_inner_graph(op, rewriter.rewrite)
        return op

    @node_rewriter(None)
    def po_change_op(fgraph: FunctionGraph, node: Apply) -> Sequence[Variable] | None:
        if (op := changed(node.op)) is node.op:
            return None
        outputs = Apply(op, node.inputs, [output.type() for output in node.outputs]).outputs
        copy_stack_trace(node.outputs, outputs)
        return outputs

    # No callback, so that a failure raises and cannot leave an Op unchanged.
    rewriter = in2out(po_change_op, failure_callback=None)
    return rewriter
