from functools import partial

import numpy as np
import pytensor
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pytensor_ops as po
from tests.support import reference
from tests.support import strategies as some
from tests.support.backends import graph_of
from tests.support.family import family

FAMILIES = [family("lrn", po.lrn, reference.lrn, (2, 6, 3), size=4, alpha=1.5, beta=0.6, k=1.2)]
LARGE = {"lrn": (partial(po.lrn, alpha=1), (1, 20, 71, 53))}


def other_graphs(dtype):
    def both_ways(x):
        return [y := po.lrn(x), pytensor.grad((y**2).sum(), x)]

    for shape in [(1, 4), (1, 4, 16), (1, 4, 17)]:
        yield graph_of(both_ways, np.ones(shape, dtype))


def check(backend, x, **options):
    backend.check(partial(po.lrn, **options), partial(reference.lrn, **options), x, least_scale=0.1)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 7, 37, 41), dict(alpha=0.5)),
        ((300, 9), dict(size=4, alpha=2, beta=0.6, k=2)),
        ((2, 5, 3, 4, 20), dict(size=3, alpha=1, channels_last=True)),
    ],
)
def test_linkers(backend, dtype, rng, shape, options):
    check(backend, rng.standard_normal(shape, dtype=dtype), **options)


@given(
    st.data(),
    st.lists(st.integers(1, 6), max_size=4) | st.lists(st.integers(1, 1500), max_size=1),
    st.fixed_dictionaries(
        dict(
            size=st.integers(1, 12) | st.just(2**40),
            alpha=st.sampled_from([0, 1e-4, 0.3, 5]),
            beta=st.sampled_from([0, 0.5, 0.75, 1]) | st.floats(-2, 3),
            k=st.floats(0.1, 3),
            channels_last=st.booleans(),
        )
    ),
)
def test_random(device, data, sizes, options):
    batch, channels = data.draw(st.integers(1, 5)), data.draw(st.integers(1, 40))
    shape = some.data_shape(batch, channels, sizes, options["channels_last"])
    check(device, data.draw(some.arrays(shape, data.draw(some.dtypes))), **options)


@pytest.mark.parametrize(("shape", "size"), [((2, 90, 40), 31), ((1, 1800, 2), 1700)])
def test_wide_windows(device, dtype, rng, shape, size):
    check(device, rng.standard_normal(shape, dtype=dtype), size=size, alpha=1)


@pytest.mark.parametrize("beta", [0.75, 0.5, 1, 0.123, -0.4, 2.5])
def test_power_is_accurate_over_the_whole_range(device, dtype, beta):
    info = np.finfo(dtype)
    x = np.geomspace(info.tiny**0.49, info.max**0.49, 4001).astype(dtype).reshape(1, 1, -1)
    for k in (1.0, float(info.tiny)):
        with np.errstate(over="ignore", under="ignore"):
            factor = (k + x.astype(np.longdouble) ** 2) ** np.longdouble(-beta)
            expected = (x * factor).astype(dtype)
        normal = (info.tiny < factor) & (factor < info.max) & np.isfinite(expected)
        for y in device.run(partial(po.lrn, size=1, alpha=1, beta=beta, k=k), x):
            np.testing.assert_allclose(
                y[normal], expected[normal], rtol=6 * info.eps, atol=info.tiny
            )


def test_non_finite_values_stay_in_their_windows(device, dtype):
    x = np.ones((1, 9, 20), dtype)
    x[0, 1, 3], x[0, 7, 4] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        check(device, x, size=3, alpha=1)


@pytest.mark.parametrize(
    ("x", "options", "expected"),
    [
        (
            [1e4, 1, 1, 1, 1, 1],
            dict(size=3, alpha=3),
            [0.01, 1e-6, 0.35355, 0.35355, 0.35355, 0.43869],
        ),
        ([1, 2, 3], dict(size=7, alpha=7, beta=1), [1 / 15, 2 / 15, 3 / 15]),
        ([1, 2, 3], dict(size=2, alpha=2, beta=1), [1 / 6, 1 / 7, 0.3]),
    ],
)
def test_known_answers(backend, x, options, expected):
    x = np.array([x], "float32")
    for y in backend.run(partial(po.lrn, **options), x):
        np.testing.assert_allclose(y[0], expected, rtol=2e-5)
    check(backend, x, **options)
