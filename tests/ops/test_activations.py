from functools import partial

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit

import pytensor_ops as po
from tests.support import strategies as some
from tests.support.backends import QUICK, REWRITTEN, first_line, native_ops, symbols
from tests.support.family import family, mixed

INF, NAN = np.inf, np.nan


def relu(x, cap=INF):
    return np.clip(x, 0, cap), lambda dy: [dy * ((x > 0) & (x < cap))]


def relu6(x):
    return relu(x, 6)


def reference(value, slope):
    return lambda x: (value(x := x.astype(float)), lambda dy: [dy * slope(x)])


def ramp(x):
    return np.clip(x / 6 + 0.5, 0, 1)


# Ours, and its reference.
OTHERS = {
    "silu": (po.silu, reference(lambda x: x * expit(x), lambda x: expit(x) * (1 + x * expit(-x)))),
    "leaky_relu": (
        partial(po.leaky_relu, slope=0.25),
        reference(lambda x: np.maximum(x, x / 4), lambda x: np.where(x > 0, 1, 0.25)),
    ),
    "elu": (
        partial(po.elu, alpha=2),
        reference(
            lambda x: np.where(x > 0, x, 2 * np.expm1(x)),
            lambda x: np.where(x > 0, 1, 2 * np.exp(x)),
        ),
    ),
    "hardswish": (
        po.hardswish,
        reference(lambda x: x * ramp(x), lambda x: ramp(x) + (abs(x) < 3) * x / 6),
    ),
    "hardsigmoid": (po.hardsigmoid, reference(ramp, lambda x: (abs(x) < 3) / 6)),
}


def both(x):
    return pt.stack(po.sincos(x), axis=-1)


def sincos(x):
    s, c = np.sin(x.astype(float)), np.cos(x.astype(float))
    return np.stack([s, c], axis=-1), lambda dy: [dy[..., 0] * c - dy[..., 1] * s]


FAMILIES = [
    family("relu6", po.relu6, relu6, (2, 9), adjust=lambda values, rng: [5 * values[0] + 3]),
    family("silu", *OTHERS["silu"], (2, 9)),
    family("sincos", *mixed(po.sincos, sincos), (2, 3)),
]
LARGE = {"relu": (po.relu, (3, 40001)), "sincos": (both, (50001,))}


@given(st.data(), st.lists(st.integers(0, 20), max_size=3), some.dtypes)
def test_random(device, data, shape, dtype):
    x = np.asarray(5 * data.draw(some.arrays([2, *shape], dtype))[1])
    pairs = [(po.relu, relu), (po.relu6, relu6), (both, sincos), *OTHERS.values()]
    ours, theirs = data.draw(st.sampled_from(pairs))
    device.once().check(ours, theirs, x, least_scale=1)


CORNERS = [-INF, -1, -0.0, 0, 1e-30, 3, 6, 7, INF, NAN]
AT_CORNERS = [
    (po.relu, [0, 0, 0, 0, 1e-30, 3, 6, 7, INF, NAN], [0, 0, 0, 0, 1, 1, 1, 1, 1, 1]),
    (po.relu6, [0, 0, 0, 0, 1e-30, 3, 6, 6, 6, NAN], [0, 0, 0, 0, 1, 1, 0, 0, 0, 1]),
]


@pytest.mark.parametrize(("function", "values", "slopes"), AT_CORNERS)
def test_known_answers(backend, dtype, function, values, slopes):
    x = np.array(CORNERS, dtype)
    # An infinite upstream gradient shows a product with 0 where there should be a choice.
    for y, dx in backend.run_pass(function, x, upstream=np.full_like(x, INF)):
        np.testing.assert_array_equal(y, np.array(values, dtype), strict=True)
        np.testing.assert_array_equal(dx, np.where(slopes, INF, 0).astype(dtype), strict=True)


@pytest.mark.parametrize(("function", "values", "slopes"), AT_CORNERS)
def test_relu_joins_an_elementwise_loop(linker, function, values, slopes):
    x, bias = inputs = symbols(given := [np.array(CORNERS, "float32"), np.zeros(10, "float32")])
    y = function(x + bias)
    outputs = [y, pytensor.grad(None, x, known_grads={y: pt.ones_like(x)})]
    compiled = linker.function(inputs, outputs)
    names = [type(op).__name__ for op in native_ops(compiled)]
    assert names == (["ReluGrad"] if linker.device == "cpu" else ["Relu", "ReluGrad"])
    for result, expected in zip(compiled(*given), [values, slopes], strict=True):
        np.testing.assert_array_equal(result, np.array(expected, "float32"), strict=True)


def test_relu_overwrites_only_what_it_may(linker):
    [x] = symbols([value := np.array([[-1.0, 2.0], [3.0, -4.0]])])
    kept, spare = po.lrn(x, alpha=0), po.lrn(x, alpha=0, beta=1)
    outputs = [po.relu(x), po.relu6(kept), kept, po.relu(spare)]
    function = linker.function([x], outputs)
    assert sum(bool(op.destroy_map) for op in native_ops(function)) == 1
    for _ in range(2):
        expected = [value.clip(0), value.clip(0), value.copy(), value.clip(0)]
        np.testing.assert_allclose(function(value), expected, rtol=1e-14)
        assert value.min() == -4


