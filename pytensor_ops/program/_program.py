"""A list of instructions, which the host runs in order to queue the device's work."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pytensor.graph.basic import Apply
from pytensor.graph.utils import get_variable_trace_string

from pytensor_ops.program._graph import Node, members
from pytensor_ops.program._steps import Place


class Instruction(NamedTuple):
    """Values live in numbered slots. `run` takes those it `reads`, and gives those it `writes`."""

    run: Callable[..., Sequence[Any]]
    reads: list[int]
    writes: list[int]
    node: Node | None = None  # A transfer has none.


def name_node(error: Exception, node: Apply) -> None:
    """Says where an error came from, unless a node inside this one has been named."""
    if "po_named" in vars(error):
        return
    vars(error)["po_named"] = True
    where = f"Apply node that caused the error: {node}{get_variable_trace_string(node.outputs[0])}"
    if len(error.args) == 1 and isinstance(error.args[0], str):
        error.args = (f"{error.args[0]}\n{where}",)
    else:
        error.add_note(where)


class Program:
    """From a graph's inputs to its outputs, each of which is where `gives` says.

    `slots` has each slot's first value. The inputs go into the first ones.
    """

    def __init__(
        self,
        instructions: list[Instruction],
        slots: list[Any],
        outputs: list[int],
        gives: list[Place],
    ) -> None:
        self._slots, self._outputs, self.gives = slots, outputs, gives
        # Emptying a slot after its last use returns its memory to the pool.
        last_use = {s: k for k, own in enumerate(instructions) for s in own.reads + own.writes}
        freed: list[list[int]] = [[] for _ in instructions]
        for slot in last_use.keys() - outputs:
            freed[last_use[slot]].append(slot)
        self._plan = [(*own, after) for own, after in zip(instructions, freed, strict=True)]

    def __call__(self, *inputs: Any, before: Callable[[Node], Any] | None = None) -> list[Any]:
        """`before` is told of each node as its step starts."""
        values = self._slots.copy()
        values[: len(inputs)] = inputs
        for run, reads, writes, node, freed in self._plan:
            if before and node:
                before(node)
            try:
                for slot, value in zip(writes, run(*[values[i] for i in reads]), strict=True):
                    values[slot] = value
            except Exception as error:
                if node:
                    name_node(error, members(node)[0])
                raise
            value = None  # It may be freed below.
            for slot in freed:
                values[slot] = None
        return [values[slot] for slot in self._outputs]
