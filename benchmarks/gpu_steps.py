"""Whole training steps in the "CUDA" mode, beside eager PyTorch.

Each side takes its batch from the host and gives back the loss, so wall time covers all the work.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import networks
import numpy as np
from measure import interleaved

Steps = dict[str, Callable[[], float]]


def contenders(peer: str | None, rehearse: bool) -> Iterator[tuple[str, Steps]]:
    chosen = networks.NETWORKS
    if rehearse:
        chosen = [replace(n, shape=(1, *n.shape[1:])) for n in chosen if n.name == "lenet"]
    for network in chosen:
        steps = {"ours": networks.ours(network, "CUDA")}
        for name in ("torch", "torch-cl") if peer else ():
            steps[name] = networks.pytorch(network, name == "torch-cl", str(peer))
        losses = [[step() for _ in range(2)] for step in steps.values()]
        np.testing.assert_allclose(losses, [losses[0]] * len(steps), rtol=2e-4)
        yield network.name, steps
    if peer:
        import demo_step  # Which needs PyTorch.

        yield "attention", demo_step.steps("CUDA", peer, 2 if rehearse else demo_step.demo.BATCH)


def report(peer: str | None, rehearse: bool) -> None:
    print("\n| training step | ours, ms | PyTorch, ms | PyTorch / ours |\n" + "| --- " * 4 + "|")
    for name, steps in contenders(peer, rehearse):
        times = interleaved(steps)
        own, cells = times.pop("ours"), "- | -"
        if times:
            best = min(times, key=times.__getitem__)
            cells = f"{times[best] * 1e3:.3f} {best} | {times[best] / own:.2f}"
        print(f"| {name} | {own * 1e3:.3f} | {cells} |", flush=True)
    print("\nThe aim is to be ahead on alexnet and attention.")
