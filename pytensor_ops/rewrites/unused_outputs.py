"""Stops an Op with several outputs from computing those that nothing uses."""

from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import copy_stack_trace, node_rewriter
from pytensor.tensor.rewriting.basic import register_specialize

from pytensor_ops.ops.crop import CropGradGeometry
from pytensor_ops.ops.pool import MaxPool


@register_specialize
@node_rewriter([CropGradGeometry, MaxPool])
def po_drop_unused_outputs(fgraph: FunctionGraph, node: Apply) -> dict[Variable, Variable] | None:
    used = [i for i, output in enumerate(node.outputs) if fgraph.clients[output]]
    if len(node.outputs) != 2 or len(used) != 1:
        return None
    [index] = used
    if isinstance(node.op, CropGradGeometry):
        op = node.op.relative(CropGradGeometry, wanted=(node.op.wanted[index],))
        replacement = op(*node.inputs)
    elif index == 0:
        replacement = node.op.relative(MaxPool, positions=None)(*node.inputs)
    else:
        return None
    copy_stack_trace(node.outputs[index], replacement)
    return {node.outputs[index]: replacement}
