"""The demo's training step, and the same network and optimiser in PyTorch."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch_pass import dense_crop, flushed_denormals, freshly_compiled

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import attention_network as demo

# Small, so that both networks stay where they started, and keep doing the same work.
RATE = 1e-6


def start(batch: int) -> tuple[demo.Network, np.ndarray, np.ndarray]:
    """The same network, images and labels each time."""
    network = demo.Network(np.random.default_rng(0), attend=True)
    images = network.rng.random((batch, 1, demo.CANVAS, demo.CANVAS), "float32")
    return network, images, network.rng.integers(10, size=batch)


def ours(batch: int, mode: Any = None) -> Callable[[], float]:
    network, images, labels = start(batch)
    step = demo.compile_step(network, mode)
    return lambda: float(step(images, labels, np.float32(RATE)))


def pytorch(
    batch: int, channels_last: bool = False, device: str = "cpu", compiled: bool = False
) -> Callable[[], float]:
    network, images, labels = start(batch)
    layout = torch.channels_last if channels_last else torch.contiguous_format

    def tensor(value: np.ndarray) -> torch.Tensor:
        copy = torch.tensor(value)
        return copy.contiguous(memory_format=layout) if value.ndim == 4 else copy

    parameters = [tensor(p.get_value()).to(device).requires_grad_() for p in network.parameters]
    data, centres = (tensor(images), tensor(labels)), tensor(demo.CELL_CENTRES).to(device)
    optimiser = torch.optim.Adam(parameters, RATE, fused=True)

    def loss_of(x: torch.Tensor, answers: torch.Tensor) -> torch.Tensor:
        remaining = iter(parameters)

        def convolve(x: torch.Tensor, **options: int) -> torch.Tensor:
            return F.conv2d(x, next(remaining), next(remaining), **options)

        h = convolve(x, stride=2, padding=2).relu()
        h = convolve(F.max_pool2d(h, 2), padding=1).relu()
        location = convolve(h, padding=2).flatten(1).softmax(1) @ centres
        scale = next(remaining).exp().expand_as(location)
        h = convolve(dense_crop(torch, x, location, scale, (demo.GLIMPSE,) * 2), padding=1)
        h = F.max_pool2d(F.local_response_norm(h.relu(), 5, alpha=0.1), 2)
        h = F.max_pool2d(convolve(h, padding=1), 2).relu()
        return F.cross_entropy(convolve(convolve(h).relu()).flatten(1), answers)

    forward = freshly_compiled(loss_of) if compiled else loss_of

    def step() -> float:
        with flushed_denormals():
            loss = forward(*(value.to(device) for value in data))
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        return loss.item()

    return step


def steps() -> dict[str, Callable[[], float]]:
    contenders = {
        "ours": ours(demo.BATCH),
        "torch": pytorch(demo.BATCH),
        "torch-cl": pytorch(demo.BATCH, channels_last=True),
    }
    losses = [[step() for _ in range(3)] for step in contenders.values()]
    np.testing.assert_allclose(losses[1:], [losses[0]] * 2, rtol=1e-4)
    return contenders
