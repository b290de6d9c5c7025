"""Finds the value of an option that was given as an expression, such as `x.shape[2:]`."""

from typing import Any

import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.replace import clone_replace
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import walk
from pytensor.tensor.shape import Shape, Shape_i


def _is_shape(variable: Variable) -> bool:
    return variable.owner is not None and isinstance(variable.owner.op, Shape | Shape_i)


def _static(shape: Variable) -> Variable:
    """A shape or a size that no longer depends on its array, with a stand-in for each unknown."""
    op, [x] = shape.owner.op, shape.owner.inputs
    sizes = [pt.lscalar() if n is None else pt.constant(n, dtype="int64") for n in x.type.shape]
    return sizes[op.i] if isinstance(op, Shape_i) else pt.as_tensor(sizes, dtype="int64")


def folded(value: Any) -> Any:
    """An expression's value in NumPy if it is constant. Anything else is returned as it is."""
    if isinstance(value, Constant):
        return value.data
    if not isinstance(value, Variable) or not value.owner:
        return value
    # The graph is cut at the shapes, so that the network behind them is not rewritten.
    reached = list(walk([value], lambda v: [] if _is_shape(v) or not v.owner else v.owner.inputs))
    if any(not v.owner and not isinstance(v, Constant) for v in reached):
        return value
    cut = clone_replace(value, {v: _static(v) for v in reached if _is_shape(v)})
    result = rewrite_graph(cut, include=["canonicalize"], clone=True)
    return result.data if isinstance(result, Constant) else value
