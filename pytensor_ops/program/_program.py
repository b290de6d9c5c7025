"""A list of instructions, which the host runs in order to queue the device's work."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pytensor_ops.cuda._lower import Place


class Instruction(NamedTuple):
    """Values live in numbered slots. `run` takes those it `reads`, and gives those it `writes`."""

    run: Callable[..., Sequence[Any]]
    reads: list[int]
    writes: list[int]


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
        last_use = {
            s: k for k, (_, reads, writes) in enumerate(instructions) for s in reads + writes
        }
        freed: list[list[int]] = [[] for _ in instructions]
        for slot in last_use.keys() - outputs:
            freed[last_use[slot]].append(slot)
        self._plan = [(*own, after) for own, after in zip(instructions, freed, strict=True)]

    def __call__(self, *inputs: Any) -> list[Any]:
        values = self._slots.copy()
        values[: len(inputs)] = inputs
        for run, reads, writes, freed in self._plan:
            for slot, value in zip(writes, run(*[values[i] for i in reads]), strict=True):
                values[slot] = value
            value = None  # It may be freed below.
            for slot in freed:
                values[slot] = None
        return [values[slot] for slot in self._outputs]
