"""Decides which elementwise results are stored, and which are computed where they are used.

Reading an array costs about as much as four additions, and storing it more. So a cheap result is
computed again by each loop that needs it, which also spares the memory to keep it in.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.scalar import ScalarOp, Second
from pytensor.tensor.basic import Alloc
from pytensor.tensor.elemwise import CAReduce, Elemwise
from pytensor.tensor.shape import Shape, Shape_i

from pytensor_ops.native._scalar import cost_of, has_primitives, name_of
from pytensor_ops.program._graph import Graph, Node

Pattern = tuple[bool, ...]
# By the scalar Op's name, the primitive that folds it.
FOLDS = {"Mul": "multiply", "MulWithoutZeros": "multiply_nonzero"} | {
    name: name.lower() for name in ("AND", "Add", "Maximum", "Minimum", "OR", "XOR")
}
# A result with several uses is computed again if it reads one array and costs at most this much,
# or reads two, has two uses and costs the second.
_MOST_REPEATED = 30, 10
# Larger expressions are cut, since their blocks would not fit the L1 cache.
_MOST_NODES, _MOST_LEAVES = 48, 24


def pattern_of(variable: Variable) -> Pattern:
    return getattr(variable.type, "broadcastable", ())


def scalar_op_of(node: Node) -> Any:
    return getattr(node.op, "scalar_op", node.op)


def is_reduction(node: Node) -> bool:
    return isinstance(node.op, CAReduce)


def reduced_axes(node: Node) -> tuple[int, ...] | None:
    """None if the node is no reduction."""
    if not is_reduction(node):
        return None
    return tuple(range(node.inputs[0].ndim) if node.op.axis is None else node.op.axis)


def is_scalar_constant(variable: Variable) -> bool:
    return isinstance(variable, Constant) and all(pattern_of(variable))


def fits_a_loop(node: Node) -> bool:
    if not isinstance(node.op, Elemwise | ScalarOp | CAReduce) or node.op.destroy_map:
        return False
    op = scalar_op_of(node)
    can_fold = not is_reduction(node) or name_of(op) in FOLDS
    return can_fold and has_primitives(op, [*node.inputs, *node.outputs])


def _inputs_read(node: Node, looped: set[Node]) -> Iterable[Variable]:
    """Without those of which it needs only the shape."""
    if isinstance(node.op, Shape | Shape_i):
        return []
    is_fill = node in looped and isinstance(scalar_op_of(node), Second)
    return node.inputs[1:] if is_fill else node.inputs


@dataclass(eq=False)
class Expression:
    """A node, with the nodes that are computed inside it. The dictionaries are ordered sets."""

    node: Apply
    pattern: Pattern  # That of its loop.
    members: dict[Apply, None] = field(default_factory=dict)
    leaves: dict[Variable, None] = field(default_factory=dict)  # What it reads.
    outlines: dict[Variable, None] = field(default_factory=dict)  # What it needs the shape of.

    def whole_leaves(self) -> list[Variable]:
        """Those that are not broadcast, and so cost a pass over memory."""
        return [
            v
            for v in self.leaves
            if pattern_of(v) == self.pattern and not (v.owner and isinstance(v.owner.op, Alloc))
        ]

    def is_worth_repeating(self, uses: int) -> bool:
        arrays = max(len(self.whole_leaves()), 1)
        cost = sum(cost_of(scalar_op_of(node)) for node in self.members)
        return (arrays == 1 or arrays == uses == 2) and cost <= _MOST_REPEATED[arrays - 1]


def find_expressions(graph: Graph, looped: set[Node]) -> tuple[dict[Node, Expression], set[Node]]:
    """An expression for each node in `looped`, and those nodes that are computed inside others."""
    expressions: dict[Node, Expression] = {}
    inlined: set[Node] = set()
    made: dict[Variable, Expression] = {}
    outputs = set(graph.outputs)
    for node in filter(looped.__contains__, graph.nodes):
        shaped_like = node.inputs[0] if is_reduction(node) else node.outputs[0]
        own = expressions[node] = Expression(node, pattern_of(shaped_like))
        read = _inputs_read(node, looped)
        for variable in node.inputs:
            if variable not in read:
                own.outlines[variable] = None
            elif inner := made.get(variable):
                own.members |= inner.members
                own.leaves |= inner.leaves
                own.outlines |= inner.outlines
            elif not is_scalar_constant(variable):
                own.leaves[variable] = None
        own.members[node] = None
        if is_reduction(node) or len(node.outputs) > 1 or (result := node.outputs[0]) in outputs:
            continue
        users = [user for user in graph.users[result] if result in _inputs_read(user, looped)]
        # Under a broadcast, each of its elements would be computed many times.
        can_inline = all(
            user in looped and (is_reduction(user) or pattern_of(user.outputs[0]) == own.pattern)
            for user in users
        )
        is_small = len(own.members) <= _MOST_NODES and len(own.leaves) <= _MOST_LEAVES
        if can_inline and is_small and (len(users) <= 1 or own.is_worth_repeating(len(users))):
            made[result] = own
            inlined.add(node)
    return expressions, inlined
