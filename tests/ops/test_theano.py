"""`pytensor_ops.theano`, against calls recorded from Theano 1.0.5 and against its definitions."""

import ast
from functools import partial
from pathlib import Path

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytensor.gradient import verify_grad

from pytensor_ops import theano
from pytensor_ops.ops.convolve import Convolve
from pytensor_ops.theano import nnet, pool
from tests.support import reference
from tests.support import strategies as some
from tests.support.backends import (
    FRAMEWORK,
    PERFORM,
    QUICK,
    REWRITTEN,
    Backend,
    assert_close,
    first_line,
    graph_of,
    named,
    native_ops,
    symbols,
)
from tests.support.family import family

with np.load(Path(__file__).parents[1] / "fixtures/theano_cases.npz") as file:
    RECORDED = dict(file)
CASES = sorted({key[:3] for key in RECORDED})


def pooled(x, ws, ignore_border=False, stride=None, pad=0, mode="max"):
    """One window at a time."""
    rank, stride = len(ws), stride or ws
    pad, sizes = np.broadcast_to(pad, rank), x.shape[-rank:]
    per_axis = []
    for n, k, s, p in zip(sizes, ws, stride, pad, strict=True):
        v = n + 2 * p
        ragged = (v - 1) // s + 1 if s >= k else max(0, (v - 1 - k + s) // s) + 1
        count = max(0, (v - k) // s + 1) if ignore_border else ragged
        per_axis.append([(o * s - p, min(o * s - p + k, n + p)) for o in range(count)])
    y, slopes = np.zeros((*x.shape[:-rank], *map(len, per_axis))), {}
    for at in np.ndindex(y.shape[-rank:]):
        bounds = [axis[o] for axis, o in zip(per_axis, at, strict=True)]
        box = (..., *(slice(max(a, 0), b) for a, b in bounds))
        window, axes = x[box].astype(float), tuple(range(-rank, 0))
        counts = {
            "average_inc_pad": np.prod([b - a for a, b in bounds]),
            "average_exc_pad": np.prod(window.shape[-rank:]),
        }
        slope = np.ones_like(window) / counts.get(mode, 1)
        y[..., *at] = window.max(axes) if mode == "max" else (window * slope).sum(axes)
        slopes[at] = box, window == window.max(axes, keepdims=True) if mode == "max" else slope

    def pullback(dy):
        dx = np.zeros(x.shape)
        for at, (box, slope) in slopes.items():
            dx[box] += slope * dy[..., *at, *[None] * rank]
        return [dx]

    return y, pullback


FAMILIES = [
    family("tied_max_pool", theano.pool_2d, pooled, (2, 2, 6, 5), ws=(3, 2), stride=(2, 1)),
]
LARGE = {"tied_max_pool": (partial(theano.pool_2d, ws=3, stride=2), (3, 20, 50, 51))}


def other_graphs(dtype):
    yield graph_of(lambda x: [theano.pool_2d(x, 2, mode="sum")], np.ones((3, 3), dtype))
    # Only rewrites make these Ops.
    tall = Convolve(function="convolve1d", rank=1, may_transform=False, roles=("second", "first"))
    signals = np.arange(8, dtype=dtype).reshape(1, 2, 4), np.ones((3, 1, 2), dtype)
    yield graph_of(lambda a, b: [tall(a, b, np.True_)], *signals)


def recorded(case):
    name, options = ast.literal_eval(str(RECORDED[f"{case}/call"]))
    count = sum(key.startswith(f"{case}/in") for key in RECORDED)
    values, gradients = ([RECORDED[f"{case}/{k}{i}"] for i in range(count)] for k in ("in", "grad"))
    build = partial(getattr(theano, name), **options)
    return build, values, RECORDED[f"{case}/upstream"], [RECORDED[f"{case}/out"], *gradients]


def check_recorded(backend, case):
    build, values, upstream, expected = recorded(case)
    for results in backend.run_pass(build, *values, upstream=upstream):
        for result, value in zip(results, expected, strict=True):
            assert_close(result, value, 1e-12)


@pytest.mark.parametrize("name", named("perform", "cuda", FRAMEWORK))
def test_every_recorded_call(name):
    assert len(CASES) == 48
    for case in CASES:
        check_recorded(Backend(name), case)


# Each Op and each padding mode once. These linkers add nothing to the kernels but compile slowly.
@pytest.mark.parametrize("case", ["002", "013", "019", "025", "031"])
@pytest.mark.parametrize("name", ["numba", "c"])
@pytest.mark.once
def test_recorded_calls_compile(name, case):
    check_recorded(Backend(name), case)


@pytest.mark.parametrize("case", CASES)
def test_static_shapes_and_float32(case):
    build, values, _, expected = recorded(case)
    y = build(*(value.astype("float32") for value in values))
    assert (y.type.shape, y.dtype) == (expected[0].shape, "float32")


@pytest.mark.parametrize("whole", [False, True])
def test_the_inferred_shape_of_a_window_larger_than_the_input(whole):
    y = theano.pool_2d(x := pt.matrix(), (7, 2), whole, (2, 2))
    shape = pytensor.function([x], y.shape, mode=REWRITTEN)
    assert not native_ops(shape)
    for rows in (1, 2, 6, 7, 10):
        value = np.ones((rows, 4))
        assert tuple(shape(value)) == y.eval({x: value}, mode=QUICK).shape


@given(st.data(), st.integers(2, 3), some.dtypes)
def test_random_pooling(device, data, rank, dtype):
    ws = data.draw(some.per_axis(st.integers(1, 5), rank))
    whole = data.draw(st.booleans())
    options = dict(
        ws=ws,
        ignore_border=whole,
        stride=data.draw(st.none() | some.per_axis(st.integers(1, 5), rank)),
        pad=[data.draw(st.integers(0, k - 1)) * whole for k in ws],
        mode=data.draw(st.sampled_from(["max", "sum", "average_inc_pad", "average_exc_pad"])),
    )
    leading = data.draw(st.lists(st.integers(1, 2), max_size=3))
    shape = [*leading, *data.draw(some.per_axis(st.integers(1, 7), rank))]
    x = data.draw(some.arrays(shape, dtype)).round()  # With ties.
    ours = pool.pool_2d if rank == 2 else pool.pool_3d
    device.once().check(partial(ours, **options), partial(pooled, **options), x, least_scale=1)


@pytest.mark.parametrize("mode", ["max", "sum"])
@pytest.mark.parametrize("whole", [False, True])
def test_a_window_larger_than_the_input(backend, rng, mode, whole):
    options = dict(ws=(5, 2), stride=(1, 2), ignore_border=whole, mode=mode)
    x = rng.standard_normal((1, 2, 2, 4))
    backend.check(partial(theano.pool_2d, **options), partial(pooled, **options), x)


def test_max_pooling_keeps_integers():
    y = theano.pool_2d(np.array([[1, 2**62 + 1, 3]]), (2, 2)).eval(mode=QUICK)
    np.testing.assert_array_equal(y, np.array([[2**62 + 1, 3]]), strict=True)


@pytest.mark.parametrize("border", ["half", "full", ((0, 1), (2, 0))])
@pytest.mark.parametrize("flip", [False, True])
def test_unshared_filters_that_are_all_alike(rng, border, flip):
    x, w = rng.standard_normal((2, 4, 5, 6)), rng.standard_normal((6, 2, 2, 3))
    options = dict(subsample=(2, 1), filter_dilation=(1, 2), num_groups=2)
    conv = partial(theano.conv2d, border_mode=border, filter_flip=flip, **options)
    expected = conv(x, w).eval(mode=QUICK)
    copies = np.broadcast_to(w[:, None, None], (6, *expected.shape[2:], *w.shape[1:]))
    [result, *_] = PERFORM.run(partial(conv, unshared=True), x, copies)
    assert_close(result, expected, 1e-12)


def test_a_symbolic_output_shape(backend, rng):
    x, w = rng.standard_normal((2, 4, 3, 2)), rng.standard_normal((4, 3, 3, 2))
    options = dict(stride=2, output_padding=(1, 0))
    expected, _ = reference.conv_transpose(x, w[..., ::-1, ::-1], **options)

    def build(x, w, like):
        transpose = partial(theano.conv2d_transpose, x, w, input_dilation=(2, 2))
        return [transpose(like.shape), transpose((None, 3, 2 * x.shape[2] + 2, None))]

    for result in backend.run(build, x, w, expected)[0]:
        assert_close(result, expected, 1e-12)


def test_shape_hints_do_not_fix_the_batch(rng):
    conv = partial(theano.conv2d, image_shape=(500, 1, 3, 3), filter_shape=(None, 1, 2, 2))
    assert PERFORM.run(conv, np.ones((7, 1, 3, 3)), np.ones((2, 1, 2, 2)))[0].shape == (7, 2, 2, 2)


def test_softmax_is_along_the_last_axis_and_a_vector_is_a_row(rng):
    x = rng.standard_normal((2, 3, 4))
    assert_close(nnet.softmax(x).eval(mode=QUICK), np.exp(x) / np.exp(x).sum(2)[..., None], 1e-12)
    assert nnet.softmax(x[0, 0]).type.shape == nnet.logsoftmax(x[0, 0]).type.shape == (1, 4)


@pytest.mark.parametrize(("alpha", "slopes"), [(0, [0, 0.5, 1]), (0.25, [0.25, 0.625, 1])])
def test_relu(alpha, slopes):
    x = pt.vector(dtype="float32")
    y = nnet.relu(x, alpha)
    results = pytensor.function([x], [y, pytensor.grad(y.sum(), x)], mode=QUICK)([-2, 0, 3])
    np.testing.assert_array_equal(results, np.float32([[-2 * alpha, 0, 3], slopes]), strict=True)


def test_relu_learns_its_slope(rng):
    verify_grad(nnet.relu, [rng.standard_normal((3, 4)), rng.random(4)], rng=rng, mode=QUICK)


@pytest.mark.parametrize("true", [np.array([1, 0]), np.array([[0.0, 1, 0], [1, 0, 0]])])
def test_crossentropy_of_a_softmax_is_stable(backend, true):
    scores = np.array([[0, -1000, -np.inf], [0, 0, -np.inf]])

    def build(scores, true):
        loss = nnet.categorical_crossentropy(nnet.softmax(scores), true)
        return [loss, pytensor.grad(loss.sum(), scores)]

    for loss, gradient in backend.run(build, scores, true):
        assert_close(loss, [1000, np.log(2)], 1e-15)
        assert_close(gradient, [[1, -1, 0], [-0.5, 0.5, 0]], 1e-15)


def test_crossentropy_of_other_probabilities(rng):
    p, labels = rng.uniform(0.1, 1, (3, 4)), np.array([3, 0, 2])
    for true in (labels, np.eye(4)[labels]):
        loss = partial(nnet.categorical_crossentropy, true_dist=true)
        assert_close(loss(p).eval(mode=QUICK), -np.log(p[range(3), labels]), 1e-15)
        verify_grad(loss, [p], rng=rng, mode=QUICK)
    inputs = symbols([p, labels])
    function = pytensor.function(inputs, nnet.categorical_crossentropy(*inputs), mode=QUICK)
    assert "each label must be one of the classes" in first_line(ValueError, function, p, -labels)


def test_lasagnes_normalisation(rng):
    x = rng.standard_normal((2, 6, 3, 3))
    squares = np.pad(x**2, [(0, 0), (1, 1), (0, 0), (0, 0)])
    expected = x / (2 + 0.3 * sum(squares[:, i : i + 6] for i in range(3))) ** 0.75
    assert_close(nnet.cross_channel_normalization(x, 0.3, n=3).eval(mode=QUICK), expected, 1e-12)


X, W = np.ones((1, 1, 4, 4)), np.ones((1, 1, 2, 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (partial(nnet.conv2d, X, W, border_mode="same"), "conv2d: border_mode must be 'valid'"),
        (partial(nnet.conv2d, X, W, border_mode=-1), "border_mode must be at least 0, got -1"),
        (partial(nnet.conv2d, X, W, subsample=(1,)), "subsample must have one entry per spatial"),
        (partial(nnet.conv2d, X, W, (4, 4)), "the shape given for input must have 4 entries"),
        (partial(nnet.conv2d, X, np.ones((1, 2, 3, 1, 2, 2)), unshared=True), "size (3, 3)"),
        (partial(nnet.conv2d_transpose, X, W, (1, 1, 9, 9)), "must have shape (1, 1, 8, 8)"),
        (partial(nnet.conv2d_transpose, X, W, (5, 5)), "output_shape must have 4 entries"),
        (partial(pool.pool_2d, X, (2, 2), ds=(2, 2)), "pool_2d: ds must be left out beside ws"),
        (partial(pool.pool_2d, X, (2, 2), pad=(1, 1)), "pad must be 0 unless ignore_border=True"),
        (partial(pool.pool_2d, X, (2, 2), True, pad=(2, 0)), "pad must be below ws"),
        (partial(pool.pool_2d, X, (2, 2), mode="mean"), "mode must be one of"),
    ],
)
def test_bad_arguments(call, message):
    assert message in first_line(ValueError, call)


@pytest.mark.parametrize("name", ["conv2d", "conv3d", "conv2d_transpose", "separable_conv2d"])
def test_no_transform_unless_it_is_asked_for(name):
    x, w = np.zeros((1, 1, 128, 128), "float32"), np.ones((1, 1, 21, 21), "float32")
    x[..., 60, 60] = 1000
    values, more = {
        "conv2d": ([x, w], []),
        "conv3d": ([x[None], w[None]], []),
        "conv2d_transpose": ([x, w], [[None] * 4]),
        "separable_conv2d": ([x, w, w[..., :1, :1]], [1]),
    }[name]
    for options, is_exact in [({}, True), ({"algorithm": "auto"}, False)]:
        build = partial(getattr(theano, name), **options)
        for y in PERFORM.run(lambda *inputs, f=build: f(*inputs, *more), *values):
            assert (set(y.flat) == {0, 1000}) == is_exact
