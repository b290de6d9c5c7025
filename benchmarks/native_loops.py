"""Elementwise graphs and reductions in the "NATIVE" mode, beside Numba and the memory floor."""

import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from measure import Limits, interleaved
from threadpoolctl import threadpool_limits

SHAPE = 4096, 1024
# The graph, and how many arrays of that shape it reads and writes if its arithmetic is light.
GRAPHS: dict[str, tuple[Callable[..., Any], int | None]] = {
    "x + y": (lambda x, y, row: x + y, 3),
    "maximum(x * row + y, 0)": (lambda x, y, row: pt.maximum(x * row + y, 0), 3),
    "a cubic of x": (lambda x, y, row: ((2 * x + 3) * x - 4) * x + 5, 2),
    "x.sum()": (lambda x, y, row: x.sum(), 1),
    "x.sum(0)": (lambda x, y, row: x.sum(0), 1),
    "(x * y).sum(1)": (lambda x, y, row: (x * y).sum(1), 2),
    "x.max(1)": (lambda x, y, row: x.max(1), 1),
    "x.T + 1": (lambda x, y, row: x.T + 1, 2),
    "x * sigmoid(x)": (lambda x, y, row: x * pt.sigmoid(x), None),
    "tanh(x) * erf(y)": (lambda x, y, row: pt.tanh(x) * pt.erf(y), None),
    "log1p(exp(x) * y * y).sum()": (lambda x, y, row: pt.log1p(pt.exp(x) * y * y).sum(), None),
}


def step_seconds() -> float:
    """What each further step of a replayed plan adds, on data too small to matter."""
    chain, times = [pt.fmatrix()], []
    for _ in range(110):
        chain.append((chain[-1] * np.float32(0.5) + 1)[::-1])  # The view keeps the loops apart.
    for output in (chain[10], chain[110]):
        mode = pytensor.Mode(pytensor.compile.get_mode("NATIVE").linker, None)
        call = partial(pytensor.function(chain[:1], output, mode=mode), np.ones((2, 3), "float32"))
        times.append(min(timeit.repeat(call, number=100, repeat=20)) / 100)
    return (times[1] - times[0]) / 100


def report(limits: Limits) -> None:
    print("\n### Loops on 4M float32 values\n")
    print("| graph | Numba, ms | one thread, ms | all threads, ms | over the floor |")
    print("| --- " * 5 + "|")
    rng, inputs = np.random.default_rng(0), [pt.fmatrix(), pt.fmatrix(), pt.fvector()]
    values = [rng.standard_normal(shape, "float32") for shape in (SHAPE, SHAPE, SHAPE[1])]
    compiled = partial(pytensor.function, inputs, on_unused_input="ignore")
    for name, (build, arrays) in GRAPHS.items():
        calls = {m: partial(compiled(build(*inputs), mode=m), *values) for m in ("NUMBA", "NATIVE")}
        np.testing.assert_allclose(calls["NATIVE"](), calls["NUMBA"](), 1e-4, 1e-3)
        with threadpool_limits(1, user_api="openmp"):
            numba, one = interleaved(calls).values()
        [ours] = interleaved({"ours": calls["NATIVE"]}).values()
        over = f"{ours * limits.bandwidth / (arrays * values[0].nbytes):.1f}" if arrays else ""
        cells = " | ".join(f"{seconds * 1e3:.2f}" for seconds in (numba, one, ours))
        print(f"| {name} | {cells} | {over} |")
    print(f"\nA step of a replayed plan on tiny data: {step_seconds() * 1e6:.2f} us.")
