"""Gives a norm the passes around it: its statistics, a residual sum and an activation.

The norm's gradient takes the activation's too. It finds the activation's input again from x, so
that array is never stored.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import pytensor.scalar as ps
from pytensor.compile import optdb
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import copy_stack_trace, graph_rewriter
from pytensor.graph.traversal import ancestors
from pytensor.tensor.elemwise import Elemwise

from pytensor_ops.ops._base import NativeOp
from pytensor_ops.ops.activations import ActivationGrad, Relu, ReluGrad
from pytensor_ops.ops.fused_norm import FusedNormalize, FusedNormalizeGrad, MeasureAndNormalize
from pytensor_ops.ops.gelu import GeluGrad
from pytensor_ops.ops.norm import STATISTICS, Moments, Normalize, NormalizeGrad
from pytensor_ops.rewrites.activations import activation_props

Props = dict[str, Any]


def _users(fgraph: FunctionGraph, variable: Variable) -> list[Apply]:
    return [user for user, _ in fgraph.clients[variable]]


def _only_result(fgraph: FunctionGraph, node: Apply) -> list[Variable]:
    """The first output of the node's user, if it has only one user."""
    users = [user for output in node.outputs for user in _users(fgraph, output)]
    return users[0].outputs[:1] if len(users) == 1 else []


def _replace(
    fgraph: FunctionGraph, old: list[Variable], op: NativeOp, inputs: list[Variable]
) -> None:
    new = Apply(op, inputs, [variable.type() for variable in old]).outputs
    copy_stack_trace(old, new)
    fgraph.replace_all(list(zip(old, new, strict=True)), reason="po_fuse_norm")


def _is_alike(a: Variable, b: Variable) -> bool:
    """Whether an elementwise Op of the two would neither cast nor broadcast."""
    return (a.dtype, a.type.broadcastable) == (b.dtype, b.type.broadcastable)


def _matches(variable: Variable, pattern: Any) -> bool:
    """A pattern is a variable, a number, or a scalar Op's class with its operands' patterns."""
    if isinstance(pattern, Variable):
        return variable is pattern
    if isinstance(pattern, int):
        is_scalar = isinstance(variable, Constant) and variable.data.size == 1
        return is_scalar and variable.data.item() == pattern
    kind, *operands = pattern
    node = variable.owner
    if not node or not isinstance(node.op, Elemwise) or not isinstance(node.op.scalar_op, kind):
        return False
    return len(node.inputs) == len(operands) and all(map(_matches, node.inputs, operands))


def _other_operand(node: Apply, kind: type, known: Variable) -> Variable | None:
    """That of a node which combines `known` and one more by a commutative scalar Op."""
    if len(node.inputs) != 2 or not _matches(node.outputs[0], (kind, *node.inputs)):
        return None
    other = node.inputs[node.inputs[0] is known]
    return other if _is_alike(other, node.outputs[0]) else None


def _activation_of(node: Apply, z: Variable) -> Props | None:
    """The props that make a norm do this node's work, or that of its gradient's node."""
    if props := activation_props(node.op):
        return props
    # At a tie, PyTensor gives the gradient to the first operand.
    for slope_at_zero, operands in enumerate([(0, z), (z, 0)]):
        if any(_matches(y, (ps.Maximum, *operands)) and _is_alike(y, z) for y in node.outputs):
            return {"activation": "maximum", "parameter": float(slope_at_zero)}
    return None


class _Undoing(NamedTuple):
    """An activation's gradient, from dy to dz."""

    dy: Variable
    dz: Variable
    first: Apply  # The node that reads the activation's input or output.


def _undoings(fgraph: FunctionGraph, z: Variable, y: Variable, props: Props) -> Iterator[_Undoing]:
    if props["activation"] == "maximum":
        yield from _undoings_of_maximum(fgraph, z, y)
        return
    read = y if isinstance(y.owner.op, Relu) else z
    for node in _users(fgraph, read):
        is_gradient = len(node.inputs) == 2 and node.inputs[1] is not read
        if is_gradient and _activation_of(node, z) == props:
            yield _Undoing(node.inputs[1], node.outputs[0], node)


