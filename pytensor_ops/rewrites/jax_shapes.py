"""Keeps shapes concrete while JAX traces a function that holds our Ops.

Our gradient Ops take a shape, and the sizes of our outputs end up in PyTensor's own Ops.
"""

from pytensor.compile import optdb
from pytensor.graph.basic import Apply
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import graph_rewriter
from pytensor.tensor.basic import Alloc, AllocEmpty
from pytensor.tensor.shape import Reshape

from pytensor_ops.ops._base import NativeOp
from pytensor_ops.rewrites._inner import core_op


def _shape_inputs(node: Apply) -> list[int]:
    if isinstance(node.op, Alloc | AllocEmpty | Reshape):
        return list(range(not isinstance(node.op, AllocEmpty), len(node.inputs)))
    op = core_op(node)
    index = op.shape_index(node.inputs) if isinstance(op, NativeOp) else None
    return [] if index is None else [index]


@graph_rewriter
def po_concrete_shape(fgraph: FunctionGraph) -> None:
    nodes = fgraph.toposort()
    if not any(isinstance(core_op(node), NativeOp) for node in nodes):
        return
    # Only now, since that imports JAX.
    from pytensor_ops.backends._jax_shape import concrete

    for node in nodes:
        for i in _shape_inputs(node):
            fgraph.change_node_input(node, i, concrete(node.inputs[i]), reason="po_concrete_shape")


optdb.register("po_concrete_shape", po_concrete_shape, "jax", position=99.5)
