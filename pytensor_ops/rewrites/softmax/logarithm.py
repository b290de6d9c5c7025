"""Replaces `log(softmax(x))` by `log_softmax(x)`, which does not underflow.

The probabilities may be indexed or reshaped first, as in `log(softmax(x)[rows, labels])`.
"""

from collections.abc import Sequence
from typing import Any

import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import copy_stack_trace, node_rewriter
from pytensor.tensor import TensorVariable
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.rewriting.basic import register_stabilize
from pytensor.tensor.shape import Reshape, SpecifyShape

from pytensor_ops import _compat
from pytensor_ops.ops.softmax import LogSoftmax, Softmax

RESHAPING = (JoinDims, Reshape, SpecifyShape, SplitDims)
# These move elements and change none.
_MOVING = (DimShuffle, *RESHAPING, *_compat.READERS.values())


def made_by(variable: Variable, kinds: Any) -> bool:
    """`kinds` are classes of Ops. An Elemwise counts as its scalar Op."""
    op = variable.owner.op if variable.owner else None
    return isinstance(op.scalar_op if isinstance(op, Elemwise) else op, kinds)


def holds_probabilities(y: TensorVariable) -> bool:
    """Whether each element of y is an element of a softmax."""
    return made_by(y, Softmax) or (made_by(y, _MOVING) and holds_probabilities(y.owner.inputs[0]))


def stable_log(y: TensorVariable) -> TensorVariable:
    """The logarithm of such a y: the same moves, applied to `log_softmax`."""
    first, *rest = y.owner.inputs
    if made_by(y, Softmax):
        return y.owner.op.relative(LogSoftmax)(first)
    return y.owner.op(stable_log(first), *rest)


@register_stabilize
@node_rewriter([pt.log])
def po_log_softmax(fgraph: FunctionGraph, node: Apply) -> Sequence[Variable] | None:
    if not holds_probabilities(node.inputs[0]):
        return None
    return [copy_stack_trace(node.outputs[0], stable_log(node.inputs[0]))]
