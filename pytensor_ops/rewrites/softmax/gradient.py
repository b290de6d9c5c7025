"""Keeps the gradient of `log(softmax(x))` finite where a probability has underflowed to 0.

Take `y = softmax(x)` and the loss `-log(y[labels])`. PyTensor's gradient is

    dy = inc_subtensor(zeros[labels], -1 / y[labels])
    dx = dy * y - y * sum(dy * y)                        # SoftmaxGrad

which is `inf * 0` if the label's probability is 0. Only the product `dy * y` is needed, so we move
the multiplication by y backwards, through the linear Ops that made dy, until it meets the division:

    dy * y = inc_subtensor(zeros[labels], -1 * (y[labels] / y[labels]))

There the ratio is taken from the logarithms, which do not underflow. Each move is an identity, so
the result is right even if the two are different probabilities.
"""

from collections.abc import Sequence

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import copy_stack_trace, node_rewriter
from pytensor.graph.traversal import walk
from pytensor.tensor import TensorVariable
from pytensor.tensor.basic import Alloc
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Sum
from pytensor.tensor.rewriting.basic import register_stabilize

from pytensor_ops import _compat
from pytensor_ops.ops.softmax import LogSoftmaxGrad, Softmax, SoftmaxGrad
from pytensor_ops.rewrites.softmax.logarithm import (
    RESHAPING,
    holds_probabilities,
    made_by,
    stable_log,
)

_INDEXED_WRITES = tuple(_compat.READERS)  # Such as inc_subtensor.


@register_stabilize
@node_rewriter([SoftmaxGrad])
def po_log_softmax_gradient(fgraph: FunctionGraph, node: Apply) -> Sequence[Variable] | None:
    y, dy = node.inputs
    if not made_by(y, Softmax) or not _leads_to_division(dy):
        return None
    # LogSoftmaxGrad(log(y), dy * y) is the same formula as SoftmaxGrad(y, dy).
    product = _stable_product(dy, y, same_shape=True).astype(y.dtype)
    result = node.op.relative(LogSoftmaxGrad)(stable_log(y), product)
    return [copy_stack_trace(node.outputs[0], result)]


def _divides_by_probabilities(v: TensorVariable) -> bool:
    return made_by(v, (ps.TrueDiv, ps.Reciprocal)) and holds_probabilities(v.owner.inputs[-1])


def _linear_inputs(v: TensorVariable) -> list[int]:
    """The inputs that v is linear in. Integers never count, since a cast to them rounds."""
    if made_by(v, (ps.Add, ps.Sub, ps.Mul, ps.Neg, ps.Cast)):
        positions = range(len(v.owner.inputs))
    elif made_by(v, (ps.Switch, ps.Second)):  # Not the condition, nor what gives the shape.
        positions = range(1, len(v.owner.inputs))
    elif made_by(v, (ps.TrueDiv, Alloc, Sum, DimShuffle, *RESHAPING)):
        positions = range(1)
    elif made_by(v, _INDEXED_WRITES):  # The array and the values, but not the indices.
        positions = range(2)
    else:
        return []
    return [i for i in positions if v.owner.inputs[i].dtype.startswith("float")]


def _leads_to_division(v: TensorVariable) -> bool:
    """Whether only linear Ops lie between v and some division by probabilities."""
    reached = walk([v], lambda u: [u.owner.inputs[i] for i in _linear_inputs(u)])
    return any(map(_divides_by_probabilities, reached))


def _is_as_large(part: TensorVariable, whole: TensorVariable) -> bool:
    """Whether `part`, which broadcasts to `whole`, already has its shape."""
    pairs = zip(part.type.broadcastable, whole.type.broadcastable, strict=False)
    return part.ndim == whole.ndim and all(theirs or not own for own, theirs in pairs)


