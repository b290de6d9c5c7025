"""Turns a graph into a Program: a step for each node, and a transfer wherever one is needed."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph

from pytensor_ops.cuda._lower import Context, Place, Step, lower
from pytensor_ops.cuda._status import Status
from pytensor_ops.program import _host_steps
from pytensor_ops.program._program import Instruction, Program
from pytensor_ops.program._schedule import Overwrites, schedule


class _Slots:
    """Where each variable is. It has a slot where it is made, and one where it is moved to."""

    def __init__(self, status: Status) -> None:
        self.places: dict[Variable, Place] = {}
        self.first_values: list[Any] = []
        self.instructions: list[Instruction] = []
        self._status = status
        self._numbers: dict[tuple[Variable, Place], int] = {}

    def _new(self, variable: Variable, place: Place, value: Any = None) -> int:
        self._numbers[variable, place] = len(self.first_values)
        self.first_values.append(value)
        return self._numbers[variable, place]

    def define(self, variable: Variable, place: Place, value: Any = None) -> int:
        self.places[variable] = place
        return self._new(variable, place, value)

    def define_constants(self, variables: Sequence[Variable]) -> None:
        for variable in variables:
            if isinstance(variable, Constant) and variable not in self.places:
                self.define(variable, Place.HOST, variable.data)

    def find(self, variable: Variable, place: Place | None = None) -> int:
        """Its slot in that place, after a transfer if there is none yet. None is where it is."""
        home = self.places[variable]
        if place is None or not _host_steps.is_array(variable):
            place = home
        if (variable, place) not in self._numbers:
            move = (
                _host_steps.uploader(home)
                if place is Place.DEVICE
                else _host_steps.downloader(variable, self._status)
            )
            origin = self._numbers[variable, home]
            self.instructions.append(Instruction(move, [origin], [self._new(variable, place)]))
        return self._numbers[variable, place]

    def add_step(self, node: Apply, step: Step) -> None:
        wanted = [
            Place.HOST if i in step.from_host else None if i in step.as_they_are else Place.DEVICE
            for i in range(len(node.inputs))
        ]
        reads = list(map(self.find, node.inputs, wanted))
        gives = step.gives or [Place.DEVICE] * len(node.outputs)
        writes = [self.define(*pair) for pair in zip(node.outputs, gives, strict=True)]
        self.instructions.append(Instruction(step.run, reads, writes))


@dataclass
class Planner:
    """Plans one function, with its inner graphs."""

    settings: Any  # The linker.
    status: Status
    # The Ops that have to run on the host, with the reasons.
    on_host: list[str] = field(default_factory=list)

    def plan(
        self,
        fgraph: FunctionGraph,
        places: Sequence[Place],
        updates: dict[Variable, Variable] | None = None,
    ) -> Program:
        """`places` are the inputs'. `updates` maps the outputs that may overwrite one to it."""
        slots, order = _Slots(self.status), schedule(fgraph)
        overwrites = Overwrites(fgraph, updates or {})
        for variable, place in zip(fgraph.inputs, places, strict=True):
            slots.define(variable, place)
        for position, node in enumerate(order):
            slots.define_constants(node.inputs)
            step = _host_steps.arithmetic(fgraph, node, slots.places)
            step = step or self._lowered(node, slots.places, overwrites.allowed(order, position))
            slots.add_step(node, step)
            if step.may_view:
                overwrites.note_view(node)
        slots.define_constants(fgraph.outputs)
        outputs = list(map(slots.find, fgraph.outputs))
        gives = [slots.places[variable] for variable in fgraph.outputs]
        return Program(slots.instructions, slots.first_values, outputs, gives)

    def _lowered(
        self, node: Apply, places: dict[Variable, Place], in_place: Collection[tuple[int, int]]
    ) -> Step:
        try:
            if node.op.destroy_map:  # Only from `accept_inplace`, or a graph already rewritten.
                raise NotImplementedError("it works in place")
            context = Context(self.settings, self.status, places, self.plan, in_place)
            return lower(node.op, node, context)
        except NotImplementedError as reason:
            self.on_host.append(f"{node.op} ({reason})" if str(reason) else str(node.op))
            return _host_steps.fallback(node)
