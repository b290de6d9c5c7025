"""The convolutions' gradients, the cuDNN spellings, and pooling by a symbolic window."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose
from pytensor.gradient import verify_grad

from tests.support import reference


@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize("border_mode", ["valid", "half", "full", 1])
def test_the_gradient_ops_are_the_convolutions_adjoints(T, rng, rank, border_mode):
    module = T.nnet.abstract_conv
    x, w = rng.standard_normal((2, 4, *[6] * rank)), rng.standard_normal((6, 2, *[3] * rank))
    settings = border_mode, (2,) * rank, True, (1,) * rank, 2
    padding = {"valid": 0, "half": 1, "full": 2, 1: 1}[border_mode]
    y = reference.conv(x, np.flip(w, range(2, w.ndim)), stride=2, padding=padding, groups=2)[0]
    dy, size = rng.standard_normal(y.shape), T.lvector()

    def op(suffix):
        return getattr(module, f"AbstractConv{rank}d{suffix}")(None, None, *settings)

    assert_allclose(op("")(x, w).eval(), y)
    assert module.get_conv_output_shape(x.shape, w.shape, *settings[:2]) == y.shape
    dx = op("_gradInputs")(w, dy, size).eval({size: x.shape[2:]})
    dw = op("_gradWeights")(x, dy, w.shape[2:]).eval()
    assert_allclose([np.vdot(dx, x), np.vdot(dw, w)], np.vdot(dy, y))
    inputs, weights = (getattr(module, f"conv{rank}d_grad_wrt_{n}") for n in ("inputs", "weights"))
    assert_allclose(inputs(dy, w, x.shape, None, *settings).eval(), dx)
    assert_allclose(weights(x, dy, w.shape, None, *settings).eval(), dw)


def test_older_spellings_of_convolution(theano, T, rng):
    x, w = rng.standard_normal((1, 2, 5, 5)), rng.standard_normal((3, 2, 2, 2))
    plain, flipped = (reference.conv(x, k, padding=1)[0] for k in (w, w[..., ::-1, ::-1]))
    new, old = theano.gpuarray.dnn.dnn_conv, theano.sandbox.cuda.dnn.dnn_conv
    assert_allclose(T.nnet.conv.conv2d(x, w, x.shape, w.shape, "full").eval(), flipped)
    assert_allclose(new(x, w, 1).eval(), flipped)
    assert_allclose(new(x, w, 1, (1, 1), (1, 1), "cross").eval(), plain)
    assert_allclose(old(x, w, 1, (1, 1), "cross").eval(), plain)
    with pytest.raises(TypeError, match="no argument filter_flip"):
        T.nnet.conv.conv2d(x, w, filter_flip=False)


def test_dnn_pool_steps_by_one(theano, rng):
    x, pool = rng.standard_normal((1, 2, 5, 5)), theano.gpuarray.dnn.dnn_pool
    assert_allclose(
        pool(x, (3, 3), pad=(1, 1)).eval(), reference.max_pool(x, 3, stride=1, padding=1)[0]
    )
    assert_allclose(pool(x, (2, 2), mode="average").eval(), reference.avg_pool(x, 2, stride=1)[0])
    with pytest.warns(UserWarning, match="pooled by indexing"):
        y = pool(x, (size := theano.tensor.lscalar(), 2))
    assert_allclose(y.eval({size: 3}), reference.max_pool(x, (3, 2), stride=1)[0])


@pytest.mark.parametrize("mode", ["max", "sum", "average_inc_pad", "average_exc_pad"])
@pytest.mark.parametrize("whole", [False, True])
def test_a_symbolic_window_agrees_with_the_kernels(theano, T, rng, mode, whole):
    x, (ws, stride, pad) = T.tensor3(), T.lvectors(3)
    pool = partial(T.signal.pool.pool_2d, x, ignore_border=whole, mode=mode)

    def with_gradient(y):
        return [y, T.grad((y**2).sum(), x)]

    with pytest.warns(UserWarning, match="pooled by indexing"):
        f = theano.function([x, ws, stride, pad], with_gradient(pool(ws, stride=stride, pad=pad)))
    value = rng.integers(-3, 0, (2, 7, 6)).astype(float)  # With many ties.
    for k, s, p in [((2, 3), (2, 2), (1, 2)), ((2, 4), (3, 1), (0, 0)), ((8, 1), (1, 4), (1, 0))]:
        p = p if whole else (0, 0)
        expected = theano.function([x], with_gradient(pool(k, stride=s, pad=p)))(value)
        for result, right in zip(f(value, k, s, p), expected, strict=True):
            assert_allclose(result, right, strict=True)
    with pytest.raises(ValueError, match="ws and stride must be at least 1"):
        f(value, (2, 2), (0, 1), (0, 0))


@pytest.mark.parametrize(
    ("axes", "over"),
    [("spatial", (0, 2)), ("per-activation", (0,)), ((1, 0), (0, 1)), ((0, 1, 2), (0, 1, 2))],
)
@pytest.mark.parametrize("keepdims", [False, True])
def test_batch_normalization(T, rng, axes, over, keepdims):
    x, bn = rng.standard_normal((4, 3, 2)), T.nnet.bn
    mean, variance = x.mean(over, keepdims=keepdims), x.var(over, keepdims=keepdims)
    gamma, beta, old = (rng.uniform(1, 2, mean.shape) for _ in range(3))
    wide = (lambda v: v) if keepdims else partial(np.expand_dims, axis=over)
    inv_std, n = (variance + 1e-4) ** -0.5, x.size // mean.size
    y = (x - wide(mean)) * wide(gamma * inv_std) + wide(beta)
    averages = [0.75 * old + 0.25 * new for new in (mean, variance * n / (n - 1))]
    results = bn.batch_normalization_train(x, gamma, beta, axes, 1e-4, 0.25, old, old)
    for result, expected in zip(results, [y, mean, inv_std, *averages], strict=True):
        assert_allclose(result.eval(), expected, strict=True)
    assert_allclose(bn.batch_normalization_test(x, gamma, beta, mean, variance, axes).eval(), y)
    if not keepdims:
        verify_grad(lambda *v: bn.batch_normalization_train(*v, axes)[0], [x, gamma, beta], rng=rng)
