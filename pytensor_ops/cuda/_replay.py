"""A steady call: one upload, one launch of a CUDA graph, one download and one wait."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from pytensor.scalar import ScalarType

from pytensor_ops._shared import Storage
from pytensor_ops.cuda import _arrays, _driver, _tables
from pytensor_ops.cuda._arrays import DeviceArray
from pytensor_ops.cuda._capture import Arena, Capture
from pytensor_ops.cuda._device import Gpu, NotCapturable
from pytensor_ops.cuda._keys import RandomKeys
from pytensor_ops.program._arrays import copy, is_dense
from pytensor_ops.program._host_steps import is_array
from pytensor_ops.program._tape import Tape, Traced

if TYPE_CHECKING:
    from pytensor_ops.cuda._call import Call


def _move_into(array: DeviceArray, cell: Storage, gpu: Gpu) -> bool:
    """Gives a variable the memory that a graph knows it by, unless its shape has changed."""
    value = _arrays.stored(cell, gpu)
    if value.shape != array.shape:
        return False
    cell.keep(array if value is array else array.assign(value), newer=True)
    return True


def settle_in(cell: Storage, gpu: Gpu) -> None:
    """Before a capture. All graphs agree on a variable's memory, or each would keep moving it."""
    home = cell.home()
    if home is None or home.gpu is not gpu or not _move_into(home, cell, gpu):
        cell.set_home(_arrays.stored(cell, gpu))


class Recorded:
    """Runs a function's steps during a capture, and notes where their inputs and results are."""

    def __init__(self, call: "Call", capture: Capture, passed: list[Any]) -> None:
        self.call, self.capture, self.tape = call, capture, Tape(capture.uploaded)
        # Positions in `passed`, with the array of the graph that each is copied to.
        self.from_host: list[tuple[int, DeviceArray]] = []
        self.from_device: list[tuple[int, DeviceArray]] = []
        inputs: list[Any] = [isinstance(cell, Storage) and cell.on_device() for cell in call.cells]
        for n, (i, value) in enumerate(zip(call.passed, passed, strict=True)):
            inputs[i] = self._input(n, value)
        self.stored = [(call.cells[i], inputs[i], i in call.updated) for i in call.stored]
        self.results, self.downloaded = call.program(*inputs), set[int]()
        self._copy_results(inputs)

    def _input(self, n: int, value: Any) -> Any:
        if n in self.call.traced:
            return self.tape.trace(value)
        if not isinstance(value, DeviceArray):
            self.from_host.append((n, array := self.capture.uploaded(value)))
        elif is_dense(value):
            self.from_device.append((n, array := _arrays.empty(value.shape, value.dtype)))
        else:  # A dense copy would be summed in another order.
            raise NotCapturable("an input on the GPU is not C-contiguous")
        return array

    def _copy_results(self, inputs: list[Any]) -> None:
        """In one launch after every check, which changes nothing if a check has failed."""
        call, values, copies = self.call, self.results, []
        for k, value in enumerate(values):
            if call.stays(k):
                values[k] = call.device.on_device(value)
        call.separate(values, inputs)
        for k, value in enumerate(values):
            if not isinstance(value, DeviceArray):
                continue
            if not call.stays(k):
                self.downloaded.add(k)
                values[k] = self.capture.downloaded(value)
            elif k in call.updates:
                values[k] = inputs[call.updates[k]]
                if values[k].shape != value.shape:
                    raise NotCapturable("an update changes its variable's shape")
            if values[k] is not value:
                copies.append((values[k], value))
        _tables.copy_all(copies, self.capture.status)


class Replay:
    """A captured call, which runs again on other values of the same shapes."""

    def __init__(self, recorded: Recorded, executable: Any, arena: Arena) -> None:
        call, capture = recorded.call, recorded.capture
        self._gpu, self._arena, self._executable = capture.gpu, arena, executable
        self._held, self._tape, self._traced = capture.held, recorded.tape, call.traced
        self._stored, self._from_device = recorded.stored, recorded.from_device
        self._from_host = [(n, self._twin(array)) for n, array in recorded.from_host]
        (downloads, *_), start = capture.sizes, arena.block.pointer
        words = arena.twin(start, (arena.transferred // 8,), np.dtype("uint64"))
        self._keys = RandomKeys(
            call, self._tape, recorded.results, words, lambda key: (key.pointer - start) // 8
        )
        self._sent = [(slot, self._twin(array)) for slot, array in self._tape.sent]
        self._count = len(recorded.results)
        self._fetchers = [
            (k, self._fetcher(value, call.fgraph.outputs[k], k in recorded.downloaded))
            for k, value in enumerate(recorded.results)
            if not (k in call.updates and call.stays(k)) and k not in self._keys.updates
        ]
        self._status = arena.twin(start + downloads, (), np.dtype("int64"))
        size = capture.sizes.transferred - downloads
        self._upload = start + downloads, arena.pinned + downloads, size, None
        self._download = arena.pinned, start, downloads + self._status.nbytes, None

    def _twin(self, array: DeviceArray) -> np.ndarray:
        return self._arena.twin(array.pointer, array.shape, array.dtype)

    def _fetcher(self, value: Any, variable: Any, is_downloaded: bool) -> Callable[..., Any]:
        """From the tape's values to one result, in memory of its own."""
        if isinstance(value, DeviceArray) and not is_downloaded:
            return lambda _: copy(value)
        own: Callable[[Any], Any] = np.array if is_array(variable) else lambda x: x
        if isinstance(variable.type, ScalarType):
            own = lambda x: np.array(x)[()]  # noqa: E731
        if isinstance(value, Traced):
            return lambda values: own(values[value.slot])
        source = self._twin(value) if is_downloaded else value
        return lambda _: own(source)

    def __call__(self, passed: list[Any]) -> list[Any] | None:
        """None, with no value changed, if the graph does not suit these inputs or a check fails.

        A variable that is updated where it is, as those on the device are, has None as its result.
        """
        if (values := self._tape.repeat([passed[n] for n in self._traced])) is None:
            return None
        for cell, array, is_updated in self._stored:
            if not cell.claim(array, is_updated) and not _move_into(array, cell, self._gpu):
                return None
        arena, driver = self._arena, _driver.library()
        if arena.is_busy:  # Ctrl-C ended a call, whose upload may yet read the pinned memory.
            _driver.wait(_driver.LEGACY_STREAM)
        if not self._keys.draw(values):
            return None
        self._status[...] = 0
        for n, twin in self._from_host:
            twin[...] = passed[n]
        for slot, twin in self._sent:
            twin[...] = values[slot]
        for n, array in self._from_device:
            array.assign(passed[n])
        arena.is_busy = True
        _driver.check(
            driver.cuMemcpyHtoDAsync_v2(*self._upload)
            or driver.cuGraphLaunch(self._executable.handle, None)
            or driver.cuMemcpyDtoHAsync_v2(*self._download),
            "launch a graph",
        )
        _driver.wait(_driver.LEGACY_STREAM)
        arena.is_busy = False
        if self._status:
            self._keys.undo(values)
            return None
        results: list[Any] = [None] * self._count
        for k, fetch in self._fetchers:
            results[k] = fetch(values)
        return results
