from functools import partial

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

import pytensor_ops as po
from tests.support import strategies as some
from tests.support.backends import (
    PERFORM,
    QUICK,
    REWRITTEN,
    TOLERANCE,
    Backend,
    assert_close,
    first_line,
    forcing,
    named,
    native_ops,
    symbols,
)
from tests.support.family import family

INF, NAN = np.inf, np.nan


def softmax(x, axis=-1):
    y = special.softmax(x.astype(float), axis)
    return y, lambda dy: [y * (dy - (y * dy).sum(axis, keepdims=True))]


def log_softmax(x, axis=-1):
    y = special.log_softmax(x.astype(float), axis)
    return y, lambda dy: [dy - np.exp(y) * dy.sum(axis, keepdims=True, dtype=float)]


def cross_entropy(logits, targets, axis=-1):
    log_y, pullback = log_softmax(logits, axis)

    def gradients(d_loss):
        weight = -np.expand_dims(d_loss, axis).astype(float)
        return [*pullback(weight * targets), weight * log_y]

    return -(targets * log_y).sum(axis), gradients


def sparse_cross_entropy(logits, labels, axis=-1, label_smoothing=0.0, ignore_index=None):
    hot = labels[..., None] == np.arange(logits.shape[axis])
    smooth = hot * (1 - label_smoothing) + label_smoothing / hot.shape[-1]
    targets = np.moveaxis(smooth * np.asarray(labels != ignore_index)[..., None], -1, axis)
    loss, pullback = cross_entropy(logits, targets, axis)
    return loss, lambda d_loss: pullback(d_loss)[:1]


def labelled(loss, xp):
    """For logits of shape (batch, 4, 3)."""

    def of_logits(x):
        return loss(x, xp.zeros_like(x[:, 0], dtype="int64") + np.array([3, 0, 1]), axis=1)

    return of_logits


def smoothed(loss):
    return partial(loss, label_smoothing=0.25, ignore_index=0)


def magnified(x):
    """Or the gradients would be so small that the tests of higher ones would see only rounding."""
    y, pullback = softmax(x, axis=1)
    return 8 * y, lambda dy: pullback(8 * dy)


FAMILIES = [
    family("softmax", lambda x: 8 * po.softmax(x, axis=1), magnified, (2, 5, 3)),
    family("log_softmax", po.log_softmax, log_softmax, (2, 3, 4)),
    family("loss", po.softmax_cross_entropy, cross_entropy, *[(2, 4, 3)] * 2, per_sample=2, axis=1),
    family(
        "sparse_loss",
        labelled(smoothed(po.sparse_softmax_cross_entropy), pt),
        labelled(smoothed(sparse_cross_entropy), np),
        (2, 4, 3),
    ),
]
LARGE = {
    "softmax": (po.softmax, (70, 1001)),
    "loss": (partial(po.softmax_cross_entropy, axis=1), (3, 21, 1500), (3, 21, 1500)),
}


def other_graphs(dtype):
    """Rows that are too long for a GPU's registers."""
    [x] = symbols(values := [np.ones((1, 8196), dtype)])
    yield [x], [po.softmax(x)], values


def check_all(backend, x, targets, axis):
    rows = np.delete(x.shape, axis)
    labels = np.random.default_rng(0).integers(x.shape[axis], size=rows, dtype="int32")
    for ours, theirs, *others in [
        (po.softmax, softmax),
        (po.log_softmax, log_softmax),
        (po.softmax_cross_entropy, cross_entropy, targets),
        (po.sparse_softmax_cross_entropy, sparse_cross_entropy, labels),
        (smoothed(po.sparse_softmax_cross_entropy), smoothed(sparse_cross_entropy), labels),
    ]:
        builds = partial(ours, axis=axis), partial(theirs, axis=axis)
        backend.check(*builds, x, *others, least_scale=1)


@pytest.mark.parametrize("axis", [1, -1])
def test_linkers(backend, dtype, rng, axis):
    x = 4 * rng.standard_normal((3, 21, 130), dtype=dtype)
    targets = rng.random(x.shape, dtype=dtype)
    builds = (partial(f, axis=axis) for f in (po.softmax_cross_entropy, cross_entropy))
    backend.check(*builds, x, targets)


