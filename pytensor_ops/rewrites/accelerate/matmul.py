"""Runs the matrix products between our Ops on our threads.

BLAS has threads of its own. Both sets spin while they wait, and so take each other's cores: that
made a small network's step several times slower.
"""

from pytensor.graph.basic import Apply
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import copy_stack_trace
from pytensor.tensor.blas import Dot22
from pytensor.tensor.math import Dot

from pytensor_ops.ops._base import NativeOp
from pytensor_ops.ops.matmul import MatMul


def suits(node: Apply) -> bool:
    """BLAS is the better at a product with a vector."""
    return isinstance(getattr(node.op, "core_op", node.op), Dot | Dot22) and all(
        v.dtype == node.outputs[0].dtype in ("float32", "float64")
        and v.type.broadcastable == (False, False)
        for v in node.inputs
    )


def change(fgraph: FunctionGraph, linker: str) -> None:
    nodes = fgraph.toposort()
    if not any(isinstance(n.op, NativeOp) and n.op.device == "cpu" for n in nodes):
        return
    for node in filter(suits, nodes):
        [old] = node.outputs
        [new] = Apply(MatMul(function="dot"), node.inputs, [old.type()]).outputs
        copy_stack_trace(old, new)
        fgraph.replace(old, new, reason="po_matmul")
