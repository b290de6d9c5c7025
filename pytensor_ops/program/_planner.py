"""Turns a graph into a Program: a step for each node, and a transfer wherever one is needed."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pytensor.graph.basic import Constant, Variable

from pytensor_ops.program import _host_steps, _lower  # noqa: F401
from pytensor_ops.program._graph import Graph, Node
from pytensor_ops.program._program import Instruction, Program
from pytensor_ops.program._schedule import Overwrites
from pytensor_ops.program._steps import Context, Device, Place, Step


class _Slots:
    """Where each variable is. It has a slot where it is made, and one where it is moved to."""

    def __init__(self, device: Device) -> None:
        self.places: dict[Variable, Place] = {}
        self.first_values: list[Any] = []
        self.instructions: list[Instruction] = []
        self._device = device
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
                _host_steps.uploader(home, self._device)
                if place is Place.DEVICE
                else _host_steps.downloader(variable, self._device)
            )
            origin = self._numbers[variable, home]
            self.instructions.append(Instruction(move, [origin], [self._new(variable, place)]))
        return self._numbers[variable, place]

    def add_step(self, node: Node, step: Step) -> None:
        def wanted(i: int, variable: Variable) -> Place | None:
            if i not in step.as_they_are:
                return Place.HOST if i in step.from_host else Place.DEVICE
            is_setting = self.places[variable] is Place.SETTING and not step.follows_settings
            return Place.HOST if is_setting or i in step.from_host else None

        reads = [self.find(v, wanted(i, v)) for i, v in enumerate(node.inputs)]
        gives = step.gives or [Place.DEVICE] * len(node.outputs)
        writes = [self.define(*pair) for pair in zip(node.outputs, gives, strict=True)]
        self.instructions.append(Instruction(step.run, reads, writes, node))


@dataclass
class Planner:
    """Plans one function, with its inner graphs."""

    device: Device
    # The Ops that have to run through their `perform`, with the reasons.
    performed: list[str] = field(default_factory=list)

    def plan(self, graph: Graph, places: Sequence[Place]) -> Program:
        """`places` are the inputs'."""
        slots, overwrites = _Slots(self.device), Overwrites(graph)
        for variable, place in zip(graph.inputs, places, strict=True):
            slots.define(variable, place)
        order = self.device.order(graph, slots.places)
        for position, node in enumerate(order):
            slots.define_constants(node.inputs)
            if _host_steps.is_arithmetic(graph, node, slots.places):
                step = _host_steps.arithmetic(node, slots.places)
            else:
                in_place = partial(overwrites.allowed, order, position)
                step = self._lowered(node, Context(self.device, slots.places, self.plan, in_place))
            slots.add_step(node, step)
            if step.may_view:
                overwrites.note_view(node)
        slots.define_constants(graph.outputs)
        outputs = list(map(slots.find, graph.outputs))
        gives = [slots.places[variable] for variable in graph.outputs]
        return Program(slots.instructions, slots.first_values, outputs, gives)

    def report_fallbacks(self, mode: str, where: str) -> None:
        """Warns of the Ops that have no kernel, or in a strict mode refuses them."""
        if names := "; ".join(dict.fromkeys(self.performed)):
            if self.device.linker.strict:
                raise NotImplementedError(f"the strict {mode} mode has no kernel for: {names}")
            warnings.warn(f"the {mode} mode runs these Ops {where}: {names}", stacklevel=3)

    def _lowered(self, node: Node, context: Context) -> Step:
        try:
            # Only from `accept_inplace`, or a graph that has been rewritten already.
            if getattr(node.op, "destroy_map", None):
                raise NotImplementedError("it works in place")
            return self.device.lower(node, context)
        except NotImplementedError as reason:
            self.performed.append(f"{node.op} ({reason})" if str(reason) else str(node.op))
            return self.device.fallback(node)