@given(st.data(), st.lists(st.integers(1, 5) | st.integers(1, 40), max_size=2), some.dtypes)
def test_random(device, data, sizes, dtype):
    axis = data.draw(st.integers(0, len(sizes)))
    sizes.insert(
        axis, data.draw(st.integers(1, 12) | st.integers(1, 1 + 3000 // int(np.prod(sizes))))
    )
    x, targets = (data.draw(some.arrays(sizes, dtype)) for _ in range(2))
    check_all(device.once(), x, np.abs(targets), axis - data.draw(st.sampled_from([0, len(sizes)])))


@pytest.mark.parametrize(
    "shape", [(2, 70001, 1), (3, 9001, 3), (2, 700, 37), (2, 21, 2500), (9000, 3, 1), (900, 7, 5)]
)
def test_several_tiles_and_long_sums(device, dtype, rng, shape):
    x, targets = rng.random((2, *shape), dtype=dtype)
    check_all(device.once(), x, targets, 1)


@pytest.mark.parametrize("shape", [(1, 2, 7001), (40, 3, 47), (30, 9, 32), (2, 900, 10)])
def test_rows_that_are_not_staged(dtype, rng, shape):
    check_all(PERFORM, *rng.random((2, *shape), dtype=dtype), 1)


def test_an_output_larger_than_the_caches(dtype, rng):
    with forcing(cache=1 << 17):
        check_all(PERFORM, *rng.random((2, 330, 2101), dtype=dtype), 1)


@pytest.mark.parametrize("shape", [(3, 301, 1), (2, 301, 3), (2, 5, 37)])
@pytest.mark.parametrize(("power", "passes"), [(1, 1), (2, 2)])
def test_a_loss_and_its_gradient_share_a_pass(device, dtype, rng, shape, power, passes):
    values = [rng.standard_normal(shape, dtype=dtype), rng.integers(shape[1], size=shape[::2])]
    inputs = symbols(values)
    loss = po.sparse_softmax_cross_entropy(*inputs, axis=1)
    # The gradient of a square needs the loss first.
    outputs = [loss, pytensor.grad((loss**power).mean(), inputs[0])]
    mode = REWRITTEN.including(*["cuda_ops"] * (device.device == "cuda"))
    function = pytensor.function(inputs, outputs, mode=mode)
    assert len(native_ops(function)) == passes
    expected, pullback = sparse_cross_entropy(*values, axis=1)
    [gradient] = pullback(power * expected ** (power - 1) / expected.size)
    for results in device.calls(function, *values):
        assert_close(results[0], expected, TOLERANCE[dtype])
        assert_close(results[1], gradient, TOLERANCE[dtype])


def test_small_probabilities_keep_their_digits(device, dtype):
    info = np.finfo(dtype)
    x = np.linspace(np.log(info.tiny) + 2, 0, 3001).astype(dtype)
    expected = 1 / (1 + np.exp(-x.astype(np.longdouble)))
    for y in device.run(po.softmax, np.stack([x, 0 * x], axis=1)):
        np.testing.assert_allclose(y[:, 0], expected.astype(dtype), rtol=4 * info.eps)


@pytest.mark.parametrize("classes", [2, 99])
def test_non_finite_rows(device, dtype, classes):
    x = np.full((5, classes), -INF, dtype)
    x[1, -2:], x[2, -2:], x[3, -2:], x[4, -1] = (INF, 0), (NAN, 0), (0, NAN), 3
    answer = np.arange(classes) == classes - 1

    def everything(x, targets, labels):
        losses = po.softmax_cross_entropy(x, targets), po.sparse_softmax_cross_entropy(x, labels)
        gradients = [pytensor.grad(loss.sum(), x) for loss in losses]
        return [po.softmax(x), po.log_softmax(x), *losses, *gradients]

    targets = np.outer([0, 1, 1, 1, 1], answer).astype(dtype)
    for results in device.run(everything, x, targets, np.full(5, classes - 1)):
        expected = [answer, np.where(answer, 0, -INF), 0, 0, 0, 0]
        for result, last in zip(results, expected, strict=True):
            assert np.isnan(result[:4]).all() and (result[4] == last).all()


def test_known_answers(backend):
    logits = np.array([[1e8, 1e8], [-INF, 0]], "float32")
    for loss, labels in [
        (po.sparse_softmax_cross_entropy, np.array([1, 1])),
        (po.softmax_cross_entropy, np.array([[0, 1], [0, 1]])),
    ]:
        for y, dx in backend.run_pass(loss, logits, labels, upstream=np.ones(2, "float32")):
            np.testing.assert_allclose(y, [0.693147, 0], rtol=1e-6)
            assert dx.tolist() == [[0.5, -0.5], [0, 0]]


def test_a_confident_row_keeps_its_digits(backend, dtype):
    gaps = np.array([0, 0.001, 4, 4.7, 11.4, 20, 60], dtype)
    x, labels = np.stack([gaps, 0 * gaps], axis=1), np.zeros(len(gaps), "int64")
    odds = np.exp(-gaps.astype(float))

    def everything(x, targets, labels):
        losses = [po.softmax_cross_entropy(x, targets), po.sparse_softmax_cross_entropy(x, labels)]
        losses.append(-po.log_softmax(x)[:, 0])
        return [*losses, *(pytensor.grad(loss.sum(), x) for loss in losses)]

    for results in backend.run(everything, x, np.eye(2, dtype=dtype)[labels], labels):
        for loss, gradient in zip(results[:3], results[3:], strict=True):
            np.testing.assert_allclose(loss, np.log1p(odds), TOLERANCE[dtype])
            expected = np.outer(odds / (1 + odds), [-1, 1])
            np.testing.assert_allclose(gradient, expected, 20 * TOLERANCE[dtype])


def test_a_zero_hides_a_logit_of_minus_infinity_from_derivatives(backend):
    def derivatives(logits, targets, along_logits, along_targets):
        loss = po.softmax_cross_entropy(logits, targets)
        slope = pytensor.gradient.pushforward(
            loss, [logits, targets], [along_logits, along_targets]
        )
        return [slope, pytensor.grad(loss[1], targets)]

    rows = [[-INF, 0, 0]] * 2, [[0, 1, 0]] * 2, [[0, 2, 0]] * 2, [[0, 0, 0], [1, 0, 0]]
    for slope, d_targets in backend.run(derivatives, *np.array(rows)):
        np.testing.assert_allclose(slope, [-1, INF])
        np.testing.assert_allclose(d_targets, [[0, 0, 0], [INF, np.log(2), np.log(2)]])


def test_no_classes_and_no_axes(device):
    x = np.ones((3, 0))
    for y, loss in device.run(lambda x: [po.softmax(x), po.softmax_cross_entropy(x, x)], x):
        assert y.shape == (3, 0) and loss.tolist() == [0, 0, 0]
    for results in device.run(lambda x: [po.softmax(x), po.log_softmax(x, 0)], np.array(7.0)):
        assert results == [1, 0]


@pytest.mark.parametrize("label", [5, 3, -1])
def test_a_label_out_of_range(linker, label):
    message = (
        "sparse_softmax_cross_entropy: labels must be at least 0 and below the number of classes "
        f"(3), got {label} in row 1"
    )
    x, good, bad = np.ones((2, 3)), np.array([0, 2]), np.array([0, label])
    linker.check_error(po.sparse_softmax_cross_entropy, [x, good], [x, bad], message)


def test_bad_shapes(device):
    x, labels = np.ones((2, 3)), np.array([0, 2])
    message = "softmax_cross_entropy: targets must have shape (2, 3), got (1, 3)"
    device.check_error(po.softmax_cross_entropy, [x, x], [x, x[:1]], message)
    message = "sparse_softmax_cross_entropy: labels must have shape (2,), got (1,)"
    device.check_error(po.sparse_softmax_cross_entropy, [x, labels], [x, labels[:1]], message)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda x: po.softmax(x, 2), ValueError, "softmax: axis must be from -2 to 1, got 2"),
        (lambda x: po.log_softmax(x, None), TypeError, "axis must be a constant integer, got None"),
        (lambda x: po.softmax(x, pt.lscalar()), TypeError, "axis must be a constant integer"),
        (lambda x: po.softmax(x * 1j), TypeError, "x must be real"),
        (lambda x: po.softmax_cross_entropy(x, x[0]), TypeError, "targets must have 2 dimensions"),
        (lambda x: po.softmax_cross_entropy(1.0, 1.0), TypeError, "logits must have 1 to 64"),
        (
            lambda x: po.sparse_softmax_cross_entropy(x, x[0]),
            TypeError,
            "labels must hold integers",
        ),
        (lambda x: po.sparse_softmax_cross_entropy(x, x), TypeError, "labels must have 1 dim"),
    ],
)
def test_bad_argument(call, kind, message):
    with pytest.raises(kind, match=message):
        call(np.ones((2, 2)))


