from functools import partial

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytensor.graph.replace import vectorize_graph

import pytensor_ops as po
from pytensor_ops.ops import fused_norm
from tests.support import strategies as some
from tests.support.backends import (
    PERFORM,
    QUICK,
    REWRITTEN,
    TOLERANCE,
    assert_close,
    first_line,
    graph_of,
    native_ops,
    symbols,
)
from tests.support.family import family


def normalize(x, weight, bias, over, along, epsilon, centered=True):
    """Statistics `over` some axes, and parameters `along` some."""
    x = x.astype(float)
    across = tuple(d for d in range(x.ndim) if d not in along)
    shape = [size if d in along else 1 for d, size in enumerate(x.shape)]

    def mean(v):
        return v.mean(over, keepdims=True) if v.size else v

    deviation = x - centered * mean(x)
    spread = np.sqrt(mean(deviation**2) + epsilon)
    unit = deviation / spread

    def pullback(dy):
        dy = dy.reshape(x.shape).astype(float)
        g = dy * weight.reshape(shape)
        dx = (g - centered * mean(g) - unit * mean(g * unit)) / spread
        return [dx, *(v.sum(across).reshape(weight.shape) for v in (dy * unit, dy))]

    return unit * weight.reshape(shape) + bias.reshape(shape), pullback


def batch_norm(x, weight, bias, epsilon=1e-5, channels_last=False):
    axis = x.ndim - 1 if channels_last else 1
    return normalize(x, weight, bias, tuple(np.delete(range(x.ndim), axis)), [axis], epsilon)


def group_norm(x, weight, bias, groups=None, epsilon=1e-5, channels_last=False):
    axis = x.ndim - 1 if channels_last else 1
    groups = groups or x.shape[axis]
    split = x.reshape(*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :])
    over = tuple(np.delete(range(split.ndim), [0, axis]))
    y, of_split = normalize(split, weight, bias, over, [axis, axis + 1], epsilon)

    def pullback(dy):
        dx, *others = of_split(dy)
        return [dx.reshape(x.shape), *others]

    return y.reshape(x.shape), pullback


def layer_norm(x, weight, bias, axis=-1, epsilon=1e-5, centered=True):
    axes = tuple(np.atleast_1d(axis) % x.ndim)
    return normalize(x, weight, bias, axes, axes, epsilon, centered)


def rms_norm(x, weight, axis=-1, epsilon=1e-6):
    y, pullback = layer_norm(x, weight, 0 * weight, axis, epsilon, centered=False)
    return y, lambda dy: pullback(dy)[:2]


def given_statistics(x, weight, bias, mean, variance):
    """With channels last."""
    spread, axes = np.sqrt(variance.astype(float) + 1e-5), tuple(range(x.ndim - 1))
    unit = (x.astype(float) - mean) / spread

    def pullback(dy):
        dx, product = dy * weight / spread, (dy * unit).sum(axes)
        dvariance = -product * weight / spread**2 / 2
        return [dx, product, dy.sum(axes, dtype=float), -dx.sum(axes), dvariance]

    return unit * weight + bias, pullback


def our_group_norm(x, weight, bias, groups, **options):
    return po.group_norm(x, groups, weight, bias, **options)


def our_given_statistics(x, weight, bias, *statistics):
    return po.batch_norm(x, weight, bias, statistics=statistics, channels_last=True)


FAMILIES = [
    family("batch_norm", po.batch_norm, batch_norm, (2, 2, 3), (2,), (2,), epsilon=0.1),
    family(
        "group_norm",
        our_group_norm,
        group_norm,
        *[(2, 3, 4), (4,), (4,)],
        groups=2,
        channels_last=True,
    ),
    family("rms_norm", po.rms_norm, rms_norm, (2, 3, 1, 2), (3, 2), axis=(-1, 1)),
]
LARGE = {
    "batch_norm": (po.batch_norm, (9, 9, 1001), (9,), (9,)),
    "batch_norm_last": (partial(po.batch_norm, channels_last=True), (9001, 11), (11,), (11,)),
    "layer_norm": (po.layer_norm, (1001, 99), (99,), (99,)),
}


