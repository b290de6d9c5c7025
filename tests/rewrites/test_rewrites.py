"""The rewrites that speed up a network, each against the graph without it."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

import pytensor_ops as po
from tests.ops.test_conv_algorithms import CHOSEN, FORCED, operands, using
from tests.support.backends import QUICK, REWRITTEN, TOLERANCE, assert_close, native_ops


def compare(build, values, mode=REWRITTEN):
    """The output and its gradients agree. Returns the rewritten graph's native Ops, by name."""
    inputs = [pt.tensor(dtype=v.dtype.name, shape=v.shape) for v in values]
    y = build(*inputs)
    outputs = [y, *pytensor.grad(None, inputs, known_grads={y: y + 1})]
    rewritten, plain = (pytensor.function(inputs, outputs, mode=m) for m in (mode, QUICK))
    for result, expected in zip(rewritten(*values), plain(*values), strict=True):
        assert result.dtype == expected.dtype
        assert_close(result, expected, TOLERANCE[values[0].dtype.name])
    return {type(op).__name__: op for op in native_ops(rewritten)}


@pytest.mark.parametrize("name", [*FORCED, "winograd", "polyphase", "fft", "direct"])
@pytest.mark.parametrize("activation", [po.relu, po.relu6])
def test_each_algorithm_takes_an_activation(name, activation):
    cases = CHOSEN | FORCED | {"direct": ("implicit_gemm", (2, 5, 9, 8), (7, 5, 3, 3), {})}
    algorithm, x, w, options = cases[name]
    values = operands(x, w, "float64", options.get("channels_last", False))
    ops = compare(lambda *inputs: activation(using(algorithm, **options)(*inputs)), values)
    assert "Relu" not in ops and ops["Conv"].activation == activation.__name__


@pytest.mark.parametrize("channels", [0, 3])
def test_a_folded_activation_passes_nan(channels):
    x, w, bias = operands((2, channels, 5), (4, channels, 2), "float32")
    bias[1] = np.nan
    assert compare(lambda *inputs: po.relu(po.conv1d(*inputs)), [x, w, bias])["Conv"].activation


@pytest.mark.parametrize("last", [False, True])
def test_an_added_bias_is_folded(last):
    def layer(x, w, bias):
        return po.relu((bias if last else bias[:, None]) + po.conv1d(x, w, channels_last=last))

    assert compare(layer, operands((2, 3, 9), (4, 3, 2), "float32", last))["Conv"].activation


@pytest.mark.parametrize(
    "layer",
    [
        lambda y, b: po.relu(y + b),
        lambda y, b: po.relu(y + b[:1, None]),
        lambda y, b: po.relu(y + b[:, None].astype("float64")),
        lambda y, b: po.relu(y) * b + y,
    ],
    ids=["along positions", "one value", "wider type", "used twice"],
)
def test_what_cannot_be_folded_is_not(layer):
    values = operands((2, 3, 5), (4, 3, 2), "float32")
    assert not compare(lambda x, w, b: layer(po.conv1d(x, w), b), values)["Conv"].activation


@pytest.mark.parametrize("activation", [po.relu, po.relu6])
def test_the_gradient_is_rectified_before_it_is_unpooled(activation, rng):
    def block(x):
        return po.max_pool2d(activation(x), 3, stride=2, padding=1)

    # Whole numbers give ties, and values at the corners.
    x = rng.integers(-9, 9, (2, 3, 9, 8)).astype("float32")
    x[0, 0, 2, 3] = np.nan
    order = list(compare(block, [x]))
    assert order.index("ReluGrad") < order.index("MaxPoolGrad")


def small_network(x, w, bias, dense):
    return po.max_pool2d(po.relu(po.conv2d(x, w, bias)), 2).reshape((2, 24)) @ dense


@pytest.mark.filterwarnings("ignore:.*np.dot.. is faster on contiguous")
def test_a_network_on_each_linker(linker, rng):
    values = [*operands((2, 11, 6, 8), (4, 11, 3, 3), "float64"), rng.standard_normal((24, 50))]
    ops = compare(small_network, values, linker.mode)
    assert ("MatMul" in ops) == (linker.device == "cpu")
    assert ops["Conv"].activation == "relu"
