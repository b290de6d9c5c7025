"""Whole training steps, with SGD and momentum, beside PyTorch's."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from measure import in_fresh_process, interleaved

import pytensor_ops as po

RATE, MOMENTUM = 1e-5, 0.9


@dataclass(frozen=True)
class Network:
    """Layers are ("conv", channels, size, options), ("pool", size, stride), ("dense", width),
    ("relu",) and ("lrn",)."""

    name: str
    shape: tuple[int, ...]
    layers: list[tuple[Any, ...]]
    target: float | None = None

    def run(self, functions: dict[str, Callable[..., Any]], x: Any, weights: Iterator[Any]) -> Any:
        for kind, *rest in self.layers:
            if kind == "conv":
                x = functions[kind](x, next(weights), next(weights), **rest[2])
            elif kind == "dense":
                x = functions[kind](x, next(weights), next(weights))
            else:
                x = functions[kind](x, *rest)
        return x

    def start(self) -> list[np.ndarray]:
        """The images, the labels and the first weights. A dense layer's are (in, out)."""
        rng, (batch, channels, size, _) = np.random.default_rng(0), self.shape
        weights = []
        for kind, *rest in self.layers:
            if kind == "pool":
                size = (size - rest[0]) // rest[1] + 1
            if kind not in ("conv", "dense"):
                continue
            if kind == "conv":
                taps, options = rest[1:]
                shape = (rest[0], channels // options.get("groups", 1), taps, taps)
                size = (size + 2 * options.get("padding", 0) - taps) // options.get("stride", 1) + 1
            else:
                shape, size = (channels * size * size, rest[0]), 1
            channels = rest[0]
            w = rng.standard_normal(shape, dtype="float32")
            w *= math.sqrt(2 * channels / w.size)
            weights += [w, np.zeros(channels, "float32")]
        images = rng.standard_normal(self.shape, dtype="float32")
        return [images, rng.integers(channels, size=batch), *weights]


def conv(channels: int, size: int, **options: int) -> list[tuple[Any, ...]]:
    return [("conv", channels, size, options), ("relu",)]


def head(*widths: int) -> list[tuple[Any, ...]]:
    return [layer for width in widths for layer in [("dense", width), ("relu",)]][:-1]


def separable(channels: int, out: int, stride: int) -> list[tuple[Any, ...]]:
    return conv(channels, 3, padding=1, stride=stride, groups=channels) + conv(out, 1)


HALVE, OVERLAP, LRN = [("pool", 2, 2)], [("pool", 3, 2)], [("lrn",)]
NETWORKS = [
    Network(
        "alexnet",
        (32, 3, 227, 227),
        [
            *(conv(96, 11, stride=4) + LRN + OVERLAP),
            *(conv(256, 5, padding=2, groups=2) + LRN + OVERLAP),
            *(conv(384, 3, padding=1) + conv(384, 3, padding=1, groups=2)),
            *(conv(256, 3, padding=1, groups=2) + OVERLAP + head(4096, 4096, 1000)),
        ],
        2,
    ),
    Network(
        "vgg",
        (64, 3, 32, 32),
        [layer for n in (64, 128, 256) for layer in 2 * conv(n, 3, padding=1) + HALVE] + head(10),
        1.5,
    ),
    Network(
        "lenet", (64, 1, 28, 28), conv(20, 5) + HALVE + conv(50, 5) + HALVE + head(500, 10), 1.5
    ),
    Network(
        "mobile",
        (16, 3, 96, 96),
        [
            *conv(32, 3, stride=2, padding=1),
            *(separable(32, 64, 1) + separable(64, 128, 2) + separable(128, 128, 1)),
            *(separable(128, 256, 2) + HALVE + head(100)),
        ],
    ),
]


def ours(network: Network, mode: Any = None) -> Callable[[], float]:
    functions = {
        "conv": po.conv2d,
        "relu": po.relu,
        "lrn": po.lrn,
        "pool": lambda x, size, stride: po.max_pool2d(x, size, stride=stride),
        "dense": lambda x, w, bias: x.flatten(2) @ w + bias,
    }
    images, labels, *start = network.start()
    weights = [po.shared(value) if mode else pytensor.shared(value, borrow=True) for value in start]
    x, answers = pt.ftensor4(), pt.lvector()
    loss = po.sparse_softmax_cross_entropy(network.run(functions, x, iter(weights)), answers).mean()
    updates = po.optim.sgd(loss, weights, RATE, momentum=MOMENTUM)
    step = pytensor.function([x, answers], loss, updates=updates, mode=mode)
    return lambda: float(step(images, labels))


def pytorch(
    network: Network, channels_last: bool = False, device: str = "cpu", compiled: bool = False
) -> Callable[[], float]:
    # Here, so that the other measurements in a fresh process do without it.
    import torch
    import torch.nn.functional as F
    from torch_pass import freshly_compiled

    functions = {
        "conv": F.conv2d,
        "relu": F.relu_,
        "lrn": lambda x: F.local_response_norm(x, 5),
        "pool": F.max_pool2d,
        "dense": lambda x, w, bias: torch.addmm(bias, x.flatten(1), w),
    }
    images, labels, *weights = (
        t.contiguous(memory_format=torch.channels_last) if channels_last and t.ndim == 4 else t
        for t in map(torch.from_numpy, network.start())
    )
    weights = [w.to(device) for w in weights]
    optimiser = torch.optim.SGD([w.requires_grad_() for w in weights], RATE, MOMENTUM, fused=True)

    def loss_of(x: Any, answers: Any) -> Any:
        return F.cross_entropy(network.run(functions, x, iter(weights)), answers)

    forward = freshly_compiled(loss_of) if compiled else loss_of

    def step() -> float:
        loss = forward(images.to(device), labels.to(device))
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        return loss.item()

    return step


CONTENDERS = {
    "ours": ours,
    "native": partial(ours, mode="NATIVE"),
    "torch": pytorch,
    "torch-cl": partial(pytorch, channels_last=True),
}


def report() -> None:
    print("\n### Training steps, float32\n")
    print("| network | ours, ms | NATIVE, ms | PyTorch, ms | PyTorch / ours | target ", end="")
    print("| ours, MB | NATIVE, MB | PyTorch, MB |\n" + "| --- " * 9 + "|")
    for index, network in enumerate(NETWORKS):
        steps = {name: make(network) for name, make in CONTENDERS.items()}
        losses = [[step() for _ in range(2)] for step in steps.values()]
        np.testing.assert_allclose(losses[1:], [losses[0]] * 3, rtol=2e-4)
        times = interleaved(steps)
        own, native = times.pop("ours"), times.pop("native")
        peer = min(times, key=times.__getitem__)
        ratio, target = times[peer] / own, network.target
        verdict = f"{target} {'met' if ratio >= target else 'MISSED'}" if target else ""
        memory = [in_fresh_process("step_bytes", index, name) / 1e6 for name in CONTENDERS]
        print(
            f"| {network.name} | {own * 1e3:.1f} | {native * 1e3:.1f} "
            f"| {times[peer] * 1e3:.1f} {peer} | {ratio:.2f} | {verdict} "
            f"| {memory[0]:.0f} | {memory[1]:.0f} | {min(memory[2:]):.0f} |",
            flush=True,
        )