def other_graphs(dtype):
    def build(x, mean, variance):
        norm = po.batch_norm(x, mean, variance).owner
        fused = partial(norm.op.relative, activation="silu")
        return [
            *po.batch_norm_updates(x, mean, variance).values(),
            fused(fused_norm.FusedNormalize)(*norm.inputs),
            *fused(fused_norm.MeasureAndNormalize)(*norm.inputs[:3], x),
            *fused(fused_norm.FusedNormalizeGrad)(*norm.inputs, x),
        ]

    def in_packs_and_rows(x):
        ys = [po.batch_norm(x), po.layer_norm(x), po.layer_norm(x[..., 1:])]
        return [pytensor.grad((y**3).sum(), x) for y in ys]

    yield graph_of(build, *FAMILIES[0].values(dtype))
    yield graph_of(in_packs_and_rows, values_for((3, 2, 520), 0, dtype)[0])


def values_for(shape, parameter, dtype, count=2, offset=0):
    rng = np.random.default_rng(0)
    x = rng.standard_normal(shape, dtype) + offset
    return [x, *(rng.standard_normal(parameter, dtype) for _ in range(count))]


IMAGE_NORMS = {
    "batch": (po.batch_norm, batch_norm),
    "instance": (po.instance_norm, group_norm),
    "group": (our_group_norm, group_norm),
}


def check(device, pair, values, **options):
    ours, theirs = (partial(function, **options) for function in pair)
    device.once().check(ours, theirs, *values, least_scale=1)


@given(st.data(), st.sampled_from(list(IMAGE_NORMS)), st.booleans(), some.dtypes)
def test_random_images(device, data, kind, channels_last, dtype):
    groups, members, batch = (data.draw(st.integers(least, 9)) for least in (1, 1, 0))
    spatial = data.draw(st.lists(st.integers(0, 9), min_size=kind == "instance", max_size=2))
    channels = groups * members
    shape = [batch, *spatial, channels] if channels_last else [batch, channels, *spatial]
    values = [data.draw(some.arrays(s, dtype)) for s in (shape, [channels], [channels])]
    options = {"groups": groups} if kind == "group" else {}
    check(device, IMAGE_NORMS[kind], values, channels_last=channels_last, epsilon=0.1, **options)


@given(st.data(), st.lists(st.integers(0, 11), min_size=1, max_size=3), st.booleans(), some.dtypes)
def test_random_layers(device, data, shape, centered, dtype):
    axes = data.draw(st.lists(st.integers(0, len(shape) - 1), min_size=1, unique=True))
    shapes = [shape, *[[shape[d] for d in sorted(axes)]] * (1 + centered)]
    values = [data.draw(some.arrays(s, dtype)) for s in shapes]
    pair = (po.layer_norm, layer_norm) if centered else (po.rms_norm, rms_norm)
    check(device, pair, values, axis=tuple(axes), epsilon=0.1)


# Each is cut into several slabs, tiles or blocks, in a way of its own.
CUT = [
    ("batch", (2, 2, 17001), {}),
    ("batch", (70, 2, 300), {}),
    ("batch", (70, 131, 9), {}),
    ("batch", (9001, 3), {}),
    ("batch", (35, 1030), {}),
    ("instance", (2, 300, 70), {}),
    ("instance", (2, 300, 5), {}),
    ("group", (2, 6, 9001), {"groups": 2}),
    ("group", (2, 9, 2060), {"groups": 2, "channels_last": True}),
    ("group", (37, 130, 9), {"groups": 2}),
    ("group", (3, 9001), {"groups": 1}),
    ("group", (2, 17001), {"groups": 1}),
]


