"""Takes a cross-entropy from the pass that computes its gradient."""

from pytensor.compile import optdb
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import copy_stack_trace, in2out, node_rewriter
from pytensor.graph.traversal import ancestors

from pytensor_ops.ops.softmax import CrossEntropy, CrossEntropyGrad, CrossEntropyGradAndLoss


@node_rewriter([CrossEntropyGrad])
def po_fuse_loss(fgraph: FunctionGraph, node: Apply) -> dict[Variable, Variable] | None:
    logits, labels, upstream = node.inputs
    forward = node.op.relative(CrossEntropy)
    for client, _ in fgraph.clients[logits] if node.op.sparse else []:
        same = client.op == forward and client.inputs == [logits, labels]
        if same and client.outputs[0] not in ancestors([upstream]):
            old = [*node.outputs, *client.outputs]
            op = node.op.relative(CrossEntropyGradAndLoss)
            new = Apply(op, node.inputs, [output.type() for output in old]).outputs
            copy_stack_trace(old, new)
            return dict(zip(old, new, strict=True))
    return None


# After shapes are inferred, since until then a mean's gradient depends on the loss.
optdb.register("po_fuse_loss", in2out(po_fuse_loss), "fast_run", position=48.4)