TARGETS = np.array([[0.25, 0.75, 0], [0, 0.5, 0.5]])
# Each takes log(softmax(x)) after some rearrangement, and the softmax itself.
LOSSES = {
    "sum": lambda log, y: log(lambda v: v).sum(),
    "weighted mean": lambda log, y: -(TARGETS * log(lambda v: v)).sum(-1).mean(),
    "log, then pick": lambda log, y: -log(lambda v: v)[[0, 1], [1, 2]].mean(),
    "pick, then log": lambda log, y: -log(lambda v: v[[0, 1], [1, 2]]).mean(),
    "rows": lambda log, y: log(lambda v: v[[1, 1, 0]]).sum(),
    "column": lambda log, y: log(lambda v: v[:, 1]).sum(),
    "element": lambda log, y: log(lambda v: v[0, 1]),
    "transposed": lambda log, y: (log(lambda v: v.T) * TARGETS.T).sum(),
    "flat": lambda log, y: (log(lambda v: v.ravel()) * TARGETS.ravel()).sum(),
    "reshaped, then picked": lambda log, y: log(
        lambda v: v.reshape((-1, 3))[pt.arange(2), [1, 2]]
    ).sum(),
    "reshaped twice": lambda log, y: log(
        lambda v: v.reshape((3, -1))[::-1].reshape((-1, 3, 1))
    ).sum(),
    "along an axis": lambda log, y: log(
        lambda v: pt.take_along_axis(v, np.array([[1], [2]]), 1)[:, 0]
    ).sum(),
    "new axes": lambda log, y: (log(lambda v: v.dimshuffle(1, "x", 0)) * np.ones((3, 4, 2))).sum(),
    "joined axes": lambda log, y: log(lambda v: pt.join_dims(v)[1:]).sum(),
    "masked": lambda log, y: pt.switch(TARGETS > 0, log(lambda v: v), 0).sum(),
    "entropy": lambda log, y: -(y * log(lambda v: v)).sum(),
    "with another use": lambda log, y: log(lambda v: v[:, 1]).sum() + (y * y * TARGETS).sum(),
}


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("static", [False, True])
def test_log_of_softmax_is_stable(name, static, dtype, rng):
    x = pt.tensor(dtype=dtype, shape=(2, 3) if static else (None, None))
    y, log_y = po.softmax(x), po.log_softmax(x)
    naive, stable = LOSSES[name](lambda f: pt.log(f(y)), y), LOSSES[name](lambda f: f(log_y), y)
    ours = pytensor.function([x], [naive, pytensor.grad(naive, x)], mode=REWRITTEN)
    expected = pytensor.function([x], [stable, pytensor.grad(stable, x)], mode=QUICK)
    for value in (rng.standard_normal((2, 3)), [[0, -1000, 1], [2000, 0, 5]]):
        value = np.array(value, dtype)
        for result, wanted in zip(ours(value), expected(value), strict=True):
            assert np.isfinite(wanted).all()
            assert_close(result, wanted, 1e-6, scale=max(np.abs(wanted).max(), 1))


