"""Stops an Op with several outputs from computing those that nothing uses."""

from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import copy_stack_trace, node_rewriter
from pytensor.tensor.rewriting.basic import register_specialize

from pytensor_ops.ops._base import NativeOp


@register_specialize
@node_rewriter([NativeOp])
def po_drop_unused_outputs(fgraph: FunctionGraph, node: Apply) -> dict[Variable, Variable] | None:
    used = [i for i, output in enumerate(node.outputs) if fgraph.clients[output]]
    op = node.op.for_outputs(used) if 0 < len(used) < len(node.outputs) else None
    if op is None:
        return None
    replacements = op(*node.inputs, return_list=True)
    copy_stack_trace(node.outputs, replacements)
    return {node.outputs[i]: new for i, new in zip(used, replacements, strict=True)}
