"""Whole training steps in the "CUDA" mode.

Each side takes its batch from the host and gives back the loss, so wall time covers all the work.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import networks
import numpy as np
from gpu_peers import Peer, Setup
from measure import interleaved

import pytensor_ops as po

Step = Callable[[], float]


def compare(
    ours: Callable[[Any], Step], theirs: Callable[..., Step], setup: Setup, peers: list[Peer]
) -> dict[str, float]:
    steps = {"ours": ours(po.cuda.mode(cudnn=False)), "cudnn": ours(po.cuda.mode())}
    for peer in peers:
        step = theirs(peer.channels_last, setup.device, peer.compiled)
        steps[peer.name] = peer.with_precision(step)
    losses = {name: [step(), step()] for name, step in steps.items()}
    for name, tolerance in [("cudnn", 2e-4), *((peer.name, peer.tolerance) for peer in peers)]:
        np.testing.assert_allclose(losses[name], losses["ours"], tolerance, err_msg=name)
    return interleaved(steps, rounds=1) if setup.rehearsal else interleaved(steps)


def rows(setup: Setup) -> dict[str, Callable[..., dict[str, float]]]:
    chosen = networks.NETWORKS
    if setup.rehearsal:
        chosen = [replace(n, shape=(1, *n.shape[1:])) for n in chosen if n.name == "lenet"]
    sides = {n.name: (partial(networks.ours, n), partial(networks.pytorch, n)) for n in chosen}
    if setup.device:
        import demo_step  # Which needs PyTorch.

        batch = 2 if setup.rehearsal else demo_step.demo.BATCH
        sides["attention"] = partial(demo_step.ours, batch), partial(demo_step.pytorch, batch)
    return {name: partial(compare, *pair) for name, pair in sides.items()}