def test_log_of_softmax_on_each_linker(linker):
    inputs = symbols([x := np.array([0.0, -1000.0])])
    y = pt.log(po.softmax(*inputs))
    function = linker.function(inputs, [y, *pytensor.grad(y.sum(), inputs)])
    assert [result.tolist() for result in function(x)] == [[0, -1000], [-1, 1]]
    assert [type(op).__name__ for op in native_ops(function)] == ["LogSoftmax", "LogSoftmaxGrad"]


CROSS_ENTROPIES = {
    "by hand": lambda p: -pt.log(p[pt.arange(1), [1]]),
    "labels": lambda p: po.theano.categorical_crossentropy(p, [1]),
    "one-hot": lambda p: po.theano.categorical_crossentropy(p, np.float32([[0, 1, 0]])),
}


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("name", CROSS_ENTROPIES)
def test_a_cross_entropy_after_a_reshape(name, static):
    x = pt.tensor(dtype="float32", shape=(1, 3) if static else (None, None))
    loss = CROSS_ENTROPIES[name](po.softmax(x).reshape((-1, 3))).sum()
    function = pytensor.function([x], [loss, pytensor.grad(loss, x)], mode=REWRITTEN)
    for last in (-300, -INF):
        loss, gradient = function(np.float32([[0, -200, last]]))
        assert (loss, gradient.tolist()) == (200, [[1, -1, 0]])


