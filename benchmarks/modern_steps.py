"""Our training step of a modern network (forward, backward, clipping, AdamW), and its inference."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from modern_layers import Frozen, Ours, Plain
from modern_networks import Network

import pytensor_ops as po

RATE, DECAY, CLIP = 1e-4, 0.01, 1.0


def batch_for(network: Network) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(1)
    return rng.standard_normal(network.images, "float32"), rng.integers(10, size=network.labels)


def _our_adamw(loss: Any, parameters: list[Any]) -> dict[Any, Any]:
    gradients, _ = po.optim.clip_by_global_norm(pytensor.grad(loss, parameters), CLIP)
    return po.optim.adamw(gradients, parameters, RATE, weight_decay=DECAY)


def _plain_adamw(loss: Any, parameters: list[Any], shared: Any) -> dict[Any, Any]:
    gradients = pytensor.grad(loss, parameters)
    norm = pt.sqrt(pt.add(*((g * g).sum() for g in gradients)))
    factor, step = pt.minimum(1, CLIP / (norm + 1e-6)), shared(np.float32(1))
    updates, corrections = {step: step + 1}, [1 - beta**step for beta in (0.9, 0.999)]
    for w, g in zip(parameters, gradients, strict=True):
        m, v = (shared(np.zeros(w.type.shape, w.dtype), shape=w.type.shape) for _ in "mv")
        g = g * factor
        updates[m], updates[v] = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        direction = updates[m] / corrections[0] / (pt.sqrt(updates[v] / corrections[1]) + 1e-8)
        updates[w] = w * (1 - RATE * DECAY) - RATE * direction
    return updates


def ours(network: Network, plain: bool = False, mode: Any = "NATIVE") -> Callable[[], float]:
    with pytensor.config.change_flags(floatX="float32"):
        images = pt.tensor(shape=network.images)
        labels = pt.tensor(dtype="int64", shape=network.labels)
        shared = pytensor.shared if mode == "NATIVE" else po.shared
        layers = (Plain if plain else Ours)(shared)
        loss = po.sparse_softmax_cross_entropy(network.build(layers, images), labels, axis=1).mean()
        optimiser = partial(_plain_adamw, shared=shared) if plain else _our_adamw
        updates = optimiser(loss, layers.parameters) | layers.updates
        step = pytensor.function([images, labels], loss, updates=updates, mode=mode)
    batch = batch_for(network)
    return lambda: float(step(*batch))


def our_inference(network: Network) -> Callable[[], np.ndarray]:
    with pytensor.config.change_flags(floatX="float32"):
        images = pt.tensor(shape=network.images)
        function = pytensor.function([images], network.build(Frozen(), images), mode="NATIVE")
    return partial(function, batch_for(network)[0])
