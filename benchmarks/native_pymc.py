"""PyMC's log-density and its gradient, in the "NATIVE" mode and in the default one.

Each figure comes from a fresh process with empty caches: `python native_pymc.py MODEL MODE`.
"""

import os
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from functools import partial

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt

import pytensor_ops  # noqa: F401


def hierarchical(rows: int) -> None:
    rng = np.random.default_rng(0)
    x, group = rng.standard_normal((rows, 10)), rng.integers(8, size=rows)
    offsets = pm.Normal("offsets", pm.Normal("mean"), pm.HalfNormal("spread"), shape=8)
    logits = offsets[group] + x @ pm.Normal("slopes", shape=10)
    pm.Bernoulli("y", logit_p=logits, observed=rng.integers(2, size=rows))


def smoothing(steps: int) -> None:
    data = np.random.default_rng(0).standard_normal(steps).cumsum()
    levels = pytensor.scan(
        lambda y, level, rate: level + rate * (y - level),
        pt.as_tensor(data),
        pt.zeros(()),
        pm.Beta("rate", 2, 2),
        return_updates=False,
    )
    pm.StudentT(
        "y", pm.Gamma("nu", 2, 0.1), mu=levels[:-1], sigma=pm.HalfNormal("s"), observed=data[1:]
    )


MODELS: dict[str, Callable[[], None]] = {
    "logistic, 100 rows": partial(hierarchical, 100),
    "logistic, 100,000 rows": partial(hierarchical, 100_000),
    "a scan of 1,000 steps": partial(smoothing, 1000),
}


def measure(name: str, mode: str) -> tuple[float, float, float]:
    """The seconds to the first result, those of a later call, and the log-density."""
    start = time.perf_counter()
    with pm.Model() as model:
        MODELS[name]()
    point = {v.name: np.full(v.type.shape, 0.1) for v in model.value_vars}
    function = model.logp_dlogp_function(ravel_inputs=True, initial_point=point, mode=mode)
    function.set_extra_values({})
    call = partial(function._pytensor_function, np.concatenate([*map(np.ravel, point.values())]))
    value, first = call()[0], time.perf_counter() - start
    return first, min(timeit.repeat(call, number=20, repeat=10)) / 20, float(value)


def report() -> None:
    print("\n### PyMC's log-density and gradient\n")
    print("| model | start, Numba, s | start, NATIVE, s | call, Numba, us | call, NATIVE, us |")
    print("| --- " * 5 + "|")
    for name in MODELS:
        rows = []
        for mode in ("NUMBA", "NATIVE"):
            with tempfile.TemporaryDirectory() as folder:
                own = os.environ | {"PYTENSOR_FLAGS": f"base_compiledir={folder}"}
                output = subprocess.check_output([sys.executable, __file__, name, mode], env=own)
            rows.append(list(map(float, output.split())))
        starts, calls, values = np.transpose(rows)
        np.testing.assert_allclose(*values, rtol=1e-9)
        cells = [f"{seconds:.1f}" for seconds in starts] + [f"{t * 1e6:.0f}" for t in calls]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    print(*measure(*sys.argv[1:])) if sys.argv[1:] else report()
