"""Short passes while other processes keep cores busy, on all our threads and on one."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
from our_pass import Pass, make_inputs, make_upstream, ours
from threadpoolctl import ThreadpoolController
from workloads import conv, pool

WORKLOADS = [
    conv("small layer", (4, 8, 24, 24), (16, 8, 3, 3), padding=1),
    conv("middling layer", (8, 16, 28, 28), (16, 16, 3, 3), padding=1),
    conv("large layer", (16, 32, 28, 28), (32, 32, 3, 3), padding=1),
    conv("blur", (1, 1, 256, 256), (1, 1, 9, 9)),
    pool("pooling", (16, 32, 32, 32), 2, stride=2),
]
# The system moves threads between cores seldom, so a turn is long.
ROUNDS, SECONDS_A_TURN = 5, 0.4


@contextmanager
def busy(count: int) -> Iterator[None]:
    with ExitStack() as stack:
        for _ in range(count):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while 1: pass"]))
            stack.callback(process.kill)
        yield


def mean_seconds(run: Pass) -> float:
    """The mean, since a median would hide the rare long waits that this is about."""
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < SECONDS_A_TURN:
        run()
        calls += 1
    return elapsed / calls


def report() -> None:
    cores, controller = len(os.sched_getaffinity(0)), ThreadpoolController()
    loads = sorted({0, cores // 2, cores, 2 * cores})
    print("\n### Busy cores\n\nMean ms on all our threads, and that over one thread's time.\n")
    print(f"| pass | {' | '.join(f'{n} busy' for n in loads)} |\n{'| --- ' * (len(loads) + 1)}|")
    for work in WORKLOADS:
        inputs, cells = make_inputs(work, "float32"), []
        run = ours(work, inputs, make_upstream(work, inputs))
        run()
        for load in loads:
            times = []
            with busy(load):
                for _ in range(ROUNDS):
                    with controller.limit(limits=1, user_api="openmp"):
                        serial = mean_seconds(run)
                    times.append([mean_seconds(run), serial])
            threaded, serial = np.mean(times, axis=0)
            cells.append(f"{threaded * 1e3:.2f} ({threaded / serial:.2f})")
        print(f"| {work.name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    report()
