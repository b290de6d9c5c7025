from functools import partial

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytensor.gradient import jacobian
from scipy import stats

import pytensor_ops as po
from pytensor_ops.ops.dropout import Dropout
from tests.support import strategies as some
from tests.support.backends import MODES, QUICK, first_line, graph_of, named

KEY = np.array([-123456789, 987654321], "int32")


def threefry(key, counters):
    keys = key.astype("uint32")
    keys = np.append(keys, keys[0] ^ keys[1] ^ np.uint32(0x1BD11BDA))
    a, b = counters.astype("uint32") + keys[0], np.full(counters.shape, keys[1])
    for done, turn in enumerate([13, 15, 26, 6, 17, 29, 16, 24, 13, 15, 26, 6, 17], start=1):
        a += b
        b = (b << turn | b >> (32 - turn)) ^ a
        if done % 4 == 0:
            a, b = a + keys[done // 4 % 3], b + keys[(done // 4 + 1) % 3] + done // 4
    return a, b


def dropout(x, rate, key=KEY):
    i = np.arange(x.size).reshape(x.shape)
    words = np.where(i // 64 % 2, *threefry(key, np.atleast_1d(i // 128 * 64 + i % 64))[::-1])
    rate = float(x.dtype.type(rate))
    survives = (words % 2**31 >= int(rate * 2**31)).reshape(x.shape)
    factors = survives / (1 - rate) if rate < 1 else np.zeros(x.shape)
    return x * factors, lambda dy: [dy * factors]


def keyed(x, rate=0.3):
    return Dropout(function="dropout")(x, np.array(rate, x.dtype), KEY)


LARGE = {"dropout": (keyed, (3, 40001))}


def other_graphs(dtype):
    yield graph_of(lambda x: [keyed(x)], np.arange(150, dtype=dtype))


def test_the_reference_is_threefry():
    assert threefry(np.zeros(2), np.zeros(1)) == (0x9D1C5EC6, 0x8BD50731)


@given(st.data(), st.lists(st.integers(0, 20), max_size=2), some.dtypes, st.floats(0, 1))
def test_random(device, data, shape, dtype, rate):
    x = np.asarray(data.draw(some.arrays([2, *shape], dtype))[1])
    device.once().check(partial(keyed, rate=rate), partial(dropout, rate=rate), x)


def test_every_backend_drops_the_same_elements(backend, rng):
    backend.check(keyed, partial(dropout, rate=0.3), rng.standard_normal((3, 91), "float32"))


def test_check_op(rng):
    report = po.check_op(keyed, rng.standard_normal((3, 4)), modes=[QUICK])
    assert set(report.values()) == {"passed"}, report


def noisy_pass(mode):
    """(x, rate) -> y and its gradient, with a new mask at each call."""
    x, rate, rng = pt.fvector(), pt.fscalar(), pt.random.shared_rng(seed=5)
    next_rng, y = po.dropout(x, rate, rng)
    outputs = [y, pytensor.grad(y.sum(), x)]
    return pytensor.function([x, rate], outputs, updates={rng: next_rng}, mode=mode)


@pytest.mark.parametrize("name", named("perform", "native-mode", "cuda-mode"))
def test_a_symbolic_rate_and_a_new_mask_at_each_call(name):
    function, ones = noisy_pass(MODES[name]), np.ones(300, "float32")
    results = [function(ones, 0.5) for _ in range(3)]
    for y, dx in results:
        assert set(y) == {0, 2} and (y == dx).all()
    assert len({y.tobytes() for y, _ in results}) == 3
    for rate in (-0.5, 1.5, np.nan):
        assert first_line(ValueError, function, ones, rate) == "dropout: rate must be from 0 to 1"
    x = np.array([3, np.inf, np.nan], "float32")
    np.testing.assert_array_equal(function(x, 1), np.zeros((2, 3)))
    np.testing.assert_array_equal(function(x, 0), [x, np.ones(3)])


@pytest.mark.parametrize("rate", [0.001, 0.1, 0.5])
def test_elements_and_calls_are_independent(rate):
    function, ones = noisy_pass(QUICK), np.ones(1 << 20, "float32")
    first, second = (function(ones, np.float32(rate))[0] == 0 for _ in range(2))
    assert stats.binomtest(first.sum(), first.size, rate).pvalue > 1e-4
    for other in [second, *(np.roll(first, shift) for shift in (1, 16, 64, 128))]:
        assert stats.binomtest((first & other).sum(), first.size, rate**2).pvalue > 1e-4


def test_a_vectorised_gradient_has_the_same_mask():
    x = pt.vector()
    _, y = po.dropout(x, 0.5, pt.random.shared_rng(seed=1))
    function = pytensor.function([x], [y, jacobian(y, x, vectorize=True)], mode=QUICK)
    factors, matrix = function(np.ones(20))
    np.testing.assert_array_equal(matrix, np.diag(factors))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pymc.pytensorf", "pytensor_ml.pytensorf.rng"])
def test_collectors_of_updates_find_the_generator(name):
    rng = pt.random.shared_rng(seed=0)
    next_rng, y = po.dropout(pt.vector(), 0.5, rng)
    last_rng, z = po.dropout(y, 0.1, next_rng)
    assert pytest.importorskip(name).collect_default_updates([z]) == {rng: last_rng}


def test_bad_arguments():
    rng = pt.random.shared_rng(seed=0)
    assert first_line(ValueError, po.dropout, 1.0, 2, rng) == (
        "dropout: rate must be at most 1, got 2.0"
    )
    assert "rate must have 0 dimensions" in first_line(TypeError, po.dropout, 1.0, pt.vector(), rng)
    message = first_line(TypeError, po.dropout, 1.0, 0.5, np.random.default_rng(0))
    assert message.startswith("dropout: rng must be a generator from pt.random.shared_rng")
