"""One call of a function in the "NATIVE" mode: it replays a plan, or else steps and records."""

import threading
from collections import OrderedDict
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any
from weakref import WeakSet

import numpy as np
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.fg import FunctionGraph
from pytensor.scalar import ScalarType

from pytensor_ops.native import _arena
from pytensor_ops.native._arrays import Box, NativeArray
from pytensor_ops.native._lower import NativeDevice
from pytensor_ops.native._placement import is_whole
from pytensor_ops.native._plan import Plan
from pytensor_ops.native._profile import Timer
from pytensor_ops.native._recording import Buffer, Recording, current
from pytensor_ops.program._arrays import copy, is_dense
from pytensor_ops.program._graph import Graph
from pytensor_ops.program._host_steps import is_array
from pytensor_ops.program._planner import Planner
from pytensor_ops.program._steps import Place

# Plans are kept for this many layouts of the inputs, and this many paths for each.
_MOST_LAYOUTS, _MOST_PATHS = 16, 4
# Once the data has taken a new path this much more often than a known one, replaying stops.
_MOST_MISSES = 8
_layout_of = attrgetter("shape", "strides", "dtype", "flags.writeable")
_NO_ARENA = np.empty(0, "uint8")
_calls: WeakSet["Call"] = WeakSet()


@dataclass
class _Paths:
    """The plans for one layout. They differ where a size or a branch depends on the data."""

    plans: list[Any] = field(default_factory=list)  # A tuple is a Plan's arguments.
    misses: int = 0


def release_memory() -> int:
    """Frees each function's arena, which its next call allocates again."""
    released = 0
    for call in list(_calls):
        released, call.arena = released + call.arena.size, _NO_ARENA
    return released


