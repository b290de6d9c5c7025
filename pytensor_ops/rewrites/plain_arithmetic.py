"""Hides a large graph's plain arithmetic from PyTensor's rewrites, for the "NATIVE" mode.

Those rewrites take about a millisecond a node, and a network has thousands of sums and products
that gain nothing by them. What matters is that a formula such as log(sigmoid(x)) becomes stable. So
every node near a logarithm, an exponential or their kin stays in view, as does every other Op.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from pytensor import scalar as ps
from pytensor.compile import optdb
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.graph.rewriting.basic import graph_rewriter
from pytensor.tensor import special
from pytensor.tensor.basic import MakeVector, ScalarFromTensor
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Dot, Prod, Sum
from pytensor.tensor.rewriting.shape import ShapeOptimizer
from pytensor.tensor.shape import Reshape, Shape
from pytensor.tensor.subtensor import Subtensor

from pytensor_ops.ops.softmax import Softmax
from pytensor_ops.rewrites._inner import core_op, has_inner_graph

# A graph with fewer nodes is rewritten whole.
LEAST_NODES = 600
# A stabilising rewrite matches nodes up to this far from a delicate one.
_REACH = 4
# A scalar with more uses than this, such as a learning rate, ties no formula together.
_MOST_USES = 8

_SQUASHING = ps.Sigmoid, ps.Erf
_PLAIN_SCALAR = (
    *(ps.Abs, ps.Add, ps.Cast, ps.Identity, ps.LogicalComparison, ps.Maximum, ps.Minimum, ps.Mul),
    *(ps.Neg, ps.Pow, ps.Reciprocal, ps.Second, ps.Sqr, ps.Sqrt, ps.Sub, ps.Tanh, ps.TrueDiv),
    *_SQUASHING,
)
_PLAIN = DimShuffle, MakeVector, Prod, Reshape, ScalarFromTensor, Shape, Subtensor, Sum


class Hidden(Op):
    """Stands for another Op, which no rewrite then recognises."""

    __props__ = ("op",)

    def __init__(self, op: Op) -> None:
        self.op = op

    def make_node(self, *inputs: Any) -> Apply:
        node = self.op.make_node(*inputs)
        return Apply(self, node.inputs, [output.type() for output in node.outputs])

    def perform(self, node: Apply, inputs: Sequence[Any], output_storage: Any) -> None:
        own = Apply(self.op, node.inputs, [output.type() for output in node.outputs])
        self.op.perform(own, inputs, output_storage)

    def do_constant_folding(self, fgraph: FunctionGraph, node: Apply) -> bool:
        return False


def _scalar_op(node: Apply | None) -> Any:
    return node.op.scalar_op if node and isinstance(node.op, Elemwise) else None


def _is_squashed(variable: Variable, depth: int) -> bool:
    """Whether it is a sigmoid or an error function, or within `depth` elementwise Ops of one."""
    if (op := _scalar_op(variable.owner)) is None or isinstance(op, _SQUASHING):
        return op is not None
    return depth > 0 and any(_is_squashed(v, depth - 1) for v in variable.owner.inputs)


def _reach_of(node: Apply) -> int | None:
    """How far around a node the graph must stay in view. None if it may be hidden itself."""
    op = _scalar_op(node)
    if isinstance(node.op, Softmax | special.Softmax | special.LogSoftmax):
        return _REACH
    if type(core_op(node)).__module__.startswith("pytensor.tensor.linalg"):
        return _REACH  # As in inv(a) @ b, which becomes a solve.
    if op is None:
        return None if isinstance(node.op, _PLAIN) or isinstance(core_op(node), Dot) else 0
    if not isinstance(op, _PLAIN_SCALAR):
        return _REACH
    # The gradient of a logarithm divides by its argument.
    if isinstance(op, ps.TrueDiv | ps.Reciprocal) and _is_squashed(node.inputs[-1], 2):
        return _REACH
    # As in 1 - sigmoid(x).
    if isinstance(op, ps.Add | ps.Sub) and any(_is_squashed(v, 0) for v in node.inputs):
        return 0
    return None


def _cancels(node: Apply) -> bool:
    """As in (w + g) - w, which is how pytensor-ml passes a gradient on. It would round g away."""
    if not isinstance(_scalar_op(node), ps.Sub):
        return False
    first = node.inputs[0].owner
    return isinstance(_scalar_op(first), ps.Add | ps.Sub) and node.inputs[1] in first.inputs


def _neighbours(fgraph: FunctionGraph, node: Apply) -> Iterator[Apply]:
    for variable in (*node.inputs, *node.outputs):
        users = [user for user, _ in fgraph.clients[variable]]
        is_scalar = all(getattr(variable.type, "broadcastable", ()))
        if not is_scalar or len(users) <= _MOST_USES:
            yield from filter(None, [variable.owner, *users])


def _in_view(fgraph: FunctionGraph) -> set[Apply]:
    shown: set[Apply] = set()
    frontier: set[Apply] = set()
    of_constants: set[Variable] = set()
    for node in fgraph.toposort():
        if all(isinstance(v, Constant) or v in of_constants for v in node.inputs):
            of_constants.update(node.outputs)
            shown.add(node)  # So that it is folded.
        elif (reach := _reach_of(node)) is not None:
            (frontier if reach else shown).add(node)
            shown.update(v.owner for v in node.inputs if _is_squashed(v, 0))
        if _cancels(node):
            shown.update([node, node.inputs[0].owner])
    near = set(frontier)
    for _ in range(_REACH):
        frontier = {other for node in frontier for other in _neighbours(fgraph, node)} - near
        near |= frontier
    return shown | near


# The nodes belong to this function alone, so their Ops are simply exchanged.
@graph_rewriter
def _hide(fgraph: FunctionGraph) -> None:
    if len(fgraph.apply_nodes) >= LEAST_NODES:
        for node in fgraph.apply_nodes - _in_view(fgraph):
            node.op = Hidden(node.op)


@graph_rewriter
def _track_shapes(fgraph: FunctionGraph) -> None:
    """In place of ShapeOpt, which is slow and sees little past hidden Ops. A scan needs it."""
    ops = [node.op for node in fgraph.apply_nodes]
    if not any(isinstance(op, Hidden) for op in ops) or any(map(has_inner_graph, ops)):
        ShapeOptimizer().rewrite(fgraph)


@graph_rewriter
def _reveal(fgraph: FunctionGraph) -> None:
    for node in fgraph.apply_nodes:
        if isinstance(node.op, Hidden):
            node.op = node.op.op


# Around PyTensor's own rewrites, but after ours for pytensor-ml and before ours for the kernels.
optdb.register("po_hide_arithmetic", _hide, "po_native", position=0.03)
optdb.register("po_track_shapes", _track_shapes, "po_native", position=0.1)
optdb.register("po_reveal_arithmetic", _reveal, "po_native", position=3.2)
