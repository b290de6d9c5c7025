"""`make bench-host`: the host's time in a steady GPU step, on the simulator with no kernel running.

These are not GPU timings, and a real driver's calls would add to them.
"""

import statistics
import time
from collections.abc import Callable

import demo_step
import modern_steps
import numpy as np
import pytensor
import pytensor.tensor as pt
from measure import processor
from modern_networks import NETWORKS

import pytensor_ops as po


def microseconds(step: Callable[[], object]) -> float:
    """The median over two seconds, which outlast most disturbances of a shared host."""
    for _ in range(3):
        step()
    times, end = [], time.perf_counter() + 2
    while time.perf_counter() < end:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times)


def perceptron(layers: int, mode: object, generators: int = 0) -> Callable[[], object]:
    """Each layer has four arrays: its weights, and Adam's two averages and count.

    With generators, each layer also has dropout, and they take turns to draw its mask.
    """
    h = x = pt.fmatrix()
    weights = [po.shared(np.eye(8, dtype="float32")) for _ in range(layers)]
    states = [pt.random.shared_rng(seed=seed) for seed in range(generators)]
    updates = {state: state for state in states}
    for k, w in enumerate(weights):
        h = po.relu(h @ w)
        if states:
            state = states[k % generators]
            updates[state], h = po.dropout(h, 0.1, updates[state])
    updates |= po.optim.adam(loss := h.sum(), weights)
    step, batch = pytensor.function([x], loss, updates=updates, mode=mode), np.ones((4, 8), "f4")
    return lambda: step(batch)


def main() -> None:
    steps: dict[str, Callable[..., Callable[[], object]]] = {
        "the demo's": lambda mode: demo_step.ours(demo_step.demo.BATCH, mode),
        "ResNet-18": lambda mode: modern_steps.ours(NETWORKS["ResNet-18"], mode=mode),
        "2 layers, 8 arrays": lambda mode: perceptron(2, mode),
        "52 layers, 208 arrays": lambda mode: perceptron(52, mode),
        "the same, each with dropout": lambda mode: perceptron(52, mode, generators=1),
        "the same, each with its own generator": lambda mode: perceptron(52, mode, generators=52),
    }
    print(f"{processor()}\n\n| step | as a graph, us | step by step, us |\n{'| --- ' * 3}|")
    for name, build in steps.items():
        times = [microseconds(build(po.cuda.mode(strict=True, replay=r))) for r in (True, False)]
        print(f"| {name} | {times[0]:.0f} | {times[1]:.0f} |", flush=True)


if __name__ == "__main__":
    main()
