"""The modern networks' layers in PyTensor, written plain and with our Ops."""

import math
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt

import pytensor_ops as po

EPSILON = 1e-5
# A batch norm's mean and variance, for inference.
STATISTICS = 0.1, 1.2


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

    def affine(self, size: int) -> tuple[Any, Any]:
        return self.filled(size, 1), self.filled(size, 0)

    def filters(self, x: Any, width: int, size: int, groups: int) -> Any:
        shape = (width, self.shape(x)[1] // groups, size, size)
        return self.random(shape, math.prod(shape[1:]) ** -0.5)

    def matrix(self, x: Any, width: int) -> tuple[Any, Any]:
        given = self.shape(x)[-1]
        return self.random((given, width), given**-0.5), self.filled(width, 0)


class Plain(Layers):
    """Our convolution, pooling and softmax, and all else in PyTensor's own Ops."""

    sigmoid, concatenate = staticmethod(pt.sigmoid), staticmethod(pt.concatenate)

    def __init__(self, shared: Any = pytensor.shared) -> None:
        super().__init__()
        self.shared = shared
        self.parameters: list[Any] = []
        self.updates: dict[Any, Any] = {}

    def parameter(self, value: np.ndarray) -> Any:
        self.parameters.append(self.shared(value, shape=value.shape))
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
        weight, bias = (v[:, None, None] for v in self.affine(self.shape(x)[1]))
        return x * weight + bias

    def running(self, channels: int) -> list[Any]:
        return [self.shared(np.full(channels, v, "float32"), shape=(channels,)) for v in (0, 1)]

    def batch_norm(self, x: Any) -> Any:
        y, mean, variance = self._normalised(x, (0, 2, 3))
        channels = self.shape(x)[1]
        count = math.prod(self.shape(x)) // channels
        values = mean, variance * (count / (count - 1))
        for running, value in zip(self.running(channels), values, strict=True):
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

    def max_pool(self, x: Any, size: int = 2) -> Any:
        return po.max_pool2d(x, size, stride=2, padding=(size - 1) // 2)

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


class Ours(Plain):
    relu, silu, gelu = map(staticmethod, (po.relu, po.silu, po.gelu))
    attention = staticmethod(po.scaled_dot_product_attention)

    def batch_norm(self, x: Any) -> Any:
        channels = self.shape(x)[1]
        self.updates |= po.batch_norm_updates(x, *self.running(channels))
        return po.batch_norm(x, *self.affine(channels))

    def group_norm(self, x: Any, groups: int) -> Any:
        return po.group_norm(x, groups, *self.affine(self.shape(x)[1]))

    def layer_norm(self, x: Any) -> Any:
        return po.layer_norm(x, *self.affine(self.shape(x)[-1]))

    def reflect(self, x: Any) -> Any:
        return po.pad(x, 1, "reflect")

    def double(self, x: Any) -> Any:
        return po.resize(x, scale=2)


class Frozen(Ours):
    """For inference, with constant weights."""

    parameter = staticmethod(pt.constant)

    def batch_norm(self, x: Any) -> Any:
        channels = self.shape(x)[1]
        statistics = [self.filled(channels, value) for value in STATISTICS]
        return po.batch_norm(x, *self.affine(channels), statistics=statistics)
