import math
from functools import partial

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pytensor_ops as po
from tests.ops.test_resize import separable
from tests.support import strategies as some
from tests.support.backends import first_line, graph_of
from tests.support.family import family


def windows(n, out):
    return [range(math.floor(j * n / out), math.ceil((j + 1) * n / out)) for j in range(out)]


def average(x, output_size, channels_last=False):
    def matrix(n, out):
        return np.array([np.isin(np.arange(n), w) / len(w) for w in windows(n, out)])

    return separable(x, output_size, channels_last, matrix)


def maxima_and_indices(x, output_size):
    """With channels first."""
    positions, planes = np.arange(math.prod(x.shape[2:])), x.shape[:2]
    flat, indices = x.reshape(*planes, len(positions)), np.empty((*planes, *output_size), "int64")
    each_axis = list(map(windows, x.shape[2:], output_size))
    for at in np.ndindex(*output_size):
        box = positions.reshape(x.shape[2:])[np.ix_(*map(list.__getitem__, each_axis, at))].ravel()
        indices[..., *at] = box[flat[..., box].argmax(-1)]
    rows = indices.reshape(*planes, math.prod(output_size))
    return np.take_along_axis(flat, rows, -1).reshape(indices.shape), indices


def maximum(x, output_size, channels_last=False):
    first = partial(np.moveaxis, source=-1 if channels_last else 1, destination=1)
    back = partial(np.moveaxis, source=1, destination=-1 if channels_last else 1)
    y, indices = maxima_and_indices(x := first(x), output_size)

    def pullback(dy):
        dx = np.zeros(x.shape)
        planes = np.indices(y.shape)[:2]
        np.add.at(dx, (*planes, *np.unravel_index(indices, x.shape[2:])), first(dy))
        return [back(dx)]

    return back(y), pullback


def less_the_mean(x):
    """Both kinds, so that one family has them all."""
    (y, of_maximum), (mean, of_mean) = maximum(x, (3, 2)), average(x, (1, 1))
    return y - mean, lambda dy: [of_maximum(dy)[0] - of_mean(dy.sum((2, 3), keepdims=True))[0]]


FAMILIES = [
    family(
        "adaptive_pool",
        lambda x: po.adaptive_max_pool2d(x, (3, 2)) - po.adaptive_avg_pool2d(x, 1),
        less_the_mean,
        (2, 2, 4, 3),
    )
]
LARGE = {
    "adaptive maximum": (partial(po.adaptive_max_pool2d, output_size=7), (3, 21, 40, 45)),
    "global average": (partial(po.adaptive_avg_pool2d, output_size=1), (3, 41, 40, 45)),
}
INTEGER_TYPES = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


def other_graphs(dtype):
    def second_derivative(x):
        slope = pytensor.grad((po.adaptive_max_pool1d(x, 2) ** 2).sum(), x)
        return [pytensor.grad((slope**2).sum(), x)]

    def pooled(*arrays):
        return [po.adaptive_max_pool1d(x, 2) for x in arrays]

    x = np.arange(5, dtype=dtype)[None, None]
    yield graph_of(second_derivative, x)
    yield graph_of(pooled, *(x.astype(name) for name in INTEGER_TYPES))


@given(st.data(), st.integers(1, 3), st.sampled_from(["avg", "max"]), st.booleans(), some.dtypes)
def test_random(device, data, rank, kind, channels_last, dtype):
    channels = data.draw(st.sampled_from([1, 3, 9, 70] if rank < 3 else [1, 9]))
    longest = [200, 24, 7][rank - 1] // (3 if channels > 3 else 1)
    sizes = data.draw(some.per_axis(st.integers(1, longest), rank))
    x = data.draw(some.arrays(some.data_shape(2, channels, sizes, channels_last), dtype))
    out = data.draw(st.just((1,) * rank) | some.per_axis(st.integers(1, 9 - 2 * rank), rank))
    options = dict(output_size=out, channels_last=channels_last)
    ours = partial(getattr(po, f"adaptive_{kind}_pool{rank}d"), **options)
    theirs = partial(average if kind == "avg" else maximum, **options)
    device.once().check(ours, theirs, x, least_scale=1)


def test_windows_overlap(device):
    x = np.array([[[1, 2, 4, 8, 16]]], "float32")
    for y in device.run(partial(po.adaptive_avg_pool1d, output_size=3), x):
        np.testing.assert_allclose(y, [[[1.5, 14 / 3, 12]]], 2e-7)


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_large_plane_keeps_its_digits(device, channels_last):
    x = np.full(some.data_shape(1, 2, (200, 200), channels_last), 0.1, "float32")
    build = partial(po.adaptive_avg_pool2d, output_size=1, channels_last=channels_last)
    for y in device.once().run(build, x):
        np.testing.assert_allclose(y, 0.1, 5e-6)


@pytest.mark.parametrize("channels", [1, 20])
def test_ties_and_nan(device, rng, channels):
    x = rng.choice([-np.inf, 0, 1, np.nan], (1, channels, 7, 9), p=[0.6, 0.2, 0.15, 0.05])
    expected = maxima_and_indices(x, (4, 4))
    pool = partial(po.adaptive_max_pool2d, output_size=4, return_indices=True)

    def both_layouts(x):
        last = pool(x.transpose(0, 2, 3, 1), channels_last=True)
        return [*pool(x), *(y.transpose(0, 3, 1, 2) for y in last)]

    for results in device.run(both_layouts, x):
        np.testing.assert_equal(results, list(expected * 2))


@pytest.mark.parametrize("kind", ["bool", "int8", "uint64"])
def test_a_maximum_keeps_integers(device, kind):
    x = np.array([[[0, -2, -1, 0, 0]]]).astype(kind)
    for y in device.run(partial(po.adaptive_max_pool1d, output_size=3), x):
        np.testing.assert_array_equal(y, maxima_and_indices(x, (3,))[0], strict=True)


@pytest.mark.parametrize("pool", [po.adaptive_avg_pool2d, po.adaptive_max_pool2d])
def test_sizes(device, pool):
    x, name = pt.tensor(shape=(None, 3, 5, None)), pool.__name__
    assert pool(x, (None, 2)).type.shape == (None, 3, 5, 2)
    assert first_line(ValueError, pool, x, 0) == f"{name}: output_size must be at least 1, got 0"
    assert first_line(TypeError, pool, x[0], 1).startswith(f"{name}: x must have 4 dimensions")
    message = f"{name}: x must have no empty spatial axis, got a size of 0 on spatial axis 1"
    good, bad = [np.ones((1, 1, 2, 2))], [np.ones((1, 1, 2, 0))]
    device.check_error(partial(pool, output_size=1), good, bad, message)
