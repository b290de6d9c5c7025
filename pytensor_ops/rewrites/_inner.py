"""Looking inside the Ops that hold others: `scan`, `OpFromGraph` and `Blockwise`."""

from collections.abc import Iterator
from typing import Any

from pytensor.graph.basic import Apply
from pytensor.graph.op import HasInnerGraph, Op
from pytensor.scalar import ScalarOp

from pytensor_ops import _compat


def has_inner_graph(op: Op) -> bool:
    return isinstance(op, HasInnerGraph) and not isinstance(op, ScalarOp)


def core_op(node: Apply) -> Any:
    """The Op that a Blockwise repeats, or else the node's own."""
    return getattr(node.op, "core_op", node.op)


def all_nodes(fgraph: Any) -> Iterator[Apply]:
    """Those of the inner graphs too."""
    for node in fgraph.apply_nodes:
        yield node
        op = core_op(node)
        for inner in [op.fgraph] if has_inner_graph(op) else _compat.branches(op):
            yield from all_nodes(inner)