class Call:
    """What PyTensor's Function calls, with the inputs in their `cells`."""

    need_update_inputs = False
    allow_gc, lazy, time_thunks = True, False, False

    def __init__(self, linker: Any, cells: list[list[Any]], storage_map: Any) -> None:
        fgraph: FunctionGraph = linker.fgraph
        self.fgraph, self.cells, self.storage_map = fgraph, cells, storage_map
        self.updates: dict[int, int] = dict(fgraph.update_mapping or {})
        updated = {fgraph.outputs[k]: fgraph.inputs[i] for k, i in self.updates.items()}
        planner = Planner(NativeDevice(linker))
        graph = Graph(fgraph.inputs, fgraph.outputs, updated)
        self.program = planner.plan(graph, [Place.DEVICE] * len(cells))
        planner.report_fallbacks("NATIVE", "in Python")
        self.are_arrays = list(map(is_array, fgraph.inputs))
        self.has_others = not all(self.are_arrays)
        self.scalar_outputs = [
            k for k, v in enumerate(fgraph.outputs) if type(v.type) is ScalarType
        ]
        self.layouts: OrderedDict[Any, _Paths] = OrderedDict()
        self.arena, self.timer, self.lock = _NO_ARENA, Timer(fgraph), threading.Lock()
        _calls.add(self)

    def update_profile(self, profile: Any) -> None:
        self.timer.update(profile)

    def __call__(self) -> list[Any]:
        values = [cell[0] for cell in self.cells]
        with self.lock:  # Calls share the arena.
            results = self._results(values)
        for k in self.scalar_outputs:
            results[k] = results[k][()]
        for k, i in self.updates.items():
            self.cells[i][0] = results[k]
        return results

    def _results(self, values: list[Any]) -> list[Any]:
        if self.has_others or set(map(type, values)) - {np.ndarray}:
            pairs = list(zip(values, self.are_arrays, strict=True))
            values = [np.asarray(x) if is_array else x for x, is_array in pairs]
            key = tuple(
                _layout_of(x) for x, own in zip(values, self.are_arrays, strict=True) if own
            )
        else:
            key = tuple(map(_layout_of, values))
        if (paths := self.layouts.get(key)) is None:
            return self._step(values, key, _Paths())
        self.layouts.move_to_end(key)
        for position, plan in enumerate(paths.plans):
            if type(plan) is tuple:  # Only now, since many layouts never come again.
                plan = paths.plans[position] = Plan(*plan)
            if (arena := self.arena).size < plan.arena_size:
                arena = self.arena = _NO_ARENA  # The old one goes first.
                arena = self.arena = _arena.allocate(plan.arena_size)
            if (
                results := plan.run(values, arena, self.time_thunks and self.timer.add)
            ) is not None:
                if position:
                    paths.plans.insert(0, paths.plans.pop(position))
                paths.misses -= paths.misses > 0
                return results
        # If a replay has failed, this raises the error and names its node.
        return self._step(values, key, paths)

    def _input(self, position: int, value: Any) -> Any:
        if not self.are_arrays[position]:
            return Box(value)
        kind = self.fgraph.inputs[position].type
        # Only `trust_input` lets these through, and a kernel would read out of bounds.
        if value.dtype != kind.dtype or value.ndim != kind.ndim or not value.flags.aligned:
            given = f"{value.dtype} of shape {value.shape}"
            raise TypeError(f"input {position} must be an aligned {kind}, got {given}")
        return NativeArray.over(value, Buffer(value.nbytes, input=position))

    def _own(self, result: Any, position: int, taken: set[Buffer]) -> Any:
        """A result in memory of its own, which the caller may keep. An update is in C's order."""
        if not is_array(self.fgraph.outputs[position]):
            return result if isinstance(result, Box) else Box.constant(result)
        if not isinstance(result, NativeArray):
            result = NativeArray.from_host(np.asarray(result))
        buffer = result.memory.buffer
        is_new = buffer.constant is None and buffer.input is None and buffer not in taken
        fits = is_whole(result.recorded()) and (position not in self.updates or is_dense(result))
        result = result if is_new and fits else copy(result)
        taken.add(result.memory.buffer)
        return result

    def _step(self, values: list[Any], key: Any, paths: _Paths) -> list[Any]:
        """Runs the program a step at a time in Python, and keeps the recording."""
        recording = Recording(is_complete=paths.misses < _MOST_MISSES)

        def before(node: Any) -> None:
            recording.node = node
            self.timer.switch_to(node)

        token = current.set(recording)
        try:
            inputs = list(map(self._input, range(len(values)), values))
            made = self.program(*inputs, before=before if self.time_thunks else None)
            taken: set[Buffer] = set()
            results = [self._own(result, k, taken) for k, result in enumerate(made)]
            returned = [
                x.value if isinstance(x, Box) else _laid_out(x.memory.owner, x) for x in results
            ]
        finally:
            current.reset(token)
            self.timer.switch_to(None)
            for box in recording.boxes:
                box.value = None
        paths.misses += 1 if recording.is_complete else _MOST_MISSES
        if paths.misses < _MOST_MISSES:
            views = (
                [x if isinstance(x, Box) else x.recorded() for x in xs] for xs in (inputs, results)
            )
            paths.plans.insert(0, (recording, *views, self._in_place(values)))
        del paths.plans[_MOST_PATHS if paths.misses < _MOST_MISSES else 0 :]
        self.layouts[key] = paths
        if len(self.layouts) > _MOST_LAYOUTS:
            self.layouts.popitem(last=False)
        return returned

    def _in_place(self, values: list[Any]) -> dict[int, int]:
        """The updates that may write to their variable's array. A caller's own is never changed."""
        return {
            k: i
            for k, i in self.updates.items()
            if isinstance(self.fgraph.inputs[i], SharedVariable)
            and self.are_arrays[i]
            and values[i].flags.carray
        }


def _laid_out(array: np.ndarray, like: NativeArray) -> np.ndarray:
    if is_dense(like):
        return array if array.shape == like.shape else array.reshape(like.shape)
    return np.ndarray(like.shape, like.dtype, array, 0, like.strides)
