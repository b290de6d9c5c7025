"""A graph as a list of steps, which the host runs in order to queue the device's work."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph, Output

from pytensor_ops.cuda import _host_steps
from pytensor_ops.cuda._lower import Context, Place, Step, lower
from pytensor_ops.cuda._status import Status
from pytensor_ops.ops._base import is_update


def _is_last(fgraph: FunctionGraph, node: Apply) -> bool:
    """Whether it is an optimiser's step whose results nothing else computes with."""
    users = (user for output in node.outputs for user, _ in fgraph.clients[output])
    return is_update(node) and all(isinstance(user.op, Output) for user in users)


def _schedule(fgraph: FunctionGraph) -> list[Apply]:
    """Steps that may work in place come last, once all else has read the old values or failed."""
    return sorted(fgraph.toposort(), key=partial(_is_last, fgraph))


class Program:
    """From a graph's inputs to its outputs, each of which is where `gives` says.

    `updates` maps the outputs that may overwrite an input to that input. The Ops that have to run
    on the host are added to `on_host`.
    """

    def __init__(
        self,
        fgraph: FunctionGraph,
        places: Sequence[Place],
        settings: Any,
        status: Status,
        on_host: list[str],
        updates: dict[Variable, Variable] | None = None,
    ) -> None:
        def compile_inner(inner: FunctionGraph, places: Sequence[Place]) -> Program:
            return Program(inner, places, settings, status, on_host)

        self._places = dict(zip(fgraph.inputs, places, strict=True))
        self._context = Context(settings, status, self._places, compile_inner)
        self._start: list[Any] = [None] * len(fgraph.inputs)
        # A variable has a slot for where it is made, and one for each place that it is moved to.
        self._slots: dict[Any, int] = {(v, None): i for i, v in enumerate(fgraph.inputs)}
        steps: list[tuple[Callable[..., Sequence[Any]], list[int], list[int]]] = []
        self._steps = steps
        # The inputs whose memory each variable may share.
        sources: dict[Variable, set[Variable]] = {v: {v} for v in fgraph.inputs}

        order = _schedule(fgraph)
        for position, node in enumerate(order):
            for variable in node.inputs:
                self._slot(variable)
            pairs = []
            if updates and _is_last(fgraph, node):
                needed = [*fgraph.outputs, *(v for n in order[position + 1 :] for v in n.inputs)]
                for i, j in node.op.may_overwrite(node):
                    others = [*needed, *node.inputs[:j], *node.inputs[j + 1 :]]
                    old = updates.get(node.outputs[i])
                    if old is node.inputs[j] and not any(old in sources.get(v, ()) for v in others):
                        pairs.append((i, j))
            step = _host_steps.arithmetic(fgraph, node, self._places)
            step = step or self._lowered(node, pairs, on_host)
            self._add(node, step)
            shared = set().union(*(sources.get(v, ()) for v in node.inputs))
            sources.update(dict.fromkeys(node.outputs, shared if step.may_view else set()))

        self._outputs = [self._slot(variable) for variable in fgraph.outputs]
        self.gives = [self._places[variable] for variable in fgraph.outputs]
        last_use = {slot: k for k, (_, read, made) in enumerate(steps) for slot in (*made, *read)}
        self._plan = [
            (
                run,
                read,
                made,
                [s for s in {*read, *made} if last_use[s] == k and s not in self._outputs],
            )
            for k, (run, read, made) in enumerate(steps)
        ]

    def _lowered(self, node: Apply, pairs: Collection[tuple[int, int]], on_host: list[str]) -> Step:
        try:
            if node.op.destroy_map:  # Only from `accept_inplace`, or a graph already rewritten.
                raise NotImplementedError("it works in place")
            return lower(node.op, node, replace(self._context, in_place=pairs))
        except NotImplementedError as reason:
            on_host.append(f"{node.op} ({reason})" if str(reason) else str(node.op))
            return _host_steps.fallback(node)

    def _new_slot(self, key: Any, value: Any = None) -> int:
        self._start.append(value)
        return self._slots.setdefault(key, len(self._start) - 1)

    def _slot(self, variable: Variable, place: Place | None = None) -> int:
        if isinstance(variable, Constant) and variable not in self._places:
            self._places[variable] = Place.HOST
            self._new_slot((variable, None), variable.data)
        own, home = self._slots[variable, None], self._places[variable]
        if place in (None, home) or not _host_steps.is_array(variable):
            return own
        if (variable, place) not in self._slots:
            move = (
                _host_steps.uploader(home)
                if place is Place.DEVICE
                else _host_steps.downloader(variable, self._context.status)
            )
            self._steps.append((move, [own], [self._new_slot((variable, place))]))
        return self._slots[variable, place]

    def _add(self, node: Apply, step: Step) -> None:
        wanted = [
            Place.HOST if i in step.from_host else None if i in step.as_they_are else Place.DEVICE
            for i in range(len(node.inputs))
        ]
        read = list(map(self._slot, node.inputs, wanted))
        gives = step.gives or [Place.DEVICE] * len(node.outputs)
        self._places.update(zip(node.outputs, gives, strict=True))
        self._steps.append((step.run, read, [self._new_slot((v, None)) for v in node.outputs]))

    def __call__(self, *inputs: Any) -> list[Any]:
        values = self._start.copy()
        values[: len(inputs)] = inputs
        for run, read, made, freed in self._plan:
            for slot, value in zip(made, run(*[values[i] for i in read]), strict=True):
                values[slot] = value
            value = None  # It may be freed below.
            for slot in freed:
                values[slot] = None
        return [values[slot] for slot in self._outputs]
