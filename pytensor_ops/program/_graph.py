"""A graph as the planner sees it: nodes in order, with each `ifelse` holding its own branches."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import toposort

from pytensor_ops import _compat


@dataclass(eq=False)
class Group:
    """Stands where an Apply would, for some nodes that run as one step."""

    op: Any
    inputs: Sequence[Variable]
    outputs: Sequence[Variable]
    members: Sequence[Apply]  # An error names the first.


Node: TypeAlias = Apply | Group


def members(node: Node) -> Sequence[Apply]:
    return node.members if isinstance(node, Group) else [node]


@dataclass(eq=False)
class Branches:
    """The Op of a lazy `ifelse`. Both graphs take the node's inputs after the condition."""

    if_true: "Graph"
    if_false: "Graph"


class Graph:
    """`updates` maps each output that replaces an input to that input."""

    def __init__(
        self,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        updates: dict[Variable, Variable] | None = None,
    ) -> None:
        self.inputs, self.outputs, self.updates = inputs, outputs, updates or {}
        self.nodes = _with_lazy_branches(list(toposort(outputs, blockers=inputs)), outputs)
        self.users: dict[Variable, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for variable in dict.fromkeys(node.inputs):
                self.users[variable].append(node)


def _branch(node: Apply, position: int) -> tuple[Apply, bool] | None:
    """The branch that an input belongs to, if the node is an `ifelse`."""
    if not isinstance(node.op, _compat.IfElse) or position == 0:
        return None
    return node, position <= len(node.outputs)


def _with_lazy_branches(nodes: list[Apply], outputs: Collection[Variable]) -> list[Node]:
    """A node that only one branch needs moves into that branch."""
    if not any(isinstance(node.op, _compat.IfElse) for node in nodes):
        return list(nodes)
    needed_by: dict[Variable, set[Any]] = defaultdict(set, {v: {None} for v in outputs})
    inside: dict[Apply, list[Apply]] = defaultdict(list)
    outside: list[Apply] = []
    for node in reversed(nodes):
        needs = set().union(*(needed_by[v] for v in node.outputs))
        home = needs.pop() if len(needs) == 1 else None
        (inside[home[0]] if home else outside).append(node)
        for position, variable in enumerate(node.inputs):
            needed_by[variable].add(home or _branch(node, position))
    return [
        _lazy(node, inside[node]) if isinstance(node.op, _compat.IfElse) else node
        for node in reversed(outside)
    ]


def _lazy(node: Apply, inside: list[Apply]) -> Group:
    condition, *results = node.inputs
    made = {v for inner in inside for v in inner.outputs}
    read = dict.fromkeys([*results, *(v for inner in inside for v in inner.inputs)])
    given = [v for v in read if v not in made and not isinstance(v, Constant)]
    count = len(node.outputs)
    op = Branches(Graph(given, results[:count]), Graph(given, results[count:]))
    return Group(op, [condition, *given], node.outputs, [node])
