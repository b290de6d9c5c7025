"""Orders a graph's steps, and joins the expressions that pass over the same arrays into loops.

Of the steps that are ready, the one nearest to an output goes first. So a layer's weight gradient
is computed before the gradients of earlier layers, and its operands are freed soon.
"""

import heapq
from collections import defaultdict
from dataclasses import dataclass, field
from enum import IntEnum

from pytensor.graph.basic import Apply, Constant, Variable

from pytensor_ops.native._expressions import (
    Expression,
    Pattern,
    find_expressions,
    fits_a_loop,
    is_reduction,
    pattern_of,
    reduced_axes,
)
from pytensor_ops.ops._base import is_update
from pytensor_ops.program._graph import Graph, Group, Node
from pytensor_ops.program._host_steps import is_arithmetic
from pytensor_ops.program._steps import Place

_MOST_JOINED, _MOST_LEAVES = 8, 32


@dataclass(eq=False)
class Loop:
    """The Op of a Group. Its inputs are the `leaves`, and then those that only give a shape."""

    pattern: Pattern
    nodes: list[Apply]  # In order.
    leaves: list[Variable]
    roots: list[Apply]  # Their outputs are the Group's.
    stored: set[Variable]  # The other outputs have only their shape.


class _Turn(IntEnum):
    # Views and small arrays, which cost little and may let two loops be joined.
    AT_ONCE = 0
    USUAL = 1
    # New values of shared variables. After all that could fail, they can be written in place.
    LAST = 2


@dataclass(eq=False)
class _Task:
    node: Node
    expression: Expression | None = None
    only_shape: bool = False
    needs: list[Variable] = field(default_factory=list)
    waits_for: set[Variable] = field(default_factory=set)
    turn: _Turn = _Turn.USUAL
    height: int = 0  # The longest way from here to an output.
    is_placed: bool = False


def _find_tasks(graph: Graph, places: dict[Variable, Place]) -> tuple[list[_Task], set[Node]]:
    """Also the nodes that run on the host."""
    places, on_host = dict(places), set()
    for node in graph.nodes:
        if is_arithmetic(graph, node, places):
            on_host.add(node)
            places.update(dict.fromkeys(node.outputs, Place.HOST))
    looped = {node for node in graph.nodes if node not in on_host and fits_a_loop(node)}
    expressions, inlined = find_expressions(graph, looped)
    tasks: list[_Task] = []
    needed = set(graph.outputs)
    for node in reversed(graph.nodes):
        if needed.isdisjoint(node.outputs):
            continue
        task = _Task(node, own := expressions.get(node), only_shape=node in inlined)
        task.needs = list(dict.fromkeys([*own.leaves, *own.outlines] if own else node.inputs))
        needed.update(task.needs)
        tasks.append(task)
    return tasks[::-1], on_host


class _Scheduler:
    def __init__(self, graph: Graph, places: dict[Variable, Place]) -> None:
        self.graph, self.outputs = graph, set(graph.outputs)
        self.tasks, on_host = _find_tasks(graph, places)
        self.users: dict[Variable, list[_Task]] = defaultdict(list)
        for task in self.tasks:
            task.waits_for = {
                v for v in task.needs if v not in places and not isinstance(v, Constant)
            }
            for variable in task.needs:
                self.users[variable].append(task)
        for task in reversed(self.tasks):
            later = [user for v in task.node.outputs for user in self.users[v]]
            task.height = 1 + max((user.height for user in later), default=0)
            task.turn = _Turn.AT_ONCE if task.node in on_host else self._turn(task, later)

    def _turn(self, task: _Task, later: list[_Task]) -> _Turn:
        node, own = task.node, task.expression
        if task.only_shape:
            return _Turn.AT_ONCE
        may_wait = is_update(node) or (own and not is_reduction(node))
        is_returned = any(v in self.outputs and v not in self.graph.updates for v in node.outputs)
        if may_wait and not is_returned and all(user.turn is _Turn.LAST for user in later):
            return _Turn.LAST
        pattern = own.pattern if own else max(map(pattern_of, node.outputs), key=len)
        is_view = getattr(node.op, "view_map", None)
        is_small = pattern.count(False) <= 1 and (own or len(node.outputs) == 1)
        return _Turn.AT_ONCE if is_view or is_small else _Turn.USUAL

    def _joined_with(self, first: _Task) -> list[_Task]:
        """`first`, and the ready expressions that read the same arrays, or its results."""
        group: list[_Task] = []
        made: set[Variable] = set()
        leaves: set[Variable] = set()
        axes, candidates = None, [first]
        while candidates and len(group) < _MOST_JOINED:
            task = candidates.pop(0)
            own, own_axes = task.expression, reduced_axes(task.node)
            if task.is_placed or not own or task.only_shape or not task.waits_for <= made:
                continue
            if group and (
                (task.turn is _Turn.LAST) != (first.turn is _Turn.LAST)
                or own.pattern != getattr(first.expression, "pattern", None)
                or (None not in (axes, own_axes) and axes != own_axes)
                or len(leaves.union(own.leaves)) > _MOST_LEAVES
            ):
                continue
            task.is_placed, axes = True, axes if own_axes is None else own_axes
            group.append(task)
            results = task.node.outputs if own_axes is None else []
            made.update(results)
            for variable in [*results, *(v for v in own.whole_leaves() if v not in leaves)]:
                candidates += self.users[variable]
            leaves.update(own.leaves)
        return group

    def _is_read_outside(self, variable: Variable, group: list[_Task]) -> bool:
        return variable in self.outputs or any(
            user not in group
            and not user.only_shape
            and (not user.expression or variable in user.expression.leaves)
            for user in self.users[variable]
        )

    def _loop(self, group: list[_Task]) -> Group:
        expressions = [task.expression for task in group if task.expression]
        roots, only_shape = [own.node for own in expressions], group[0].only_shape
        outputs = [v for node in roots for v in node.outputs]
        nodes = list({node: None for own in expressions for node in own.members})
        needs = {v: None for task in group for v in task.needs if v not in outputs}
        read = {v for own in expressions for v in own.leaves if not only_shape}
        leaves = [v for v in needs if v in read]
        stored = {v for v in outputs if not only_shape and self._is_read_outside(v, group)}
        op = Loop(expressions[0].pattern, nodes, leaves, roots, stored)
        inputs = [*leaves, *(v for v in needs if v not in read)]
        return Group(op, inputs, outputs, [*roots, *(n for n in nodes if n not in roots)])

    def order(self) -> list[Node]:
        position = {task: i for i, task in enumerate(self.tasks)}
        ready = [(t.turn, t.height, position[t]) for t in self.tasks if not t.waits_for]
        heapq.heapify(ready)
        order: list[Node] = []
        while ready:
            if (task := self.tasks[heapq.heappop(ready)[2]]).is_placed:
                continue
            group = self._joined_with(task) or [task]
            task.is_placed = True
            order.append(self._loop(group) if task.expression else task.node)
            for variable in order[-1].outputs:
                for user in self.users[variable]:
                    user.waits_for.discard(variable)
                    if not user.waits_for:
                        heapq.heappush(ready, (user.turn, user.height, position[user]))
        return order


def fused_order(graph: Graph, places: dict[Variable, Place]) -> list[Node]:
    """`places` are those of the graph's inputs."""
    return _Scheduler(graph, places).order()
