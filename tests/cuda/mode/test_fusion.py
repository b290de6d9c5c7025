"""What the "CUDA" mode folds into convolutions and after products, against the plain graph."""

from functools import partial

import numpy as np
import pytensor
import pytest

import pytensor_ops as po
from tests.cuda.mode.checks import compare
from tests.support import gpu

# Only the simulator's log has every launch.
pytestmark = [pytest.mark.cuda, pytest.mark.simulator]
# A replayed step would make no calls to count.
OURS, CUDNN, AUTO = (
    po.cuda.mode(strict=True, cudnn=choice, cublas=True, replay=False)
    for choice in (False, True, "auto")
)
ACTIVATIONS = {
    "relu": po.relu,
    "relu6": po.relu6,
    "silu": po.silu,
    "gelu": po.gelu,
    "gelu_tanh": partial(po.gelu, approximate="tanh"),
    "leaky_relu": po.leaky_relu,
    "elu": po.elu,
    "hardswish": po.hardswish,
    "hardsigmoid": po.hardsigmoid,
}


def work_of(build, *values, mode):
    """The names of a steady call's kernels, and how many calls the libraries get."""
    function = compare(build, *values, mode=mode)
    first = gpu.launch_count()
    with gpu.library_calls() as handed:
        function(*values)
    names = map(gpu.simulator.sim_launch_name, range(first, gpu.launch_count()))
    # Store uploads a small input.
    return [name.decode() for name in names if b"Store" not in name], sum(
        mock.call_count for mock in handed
    )


def assert_ran(names, expected):
    assert len(names) == len(expected) and all(map(str.__contains__, names, expected)), names


def operands(rng, dtype, last, x, w):
    """x, w, a bias and a residual, for a layer that keeps its size."""
    x, w, bias, added = (
        rng.standard_normal(shape).astype(dtype) for shape in (x, w, w[0], (x[0], w[0], *x[2:]))
    )
    if last:
        x, added = (np.moveaxis(v, 1, -1).copy() for v in (x, added))
        w = np.moveaxis(w, (0, 1), (-1, -2)).copy()
    return x, w, bias, added


LAYERS = {
    "product": ((2, 10, 5, 7), (14, 5, 3, 3), OURS, ["conv_product"]),
    "split": ((1, 80, 3, 3), (6, 40, 3, 3), OURS, ["conv_product", "finish_conv"]),
    "depthwise": ((5, 3, 5, 7), (6, 1, 2, 3), OURS, ["depthwise_"]),
    "cudnn": ((3, 6, 5, 3), (8, 6, 3, 3), CUDNN, ["finish_conv"]),
}


@pytest.mark.parametrize(("last", "dtype"), [(False, "float32"), (True, "float64")])
@pytest.mark.parametrize("name", LAYERS)
def test_a_bias_a_residual_and_an_activation_join_the_convolution(rng, name, last, dtype):
    x, w, mode, kernels = LAYERS[name]
    conv = partial(po.conv2d, padding="same", groups=x[1] // w[1], channels_last=last)

    def build(x, w, bias, added):
        return [po.silu(conv(x, w) + (bias if last else bias[:, None, None]) + added)]

    names, handed = work_of(build, *operands(rng, dtype, last, x, w), mode=mode)
    # cuDNN takes filters with their channels last in another order.
    assert_ran(names[last and mode is CUDNN :], kernels)
    assert handed == (mode is CUDNN)


@pytest.mark.parametrize("name", ["product", "cudnn"])
def test_each_activation(rng, name):
    x, w, mode, kernels = LAYERS[name]
    groups = x[1] // w[1]
    x, w, bias, _ = operands(rng, "float32", False, x, w)
    bias[1] = np.nan

    def build(x, w, bias):
        # Each has a padding of its own, so that they share no convolution.
        conv = partial(po.conv2d, x, w, bias, groups=groups)
        return [f(conv(padding=(1, i))) for i, f in enumerate(ACTIVATIONS.values())]

    assert_ran(work_of(build, x, w, bias, mode=mode)[0], kernels * len(ACTIVATIONS))


@pytest.mark.parametrize("name", ["product", "cudnn"])
def test_a_constant_norm_joins_too(rng, name):
    x, w, mode, kernels = LAYERS[name]
    groups, statistics = x[1] // w[1], list(rng.uniform(1, 2, (2, w[0])).astype("float32"))
    x, w, bias, added = operands(rng, "float32", False, x, w)

    def build(x, added):
        y = po.conv2d(x, w, bias, padding=1, groups=groups)
        return [po.relu(po.batch_norm(y, statistics=statistics) + added)]

    assert_ran(work_of(build, x, added, mode=mode)[0], kernels)


def test_a_rectifiers_gradient_is_one_pass_over_the_pooled_array(rng):
    def build(x, w, bias):
        y = po.max_pool2d(po.relu(po.conv2d(x, w, bias, padding=1)), 2)
        return [pytensor.grad(None, x, known_grads={y: y})]

    values = operands(rng, "float32", False, (2, 5, 6, 8), (7, 5, 3, 3))[:3]
    names, _ = work_of(build, *values, mode=OURS)
    assert_ran(names, ["conv_product", "pool", "", "pool", "conv_product"])


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_one_pass_follows_a_product(rng, name):
    def build(x, w, bias, added):
        total = x @ w + bias + added
        # A gradient would need the total as well.
        return [ACTIVATIONS[name](total), *[total] * (name == "gelu")]

    shapes = (2, 3, 5), (5, 8), 8, (2, 3, 8)
    x, w, bias, added = (rng.standard_normal(shape).astype("float32") for shape in shapes)
    added[0, 0, :5] = np.nan, np.inf, -np.inf, -100, 100
    names, handed = work_of(build, x, w, bias, added, mode=OURS)
    assert (len(names), handed) == (1, 1)


def test_a_rectifiers_gradient_joins_the_sum_before_it(rng):
    def build(x, a, b):
        return [pytensor.grad(None, x, known_grads={po.relu(x): a + b})]

    assert len(work_of(build, *rng.standard_normal((3, 9)), mode=OURS)[0]) == 2


@pytest.mark.parametrize(
    ("w", "groups", "by_cudnn"), [((6, 1, 3, 3), 6, 0), ((8, 3, 3, 3), 1, 2), ((8, 5, 3, 3), 1, 3)]
)
def test_auto_keeps_from_cudnn_what_it_does_poorly(rng, w, groups, by_cudnn):
    def build(x, w):
        y = po.conv2d(x, w, groups=groups)
        return pytensor.grad(None, [x, w], known_grads={y: y})

    values = operands(rng, "float32", False, (2, w[1] * groups, 5, 4), w)[:2]
    assert work_of(build, *values, mode=AUTO)[1] == by_cudnn
    assert work_of(build, *values, mode=CUDNN)[1] == 3
