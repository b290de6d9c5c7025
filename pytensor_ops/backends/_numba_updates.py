"""Compiles an optimiser's steps apart from the rest of a function, under Numba.

Numba's compile time grows with the square of a function's inputs and outputs, and an optimiser's
state multiplies both. Apart, the steps share a few small functions, which Python calls in turn.
"""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.destroyhandler import DestroyHandler
from pytensor.graph.fg import FunctionGraph
from pytensor.tensor import TensorType

from pytensor_ops.ops._base import NativeOp

# Up to this many updated arrays, one function compiles as fast.
_MOST_TOGETHER = 30

Compiled = Callable[..., Sequence[Any]]
# With its inputs and outputs.
Part = tuple[Compiled, list[Variable], list[Variable]]


def _belongs_to_updates(node: Apply) -> bool:
    """An update, or a check that updates wait for."""
    return isinstance(node.op, NativeOp) and (node.op.is_update or node.op.only_checks)


def late_nodes(fgraph: FunctionGraph) -> list[Apply]:
    """The optimiser's nodes and those that must follow them, in order. Empty if not worth it."""
    steps = [node for node in fgraph.apply_nodes if _belongs_to_updates(node)]
    if sum(len(node.outputs) for node in steps) <= _MOST_TOGETHER:
        return []
    late: dict[Apply, None] = {}
    orderings = fgraph.orderings()
    for node in fgraph.toposort():
        before = [*(variable.owner for variable in node.inputs), *orderings.get(node, ())]
        if _belongs_to_updates(node) or any(other in late for other in before):
            late[node] = None
    # Other types change on their way through Python.
    crossing = (variable for node in late for variable in (*node.inputs, *node.outputs))
    return list(late) if all(isinstance(v.type, TensorType) for v in crossing) else []


def in_parts(
    fgraph: FunctionGraph, late: list[Apply], jit: Callable[[FunctionGraph], Compiled]
) -> Compiled:
    is_late = set(late)
    needed = dict.fromkeys([*(v for node in late for v in node.inputs), *fgraph.outputs])
    early = [v for v in needed if v.owner and v.owner not in is_late]
    parts: list[Part] = []
    if early:
        ops = fgraph.apply_nodes - is_late
        used = {v for node in ops for v in node.inputs}
        inputs = [v for v in fgraph.inputs if v in used]
        # The handler orders the nodes that work in place.
        parts.append(
            (jit(FunctionGraph(inputs, early, features=[DestroyHandler()])), inputs, early)
        )
    alike: dict[Any, Compiled] = {}
    for node in late:
        # An optimiser's kernel does not depend on static shapes.
        loose = _belongs_to_updates(node)
        key = node.op, *((v.dtype, v.ndim) if loose else v.type for v in node.inputs)
        if key not in alike:
            alone = Apply(
                node.op, [v.type() for v in node.inputs], [v.type() for v in node.outputs]
            )
            alike[key] = jit(FunctionGraph(alone.inputs, alone.outputs, clone=False))
        parts.append((alike[key], node.inputs, node.outputs))
    constants = [v for v in needed if isinstance(v, Constant)]
    return _chained(parts, fgraph.inputs, constants, fgraph.outputs)


def _chained(
    parts: list[Part], inputs: list[Variable], constants: list[Constant], outputs: list[Variable]
) -> Compiled:
    # Values go by their place in one list, which costs a call the least.
    listed = [*inputs, *constants, *(v for _, _, made in parts for v in made)]
    place = {v: i for i, v in enumerate(listed)}

    def getter(variables: list[Variable]) -> Callable[[list[Any]], Sequence[Any]]:
        places = [place[v] for v in variables]
        return itemgetter(*places) if len(places) > 1 else lambda held: [held[i] for i in places]

    calls = [(function, getter(given)) for function, given, _ in parts]
    data, results = [constant.data for constant in constants], getter(outputs)

    def run(*arguments: Any) -> Sequence[Any]:
        values = [*arguments, *data]
        for function, given in calls:
            values += function(*given(values))
        return results(values)

    return run
