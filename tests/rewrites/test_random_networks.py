"""Seeded random networks in the "NATIVE" mode, with every rewrite and with none."""

import numpy as np
import pytensor
import pytensor.tensor as pt
from hypothesis import given, settings
from hypothesis import strategies as st

import pytensor_ops as po
from tests.support.modes import NATIVE_MODE

CHANNELS = 16
ACTIVATIONS = [po.relu, po.relu6, po.silu, po.gelu, po.elu, po.hardswish, pt.tanh]
ACTIVATIONS += [lambda x: pt.maximum(x, 0)]


def layers(weight, rng):
    """Each takes the last array and any earlier one. All have the same shape."""

    def per_channel():
        return weight(CHANNELS), weight(CHANNELS)

    def bias():
        return weight(CHANNELS) if rng.integers(2) else None

    def frozen_norm(x, _):
        statistics = weight(CHANNELS), rng.uniform(0.5, 2, CHANNELS)
        return po.batch_norm(x, *per_channel(), statistics=statistics)

    def attention(x, other):
        return po.scaled_dot_product_attention(x, other, x + 1, causal=bool(rng.integers(2)))

    convolutions = [
        lambda x, _: po.conv2d(x, weight(CHANNELS, CHANNELS, 1, 1), bias()),
        lambda x, _: po.conv2d(x, weight(CHANNELS, 1, 3, 3), bias(), padding=1, groups=CHANNELS),
        lambda x, _: po.conv2d(
            x, weight(CHANNELS, CHANNELS, 3, 3) / 3, padding=1, padding_mode="reflect"
        ),
    ]
    usual = [
        frozen_norm,
        lambda x, _: po.batch_norm(x, *per_channel()),
        lambda x, other: x + other,
        lambda x, _: rng.choice(ACTIVATIONS)(x),
    ]
    others = [
        attention,
        lambda x, _: po.group_norm(x, 4, *per_channel()),
        lambda x, _: po.layer_norm(x, weight(6)),
        lambda x, _: x @ weight(6, 6) + weight(6),
        lambda x, _: x + weight(CHANNELS)[:, None, None],
        lambda x, other: other * pt.sigmoid(po.adaptive_avg_pool2d(x, 1)),
        lambda x, _: po.resize(po.avg_pool2d(x, 2), x.shape[2:]),
        lambda x, _: x.swapaxes(2, 3),
    ]
    return 3 * convolutions + 3 * usual + others


@settings(max_examples=settings().max_examples // 8)
@given(st.integers(0, 2**32))
def test_random(seed):
    rng = np.random.default_rng(seed)
    trains, parameters = bool(rng.integers(2)), []

    def weight(*shape):
        value = rng.standard_normal(shape) / 3
        if not trains:
            return value
        parameters.append(pytensor.shared(value, shape=shape))
        return parameters[-1]

    def build(x):
        made, choices = [x], layers(weight, rng)
        for _ in range(rng.integers(4, 16)):
            made.append(rng.choice(choices)(made[-1], made[rng.integers(len(made))]))
        y, outputs = made[-1], made[-1:] + made[1:][rng.integers(3 * len(made)) :][:1]
        if trains:
            outputs += pytensor.grad(pt.sin(y).sum(), [x, *parameters])
        # One scale for all, since a norm makes some gradients 0 but for rounding.
        return [pt.concatenate([output.ravel() for output in outputs])]

    x = rng.standard_normal((rng.integers(1, 4), CHANNELS, 6, 6))
    NATIVE_MODE.compare(build, x, tolerance=1e-8)