@pytest.mark.parametrize(("kind", "shape", "options"), CUT)
def test_each_way_of_cutting_beside_a_large_mean(device, kind, shape, options):
    channels = shape[-1 if "channels_last" in options else 1]
    x, *parameters = values_for(shape, channels, "float32")
    x[:, : shape[1] // 2] += 1e4
    check(device, IMAGE_NORMS[kind], [x, *parameters], **options)


def test_known_answers(backend):
    def build(column, row, pair):
        running = [pt.constant(np.array([value], "float32")) for value in (0, 1)]
        return [
            po.batch_norm(column),
            *(po.group_norm(row, 1), po.instance_norm(row), po.layer_norm(row)),
            *po.batch_statistics(column),
            *po.batch_norm_updates(pair, *running).values(),
        ]

    x = np.array([65536, 65537, 65539], "float32")
    values = x[:, None], x[None, None], np.array([[1], [5]], "float32")
    inputs = [pt.tensor(dtype="float32", shape=value.shape) for value in values]
    function = backend.function(inputs, build(*inputs))
    for *ys, mean, variance, running_mean, running_var in backend.calls(function, *values):
        for y in ys:
            np.testing.assert_allclose(y.ravel(), [-1.069042, -0.267260, 1.336302], atol=1e-6)
        expected = [[65537 + 1 / 3], [14 / 9], [0.3], [1.7]]
        np.testing.assert_allclose([mean, variance, running_mean, running_var], expected, 3e-7)


def test_hard_values_stay_in_their_own_sets(device):
    # The last row's squares overflow, and its variance does not.
    x = [[0.1] * 3, [1e30] * 3, [1, np.nan, 2], [1, np.inf, 2], 2.0**64 + 2.0**48 * np.arange(3)]
    x = np.array(x, "float32")
    expected = [[0] * 3, [0] * 3, [np.nan] * 3, [np.nan] * 3, [-(1.5**0.5), 0, 1.5**0.5]]
    for rows, columns in device.run(lambda x: [po.layer_norm(x), po.batch_norm(x.T).T], x):
        np.testing.assert_allclose([rows, columns], [expected] * 2, atol=1e-6)


def statistics_values(dtype):
    *values, variance = values_for((5, 2, 3), 3, dtype, count=4)
    return [*values, 1 + variance**2]


def test_given_statistics(device, dtype):
    device.check(our_given_statistics, given_statistics, *statistics_values(dtype))


@pytest.mark.usefixtures("plain_inner_graphs")
def test_check_op_with_given_statistics_and_of_the_statistics():
    def statistics(x, *running):
        return pt.stack([*po.batch_statistics(x), *po.batch_norm_updates(x, *running).values()])

    x, *others = statistics_values("float64")
    report = po.check_op(our_given_statistics, x, *others, modes=[QUICK])
    assert set(report.values()) == {"passed"}, report
    pytensor.gradient.verify_grad(
        statistics, [x, np.ones(2), np.ones(2)], rng=np.random.default_rng(0), mode=QUICK
    )


def test_only_the_parameters_gradients(device):
    for norm, reference in [(po.batch_norm, batch_norm), (po.layer_norm, layer_norm)]:
        inputs = symbols(values := values_for((5, 3), 3, "float64"))
        mode = REWRITTEN.including("cuda_ops") if device.device == "cuda" else REWRITTEN
        gradients = pytensor.grad(None, inputs[1:], known_grads={norm(*inputs): inputs[0]})
        function = pytensor.function(inputs, gradients, mode=mode, on_unused_input="ignore")
        assert not native_ops(function)[-1].gives_dx
        assert_close(np.array(function(*values)), reference(*values)[1](values[0])[1:], 1e-12)


@pytest.mark.parametrize("channels_last", [False, True])
def test_running_averages(device, dtype, channels_last):
    [x] = symbols([value := values_for((4, 3, 3), 0, dtype)[0]])
    running = [pytensor.shared(np.full(3, first)) for first in (2.0, 3.0)]
    updates = po.batch_norm_updates(x, *running, momentum=0.25, channels_last=channels_last)
    step = device.function([x], [], updates=updates)
    step(value)
    axes, wide = (0, 1 if channels_last else 2), value.astype(float)
    expected = [1.5 + wide.mean(axes) / 4, 2.25 + wide.var(axes, ddof=1) / 4]
    assert_close(np.array([v.get_value() for v in running]), expected, TOLERANCE[dtype])


@pytest.mark.parametrize("count", [0, 1])
@pytest.mark.parametrize("mode", [QUICK, "NATIVE"], ids=["perform", "native"])
def test_too_few_values_leave_the_running_averages_alone(mode, count):
    x, running = pt.matrix(), [pytensor.shared(np.full(1, first)) for first in (0.0, 1.0)]
    step = pytensor.function([x], updates=po.batch_norm_updates(x, *running), mode=mode)
    step([[1], [5]])
    message = f"batch_norm_updates: x must have at least 2 values for each channel, got {count}"
    assert first_line(ValueError, step, np.ones((count, 1))) == message
    assert first_line(ValueError, po.batch_norm_updates, np.ones((count, 1)), *running) == message
    np.testing.assert_allclose([v.get_value() for v in running], [[0.3], [1.7]])


def test_the_statistics_of_nothing_are_zero(device):
    for results in device.run(lambda x: list(po.batch_statistics(x)), np.ones((0, 2))):
        assert np.array(results).tolist() == [[0, 0], [0, 0]]


def test_a_vectorised_axis_stays_out_of_the_batch():
    values = values_for((3, 5, 2), 0, "float64")[0]
    one, many = pt.matrix(), pt.tensor3()
    outputs = vectorize_graph([po.batch_norm(one), *po.batch_statistics(one)], {one: many})
    y, mean, variance = PERFORM.function([many], outputs)(values)
    assert_close(np.array([mean, variance]), [values.mean(1), values.var(1)], 1e-12)
    assert_close(y, (values - mean[:, None]) / np.sqrt(variance[:, None] + 1e-5), 1e-12)


def test_bad_shapes(device):
    x, six, five = np.ones((2, 6, 3)), np.ones(6), np.ones(5)
    device.check_error(
        partial(po.group_norm, groups=4),
        [np.ones((2, 8, 3))],
        [x],
        "group_norm: groups=4 must divide the 6 channels of x, whose shape is (2, 6, 3)",
    )
    for i, name in enumerate(["weight", "bias", "the mean", "the variance"]):
        good = [six[None], *[six] * 4]
        bad = [*good[: i + 1], five, *good[i + 2 :]]
        message = f"batch_norm: {name} must have shape (6,), got (5,)"
        device.check_error(our_given_statistics, good, bad, message)
    device.check_error(
        partial(po.rms_norm, axis=(1, 2)),
        [x, x[0]],
        [x, x[0].T],
        "rms_norm: weight must have shape (6, 3), got (3, 6)",
    )


X, STATE = np.ones((2, 3)), pytensor.shared(np.ones(3))
UPDATES = partial(po.batch_norm_updates, X, STATE)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (partial(po.batch_norm, X[0]), TypeError, "x must have 2 to 64 dimensions"),
        (partial(po.instance_norm, X), TypeError, "x must have 3 to 64 dimensions"),
        (partial(po.batch_norm, X, X), TypeError, "weight must have 1 dimensions"),
        (partial(po.batch_norm, X, statistics=X[0]), TypeError, "statistics must be a pair"),
        (partial(po.batch_norm, X, epsilon=-1), ValueError, "epsilon must be at least 0"),
        (partial(po.group_norm, X, 0), ValueError, "groups must be at least 1, got 0"),
        (partial(po.layer_norm, X, axis=2), ValueError, "axis must be from -2 to 1, got 2"),
        (partial(po.layer_norm, X, axis=(1, -1)), ValueError, "axis must name one or more"),
        (partial(po.rms_norm, X, axis=()), ValueError, "axis must name one or more"),
        (partial(UPDATES, X[0]), TypeError, "running_var must be a float32 or float64 variable"),
        (partial(UPDATES, STATE), ValueError, "running_var must not be running_mean"),
        (partial(UPDATES, pt.fvector()), TypeError, "running_var must be float64, got float32"),
        (partial(UPDATES, pt.dvector(), momentum=2), ValueError, "momentum must be at most 1"),
    ],
)
def test_bad_arguments(call, kind, message):
    assert first_line(kind, call).startswith(f"{call.func.__name__}: {message}")
