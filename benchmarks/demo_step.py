"""The demo's training step, and the same network and optimiser in PyTorch."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch_pass import dense_crop, flushed_denormals

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import attention_network as demo

# Small, so that both networks stay where they started, and keep doing the same work.
RATE = 1e-6


def torch_step(
    start: list[np.ndarray],
    images: np.ndarray,
    labels: np.ndarray,
    layout: torch.memory_format,
    device: str,
) -> Callable[[], float]:
    def tensor(value: np.ndarray) -> torch.Tensor:
        copy = torch.tensor(value)
        return copy.contiguous(memory_format=layout) if value.ndim == 4 else copy

    parameters = [tensor(value).to(device).requires_grad_() for value in start]
    batch, centres = (tensor(images), tensor(labels)), tensor(demo.CELL_CENTRES).to(device)
    optimiser = torch.optim.Adam(parameters, RATE, fused=True)

    def step() -> float:
        remaining, (x, answers) = iter(parameters), (value.to(device) for value in batch)

        def convolve(x: torch.Tensor, **options: int) -> torch.Tensor:
            return F.conv2d(x, next(remaining), next(remaining), **options)

        with flushed_denormals():
            h = convolve(x, stride=2, padding=2).relu()
            h = convolve(F.max_pool2d(h, 2), padding=1).relu()
            location = convolve(h, padding=2).flatten(1).softmax(1) @ centres
            scale = next(remaining).exp().expand_as(location)
            with nullcontext() if device == "cpu" else torch.device(device):  # For its aranges.
                h = dense_crop(torch, x, location, scale, (demo.GLIMPSE,) * 2)
            h = convolve(h, padding=1)
            h = F.max_pool2d(F.local_response_norm(h.relu(), 5, alpha=0.1), 2)
            h = F.max_pool2d(convolve(h, padding=1), 2).relu()
            loss = F.cross_entropy(convolve(convolve(h).relu()).flatten(1), answers)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        return loss.item()

    return step


def steps(
    mode: str | None = None, device: str = "cpu", batch: int = demo.BATCH
) -> dict[str, Callable[[], float]]:
    network = demo.Network(np.random.default_rng(0), attend=True)
    images = network.rng.random((batch, 1, demo.CANVAS, demo.CANVAS), "float32")
    labels = network.rng.integers(10, size=batch)
    start = [parameter.get_value() for parameter in network.parameters]
    compiled = demo.compile_step(network, mode)
    contenders = {
        "ours": lambda: float(compiled(images, labels, np.float32(RATE))),
        "torch": torch_step(start, images, labels, torch.contiguous_format, device),
        "torch-cl": torch_step(start, images, labels, torch.channels_last, device),
    }
    losses = [[step() for _ in range(3)] for step in contenders.values()]
    np.testing.assert_allclose(losses[1:], [losses[0]] * 2, rtol=1e-4)
    return contenders
