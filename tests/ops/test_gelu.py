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
from tests.support.backends import QUICK, first_line
from tests.support.family import family

INF, NAN = np.inf, np.nan
FORMS = ["none", "tanh"]
each_form = pytest.mark.parametrize("form", FORMS)


def gate_and_density(x, approximate):
    if approximate == "none":
        return special.ndtr(x), np.exp(-x * x / 2) / np.sqrt(2 * np.pi)
    u = np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)
    du = np.sqrt(2 / np.pi) * (1 + 3 * 0.044715 * x**2)
    return special.expit(2 * u), 2 * du * special.expit(2 * u) * special.expit(-2 * u)


def gelu(x, approximate="none"):
    x = x.astype(float)
    gate, density = gate_and_density(x, approximate)
    return x * gate, lambda dy: [dy * (gate + x * density)]


FAMILIES = [
    family("gelu", po.gelu, gelu, (2, 9)),
    family("gelu_tanh", po.gelu, gelu, (2, 3), approximate="tanh"),
]
LARGE = {"gelu": (po.gelu, (3, 20001))}


@given(st.data(), st.lists(st.integers(0, 20), max_size=3), some.dtypes, st.sampled_from(FORMS))
def test_random(device, data, shape, dtype, form):
    x = np.asarray(3 * data.draw(some.arrays([2, *shape], dtype))[1])
    ours, theirs = (partial(function, approximate=form) for function in (po.gelu, gelu))
    device.once().check(ours, theirs, x, least_scale=1)


@each_form
def test_small_results_keep_their_digits(device, dtype, form):
    info = np.finfo(dtype)
    x = np.concatenate([np.linspace(-38, 10, 4001), np.geomspace(1e-30, 1, 99)]).astype(dtype)
    gate, density = gate_and_density(wide := x.astype(float), form)
    x, wide, gate, density = (v[gate > 1e3 * info.tiny] for v in (x, wide, gate, density))
    # Rounding x alone would change the gate by this much, relatively.
    bound = 4 * info.eps * (1 + np.abs(wide) * density / gate)
    for y, dx in device.run_pass(partial(po.gelu, approximate=form), x, upstream=np.ones_like(x)):
        assert (np.abs(y - wide * gate) <= bound * np.abs(wide) * gate).all()
        assert (np.abs(dx - gate - wide * density) <= bound * (gate + np.abs(wide) * density)).all()


@each_form
def test_known_answers(backend, form):
    x = np.array([-INF, -1e20, -50, 0, 11, 1e20, INF, NAN], "float32")
    for y, dx in backend.run_pass(partial(po.gelu, approximate=form), x, upstream=np.ones_like(x)):
        np.testing.assert_array_equal(y, x.clip(0), strict=True)
        np.testing.assert_allclose(dx, np.array([0, 0, 0, 0.5, 1, 1, 1, NAN], "float32"), 2e-7)


def test_the_tanh_form_is_flat_where_a_cube_overflows(device):
    x = np.array([-14, 11, 1e20, -1e20], "float32")
    for _, dx in device.run_pass(partial(po.gelu, approximate="tanh"), x, upstream=np.ones_like(x)):
        assert dx.tolist() == [0, 1, 1, 0]


@each_form
def test_the_second_derivative_is_finite(form):
    x = pt.fvector()
    second = pytensor.grad(pytensor.grad(po.gelu(x, approximate=form).sum(), x).sum(), x)
    result = second.eval({x: np.array([-INF, -1e20, 0, 1e20, INF], "float32")}, mode=QUICK)
    np.testing.assert_allclose(result, [0, 0, np.sqrt(2 / np.pi), 0, 0], 1e-6)


def test_bad_arguments():
    assert first_line(ValueError, partial(po.gelu, approximate="sigmoid"), 1.0) == (
        "gelu: approximate must be one of ('none', 'tanh'), got 'sigmoid'"
    )
    assert "approximate must be" in first_line(TypeError, partial(po.gelu, approximate=True), 1.0)
    assert first_line(TypeError, po.gelu, [1j]).startswith("gelu: x must be real")
