"""Timing that is fair on a shared machine, and that machine's limits."""

import ctypes
import gc
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

Result = TypeVar("Result")

ROUNDS = 7
# A contender's turn lasts at least this long, in seconds.
TURN = 0.04
# Waking threads is nothing beside a call of this many seconds, which then needs no second one.
LONG = 0.5


def _turn(function: Callable[[], Any], rest: float) -> float:
    # The last contender's threads spin for a while; then the first call wakes this one's.
    time.sleep(rest)
    start = time.perf_counter()
    function()
    if (first := time.perf_counter() - start) > LONG:
        return first
    times, end = [], time.perf_counter() + TURN
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def interleaved(
    functions: dict[str, Callable[[], Any]],
    drop_slow: bool = False,
    rounds: int = ROUNDS,
    rest: float = 0.01,
) -> dict[str, float]:
    """Median seconds per call, with the contenders taking turns.

    With `drop_slow`, a peer three times slower than another after two rounds stops there, and
    one that is also that much slower than `LONG` stops after the first.
    """
    times: dict[str, list[float]] = {name: [] for name in functions}
    running = list(functions)
    for done in range(1, rounds + 1):
        for name in running:
            times[name].append(_turn(functions[name], rest))
        if drop_slow and done <= 2:
            best = min(min(times[name]) for name in running if name != "ours")
            best = max(best, LONG) if done == 1 else best
            running = [name for name in running if name == "ours" or min(times[name]) < 3 * best]
    return {name: statistics.median(values) for name, values in times.items()}


def stolen_seconds() -> float:
    """For how long a virtual machine's host has run others on its cores, so far."""
    return int(Path("/proc/stat").read_text().split()[8]) / os.sysconf("SC_CLK_TCK")


def undisturbed(measure: Callable[[], Result]) -> tuple[Result, bool]:
    """Measures again while the host takes over 3% of the time. Says whether one try was spared."""
    for _ in range(4):
        start, before = time.perf_counter(), stolen_seconds()
        result = measure()
        if stolen_seconds() - before <= 0.03 * (time.perf_counter() - start):
            return result, True
    return result, False


def peak() -> int:
    """The most bytes that have been resident."""
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))


def reset_peak() -> int:
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")
    return peak()


def peak_rise(function: Callable[[], Any], release: Callable[[], Any]) -> int:
    """How far a call raises the resident size, once idle memory has gone back to the system."""
    gc.collect()
    release()
    ctypes.CDLL(None).malloc_trim(0)
    before = reset_peak()
    function()
    return peak() - before


def in_fresh_process(*arguments: Any, **environment: str) -> float:
    command = [sys.executable, Path(__file__).with_name("fresh_process.py"), *map(str, arguments)]
    return float(subprocess.check_output(command, env=os.environ | environment))


class Limits(NamedTuple):
    flops: float  # In float32.
    bandwidth: float


def machine_limits() -> Limits:
    with tempfile.TemporaryDirectory() as folder:
        program, source = Path(folder, "limits"), Path(__file__).with_name("limits.cpp")
        flags = ["-O2", "-march=native", "-ffp-contract=fast", "-fopenmp"]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", program], check=True)
        return Limits(*map(float, subprocess.check_output([program]).split()))


def processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    fields = {key.strip(): value.strip() for key, _, value in (s.partition(":") for s in lines)}
    if "model name" not in fields:
        return platform.machine()
    return (
        f"{fields['model name']} (family {fields.get('cpu family')}, model {fields.get('model')})"
    )