def _stable_product(dy: TensorVariable, y: TensorVariable, same_shape: bool) -> TensorVariable:
    """`dy * y`, with the multiplication moved back towards the division.

    It can pass an Op that moves elements only while dy and y have the `same_shape`. Once one of
    them is broadcast, an element of dy no longer has one element of y.
    """
    if _divides_by_probabilities(dy):
        product = _cancel_division(dy, y)
    elif not _leads_to_division(dy):
        return dy * y
    elif isinstance(dy.owner.op, Elemwise):
        product = _through_elementwise(dy, y, same_shape)
    elif made_by(dy, Alloc):
        product = _stable_product(dy.owner.inputs[0], y, same_shape=False)
    elif not same_shape:
        product = dy * y
    elif made_by(dy, Sum):
        product = _through_sum(dy, y)
    elif made_by(dy, _INDEXED_WRITES):
        product = _through_indexed_write(dy, y)
    else:
        product = _through_reshaping(dy, y)
    # `second` restores any axes along which a factor that has gone was broadcast.
    return pt.second(y, pt.second(dy, product)).astype(ps.upcast(dy.dtype, y.dtype))


def _cancel_division(quotient: TensorVariable, y: TensorVariable) -> TensorVariable:
    """(a / p) * y = a * exp(log(y) - log(p)). A reciprocal has no `a`."""
    *numerator, divisor = quotient.owner.inputs
    if divisor is y:
        return pt.mul(*numerator) if numerator else pt.ones_like(y)
    above, below = stable_log(y), stable_log(divisor)
    # Both are -inf where the score is, and then too they cancel.
    return pt.mul(*numerator, pt.switch(pt.eq(above, below), 1, pt.exp(above - below)))


def _through_elementwise(dy: TensorVariable, y: TensorVariable, same_shape: bool) -> TensorVariable:
    """(a + b) * y = a * y + b * y, but (a * b) * y = (a * y) * b."""
    inputs = list(dy.owner.inputs)
    if made_by(dy, ps.Switch):
        scaled = [1, 2]
    elif made_by(dy, (ps.Add, ps.Sub)):
        scaled = list(range(len(inputs)))
    else:
        scaled = [i for i in _linear_inputs(dy) if _leads_to_division(inputs[i])][:1]
    for i in scaled:
        inputs[i] = _stable_product(inputs[i], y, same_shape and _is_as_large(inputs[i], dy))
    return dy.owner.op(*inputs)


def _through_sum(dy: TensorVariable, y: TensorVariable) -> TensorVariable:
    """sum(a, axis) * y = sum(a * expand_dims(y, axis), axis)."""
    op, [terms] = dy.owner.op, dy.owner.inputs
    spread = pt.expand_dims(y, op.axis or tuple(range(terms.ndim)))
    return op(_stable_product(terms, spread, same_shape=False))


def _through_indexed_write(dy: TensorVariable, y: TensorVariable) -> TensorVariable:
    """inc_subtensor(a[i], b) * y = inc_subtensor((a * y)[i], b * y[i])."""
    op, (array, values, *indices) = dy.owner.op, dy.owner.inputs
    picked = _compat.reader_of(op)(y, *indices)
    written = _stable_product(values, picked, _is_as_large(values, picked))
    return op(_stable_product(array, y, same_shape=True), written, *indices)


def _through_reshaping(dy: TensorVariable, y: TensorVariable) -> TensorVariable:
    """reshape(a) * y = reshape(a * y), where the second y has been given a's shape."""
    op, (source, *rest) = dy.owner.op, dy.owner.inputs
    if isinstance(op, DimShuffle):  # Only axes of size 1 come and go, so a reshape undoes that.
        origins = [-1 if origin == "x" else origin for origin in op.new_order]
        y = y.transpose(sorted(range(y.ndim), key=origins.__getitem__))
    product = _stable_product(source, y.reshape(source.shape, ndim=source.ndim), same_shape=True)
    return op(pt.specify_shape(product, source.type.shape), *rest)
