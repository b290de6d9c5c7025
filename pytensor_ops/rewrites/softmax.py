"""Makes `log(softmax(x))` stable, and its gradient too."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile import optdb
from pytensor.graph.basic import Apply, Variable, equal_computations
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import copy_stack_trace, in2out, node_rewriter
from pytensor.tensor import TensorVariable, subtensor
from pytensor.tensor.basic import get_underlying_scalar_constant_value
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.rewriting.basic import register_stabilize
from pytensor.tensor.shape import Reshape, SpecifyShape

from pytensor_ops.ops.softmax import LogSoftmax, LogSoftmaxGrad, Softmax, SoftmaxGrad


def _classes(*names: str) -> tuple[type, ...]:
    # Those ending in 1 are gone from PyTensor 3.4.
    return tuple(getattr(subtensor, name) for name in names if hasattr(subtensor, name))


_INDEXING = _classes("Subtensor", "AdvancedSubtensor", "AdvancedSubtensor1")
_SCATTERING = _classes("IncSubtensor", "AdvancedIncSubtensor", "AdvancedIncSubtensor1")
# These move elements and change none.
_MOVING = (DimShuffle, Reshape, SpecifyShape, *_INDEXING)


def _made_by(variable: Variable, kinds: Any) -> bool:
    if variable.owner is None:
        return False
    op = variable.owner.op
    return isinstance(op.scalar_op if isinstance(op, Elemwise) else op, kinds)


def _stable_log(y: TensorVariable) -> TensorVariable | None:
    if _made_by(y, Softmax):
        return y.owner.op.relative(LogSoftmax)(*y.owner.inputs)
    if _made_by(y, _MOVING) and (inner := _stable_log(y.owner.inputs[0])) is not None:
        return y.owner.op(inner, *y.owner.inputs[1:])
    return None


@register_stabilize
@node_rewriter([pt.log])
def po_log_softmax(fgraph: FunctionGraph, node: Apply) -> Sequence[Variable] | None:
    if (result := _stable_log(node.inputs[0])) is None:
        return None
    copy_stack_trace(node.outputs, result)
    return [result]


def _same(a: TensorVariable, b: TensorVariable) -> bool:
    # Where `_times` has looked through a reshape, the two can have no other shape.
    if _made_by(a, Reshape) and _made_by(b, Reshape) and a.ndim == b.ndim:
        return _same(a.owner.inputs[0], b.owner.inputs[0])
    return a is b or (a.type == b.type and bool(equal_computations([a], [b])))


def _divided(product: TensorVariable, factor: TensorVariable) -> TensorVariable | None:
    """`product / factor`, if that is one of its factors."""
    if _same(product, factor):
        return pt.ones((), product.dtype)
    factors = list(product.owner.inputs) if _made_by(product, ps.Mul) else []
    for i, candidate in enumerate(factors):
        if (rest := _divided(candidate, factor)) is not None:
            return pt.mul(*factors[:i], rest, *factors[i + 1 :])
    return None


def _scattered_times(dy: TensorVariable, y: TensorVariable) -> TensorVariable | None:
    """For the gradient of `log(y[index])`, whose division comes before it is put in place."""
    base, values, *indices = dy.owner.inputs
    op = dy.owner.op
    gather = _INDEXING[[isinstance(op, kind) for kind in _SCATTERING].index(True)]
    picked = (gather() if gather.__name__.endswith("1") else gather(op.idx_list))(y, *indices)
    if (product := _times(values, picked)) is None:
        return None
    fill = get_underlying_scalar_constant_value(base, raise_not_constant=False)
    rest = base if not isinstance(fill, Variable) and fill == 0 else _times(base, y)
    rest = base * y if rest is None else rest
    return op(rest, product.astype(rest.dtype), *indices)


def _times(dy: TensorVariable, y: TensorVariable) -> TensorVariable | None:
    """`dy * y` up to broadcasting, if y cancels against a division within dy."""
    inputs = list(dy.owner.inputs) if dy.owner else []
    if _made_by(dy, (ps.TrueDiv, ps.Reciprocal)):
        if (rest := _divided(inputs[-1], y)) is not None:
            return (inputs[0] if len(inputs) == 2 else 1) / rest
        candidates = range(len(inputs) - 1)
    elif _made_by(dy, (ps.Mul, ps.Neg, ps.Cast)):
        candidates = range(len(inputs))
    elif _made_by(dy, ps.Second):
        candidates = range(1, 2)
    elif _made_by(dy, (ps.Add, ps.Sub, ps.Switch)):
        fixed = inputs[:1] if _made_by(dy, ps.Switch) else []
        terms = inputs[len(fixed) :]
        products = [_times(term, y) for term in terms]
        if all(product is None for product in products):
            return None
        pairs = zip(terms, products, strict=True)
        return dy.owner.op(*fixed, *(term * y if p is None else p for term, p in pairs))
    elif _made_by(dy, SpecifyShape):
        return _times(inputs[0], y)
    elif _made_by(dy, Reshape) and dy.ndim == y.ndim:
        product = _times(inputs[0], Reshape(inputs[0].ndim)(y, inputs[0].shape))
        return None if product is None else dy.owner.op(pt.second(inputs[0], product), inputs[1])
    elif _made_by(dy, DimShuffle) and dy.owner.op.is_transpose:
        product = _times(inputs[0], y.dimshuffle(*map(int, np.argsort(dy.owner.op.new_order))))
        return None if product is None else dy.owner.op(pt.atleast_Nd(product, n=dy.ndim))
    elif _made_by(dy, _SCATTERING) and dy.ndim == y.ndim:
        return _scattered_times(dy, y)
    else:
        return None
    for i in candidates:
        if (product := _times(inputs[i], y)) is not None:
            return dy.owner.op(*inputs[:i], product, *inputs[i + 1 :])
    return None


@register_stabilize
@node_rewriter([SoftmaxGrad])
def po_log_softmax_gradient(fgraph: FunctionGraph, node: Apply) -> Sequence[Variable] | None:
    """The gradient of the logarithm divides by y, which may be 0, and softmax's multiplies back."""
    y, dy = node.inputs
    if not _made_by(y, Softmax) or (product := _times(dy, y)) is None:
        return None
    log_y = _stable_log(y)
    result = node.op.relative(LogSoftmaxGrad)(log_y, pt.second(log_y, product.astype(y.dtype)))
    copy_stack_trace(node.outputs, result)
    return [result]


# Also before PyTensor's canonical forms can hide that a divisor and an index belong together.
_early = in2out(po_log_softmax, po_log_softmax_gradient)
optdb.register("po_stable_softmax", _early, "fast_run", position=0.7)
