"""The two random streams, against the distributions that Theano's arguments describe."""

import pickle

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import pytensor_ops as po
from pytensor_ops.theano.random import MRG_RandomStreams, RandomStreams

pytestmark = pytest.mark.usefixtures("load")
BOTH = pytest.mark.parametrize("kind", [RandomStreams, MRG_RandomStreams])
N = 4000


@pytest.mark.parametrize(
    ("kind", "method", "arguments", "law"),
    [
        (RandomStreams, "uniform", (2, 5), stats.uniform(2, 3)),
        (RandomStreams, "normal", (2, 5), stats.norm(2, 5)),
        (RandomStreams, "binomial", (3, 0.2), stats.binom(3, 0.2)),
        (RandomStreams, "random_integers", (2, 127), stats.randint(2, 128)),
        (RandomStreams, "random_integers", (), stats.randint(0, 2)),
        (RandomStreams, "poisson", (3,), stats.poisson(3)),
        (RandomStreams, "choice", (2, True, [0.9, 0.1]), stats.bernoulli(0.1)),
        (MRG_RandomStreams, "uniform", (2, 5), stats.uniform(2, 3)),
        (MRG_RandomStreams, "normal", (2, 5), stats.norm(2, 5)),
        (MRG_RandomStreams, "binomial", (1, 0.2), stats.bernoulli(0.2)),
        (MRG_RandomStreams, "truncated_normal", (1,), stats.truncnorm(-2, 2, 1, 1 / 0.879626)),
    ],
)
def test_size_comes_first(kind, method, arguments, law):
    draw = getattr(kind(1), method)((N,), *arguments).eval()
    assert draw.shape == (N,) and draw.dtype == ("float64" if hasattr(law.dist, "pdf") else "int64")
    points = np.unique(draw)
    assert abs(np.searchsorted(np.sort(draw), points, "right") / N - law.cdf(points)).max() < 0.03
    assert law.support()[0] <= draw.min() and draw.max() <= law.support()[1]


@BOTH
def test_streams_update_themselves_and_can_restart(kind):
    stream = kind(3)
    a, b = stream.uniform((4,)), stream.normal((4,))
    f, frozen = pytensor.function([], [a, b]), pytensor.function([], a, updates={a.rng: a.rng})
    first = f()
    assert (np.array(first) != f()).all()
    assert_array_equal(frozen(), frozen())
    stream.seed(3)
    assert_array_equal(f(), first)
    assert_array_equal(kind(3).uniform((4,)).eval(), first[0])
    assert stream.updates() == [a.update, b.update]
    copy = pytensor.function([], pickle.loads(pickle.dumps(a)))
    assert (copy() != copy()).all()


@BOTH
def test_dropout_runs_on_our_kernels_and_stays_float32(kind):
    x = pt.fmatrix()
    y = x * kind(1).binomial(x.shape, p=np.float32(0.25), dtype=x.dtype)
    f = pytensor.function([x], [y, pt.grad(y.sum(), x)], mode=po.native.mode(strict=True))
    (kept, gradient), (again, _) = (f(np.ones((40, 100), "float32")) for _ in range(2))
    assert kept.dtype == "float32" and abs(kept.mean() - 0.25) < 0.03 and (kept != again).any()
    assert_array_equal(kept, gradient)


@BOTH
def test_sizes(kind):
    size = pt.ivector()
    assert kind(1).normal(size, ndim=2).eval({size: [2, 3]}).shape == (2, 3)
    assert kind(1).uniform((1, size[0])).broadcastable == (True, False)
    with pytest.raises(TypeError, match="size must be a tuple or a vector of integers, and come"):
        kind(1).normal(0.0, 1.0)


def test_the_parameters_may_give_the_size():
    stream, avg = RandomStreams(1), np.zeros((2, 3))
    assert stream.normal(avg=avg).eval().shape == (2, 3)
    assert stream.normal((4, 2, -1), avg).eval().shape == (4, 2, 3)


@BOTH
def test_multinomial_takes_a_float32_softmax(kind):
    p = np.tile(np.array([0.1, 0, 0.9, 0], "float32") * np.float32(1 + 2e-7), (N, 1))
    counts = kind(1).multinomial(n=3, pvals=p).eval()
    assert (counts.sum(1) == 3).all() and not counts[:, 1::2].any()
    assert_allclose(counts.mean(0), 3 * p[0], atol=0.04)


def test_orders():
    stream, rows = RandomStreams(1), np.tile(np.arange(5), (20, 1))
    for shuffled in (stream.permutation((20,), 5), stream.shuffle_row_elements(rows)):
        assert_array_equal(np.sort(value := shuffled.eval()), rows)
        assert len(np.unique(value, axis=0)) > 10
    p = np.tile([0.7, 0, 0.2, 0.1], (N, 1))
    chosen = MRG_RandomStreams(1).choice(2, replace=False, p=p).eval()
    assert (chosen[:, 0] != chosen[:, 1]).all() and not (chosen == 1).any()
    assert_allclose(np.bincount(chosen[:, 0]) / N, p[0], atol=0.03)


def test_a_gradient_flows_through_a_normal_draws_parameters():
    std = pt.scalar()
    y = MRG_RandomStreams(1).normal((), std=std)
    value, gradient = pytensor.function([std], [y, pt.grad(y, std)])(2)
    assert_allclose(value, 2 * gradient)
