"""Finds batch norms that are spelled out in arithmetic, as Lasagne's are, and gives them our Ops.

The spelling is `(x - mean) * (gamma * inv_std) + beta`, where `mean` is `x.mean(axes)` and
`inv_std` is `inv(sqrt(x.var(axes) + epsilon))`. A rewrite would come too late, since by then the
gradient has been spelled out too. So `grad` and `function` both look for it.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Constant, Variable, equal_computations
from pytensor.graph.traversal import ancestors
from pytensor.tensor.elemwise import DimShuffle, Elemwise

from pytensor_ops.ops.norm import batch_norm, batch_statistics


class _NoMatch(Exception):
    pass


def _operands(variable: Variable, kind: type, count: int = 2) -> list[Any]:
    node = variable.owner
    if not node or not isinstance(node.op, Elemwise) or not isinstance(node.op.scalar_op, kind):
        raise _NoMatch
    if len(node.inputs) != count:
        raise _NoMatch
    return node.inputs


def _unexpanded(variable: Any) -> Any:
    """The scalar or vector to which a dimshuffle has added axes."""
    node = variable.owner
    is_expanded = node and isinstance(node.op, DimShuffle) and node.inputs[0].ndim <= 1
    return node.inputs[0] if is_expanded else variable


def _number(variable: Variable) -> float:
    variable = _unexpanded(variable)
    if not isinstance(variable, Constant) or variable.ndim:
        raise _NoMatch
    return float(variable.data)


def _per_channel(variable: Any, axis: int) -> Any:
    """The scalar or vector that the variable lays along this axis."""
    value = _unexpanded(variable)
    if value.ndim > 1 or (value.ndim == 1 and variable.owner.op.new_order[axis] != 0):
        raise _NoMatch
    return value


def _without_zero(variable: Variable) -> tuple[Any, list[Any]]:
    """Lasagne adds `0 * average` to each statistic, so that the average's default update runs."""
    try:
        statistic, zero = _operands(variable, ps.Add)
        if _number(_operands(zero, ps.Mul)[0]) == 0:
            return statistic, [zero]
    except _NoMatch:
        pass
    return variable, []


def _definitions(y: Any, named: set[Variable]) -> dict[Variable, Any]:
    """The norm's result, mean and variance, each with the same value from our Ops."""
    product, shift = _operands(y, ps.Add)
    centered, factor = _operands(product, ps.Mul)
    x, wide_mean = _operands(centered, ps.Sub)
    scale, wide_inv_std = _operands(factor, ps.Mul)
    if _unexpanded(wide_mean).ndim != 1 or x.ndim < 2 or y.dtype not in ("float32", "float64"):
        raise _NoMatch
    if 0 not in (order := wide_mean.owner.op.new_order):
        raise _NoMatch
    axis = order.index(0)
    mean, mean_zeros = _without_zero(_per_channel(wide_mean, axis))
    inv_std, std_zeros = _without_zero(_per_channel(wide_inv_std, axis))
    [std] = _operands(inv_std, ps.Reciprocal, 1)
    variance, epsilon = _operands(_operands(std, ps.Sqrt, 1)[0], ps.Add)
    others = tuple(d for d in range(x.ndim) if d != axis)
    if x.dtype != y.dtype or _number(epsilon) < 0:
        raise _NoMatch
    if not equal_computations([mean, variance], [x.mean(others), x.var(others)], [x], [x]):
        raise _NoMatch

    gamma, beta = _per_channel(scale, axis), _per_channel(shift, axis)
    kept = [x, gamma, beta, *mean_zeros, *std_zeros]
    if not named.isdisjoint(set(ancestors(y.owner.inputs, kept)) - set(kept)):
        raise _NoMatch
    beta = sum(mean_zeros + std_zeros, beta)
    gamma, beta = (
        pt.broadcast_to(v, [x.shape[axis]]) if all(v.broadcastable) else v for v in (gamma, beta)
    )
    last = axis == x.ndim - 1 > 1
    moved = x if last else pt.moveaxis(x, axis, 1)
    new = batch_norm(moved, gamma, beta, epsilon=_number(epsilon), channels_last=last)
    pairs = dict(zip((mean, variance), batch_statistics(moved, channels_last=last), strict=True))
    pairs[y] = new if last else pt.moveaxis(new, 1, axis)
    if any((a.dtype, a.broadcastable) != (b.dtype, b.broadcastable) for a, b in pairs.items()):
        raise _NoMatch
    return pairs


@contextmanager
def using_our_norms(outputs: Sequence[Variable], named: Sequence[Variable]) -> Iterator[None]:
    """Inside the block, our Ops compute each such norm behind the outputs.

    The variables stay the same objects and only their owners change, because `wrt`, `givens` and
    default updates refer to them. A norm is left alone if a variable inside it is `named`.
    """
    definitions: dict[Variable, Any] = {}
    spared = set(named)
    for variable in ancestors(outputs):
        try:
            definitions |= _definitions(variable, spared)
        except _NoMatch:
            continue
    owners = {old: (old.owner, old.index) for old in definitions}
    try:
        for old, new in definitions.items():
            old.owner = None
            Apply(pt.tensor_copy, [old.type.filter_variable(new)], [old])
        yield
    finally:
        for old, (owner, index) in owners.items():
            old.owner, old.index = owner, index
