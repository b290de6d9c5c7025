import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

import pytensor_ops as po
from tests.support import strategies as some
from tests.support.family import family

INF, NAN = np.inf, np.nan


def loss(x, t):
    x, t = x.astype(float), t.astype(float)
    y = -t * special.log_expit(x) - (1 - t) * special.log_expit(-x)
    slope = (1 - t) * special.expit(x) - t * special.expit(-x)
    return y, lambda dy: [dy * slope, -dy * x]


FAMILIES = [family("sigmoid_loss", po.sigmoid_cross_entropy, loss, (2, 5), (2, 5), per_sample=2)]
LARGE = {"sigmoid loss": (po.sigmoid_cross_entropy, (3, 20001), (3, 20001))}


@given(st.data(), st.lists(st.integers(0, 20), max_size=3), some.dtypes)
def test_random(device, data, shape, dtype):
    x, t = (data.draw(some.arrays([2, *shape], dtype))[1, ...] for _ in range(2))
    device.once().check(po.sigmoid_cross_entropy, loss, np.asarray(5 * x), t, least_scale=1)


def test_confident_logits_keep_their_digits(device, dtype):
    x = np.linspace(-80, 80, 321, dtype=dtype)
    t, ones = (x > 0).astype(dtype), np.ones_like(x)
    expected, pullback = loss(x, t)
    for y, dx, _ in device.run_pass(po.sigmoid_cross_entropy, x, t, upstream=ones):
        np.testing.assert_allclose([y, dx], [expected, pullback(1)[0]], 8 * np.finfo(dtype).eps)


def test_infinities(backend):
    x, t = np.array([[-INF, -INF, INF, INF, 1e30, NAN], [0, 1, 0, 1, 0, 1]], "float32")
    for y, dx, _ in backend.run_pass(po.sigmoid_cross_entropy, x, t, upstream=np.ones_like(x)):
        np.testing.assert_array_equal(y, np.array([0, INF, INF, 0, 1e30, NAN], "float32"))
        np.testing.assert_array_equal(dx, [0, -1, 1, 0, 1, NAN])


def test_targets_must_have_the_shape_of_the_logits(device):
    message = "sigmoid_cross_entropy: targets must have shape (3,), got (1,)"
    x = np.ones(3)
    device.check_error(po.sigmoid_cross_entropy, [x, x], [x, x[:1]], message)
