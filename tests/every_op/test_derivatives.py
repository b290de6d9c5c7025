"""First and second derivatives against finite differences."""

from functools import partial

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.gradient import hessian_vector_product, pushforward, verify_grad

import pytensor_ops as po
from tests.support.backends import PERFORM, QUICK, Backend, assert_close, native_ops, symbols
from tests.support.families import BY_NAME, each_family

pytestmark = pytest.mark.usefixtures("plain_inner_graphs")
verify = partial(verify_grad, mode=QUICK, eps=1e-7, abs_tol=1e-5, rel_tol=1e-5)


def gradient_of(build):
    """A function of the same inputs, which verify_grad then takes one derivative further."""

    def gradients(*inputs):
        loss = pt.sin(build(*inputs)).sum()
        return pt.concatenate([g.ravel() for g in pytensor.grad(loss, list(inputs))])

    return gradients


def along(function, values, directions, step=1e-5):
    """The derivative of each of a function's results, by central differences."""
    ahead, behind = (
        function(*(v + sign * step * d for v, d in zip(values, directions, strict=True)))
        for sign in (1, -1)
    )
    return [(a - b) / (2 * step) for a, b in zip(ahead, behind, strict=True)]


@each_family
def test_first(device, family, rng):
    verify(family.build, family.values(), rng=rng, mode=device.mode)


@each_family
def test_second(family, rng):
    verify(gradient_of(family.build), family.values(), rng=rng)


@each_family
def test_third_in_the_data(family, rng):
    x, *others = family.values()
    second = gradient_of(gradient_of(lambda x: family.build(x, *others)))
    verify(second, [x], rng=rng, abs_tol=1e-4, rel_tol=1e-4)


@pytest.mark.parametrize("rank", [1, 3])
def test_second_of_a_windowed_crop(rank, rng):
    window = np.ones((2, rank), "int32"), np.full((2, rank), 4)
    values = [
        rng.standard_normal((2, 2) + (5,) * rank),
        rng.uniform(1, 3, (2, rank)),
        rng.uniform([[0.3], [1.3]], [[0.9], [2]], (2, rank)),
    ]
    verify(gradient_of(partial(po.attention_crop, patch_shape=2, window=window)), values, rng=rng)


@pytest.mark.parametrize("padding", ["same", "full", 1])
@pytest.mark.parametrize("kernel", [1, 4])
def test_second_of_a_transposed_convolution(padding, kernel, rng):
    values = [rng.standard_normal((2, 2, 4)), rng.standard_normal((2, 3, kernel))]
    verify(gradient_of(partial(po.conv_transpose1d, stride=3, padding=padding)), values, rng=rng)


@pytest.mark.parametrize(
    "options", [dict(kernel_size=17), dict(kernel_size=3, return_indices=True)]
)
def test_second_of_max_pooling_by_indices(options, rng):
    def pool(x):
        y = po.max_pool2d(x, stride=1, **options)
        return y[0] if isinstance(y, tuple) else y

    verify(gradient_of(pool), [rng.permutation(324).reshape(1, 1, 18, 18) / 99], rng=rng)


def test_max_pooling_has_a_zero_second_derivative():
    x = pt.tensor3()
    second = pytensor.grad(pytensor.grad(po.max_pool1d(x, 2).sum(), x).sum(), x)
    assert second.eval({x: [[[1.0, 2.0]]]}, mode=QUICK).tolist() == [[[0, 0]]]


@each_family
def test_hessian_vector_product(device, family):
    values, directions = family.values(), family.values(seed=1)
    inputs, tangents = symbols(values), symbols(values)
    loss = pt.sin(family.build(*inputs)).sum()
    product = device.function(inputs + tangents, hessian_vector_product(loss, inputs, tangents))
    expected = along(PERFORM.function(inputs, pytensor.grad(loss, inputs)), values, directions)
    for results in device.calls(product, *values, *directions):
        for result, value in zip(results, expected, strict=True):
            assert_close(result, value, 1e-6)
    empty = family.values(batch=0)
    for result, value in zip(product(*empty, *empty), empty, strict=True):
        np.testing.assert_array_equal(result, np.zeros_like(value), strict=True)


def test_second_derivatives_compile(linker):
    # One graph with the Ops that only second derivatives use, and as few others as possible.
    inputs = symbols(values := BY_NAME["crop"].values())
    y = po.max_pool2d(po.lrn(po.attention_crop(*inputs, 4), 3, alpha=1), 2)
    dx = pytensor.grad(None, inputs[0], known_grads={y: y})
    second = pytensor.grad(None, inputs[0], known_grads={dx: dx})
    expected = PERFORM.function(inputs, second)(*values)
    assert_close(linker.function(inputs, second)(*values), expected, 1e-12)


@each_family
def test_float32_second_derivatives_stay_float32(device, family):
    results = {}
    for dtype in ("float32", "float64"):
        inputs = symbols(values := family.values(dtype))
        second = gradient_of(gradient_of(family.build))(*inputs)
        results[dtype] = device.function(inputs, second)(*values)
    assert results["float32"].dtype == "float32"
    assert_close(results["float32"], results["float64"], 2e-4)


@each_family
@pytest.mark.parametrize("direct", [False, True])
def test_pushforward(family, direct):
    values, directions = family.values(), family.values(seed=1)
    inputs, tangents = symbols(values), symbols(values)
    y = family.build(*inputs)
    outputs = [y, *pytensor.grad(None, inputs, known_grads={y: y})]
    # One at a time: PyTensor's route through pullbacks mishandles outputs that feed each other.
    pushed = [pushforward(o, inputs, tangents, use_op_pushforward=direct) for o in outputs]
    results = PERFORM.function(inputs + tangents, pushed)(*values, *directions)
    expected = along(PERFORM.function(inputs, outputs), values, directions)
    for result, value in zip(results, expected, strict=True):
        assert_close(result, value, 1e-6)


def test_pushforward_of_an_input_used_twice(rng):
    values, directions = rng.standard_normal((2, 1, 2, 2, 3))
    x, tangent = pt.tensor3(), pt.tensor3()
    y = po.conv1d(x, x, padding=1)
    pushed = pushforward(y, x, tangent, use_op_pushforward=True)
    [expected] = along(PERFORM.function([x], [y]), values, directions)
    assert_close(PERFORM.function([x, tangent], pushed)(*values, *directions), expected, 1e-6)


@pytest.mark.parametrize(
    ("name", "index", "expected"),
    [
        ("conv", 0, "ConvGradInput"),
        ("conv", 1, "ConvGradWeight"),
        ("conv", 2, "ChannelSum"),
        ("crop", 0, "CropGradImage"),
        ("crop", 1, "CropGradGeometry"),
    ],
)
def test_only_the_gradient_asked_for_is_computed(name, index, expected):
    family = BY_NAME[name]
    inputs = symbols(family.values())
    y = family.build(*inputs)
    upstream = y.type()
    gradient = pytensor.grad(None, inputs[index], known_grads={y: upstream})
    function = Backend("numba").function([*inputs, upstream], gradient)
    assert [type(op).__name__ for op in native_ops(function)] == [expected]


def test_max_pooling_records_positions_only_for_a_gradient(linker):
    x = pt.tensor3()
    y = po.max_pool1d(x, 2)
    assert [op.positions for op in native_ops(linker.function([x], y))] == [None]
    both = native_ops(linker.function([x], [y, pytensor.grad(y.sum(), x)]))
    assert [type(op).__name__ for op in both] == ["MaxPool", "MaxPoolGrad"]
