"""Measures each launch that a function makes on the simulated driver."""

import ctypes
import os
import re
import subprocess
from collections.abc import Callable
from ctypes import POINTER, byref, c_size_t, c_uint, c_uint64, c_void_p
from dataclasses import dataclass
from functools import cache
from typing import Any
from unittest.mock import patch

import numpy as np

from pytensor_ops.cuda import _device, _kernels
from pytensor_ops.cuda._nvrtc import Cubin
from tests.cuda_measure.machine import Launch
from tests.cuda_measure.measures import Counts, measure
from tests.cuda_measure.sass import NotMeasured
from tests.cuda_measure.traffic import Traffic
from tests.support import gpu

# The simulator runs a launch of up to this many instructions, whatever it computes.
CHEAP = 5e7
# It skips these even where their instructions could not be counted.
COSTLY = re.compile(r"^(conv_product|conv_stem|product|attend)")
# An array of up to this size may list a launch's other arrays.
MOST_TABLE_BYTES = 1 << 16
UNWRITTEN = 0xFF
STAND_INS = np.random.default_rng(0).uniform(0.5, 1.5, 1 << 14).astype("float32").view(np.uint8)


@dataclass
class Record:
    """Launches that differ only in their pointers."""

    name: str
    cubin: Cubin
    counts: Counts | NotMeasured
    is_skipped: bool
    launches: int = 0


@cache
def _readable(symbol: str) -> str:
    name = subprocess.check_output(["c++filt", "--no-params", symbol], text=True)
    return re.sub(r"\w+::|\(anonymous namespace\)::|\([\w:]+\)", "", name).strip()


def _allocation(address: int) -> tuple[int, int] | None:
    start, size = c_uint64(), c_size_t()
    status = gpu.simulator.cuMemGetAddressRange_v2(byref(start), byref(size), c_uint64(address))
    return None if status else (start.value, size.value)


def _fetch(address: int) -> tuple[int, np.ndarray]:
    if not (found := _allocation(address)):
        raise NotMeasured("an address outside every array")
    start, size = found
    data = np.empty(size, np.uint8)
    gpu.simulator.cuMemcpyDtoH_v2(c_void_p(data.ctypes.data), c_uint64(start), c_size_t(size))
    return start, data


def _words(data: bytes) -> np.ndarray:
    return np.frombuffer(data, np.uint64, len(data) // 8)


def _pointers(data: bytes) -> dict[int, tuple[int, int]]:
    """The words that point into an allocation, with its start and size."""
    words = _words(data)
    likely = words[(words >> 32 > 0) & (words >> 48 == 0)].tolist()
    return {word: found for word in likely if (found := _allocation(word))}


def _fill_if_unwritten(start: int, size: int) -> None:
    if _fetch(start)[1].min() == UNWRITTEN:
        data = np.resize(STAND_INS, size)
        gpu.simulator.cuMemcpyHtoD_v2(c_uint64(start), c_void_p(data.ctypes.data), c_size_t(size))


def _stores_only_floats(traffic: Traffic) -> bool:
    """An index or a mask, read as a float32, is zero or nearly so."""
    stored = np.hstack([np.empty(0, np.uint8), *traffic.stored])
    sizes = abs(stored[: len(stored) // 4 * 4].view(np.float32))
    sizes = sizes[~np.isnan(sizes)]
    return bool(sizes.any() and not ((sizes > 0) & (sizes < 1e-30)).any())


class Watcher:
    """Starts the simulator with an H100's size. Make one, before any kernel is loaded.

    The simulator skips a costly launch whose results are floats, and random numbers take their
    place. It runs the others, since later kernels' addresses and loops may depend on them,
    and their results must match the interpreter's.
    """

    def __init__(self) -> None:
        gpu.start(simulated=True)
        self._gpu = _device.gpu()
        self._gpu.multiprocessors = self._gpu.native.multiprocessors = 132
        # The last launch that the simulator ran, and memory that is kept until they are compared.
        self._unchecked: tuple[Record, Traffic] | None = None
        self._held: dict[int, Any] = {}
        self._compiled: dict[str, Cubin] = {}
        self._loaded: dict[int, Cubin] = {}
        self._records: dict[Any, Record] = {}
        self._errors: list[BaseException] = []
        kind = ctypes.CFUNCTYPE(None, c_void_p, POINTER(c_uint), c_void_p, c_uint)
        self._callback = kind(self._on_launch)
        gpu.simulator.sim_watch_launches(self._callback)

    def records(self, run: Callable[[], Any]) -> list[Record]:
        compiled, allocate = _kernels.compiled, self._gpu.allocate

        def remembering(source: str, includes: Any, expression: str, architecture: int) -> Cubin:
            measured = compiled(source, includes, expression, 90)
            self._compiled[measured.symbol] = measured
            return compiled(source, includes, expression, architecture)

        def holding(size: int) -> Any:
            memory = allocate(size)
            return self._held.setdefault(int(memory), memory)

        self._records = {}
        with (
            patch.object(_kernels, "compiled", remembering),
            patch.object(self._gpu, "allocate", holding),
        ):
            run()
        with self._gpu:
            self._finish_last_launch()
            self._held.clear()
        if self._errors:
            raise self._errors[0]
        return list(self._records.values())

    def _on_launch(self, name: int, sizes: Any, argument: int, size: int) -> None:
        try:
            # Generated kernels share symbols. The name's address tells them apart, and each is
            # compiled just before its first launch.
            cubin = self._loaded.setdefault(name, self._compiled[ctypes.string_at(name).decode()])
            self._record(cubin, Launch(sizes[:3], sizes[3:6], ctypes.string_at(argument, size)))
        except BaseException as error:  # It cannot pass through the driver.
            self._errors.append(error)

    def _finish_last_launch(self) -> None:
        gpu.simulator.cuCtxSynchronize()
        os.environ["CUDA_SIM_DRY"] = "0"
        if self._unchecked:
            (record, traffic), self._unchecked = self._unchecked, None
            held = [start for start in traffic.arrays if start in self._held]
            if not all(traffic.agrees_with(*_fetch(start)) for start in held):
                record.counts = NotMeasured("its results differ from the simulator's")

    def _record(self, cubin: Cubin, launch: Launch) -> None:
        self._finish_last_launch()
        words, pointers = _words(launch.argument).tolist(), _pointers(launch.argument)
        given = dict(pointers.values())
        for table in [start for start, size in given.items() if size <= MOST_TABLE_BYTES]:
            given |= dict(_pointers(_fetch(table)[1].tobytes()).values())
        self._held = {start: self._held[start] for start in given if start in self._held}
        key = cubin, *launch.grid, *(-1 if word in pointers else word for word in words)
        if key not in self._records:
            name = _readable(cubin.symbol)
            try:
                counts, traffic = measure(cubin, launch, _fetch, given)
                skip = counts.instructions > CHEAP and _stores_only_floats(traffic)
                self._records[key] = Record(name, cubin, counts, skip)
                self._unchecked = None if skip else (self._records[key], traffic)
            except NotMeasured as reason:
                skip = bool(COSTLY.search(name))
                self._records[key] = Record(name, cubin, reason, skip)
        record = self._records[key]
        record.launches += 1
        os.environ["CUDA_SIM_DRY"] = str(int(record.is_skipped))
        if record.is_skipped:
            for start, size in given.items():
                _fill_if_unwritten(start, size)
