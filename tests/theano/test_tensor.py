"""Old spellings that PyTensor lacks, or would read in another way."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special


def test_flags_written_as_numbers_are_not_sizes(theano, T):
    assert T.TensorType("float32", (0, 1, False)).shape == (None, 1, None)
    assert T.tensor("int8", [1, 0]).type.shape == (1, None)
    assert theano.shared(np.ones((1, 3)), broadcastable=[1, 0]).type.shape == (1, None)
    assert theano.shared(np.float32(1), broadcastable=()).ndim == 0
    assert isinstance(T.matrix().type, T.TensorType) and not isinstance(T.matrix(), T.TensorType)
    with pytest.raises(TypeError, match="broadcastable must be True or False, got 3"):
        T.TensorType("float32", (3, 1))


def test_positional_arguments_keep_their_places(T):
    x = np.arange(6.0).reshape(2, 3)
    assert T.matrix("x", "int32").dtype == "int32"
    assert_array_equal(T.mean(x, 0, None, True).eval(), x.mean(0), strict=True)
    assert T.mean(x, 0, None, False, True).eval().shape == (1, 3)
    assert_array_equal(T.split(x, [1, 2], 2, 1)[1].eval(), x[:, 1:])
    assert_array_equal(T.stack(x, -x).eval(), [x, -x])
    assert_array_equal(T.stack([x, -x], 1).eval(), np.stack([x, -x], 1))
    assert T.flatten(T.tensor4(), outdim=2).ndim == T.reshape(x, T.lvector(), 2).ndim == 2
    assert_array_equal(T.choose([0, 5], x[:, :2], None, "clip").eval(), [0, 4])
    reps = T.lvector()
    assert_array_equal(T.tile(x, reps, 3).eval({reps: [2, 3]}), np.tile(x, (1, 2, 3)))


def test_linear_algebra_follows_numpy(T, rng):
    a = rng.standard_normal((4, 2))
    for result, expected in zip(T.nlinalg.qr(a), np.linalg.qr(a), strict=True):
        assert_allclose(result.eval(), expected, atol=1e-12)
    assert_allclose(T.nlinalg.eigh(a[:2], "U")[0].eval(), np.linalg.eigvalsh(a[:2], "U"))


@pytest.mark.parametrize(
    "shapes", [((), (3,)), ((3,), (3,)), ((3,), (3, 4)), ((4, 3), (3,)), ((4, 3), (5, 3, 2))]
)
def test_batched_dot(T, rng, shapes):
    a, b = (rng.standard_normal((2, *shape)) for shape in shapes)
    assert_allclose(T.batched_dot(a, b).eval(), list(map(np.dot, a, b)))


def test_batched_tensordot(T, rng):
    a, b = rng.standard_normal((2, 2, 3, 3, 3))
    assert_allclose(T.batched_tensordot(a, b).eval(), np.einsum("nijk,njkl->nil", a, b))
    result = T.batched_tensordot(a, b, [[2, 1], [1, 3]]).eval()
    assert_allclose(result, np.einsum("nijk,njli->nkl", a, b))


def test_broadcast_patterns(T):
    x = T.patternbroadcast(row := T.row(), (0, 1))
    assert x.broadcastable == (False, True) and x.eval({row: [[2.0]]}) == 2
    with pytest.raises(AssertionError, match="SpecifyShape"):
        x.eval({row: [[1.0, 2.0]]})


@pytest.mark.parametrize("mode", [None, "NATIVE"])
def test_unbroadcast_lets_a_state_of_one_row_start_a_loop(theano, T, mode):
    xs, first = T.tensor3(), T.row()
    sums, _ = theano.scan(T.add, xs, T.unbroadcast(first, 0))
    outputs = [sums[-1], T.grad(sums.sum(), first)]
    total, gradient = theano.function([xs, first], outputs, mode)(np.ones((3, 1, 2)), [[1, 2]])
    assert (total.tolist(), gradient.tolist()) == ([[4, 5]], [[3, 3]])


def test_activations_and_losses(T):
    x, t = np.array([-3, -0.5, 0.25, 4], "float32"), np.array([0, 0.3, 1, 1], "float32")
    p = special.expit(x)
    loss = -special.xlogy(t, p) - special.xlog1py(1 - t, -p)
    for result, expected in [
        (T.nnet.hard_sigmoid(x), [0, 0.4, 0.55, 1]),
        (T.nnet.softsign(x), x / (1 + abs(x))),
        (T.nnet.selu(x), np.where(x > 0, 1.050701 * x, 1.7580993 * np.expm1(x))),
        (T.nnet.binary_crossentropy(T.nnet.sigmoid(x), t), loss),
        (T.nnet.sigmoid_binary_crossentropy(x, t), loss),
    ]:
        assert result.dtype == "float32"
        assert_allclose(result.eval(), expected, rtol=1e-5)
    assert T.grad(T.nnet.elu(z := T.scalar()), z).eval({z: 1000}) == 1
