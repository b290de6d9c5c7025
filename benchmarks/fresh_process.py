"""Measurements that need a process of their own. Each prints one number."""

import sys
import time
from dataclasses import replace

from measure import peak, peak_rise, reset_peak
from modern import modern_start_seconds, modern_step_bytes  # noqa: F401
from networks import CONTENDERS, NETWORKS
from our_pass import make_inputs, make_upstream, ours
from own_op import first_result_seconds  # noqa: F401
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
        before = reset_peak()
        work = replace(WORKLOADS[name], shape=(size, *WORKLOADS[name].shape[1:]))
        inputs = make_inputs(work, "float32")
        run = ours(work, inputs, make_upstream(work, inputs))
        for _ in range(3):
            run()
    return peak() - before


def step_bytes(index: str, contender: str) -> int:
    """The same for training steps, beyond the parameters and their state."""
    step = CONTENDERS[contender](NETWORKS[int(index)])
    step()
    return peak_rise(lambda: (step(), step()), po.release_memory)


if __name__ == "__main__":
    print(globals()[sys.argv[1]](*sys.argv[2:]))
