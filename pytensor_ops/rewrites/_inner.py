"""Rewriting the inner graph of a `scan` or an `OpFromGraph`, on either PyTensor."""

from collections.abc import Callable
from copy import copy
from typing import Any

from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import HasInnerGraph, Op
from pytensor.scalar import ScalarOp


def has_inner_graph(op: Op) -> bool:
    return isinstance(op, HasInnerGraph) and not isinstance(op, ScalarOp)


def with_inner_graph(op: Any, rewrite: Callable[[FunctionGraph], Any]) -> Op:
    """A copy of the Op, since other functions may hold it too."""
    if hasattr(op, "clone_with_inner_graph"):
        inner = op.fgraph.unfreeze()
        rewrite(inner)
        return op.clone_with_inner_graph(inner)
    # PyTensor 3.0 keeps a mutable graph, a frozen copy for equality, and any compiled function.
    changed = copy(op)
    changed.fgraph = op.fgraph.clone()
    rewrite(changed.fgraph)
    changed._frozen_fgraph = changed.fgraph.freeze()
    changed._fn = changed._fn_wrapped = None
    return changed