@pytest.mark.parametrize("mode", ["NUMBA", "CVM", REWRITTEN], ids=["numba", "c", "perform"])
def test_an_input_that_cannot_be_overwritten_is_not(mode):
    x = pt.matrix()
    function = pytensor.function(
        [pytensor.In(x, mutable=True)], pytensor.Out(po.relu(x), borrow=True), mode=mode
    )
    dense, transposed, frozen = (np.array([[-1.0, 2.0], [3.0, -4.0]]) for _ in range(3))
    frozen.flags.writeable = False
    assert np.shares_memory(function(dense), dense)
    assert function(transposed.T).tolist() == [[0, 3], [2, 0]]
    assert function(frozen).tolist() == dense.tolist() == [[0, 2], [3, 0]]
    assert transposed.min() == frozen.min() == -4


EXTREMES = [-INF, -3e38, 0, 3e38, INF]
AT_EXTREMES = {
    "silu": ([0, 0, 0, 3e38, INF], [0, 0, 0.5, 1, 1]),
    "leaky_relu": ([-INF, -7.5e37, 0, 3e38, INF], [0.25, 0.25, 0.25, 1, 1]),
    "elu": ([-2, -2, 0, 3e38, INF], [0, 0, 2, 1, 1]),
    "hardswish": ([0, 0, 0, 3e38, INF], [0, 0, 0.5, 1, 1]),
    "hardsigmoid": ([0, 0, 0.5, 1, 1], [0, 0, 1 / 6, 0, 0]),
}


def test_the_others_at_the_extremes(backend):
    def build(x):
        ys = [ours(x) for ours, _ in OTHERS.values()]
        return ys + [pytensor.grad(None, x, known_grads={y: pt.ones_like(x)}) for y in ys]

    values, slopes = zip(*AT_EXTREMES.values(), strict=True)
    for results in backend.run(build, np.array([*EXTREMES, NAN], "float32")):
        np.testing.assert_allclose(np.array(results)[:, :-1], values + slopes, 2e-7)
        assert np.isnan(results)[: len(OTHERS), -1].all()


@pytest.mark.parametrize("name", OTHERS)
def test_the_others_over_their_range(device, dtype, name):
    ours, theirs = OTHERS[name]
    tiny = np.geomspace(1e-30, 1, 50)
    x = np.concatenate([np.arange(-80, 20, 0.25), tiny, -tiny]).astype(dtype)
    expected, pullback = theirs(x)
    bound = 8 * np.finfo(dtype).eps
    for y, dx in device.once().run_pass(ours, x, upstream=np.ones_like(x)):
        np.testing.assert_allclose(y, expected, bound)
        np.testing.assert_allclose(dx, pullback(1)[0], bound, bound)


@pytest.mark.parametrize("name", OTHERS)
def test_the_others_second_derivatives(name, rng):
    def slope(x):
        return pytensor.grad(OTHERS[name][0](x).sum(), x)

    pytensor.gradient.verify_grad(slope, [np.linspace(-4.1, 4.2, 9)], rng=rng, mode=QUICK)
    x = pt.fvector()
    second = pytensor.grad(slope(x).sum(), x).eval({x: np.float32(EXTREMES)}, mode=QUICK)
    assert second.dtype == "float32" and second[[0, 1, 3, 4]].tolist() == [0, 0, 0, 0]


def test_the_slope_and_alpha():
    assert po.leaky_relu([-INF, 2], 0).eval(mode=QUICK).tolist() == [0, 2]
    assert po.leaky_relu([-1, 2], -3).eval(mode=QUICK).tolist() == [3, 2]
    assert first_line(ValueError, po.elu, 1.0, NAN) == "elu: alpha must be finite, got nan"
    assert "slope must be a constant" in first_line(TypeError, po.leaky_relu, 1.0, pt.scalar())


def test_sincos_is_accurate_over_the_whole_range(device, dtype):
    info = np.finfo(dtype)
    # Near the zeros, only an exact reduction keeps the relative error small.
    zeros = np.round(np.geomspace(1, 2e6, 3000)) * np.pi / 2
    x = np.concatenate(
        [np.geomspace(info.tiny, info.max / 2, 3000), np.linspace(0, 50, 3000), zeros]
    )
    x = np.concatenate([x, -x]).astype(dtype)
    for results in device.run(lambda x: list(po.sincos(x)), x):
        for result, function in zip(results, [np.sin, np.cos], strict=True):
            expected = function(x.astype(np.longdouble)).astype(dtype)
            np.testing.assert_allclose(result, expected, rtol=3 * info.eps)


def test_sincos_of_special_values(backend, dtype):
    for s, c in backend.run(lambda x: list(po.sincos(x)), np.array([-0.0, INF, NAN, 0], dtype)):
        np.testing.assert_array_equal([s, c], [[0, NAN, NAN, 0], [1, NAN, NAN, 1]])
        assert np.signbit(s[[0, 3]]).tolist() == [True, False]


def test_the_gradient_of_one_output(device):
    x = np.array([0.5, 2.0])
    for [gradient] in device.run(lambda x: pytensor.grad(po.sincos(x)[1].sum(), [x]), x):
        np.testing.assert_allclose(gradient, -np.sin(x), rtol=1e-14)


@pytest.mark.parametrize("function", [po.relu, po.relu6, po.sincos])
def test_types(function):
    with pytest.raises(TypeError, match=f"^{function.__name__}: x must be real"):
        function(np.array([1j]))
    assert pt.as_tensor(function(pt.lvector())).dtype == pytensor.config.floatX
