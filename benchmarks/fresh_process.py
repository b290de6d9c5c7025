"""Measurements that need a process of their own. Each prints one number."""

import ctypes
import gc
import sys
import time
from dataclasses import replace

from networks import CONTENDERS, NETWORKS
from our_pass import make_inputs, make_upstream, ours
from workloads import STANDARD

import pytensor_ops as po

WORKLOADS = {work.name: work for work in STANDARD}


def compile_seconds() -> float:
    """From building the graph to the end of the first call, importing Numba included."""
    work = WORKLOADS["lenet2"]
    inputs = make_inputs(work, "float32")
    upstream = make_upstream(work, inputs)
    start = time.perf_counter()
    ours(work, inputs, upstream)()
    return time.perf_counter() - start


def pass_bytes(name: str, batch: str) -> int:
    """How far the peak resident size rises for a pass's inputs, outputs and workspace."""
    for size in (1, int(batch)):  # The first one only compiles.
        before = _reset_peak()
        work = replace(WORKLOADS[name], shape=(size, *WORKLOADS[name].shape[1:]))
        inputs = make_inputs(work, "float32")
        run = ours(work, inputs, make_upstream(work, inputs))
        for _ in range(3):
            run()
    return _peak() - before


def step_bytes(index: str, contender: str) -> int:
    """The same for training steps, beyond the parameters and their state."""
    step = CONTENDERS[contender](NETWORKS[int(index)])
    step()
    po.release_memory()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    before = _reset_peak()
    for _ in range(2):
        step()
    return _peak() - before


def _reset_peak() -> int:
    with open("/proc/self/clear_refs", "w") as peak:
        peak.write("5")
    return _peak()


def _peak() -> int:
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))


if __name__ == "__main__":
    print(globals()[sys.argv[1]](*sys.argv[2:]))
