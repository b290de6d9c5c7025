"""Makes `log(softmax(x))` stable, and its gradient too.

The logarithm's gradient divides by a probability y, which may have underflowed to 0, and the
softmax's gradient then multiplies by y again. We move that multiplication up to the division,
through the linear Ops between them, and there take the ratio of the two from their logarithms.
Each move is an identity, so the result never depends on the two being the same probabilities.
"""

from collections.abc import Sequence
from typing import Any

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile import optdb
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import copy_stack_trace, in2out, node_rewriter
from pytensor.graph.traversal import walk
from pytensor.tensor import TensorVariable
from pytensor.tensor.basic import Alloc
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Sum
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.rewriting.basic import register_stabilize
from pytensor.tensor.shape import Reshape, SpecifyShape

from pytensor_ops import _compat
from pytensor_ops.ops.softmax import LogSoftmax, LogSoftmaxGrad, Softmax, SoftmaxGrad

_RESHAPING = (JoinDims, Reshape, SpecifyShape, SplitDims)
# These move elements and change none.
_MOVING = (DimShuffle, *_RESHAPING, *_compat.READERS.values())


def _made_by(variable: Variable, kinds: Any) -> bool:
    op = variable.owner.op if variable.owner else None
    return isinstance(op.scalar_op if isinstance(op, Elemwise) else op, kinds)


def _is_softmax(y: TensorVariable) -> bool:
    """Whether each element is one of a softmax's."""
    return _made_by(y, Softmax) or (_made_by(y, _MOVING) and _is_softmax(y.owner.inputs[0]))


def _stable_log(y: TensorVariable) -> TensorVariable:
    first, *rest = y.owner.inputs
    if _made_by(y, Softmax):
        return y.owner.op.relative(LogSoftmax)(first)
    return y.owner.op(_stable_log(first), *rest)


@register_stabilize
@node_rewriter([pt.log])
def po_log_softmax(fgraph: FunctionGraph, node: Apply) -> Sequence[Variable] | None:
    if not _is_softmax(node.inputs[0]):
        return None
    return [copy_stack_trace(node.outputs[0], _stable_log(node.inputs[0]))]


def _divides_by_softmax(v: TensorVariable) -> bool:
    return _made_by(v, (ps.TrueDiv, ps.Reciprocal)) and _is_softmax(v.owner.inputs[-1])


def _linear_inputs(v: TensorVariable) -> list[int]:
    """The inputs that v is linear in. Integers never count, since a cast to them rounds."""
    if _made_by(v, (ps.Add, ps.Sub, ps.Mul, ps.Neg, ps.Cast)):
        positions = range(len(v.owner.inputs))
    elif _made_by(v, (ps.Switch, ps.Second)):
        positions = range(1, len(v.owner.inputs))
    elif _made_by(v, (ps.TrueDiv, Alloc, Sum, DimShuffle, *_RESHAPING)):
        positions = range(1)
    else:
        positions = range(2 if _made_by(v, tuple(_compat.READERS)) else 0)
    return [i for i in positions if v.owner.inputs[i].dtype.startswith("float")]


def _leads_to_division(v: TensorVariable) -> bool:
    reached = walk([v], lambda u: [u.owner.inputs[i] for i in _linear_inputs(u)])
    return any(map(_divides_by_softmax, reached))


def _is_as_large(part: TensorVariable, whole: TensorVariable) -> bool:
    """Whether `part`, which broadcasts to `whole`, already has its shape."""
    pairs = zip(part.type.broadcastable, whole.type.broadcastable, strict=False)
    return part.ndim == whole.ndim and all(theirs or not own for own, theirs in pairs)


def _cancelled(quotient: TensorVariable, y: TensorVariable) -> TensorVariable:
    *numerator, divisor = quotient.owner.inputs
    if divisor is y:
        return pt.mul(*numerator) if numerator else pt.ones_like(y)
    above, below = _stable_log(y), _stable_log(divisor)
    # Both are -inf where the score is, and then too they cancel.
    return pt.mul(*numerator, pt.switch(pt.eq(above, below), 1, pt.exp(above - below)))


def _times(dy: TensorVariable, y: TensorVariable, same_shape: bool) -> TensorVariable:
    """`dy * y`. Elements can be followed to other places only while both have the `same_shape`."""
    if _divides_by_softmax(dy):
        product = _cancelled(dy, y)
    elif not _leads_to_division(dy):
        return dy * y
    elif isinstance(dy.owner.op, Elemwise):
        product = _through_elementwise(dy, y, same_shape)
    elif _made_by(dy, Alloc):
        product = _times(dy.owner.inputs[0], y, False)
    else:
        product = _through_movement(dy, y) if same_shape else dy * y
    # `second` restores any axes along which a factor that has gone was broadcast.
    return pt.second(y, pt.second(dy, product)).astype(ps.upcast(dy.dtype, y.dtype))


def _through_elementwise(dy: TensorVariable, y: TensorVariable, same_shape: bool) -> TensorVariable:
    inputs = list(dy.owner.inputs)
    if _made_by(dy, (ps.Add, ps.Sub, ps.Switch)):
        scaled = list(range(_made_by(dy, ps.Switch), len(inputs)))
    else:  # One factor is enough.
        scaled = [i for i in _linear_inputs(dy) if _leads_to_division(inputs[i])][:1]
    for i in scaled:
        inputs[i] = _times(inputs[i], y, same_shape and _is_as_large(inputs[i], dy))
    return dy.owner.op(*inputs)


def _through_movement(dy: TensorVariable, y: TensorVariable) -> TensorVariable:
    """Moves y back to where dy's elements came from, multiplies there, and moves the product."""
    op, (source, *rest) = dy.owner.op, dy.owner.inputs
    if isinstance(op, Sum):
        return op(_times(source, pt.expand_dims(y, op.axis or tuple(range(source.ndim))), False))
    if type(op) in _compat.READERS:
        values, *indices = rest
        picked = _compat.reader_of(op)(y, *indices)
        written = _times(values, picked, _is_as_large(values, picked))
        return op(_times(source, y, True), written, *indices)
    if isinstance(op, DimShuffle):  # Only axes of size 1 come and go, so a reshape undoes that.
        origins = [-1 if origin == "x" else origin for origin in op.new_order]
        y = y.transpose(sorted(range(y.ndim), key=origins.__getitem__))
    product = _times(source, y.reshape(source.shape, ndim=source.ndim), True)
    return op(pt.specify_shape(product, source.type.shape), *rest)


@register_stabilize
@node_rewriter([SoftmaxGrad])
def po_log_softmax_gradient(fgraph: FunctionGraph, node: Apply) -> Sequence[Variable] | None:
    y, dy = node.inputs
    if not _made_by(y, Softmax) or not _leads_to_division(dy):
        return None
    result = node.op.relative(LogSoftmaxGrad)(_stable_log(y), _times(dy, y, True).astype(y.dtype))
    return [copy_stack_trace(node.outputs[0], result)]


# Also before PyTensor's canonical forms can merge the division with others.
_early = in2out(po_log_softmax, po_log_softmax_gradient)
optdb.register("po_stable_softmax", _early, "fast_run", position=0.7)
