"""The order of a graph's nodes, and which updates may write over their old values."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

from pytensor.graph.basic import Variable

from pytensor_ops.ops._base import is_update
from pytensor_ops.program._graph import Graph, Node, members


def is_final_update(graph: Graph, node: Node) -> bool:
    """Whether it is an update, such as an optimiser's, whose results nothing else computes with."""
    return all(map(is_update, members(node))) and not any(graph.users[v] for v in node.outputs)


def schedule(graph: Graph) -> list[Node]:
    """Steps that may work in place come last, once all else has read the old values or failed."""
    return sorted(graph.nodes, key=partial(is_final_update, graph))


class Overwrites:
    """Follows views of the graph's inputs, to tell when an update may write over one."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._updates = graph, graph.updates
        # For each variable, the inputs whose memory it may share.
        self._views: dict[Variable, set[Variable]] = {v: {v} for v in graph.inputs}

    def note_view(self, node: Node) -> None:
        """The node's outputs may share memory with its inputs."""
        shared = set().union(*(self._views.get(v, ()) for v in node.inputs))
        self._views.update(dict.fromkeys(node.outputs, shared))

    def allowed(self, order: Sequence[Node], position: int) -> set[Variable]:
        """The outputs of the node at `position` that may be written over the input they update."""
        node = order[position]
        if not self._updates or not is_final_update(self._graph, node):
            return set()
        read = [*self._graph.outputs, *(v for n in order[position:] for v in n.inputs)]
        readers = Counter(old for v in read for old in self._views.get(v, ()))
        pairs = [
            (n.outputs[i], n.inputs[j]) for n in members(node) for i, j in n.op.may_overwrite(n)
        ]
        return {new for new, old in pairs if self._updates.get(new) is old and readers[old] == 1}