def with_a_row(p):
    row = pt.zeros((1, 3))[0, [0, 2]].set(1 / p[0, [0, 2]])
    return p * pytensor.gradient.disconnected_grad(row)


@pytest.mark.parametrize(
    "build",
    [lambda p: pt.log(p + 0.3), lambda p: p * (1 / p).astype("int64"), with_a_row],
    ids=["another divisor", "rounded", "broadcast"],
)
def test_a_division_that_must_not_cancel(rng, build):
    x = pt.matrix()
    gradient, values = pytensor.grad(build(po.softmax(x)).sum(), x), {x: rng.random((2, 3))}
    assert_close(gradient.eval(values, mode=REWRITTEN), gradient.eval(values, mode=QUICK), 1e-12)


def test_smoothing_beside_an_ignored_label(backend):
    x, labels = np.array([[0, np.log(3)], [9, -9], [NAN, -INF]], "float32"), np.array([1, -1, -1])
    build = partial(po.sparse_softmax_cross_entropy, label_smoothing=0.2, ignore_index=-1)
    for y, dx in backend.run_pass(build, x, labels, upstream=np.ones(3, "float32")):
        np.testing.assert_allclose(y, [0.3975433, 0, 0], 1e-6)
        np.testing.assert_allclose(dx, [[0.15, -0.15], [0, 0], [0, 0]], 1e-6)


@pytest.mark.parametrize("shape", [(4, 301, 1), (4, 301, 3), (4, 5, 37), (4, 0, 2)])
def test_smoothed_and_ignored_rows_in_a_shared_pass(device, rng, shape):
    x = rng.standard_normal(shape)
    labels = np.where(rng.random(shape[::2]) < (0.5 if shape[1] else 1), 999, 4)
    options = dict(axis=1, label_smoothing=0.1, ignore_index=999)
    inputs = symbols([x, labels])
    y = po.sparse_softmax_cross_entropy(*inputs, **options)
    mode = REWRITTEN.including("cuda_ops") if device.device == "cuda" else REWRITTEN
    function = pytensor.function(inputs, [y, pytensor.grad(y.sum(), inputs[0])], mode=mode)
    assert len(native_ops(function)) == 1
    loss, gradient = function(np.where(labels[:, None] == 999, NAN, x), labels)
    expected = [np.zeros(labels.shape), x]
    if shape[1]:
        value, pullback = sparse_cross_entropy(x, labels, **options)
        expected = [value, *pullback(np.ones(labels.shape))]
    assert_close(loss, expected[0], 1e-12)
    assert_close(gradient, expected[1], 1e-12)


@pytest.mark.parametrize("name", named("perform", "cuda", "cuda-mode"))
def test_only_the_ignored_label_may_be_out_of_range(name):
    x, build = np.ones((2, 3)), partial(po.sparse_softmax_cross_entropy, ignore_index=-100)
    message = (
        "sparse_softmax_cross_entropy: labels must be at least 0 and below the number of classes "
        "(3), got -1 in row 1"
    )
    Backend(name).check_error(build, [x, np.array([-100, 2])], [x, np.array([-100, -1])], message)
    assert "label_smoothing must be at most 1" in first_line(
        ValueError, partial(build, label_smoothing=1.5), x, [0, 0]
    )
