"""A training step of each modern network: forward, backward, clipping and AdamW, in float32."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from modern_networks import Network

import pytensor_ops as po

RATE, DECAY, CLIP, EPSILON = 1e-4, 0.01, 1.0, 1e-5


class Layers:
    """What both sides share, so that they draw the same first weights."""

    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)

    def parameter(self, value: np.ndarray) -> Any:
        raise NotImplementedError

    def shape(self, x: Any) -> tuple[int, ...]:
        raise NotImplementedError

    def random(self, shape: tuple[int, ...], spread: float) -> Any:
        return self.parameter(self.rng.standard_normal(shape, "float32") * np.float32(spread))

    def filled(self, size: int, value: float) -> Any:
        return self.parameter(np.full(size, value, "float32"))

    def filters(self, x: Any, width: int, size: int, groups: int) -> Any:
        shape = (width, self.shape(x)[1] // groups, size, size)
        return self.random(shape, math.prod(shape[1:]) ** -0.5)

    def matrix(self, x: Any, width: int) -> tuple[Any, Any]:
        given = self.shape(x)[-1]
        return self.random((given, width), given**-0.5), self.filled(width, 0)


class Plain(Layers):
    sigmoid, concatenate = staticmethod(pt.sigmoid), staticmethod(pt.concatenate)

    def __init__(self) -> None:
        super().__init__()
        self.parameters: list[Any] = []
        self.updates: dict[Any, Any] = {}

    def parameter(self, value: np.ndarray) -> Any:
        self.parameters.append(pytensor.shared(value, shape=value.shape))
        return self.parameters[-1]

    def shape(self, x: Any) -> tuple[int, ...]:
        return x.type.shape

    def conv(
        self, x: Any, width: int, size: int, stride: int = 1, groups: int = 1, padding: Any = None
    ) -> Any:
        w, padding = self.filters(x, width, size, groups), size // 2 if padding is None else padding
        return po.conv2d(x, w, stride=stride, padding=padding, groups=groups)

    def dense(self, x: Any, width: int) -> Any:
        w, bias = self.matrix(x, width)
        return x @ w + bias

    def _normalised(self, x: Any, axes: Any) -> tuple[Any, Any, Any]:
        mean = x.mean(axes, keepdims=True)
        variance = ((x - mean) ** 2).mean(axes, keepdims=True)
        return (x - mean) / pt.sqrt(variance + EPSILON), mean, variance

    def _per_channel(self, x: Any) -> Any:
        weight, bias = (self.filled(self.shape(x)[1], value)[:, None, None] for value in (1, 0))
        return x * weight + bias

    def batch_norm(self, x: Any) -> Any:
        y, mean, variance = self._normalised(x, (0, 2, 3))
        channels = self.shape(x)[1]
        count = math.prod(self.shape(x)) // channels
        for first, value in [(0, mean), (1, variance * (count / (count - 1)))]:
            running = pytensor.shared(np.full(channels, first, "float32"), shape=(channels,))
            self.updates[running] = 0.9 * running + 0.1 * value.ravel()
        return self._per_channel(y)

    def group_norm(self, x: Any, groups: int) -> Any:
        batch, *rest = self.shape(x)
        y, _, _ = self._normalised(x.reshape((batch, groups, math.prod(rest) // groups)), 2)
        return self._per_channel(y.reshape(self.shape(x)))

    def layer_norm(self, x: Any) -> Any:
        width = self.shape(x)[-1]
        return self._normalised(x, -1)[0] * self.filled(width, 1) + self.filled(width, 0)

    def relu(self, x: Any) -> Any:
        return pt.maximum(x, 0)

    def silu(self, x: Any) -> Any:
        return x * pt.sigmoid(x)

    def gelu(self, x: Any) -> Any:
        return 0.5 * x * (1 + pt.erf(x * 0.5**0.5))

    def max_pool(self, x: Any) -> Any:
        return po.max_pool2d(x, 2)

    def reflect(self, x: Any) -> Any:
        x = pt.concatenate([x[:, :, 1:2], x, x[:, :, -2:-1]], 2)
        return pt.concatenate([x[..., 1:2], x, x[..., -2:-1]], 3)

    def double(self, x: Any) -> Any:
        """Bilinear, without aligned corners."""
        for axis in (2, 3):
            size = self.shape(x)[axis]
            at = np.clip(np.arange(2 * size) / 2 - 0.25, 0, size - 1)
            below, above = (x.take(i.astype(int), axis) for i in (np.floor(at), np.ceil(at)))
            share = (at % 1).astype("float32").reshape((-1,) + (1,) * (3 - axis))
            x = below * (1 - share) + above * share
        return x

    def attention(self, q: Any, k: Any, v: Any) -> Any:
        return po.softmax(q @ k.swapaxes(2, 3) * self.shape(q)[-1] ** -0.5) @ v


def batch_for(network: Network) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(1)
    return rng.standard_normal(network.images, "float32"), rng.integers(10, size=network.labels)


def _adamw(loss: Any, parameters: list[Any]) -> dict[Any, Any]:
    gradients = pytensor.grad(loss, parameters)
    norm = pt.sqrt(pt.add(*((g * g).sum() for g in gradients)))
    factor, step = pt.minimum(1, CLIP / (norm + 1e-6)), pytensor.shared(np.float32(1))
    updates, corrections = {step: step + 1}, [1 - beta**step for beta in (0.9, 0.999)]
    for w, g in zip(parameters, gradients, strict=True):
        m, v = (pytensor.shared(np.zeros(w.type.shape, w.dtype), shape=w.type.shape) for _ in "mv")
        g = g * factor
        updates[m], updates[v] = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        direction = updates[m] / corrections[0] / (pt.sqrt(updates[v] / corrections[1]) + 1e-8)
        updates[w] = w * (1 - RATE * DECAY) - RATE * direction
    return updates


def ours(network: Network, mode: Any = "NATIVE") -> Callable[[], float]:
    with pytensor.config.change_flags(floatX="float32"):
        images = pt.tensor(shape=network.images)
        labels, layers = pt.tensor(dtype="int64", shape=network.labels), Plain()
        loss = po.sparse_softmax_cross_entropy(network.build(layers, images), labels, axis=1).mean()
        updates = _adamw(loss, layers.parameters) | layers.updates
        step = pytensor.function([images, labels], loss, updates=updates, mode=mode)
    batch = batch_for(network)
    return lambda: float(step(*batch))
