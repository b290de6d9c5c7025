"""A batch norm that is spelled out as in Lasagne reaches our Ops, and keeps its meaning."""

import numpy as np
import pytensor
import pytest
from numpy.testing import assert_allclose
from pytensor.graph.traversal import ancestors

import pytensor_ops as po
from tests.support import gpu
from tests.support.backends import QUICK, native_ops


class Norm:
    def __init__(self, theano, x, channels, axis=1, affine=True, ddof=0):
        T, rng = theano.tensor, np.random.default_rng(0)
        values = rng.uniform(1, 2, (4, channels)).astype(x.dtype)
        self.state = [theano.shared(v, broadcastable=[channels == 1]) for v in values]
        others = [d for d in range(x.ndim) if d != axis]
        self.mean = x.mean(others)
        statistics = [self.mean, T.inv(T.sqrt(x.var(others, ddof=ddof) + 2**-10))]
        for i, average in enumerate(self.state[2:]):
            copy = theano.clone(average, share_inputs=False)
            copy.default_update = 0.75 * copy + 0.25 * statistics[i]
            statistics[i] += 0 * copy
        order = [0 if d == axis else "x" for d in range(x.ndim)]
        gamma, beta, mean, inv_std = (v.dimshuffle(order) for v in self.state[:2] + statistics)
        gamma, beta = (gamma, beta) if affine else (1, 0)
        self.y = (x - mean) * (gamma * inv_std) + beta


def operations(function):
    return sorted(op.operation for op in native_ops(function))


def run(api, theano, value, mode, **options):
    x = theano.tensor.TensorType("float64", [0] * value.ndim)()
    norm = Norm(theano, x, value.shape[options.get("axis", 1)], **options)
    wrt = [x, *norm.state[:2]]
    gradients = api.grad((norm.y**3).sum(), wrt, disconnected_inputs="ignore")
    f = api.function([x], [norm.y, *gradients], mode=mode)
    return f, [*f(value), *f(2 * value), *(v.get_value() for v in norm.state)]


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((5, 3), {}),
        ((5, 1, 2), {}),
        ((2, 3, 4), {"axis": 2, "affine": False}),
        ((2, 3, 4), {"axis": 0}),
        ((5, 3), {"ddof": 1}),
    ],
)
def test_results_are_those_of_the_plain_graph(theano, rng, shape, options):
    value = rng.standard_normal(shape)
    f, results = run(theano, theano, value, "NATIVE", **options)
    plain, expected = run(pytensor, theano, value, QUICK, **options)
    assert not operations(plain)
    assert len(operations(f)) == (0 if "ddof" in options else 2), operations(f)
    for result, right in zip(results, expected, strict=True):
        assert_allclose(result, right, atol=1e-10)


def test_the_users_graph_is_unchanged_and_its_variables_can_be_named(theano, T, rng):
    x, value = T.matrix(), rng.standard_normal((5, 3))
    norm = Norm(theano, x, 3)
    cost, before = (norm.y**3).sum(), list(ancestors([norm.y]))
    for wrt in (norm.y, norm.mean):
        ours, plain = (api.grad(cost, wrt).eval({x: value}) for api in (theano, pytensor))
        assert_allclose(ours, plain)
    assert list(ancestors([norm.y])) == before
    givens = {norm.mean: T.ones_like(norm.state[0])}
    ours, plain = (api.function([x], cost, givens=givens)(value) for api in (theano, pytensor))
    assert_allclose(ours, plain)


@pytest.mark.parametrize("mode", ["NATIVE", pytest.param("CUDA", marks=pytest.mark.cuda)])
def test_a_network_trains_on_our_kernels(load, rng, mode):
    theano = load(f"mode={mode},floatX=float32")
    T, data = theano.tensor, rng.standard_normal((8, 1, 4, 4), "float32")

    def train(api, mode):
        x, w = (
            T.tensor4(),
            theano.shared(np.linspace(-1, 2, 18, dtype="f").reshape(2, 1, 3, 3) ** 2),
        )
        norm = Norm(theano, T.nnet.conv2d(x, w), 2)
        scores = T.signal.pool.pool_2d(T.nnet.relu(norm.y), (2, 2), True).flatten(2)
        cost = T.nnet.categorical_crossentropy(T.nnet.softmax(scores), np.arange(8) % 2).mean()
        params = [w, *norm.state[:2]]
        updates = [(p, p - 0.25 * g) for p, g in zip(params, api.grad(cost, params), strict=True)]
        step = api.function([x], cost, updates=updates, mode=mode)
        return step, [*(step(data) for _ in range(4)), *(v.get_value() for v in norm.state)]

    launches = gpu.launch_count() if mode == "CUDA" else None
    step, results = train(theano, None)
    for part in ("conv", "normalize_grad", "pool"):
        assert any(part in name for name in operations(step))
    if mode == "CUDA":
        assert gpu.launch_count() > launches and po.cuda.why_not_replayed(step) is None
    assert results[3] < results[0]
    for result, expected in zip(results, train(pytensor, QUICK)[1], strict=True):
        assert_allclose(result, expected, rtol=1e-4)
