"""Whole training steps in the "CUDA" mode.

Each side takes its batch from the host and gives back the loss, so wall time covers all the work.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import modern_steps
import networks
import numpy as np
from gpu_peers import Peer, Setup
from measure import interleaved
from modern_networks import NETWORKS

import pytensor_ops as po

Step = Callable[[], float]


def compare(
    ours: Callable[..., Step], theirs: Callable[..., Step], setup: Setup, peers: list[Peer]
) -> dict[str, float]:
    mode = partial(po.cuda.mode, precision=setup.precision)
    steps = {"ours": ours(mode=mode(cudnn=False)), "cudnn": ours(mode=mode())}
    for peer in peers:
        step = theirs(peer.channels_last, setup.device, peer.compiled)
        steps[peer.name] = peer.with_settings(step, setup.precision)
    # From the third call on, both sides launch their graphs.
    losses = {name: [step() for _ in range(3)] for name, step in steps.items()}
    for name, own in losses.items():
        np.testing.assert_allclose(own[:2], losses["ours"][:2], setup.tolerance, err_msg=name)
    return interleaved(steps, rounds=1) if setup.rehearsal else interleaved(steps)


def _modern_pytorch(*arguments: Any) -> Step:
    from modern_torch import pytorch  # Here, as there may be no PyTorch.

    return pytorch(*arguments)


def rows(setup: Setup) -> dict[str, Callable[..., dict[str, float]]]:
    chosen, modern = networks.NETWORKS, NETWORKS
    if setup.rehearsal:
        chosen = [replace(n, shape=(1, *n.shape[1:])) for n in chosen if n.name == "lenet"]
        modern = {"ViT": NETWORKS["ViT"]._replace(images=(2, 3, 8, 8), labels=(2,))}
    sides = {
        name: (partial(modern_steps.ours, network), partial(_modern_pytorch, network))
        for name, network in modern.items()
    }
    sides |= {n.name: (partial(networks.ours, n), partial(networks.pytorch, n)) for n in chosen}
    if setup.device:
        import demo_step  # Which needs PyTorch.

        batch = 2 if setup.rehearsal else demo_step.demo.BATCH
        sides["attention"] = partial(demo_step.ours, batch), partial(demo_step.pytorch, batch)
    return {name: partial(compare, *pair) for name, pair in sides.items()}
