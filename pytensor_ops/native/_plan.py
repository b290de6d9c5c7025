"""A recorded call, made ready to run again on other values of the same shapes."""

import ctypes
from array import array
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from math import prod
from time import perf_counter
from typing import Any

import numpy as np

from pytensor_ops._native import call
from pytensor_ops.native import _arena, _encoding
from pytensor_ops.native._arrays import Box, copy_call, numpy_view
from pytensor_ops.native._placement import (
    ADDRESSES,
    FIRST_INPUT,
    Placement,
    views_in,
    without_dead_calls,
)
from pytensor_ops.native._recording import KernelCall, PythonCall, Recording, View
from pytensor_ops.program._arrays import is_dense

# Taking the GIL back can cost a whole switch interval, so plans with less work keep it.
_ELEMENTS_TO_RELEASE_GIL = 1 << 16
_INTERRUPTED = 5
# From this size on, a result is worth the microseconds that aligning it takes.
_BYTES_TO_ALIGN = 1 << 20


class _Kernels:
    """Calls that run one after another in native code."""

    def __init__(self, entries: list[KernelCall], placement: Placement, undoable: int) -> None:
        self.nodes = [entry.node for entry in entries]
        self._entries, self._words = entries, array("q")  # The words point into the entries.
        elements = 0
        for kernel, inputs, outputs, *_ in entries:
            views = inputs + outputs
            self._words.extend(kernel.encode(len(inputs), views, map(placement.of, views)))
            elements += sum(prod(view.shape) for view in views)
        is_long = elements >= _ELEMENTS_TO_RELEASE_GIL
        self._replay = _encoding.Replay(
            self._words.buffer_info()[0], len(entries), undoable, is_long
        )
        self._address = ctypes.addressof(self._replay)

    def __call__(self, bases: tuple[Any, ...]) -> bool:
        if status := _encoding.replay(self._address, bases):
            if status == _INTERRUPTED:
                raise KeyboardInterrupt
            if self._replay.done >= self._replay.interruptible:
                raise call.last_error(status)
        return not status

    def timed(self, bases: tuple[Any, ...]) -> tuple[bool, Sequence[float]]:
        seconds = array("d", bytes(8 * len(self.nodes)))
        self._replay.seconds = seconds.buffer_info()[0]
        try:
            return self(bases), seconds
        finally:
            self._replay.seconds = None


class _Python:
    def __init__(self, entry: PythonCall, placement: Placement) -> None:
        self.nodes, self._entry = [entry.node], entry
        self._inputs, self._outputs = (
            [(x, placement.of(x) if isinstance(x, View) else None) for x in side]
            for side in (entry.inputs, entry.outputs)
        )

    def __call__(self, bases: tuple[Any, ...]) -> bool:
        def array_at(view: View, base: int, offset: int) -> np.ndarray:
            start = 0 if base == ADDRESSES else bases[base - 1].ctypes.data
            return numpy_view(start + offset, view)

        given = [
            array_at(x, *place) if place else x.value if isinstance(x, Box) else x
            for x, place in self._inputs
        ]
        try:
            results = self._entry.function(*given)
        except Exception:
            return False
        for (y, place), value in zip(self._outputs, results, strict=True):
            if not place:
                y.value = value
            elif np.shape(value) == y.shape:
                array_at(y, *place)[...] = value
            else:
                return False
        return True

    def timed(self, bases: tuple[Any, ...]) -> tuple[bool, Sequence[float]]:
        start = perf_counter()
        return self(bases), [perf_counter() - start]


class Plan:
    """`inputs` and `results` are Views or Boxes. `updates` maps a result to the input it replaces.

    Each View among the results is a whole buffer of its own.
    """

    def __init__(
        self, recording: Recording, inputs: list[Any], results: list[Any], updates: dict[int, int]
    ) -> None:
        entries = without_dead_calls(recording.entries, results)
        placement, self._boxes = Placement(entries), recording.boxes
        self._input_boxes = [(i, x) for i, x in enumerate(inputs) if isinstance(x, Box)]
        self._new_arrays: list[Callable[[], np.ndarray]] = []
        # For each result, a position among the bases or a Box.
        self._results: list[Any] = []
        copied_last, undoable = [], len(entries)
        for k, result in enumerate(results):
            if not isinstance(result, View):
                self._results.append(result)
                continue
            old = inputs[updates[k]] if k in updates else None
            if old is None or old.shape != result.shape:
                base = FIRST_INPUT + len(inputs) + len(self._new_arrays)
                self._new_arrays.append(_allocator(result))
                placement.pin(result.buffer, base)
            else:
                base = FIRST_INPUT + updates[k]
                if placement.can_update_in_place(result.buffer, old.buffer):
                    placement.pin(result.buffer, base)
                    undoable = min(undoable, placement.first_use(result.buffer))
                elif result.buffer.size:
                    copied_last.append(copy_call(old, result))
            self._results.append(base - 1)
        kept = [view.buffer for entry in copied_last for view in views_in(entry.inputs[2:])]
        self.arena_size = placement.fill_arena(kept)
        self._stretches = _stretches([*entries, *copied_last], placement, undoable)

    def run(self, values: list[Any], arena: np.ndarray, timer: Any = None) -> list[Any] | None:
        """None if a call fails, or a value that the recording relied on differs.

        No shared variable has then changed. `timer` is given each call's node and seconds.
        """
        if self._input_boxes:
            values = values.copy()
            for i, box in self._input_boxes:
                box.value, values[i] = values[i], arena  # Every base must be an array.
        bases = (arena, *values, *[new() for new in self._new_arrays])
        try:
            for stretch in self._stretches:
                if timer:
                    succeeded, seconds = stretch.timed(bases)
                    list(map(timer, stretch.nodes, seconds))
                else:
                    succeeded = stretch(bases)
                if not succeeded:
                    return None
            return [bases[k] if type(k) is int else k.value for k in self._results]
        finally:
            for box in self._boxes:
                box.value = None


def _allocator(like: View) -> Callable[[], np.ndarray]:
    size = like.buffer.size
    if size < _BYTES_TO_ALIGN and is_dense(like):
        return partial(np.empty, like.shape, like.dtype)
    return lambda: np.ndarray(like.shape, like.dtype, _arena.allocate(size), 0, like.strides)


def _stretches(entries: list[Any], placement: Placement, undoable: int) -> list[Any]:
    """`undoable` counts the calls before the first that writes to a shared variable."""
    stretches: list[Any] = []
    for kind, group in groupby(entries, type):
        calls = list(group)
        if kind is KernelCall:
            stretches.append(_Kernels(calls, placement, undoable))
        else:
            stretches += [_Python(entry, placement) for entry in calls]
        undoable -= len(calls)
    return stretches
