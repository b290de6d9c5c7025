"""Seeded random graphs of the supported Ops, with their gradients."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import settings

import pytensor_ops as po
from tests.cuda.mode.checks import compare
from tests.support.backends import QUICK

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("plain_inner_graphs")]


def like(x, y):
    """Some of y's elements, in x's shape."""
    return y.ravel()[pt.arange(x.size) % y.size].reshape(x.shape)


def looped(x, y):
    return pytensor.scan(lambda row, h: pt.tanh(row + h), x, like(x, y)[0], return_updates=False)


# Each takes two matrices and an axis, and gives a matrix of moderate values.
STEPS = [
    lambda x, y, axis: pt.tanh(x) * like(x, y),
    lambda x, y, axis: pt.switch(x > y.mean(), pt.sin(x), pt.softplus(x)),
    lambda x, y, axis: x - x.max(axis, keepdims=True) / x.shape[0],
    lambda x, y, axis: x / (1 + (x * x).sum(axis, keepdims=True)),
    lambda x, y, axis: x + (x.argmax(axis, keepdims=True) % 2),
    lambda x, y, axis: pt.sigmoid(x @ like(x, y).T),
    lambda x, y, axis: pt.sin(x[:, :, None] @ like(x, y)[:, None, :]).mean(1 + axis),
    lambda x, y, axis: x.T,
    lambda x, y, axis: x.reshape((x.shape[1], -1)),
    lambda x, y, axis: pt.concatenate([x, like(x, y)], axis),
    lambda x, y, axis: x[::-1, ::2] if axis else x[-2:],
    lambda x, y, axis: x[:, -1].set(y.sum()) if axis else x[::2].inc(x[0]),
    lambda x, y, axis: x.take([0, -1, 0], axis),
    lambda x, y, axis: x[[0, -1, 0], [0, 0, 0]].inc(y[0, 0]),
    lambda x, y, axis: pt.special.softmax(x, axis=axis) + po.log_softmax(x, axis),
    lambda x, y, axis: po.conv2d(x[None, None], y[None, None, :2, :2], padding="same")[0, 0],
    lambda x, y, axis: po.avg_pool1d(x[None], 2, stride=1, padding=1)[0],
    lambda x, y, axis: looped(x, y),
]


@pytest.mark.parametrize("seed", range(settings().max_examples // 16))
@pytest.mark.slow
def test_random_graph(seed):
    rng = np.random.default_rng(seed)
    values = [rng.standard_normal(rng.integers(1, 9, 2)) for _ in range(2)]

    def build(*inputs):
        made = list(inputs)
        # Between them, six seeds in a row take every step.
        for step in rng.permutation([*range(seed % 6, len(STEPS), 6), rng.integers(len(STEPS))]):
            made.append(STEPS[step](made[-1], made[rng.integers(len(made))], int(rng.integers(2))))
        loss = pt.cos(made[-1]).sum()
        return [made[-1], *pytensor.grad(loss, inputs, disconnected_inputs="ignore")]

    # Numba takes seconds for each graph, so most are compared with the same Ops in NumPy.
    reference = "NUMBA" if seed % 12 == 1 else QUICK
    compare(
        lambda *inputs: [y + 1 for y in build(*inputs)],
        *values,
        reference=reference,
        tolerance=1e-11,
    )
