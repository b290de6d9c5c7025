"""What a user's KernelOp costs: compiling its body, loading it, and calling it."""

import tempfile
import time
import timeit
from functools import partial

import numpy as np
import pytensor
import pytensor.tensor as pt
from measure import in_fresh_process

import pytensor_ops as po


class Decay(po.KernelOp):
    signature = "x(n), rate() -> y(n)"
    body = """
        T carry = 0;
        for (int64_t i = 0; i < n; ++i) y(i) = carry = x(i) + rate() * carry;
    """


LINKERS = {"Numba": "NUMBA", "C": "CVM", "Python": pytensor.Mode("py", None)}


def first_result_seconds(linker: str) -> float:
    """From building the graph to the end of its first call, once the linker is warm."""
    x, mode = pt.matrix(), LINKERS[linker]
    pytensor.function([x], -x, mode=mode)(np.ones((2, 3)))
    start = time.perf_counter()
    pytensor.function([x], Decay()(x, 0.5), mode=mode)(np.ones((2, 3)))
    return time.perf_counter() - start


def call_seconds(linker: str) -> float:
    """What each further Op adds to a call, on data so small that the body takes no time."""
    chain, times = [pt.matrix()], []
    for _ in range(11):
        chain.append(Decay()(chain[-1], 0.5))
    for output in (chain[1], chain[11]):
        call = partial(pytensor.function(chain[:1], output, mode=LINKERS[linker]), np.ones((2, 3)))
        times.append(min(timeit.repeat(call, number=200, repeat=20)) / 200)
    return (times[1] - times[0]) / 10


def report() -> None:
    print("\n### A user's Op\n\n| linker | first use, s | from the cache, s | a call, us |")
    print("| --- " * 4 + "|")
    for linker in LINKERS:
        with tempfile.TemporaryDirectory() as folder:
            own = {"PYTENSOR_FLAGS": f"base_compiledir={folder}"}
            cold, warm = (in_fresh_process("first_result_seconds", linker, **own) for _ in range(2))
        print(f"| {linker} | {cold:.2f} | {warm:.3f} | {call_seconds(linker) * 1e6:.1f} |")
