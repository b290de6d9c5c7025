from fractions import Fraction
from functools import partial

import numpy as np
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pytensor_ops as po
from tests.support import strategies as some
from tests.support.backends import PERFORM, assert_close, first_line, graph_of
from tests.support.family import family

METHODS = ["nearest", "linear", "cubic"]


def filter_at(distance, method, a):
    d = np.abs(distance)
    if method == "linear":
        return np.maximum(1 - d, 0)
    near, far = (a + 2) * d**3 - (a + 3) * d**2 + 1, a * (d**3 - 5 * d**2 + 8 * d - 4)
    return np.select([d < 1, d < 2], [near, far])


def matrix(n, out, method="linear", align_corners=False, antialias=False):
    """(out, n) weights."""
    if method == "nearest":
        return np.eye(n)[[int((j + Fraction(1, 2)) * n / out) for j in range(out)]]
    j = np.arange(out)[:, None]
    step = (n - 1) / (out - 1) if align_corners and out > 1 else 0 if align_corners else n / out
    if antialias:
        weights = filter_at((np.arange(n) + 0.5 - step * (j + 0.5)) / max(step, 1), method, -0.5)
        return weights / weights.sum(1, keepdims=True)
    taps, at = np.arange(-3, n + 3), step * j if align_corners else step * (j + 0.5) - 0.5
    return filter_at(taps - at, method, -0.75) @ np.eye(n)[taps.clip(0, n - 1)]


def separable(x, size, channels_last, matrix_of):
    """A reference that applies matrix_of(n, out) along each spatial axis."""
    first = 1 if channels_last else 2
    matrices = [matrix_of(x.shape[first + d], out) for d, out in enumerate(size)]

    def apply(matrices, x):
        for axis, weights in enumerate(matrices, start=first):
            x = np.moveaxis(np.tensordot(weights, x, (1, axis)), 0, axis)
        return x

    return apply(matrices, x), lambda dy: [apply([m.T for m in matrices], dy)]


def resize(x, size, channels_last=False, **options):
    return separable(x, size, channels_last, partial(matrix, **options))


FAMILIES = [
    family(
        "resize", po.resize, resize, (2, 5, 2, 2), size=(3, 5), method="cubic", channels_last=True
    )
]
LARGE = {"resize": (partial(po.resize, size=(9, 50, 31)), (2, 5, 6, 40, 45))}


def other_graphs(dtype):
    yield graph_of(lambda x: [po.resize(x, (4, 8))], np.ones((1, 2, 3, 5), dtype))


@given(st.data(), st.integers(1, 3), st.sampled_from(METHODS), st.booleans(), some.dtypes)
def test_random(device, data, rank, method, channels_last, dtype):
    channels = data.draw(st.sampled_from([1, 3, 9, 70] if rank < 3 else [1, 2]))
    longest = [150, 40, 7][rank - 1] // (4 if channels > 3 else 1)
    sizes = some.per_axis(st.integers(1, 3) | st.integers(1, longest), rank)
    x = data.draw(some.arrays(some.data_shape(2, channels, data.draw(sizes), channels_last), dtype))
    options = dict(size=data.draw(sizes), method=method, channels_last=channels_last)
    if method != "nearest":
        options |= dict(align_corners=data.draw(st.booleans()), antialias=data.draw(st.booleans()))
    ours, theirs = partial(po.resize, **options), partial(resize, **options)
    device.once().check(ours, theirs, x, least_scale=1)


def test_nearest_counts_in_integers(device):
    x = np.arange(26, dtype="float32")[None, None]
    for y in device.run(partial(po.resize, size=11, method="nearest"), x):
        assert y[0, 0].tolist() == [1, 3, 5, 8, 10, 13, 15, 17, 20, 22, 24]


@pytest.mark.parametrize(("size", "expected"), [((5, 1), [1, 2, 3, 6, 9]), ((1, 1), [1])])
def test_aligned_corners_of_a_column(device, size, expected):
    x = np.array([1, 3, 9], "float32").reshape(1, 1, 3, 1)
    for y in device.run(partial(po.resize, size=size, align_corners=True), x):
        assert y.ravel().tolist() == expected


@pytest.mark.parametrize("method", METHODS)
def test_an_infinity_reaches_only_the_outputs_that_weigh_it(device, method):
    x = np.ones((1, 1, 20))
    x[..., 9] = np.inf
    for y in device.run(partial(po.resize, size=60, method=method), x):
        weights = matrix(20, 60, method)[:, 9].round(9)
        np.testing.assert_allclose(
            y[0, 0], np.select([weights > 0, weights < 0], [np.inf, -np.inf], 1)
        )


def test_sizes_from_another_array_and_from_a_scale(backend, rng):
    x, skip = rng.standard_normal((1, 2, 3, 5)), np.ones((1, 1, 7, 4))

    def build(x, skip):
        padded = po.pad(x, ((1, 0), (0, 0)))
        return [po.resize(x, skip.shape[2:]), po.resize(padded[:, :, 1:], scale=(2.5, 0.9))]

    for results in backend.run(build, x, skip):
        for y in results:
            assert_close(y, resize(x, (7, 4))[0], 1e-12)


def test_static_sizes_are_kept():
    x, skip = pt.tensor(shape=(None, 3, 5, None)), pt.tensor(shape=(None, 1, None, 8))
    assert po.resize(x, skip.shape[2:]).type.shape == (None, 3, None, 8)
    assert po.resize(x, scale=1.5).type.shape == (None, 3, 7, None)
    assert po.resize(x, (pt.iscalar(), 4), channels_last=True).type.shape == (None, None, 4, None)


@pytest.mark.parametrize("bad", [0, -1])
def test_a_symbolic_size_is_checked_at_the_call(bad):
    size = pt.ivector()
    function = PERFORM.function([size], po.resize(np.ones((1, 1, 2, 2)), size))
    assert first_line(ValueError, function, [3, bad]) == (
        "resize: the output's size must be at least 1, but is not on spatial axis 1"
    )
    assert function([3, 1]).shape == (1, 1, 3, 1)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({}, ValueError, "exactly one of size and scale must be given, got neither"),
        (dict(size=2, scale=2), ValueError, "exactly one of size and scale must be given"),
        (dict(size=0), ValueError, "size must be at least 1, got 0"),
        (dict(size=2.0), TypeError, "size must be a constant integer"),
        (dict(size=pt.vector()), TypeError, "size must hold integers"),
        (dict(size=pt.tensor3().shape), ValueError, "size must have one entry per spatial axis"),
        (dict(scale=0), ValueError, "scale must be greater than 0"),
        (dict(scale=0.2), ValueError, "scale must take a size of 4 to"),
        (dict(size=2, method="bilinear"), ValueError, "method must be one of"),
        (dict(size=2, method="nearest", antialias=True), ValueError, "antialias must be False"),
    ],
)
def test_bad_argument(options, kind, message):
    call = partial(po.resize, np.ones((1, 1, 4, 4)), **options)
    assert first_line(kind, call).startswith(f"resize: {message}")