def _undoings_of_maximum(fgraph: FunctionGraph, z: Variable, y: Variable) -> Iterator[_Undoing]:
    """dz = mask * dy, where each version of PyTensor spells the mask in its own way."""
    if y.owner.inputs[0] is z:
        spellings: list[Any] = [(ps.EQ, y, z), (ps.GE, z, 0)]
    else:
        spellings = [(ps.Sub, 1, (ps.EQ, y, 0)), (ps.Sub, 1, (ps.GE, 0, z))]
    for comparison in dict.fromkeys(_users(fgraph, z) + _users(fgraph, y)):
        for mask in [*comparison.outputs, *_only_result(fgraph, comparison)]:
            is_mask = any(_matches(mask, spelling) for spelling in spellings)
            for dz in _only_result(fgraph, mask.owner) if is_mask else []:
                dy = _other_operand(dz.owner, ps.Mul, mask)
                if dy is not None and _is_alike(dy, z):
                    yield _Undoing(dy, dz, comparison)


def _take_activation(
    fgraph: FunctionGraph, norm: Apply, z: Variable, residuals: list[Variable]
) -> tuple[Variable, Props]:
    """The output of z's activation and its props, after joining the gradients. Otherwise z."""
    users = _users(fgraph, z)
    for forward in users:
        is_gradient = isinstance(forward.op, ActivationGrad | ReluGrad | GeluGrad)
        if not is_gradient and (props := _activation_of(forward, z)):
            break
    else:
        return z, {}
    [y], joined = forward.outputs, []
    for undoing in _undoings(fgraph, z, y, props):
        dz_users = _users(fgraph, undoing.dz)
        # Others can have dz only as the residual's gradient.
        for user in dz_users if residuals or len(dz_users) == 1 else []:
            if user.op == norm.op.relative(NormalizeGrad) and user.inputs[:-1] == norm.inputs:
                joined.append((undoing, user))
                break
    if set(users) - {forward, *(undoing.first for undoing, _ in joined)}:
        return z, {}  # z would have to be stored all the same.
    for undoing, gradient in joined:
        old = [*gradient.outputs, *[undoing.dz] * len(residuals)]
        op = norm.op.relative(FusedNormalizeGrad, **props)
        _replace(fgraph, old, op, [*norm.inputs, undoing.dy, *residuals])
    return y, props


def _can_measure(norm: Apply, others: list[Variable]) -> bool:
    """Whether the statistics are the Moments of x, and the other inputs do not wait for them."""
    x, statistics = norm.inputs[0], norm.inputs[STATISTICS]
    moments = statistics[0].owner
    if not norm.op.own or not moments or moments.op != norm.op.relative(Moments):
        return False
    are_its_own = (moments.inputs, moments.outputs) == ([x], statistics)
    return are_its_own and set(statistics).isdisjoint(ancestors(others, [x]))


def _fuse(fgraph: FunctionGraph, norm: Apply) -> None:
    [z], residuals = norm.outputs, []
    for total in _only_result(fgraph, norm):
        residual = _other_operand(total.owner, ps.Add, z)
        if residual is not None and _is_alike(z, total):
            z, residuals = total, [residual]
    y, props = _take_activation(fgraph, norm, z, residuals)
    x, weight, bias, *statistics = norm.inputs
    if _can_measure(norm, others := [weight, bias, *residuals]):
        op = norm.op.relative(MeasureAndNormalize, **props)
        _replace(fgraph, [y, *statistics], op, [x, *others])
    elif residuals or props:
        _replace(fgraph, [y], norm.op.relative(FusedNormalize, **props), [*norm.inputs, *residuals])


@graph_rewriter
def po_fuse_norm(fgraph: FunctionGraph) -> None:
    for node in fgraph.toposort():
        if isinstance(node.op, Normalize):
            _fuse(fgraph, node)


# After the convolutions have taken theirs, and before a ReLU joins PyTensor's loops.
optdb.register("po_fuse_norm", po_fuse_norm, "fast_run", position=48.65)
