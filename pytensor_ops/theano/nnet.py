"""In place of `theano.tensor.nnet`."""

import pytensor.tensor as pt
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import TensorLike, TensorVariable

from pytensor_ops.ops._arguments import ANY_RANK, Arguments, promote
from pytensor_ops.ops.lrn import lrn
from pytensor_ops.ops.softmax import CrossEntropy, LogSoftmax, Softmax
from pytensor_ops.theano._conv import conv2d, conv2d_transpose, conv3d, separable_conv2d
from pytensor_ops.theano._elementwise import (
    binary_crossentropy,
    elu,
    hard_sigmoid,
    selu,
    sigmoid,
    sigmoid_binary_crossentropy,
    softplus,
    softsign,
)

__all__ = [
    "binary_crossentropy",
    "categorical_crossentropy",
    "conv2d",
    "conv2d_transpose",
    "conv3d",
    "cross_channel_normalization",
    "elu",
    "hard_sigmoid",
    "logsoftmax",
    "relu",
    "selu",
    "separable_conv2d",
    "sigmoid",
    "sigmoid_binary_crossentropy",
    "softmax",
    "softplus",
    "softsign",
]


def _rows(function: str, c: TensorLike) -> TensorVariable:
    [x] = promote(Arguments(function).tensor("c", c, ANY_RANK[1:], "with the classes last"))
    return x[None] if x.ndim == 1 else x


def softmax(c: TensorLike) -> TensorVariable:
    """The softmax along the last axis. PyTensor's own is over all axes by default.

    Parameters
    ----------
    c : tensor_like
        Scores. As in Theano, a vector becomes a matrix of one row.

    Returns
    -------
    TensorVariable

    Examples
    --------
    >>> from pytensor_ops.theano import softmax
    >>> softmax([[0.0, 0.0], [3.0, 3.0]]).eval().tolist()
    [[0.5, 0.5], [0.5, 0.5]]
    """
    return Softmax(function="softmax", axis=-1)(_rows("softmax", c))


def logsoftmax(c: TensorLike) -> TensorVariable:
    """The logarithm of `softmax`, which stays finite where that underflows.

    Parameters
    ----------
    c : tensor_like
        Scores. As in Theano, a vector becomes a matrix of one row.

    Returns
    -------
    TensorVariable

    Examples
    --------
    >>> from pytensor_ops.theano import logsoftmax
    >>> logsoftmax([[0.0, -1000.0]]).eval().tolist()
    [[0.0, -1000.0]]
    """
    return LogSoftmax(function="logsoftmax", axis=-1)(_rows("logsoftmax", c))


def relu(x: TensorLike, alpha: TensorLike = 0) -> TensorVariable:
    """``x`` where it is positive, else ``alpha * x``.

    As in Theano, the gradient at 0 is the mean of the two slopes. That of `po.relu` is 0.

    Parameters
    ----------
    x : tensor_like
        Of any shape.
    alpha : tensor_like
        The slope below 0. It broadcasts against `x`, and may be a parameter.

    Returns
    -------
    TensorVariable

    Examples
    --------
    >>> from pytensor_ops.theano import relu
    >>> relu([-2.0, 3.0], 0.25).eval().tolist()
    [-0.5, 3.0]
    """
    args = Arguments("relu")
    data, slope = (
        args.tensor(n, v, ANY_RANK, "any shape") for n, v in [("x", x), ("alpha", alpha)]
    )
    if isinstance(alpha, int | float):  # A plain number must not widen float32.
        [data] = promote(data)
        slope = pt.constant(alpha, dtype=data.dtype)
    data, slope = promote(data, slope)
    return (1 + slope) / 2 * data + (1 - slope) / 2 * abs(data)


def categorical_crossentropy(coding_dist: TensorLike, true_dist: TensorLike) -> TensorVariable:
    """``-sum(true_dist * log(coding_dist))`` along the last axis.

    Given the result of a softmax along that axis, it works from the scores, stably. The loss then
    does not depend on the probabilities' own variable.

    Parameters
    ----------
    coding_dist : tensor_like
        Probabilities.
    true_dist : tensor_like
        Weights with the same axes, or integer labels without the last. A label out of range is a
        ``ValueError``. A weight of 0 contributes 0, even against a probability of 0.

    Returns
    -------
    TensorVariable
        One loss for each row.

    Examples
    --------
    >>> from pytensor_ops.theano import categorical_crossentropy, softmax
    >>> categorical_crossentropy(softmax([[0.0, -1000.0]]), [1]).eval().tolist()
    [1000.0]
    """
    args = Arguments("categorical_crossentropy")
    p = args.tensor("coding_dist", coding_dist, ANY_RANK[1:], "with the classes last")
    layout = "labels or weights for coding_dist"
    true = args.tensor("true_dist", true_dist, [p.ndim - 1, p.ndim], layout)
    if sparse := true.ndim < p.ndim:
        true = args.index_tensor("true_dist", true, [true.ndim], layout)
    if p.owner and isinstance(p.owner.op, Softmax) and p.owner.op.axis == -1:
        op, [scores] = CrossEntropy(function=args.function, axis=-1, sparse=sparse), p.owner.inputs
        if sparse:
            return op(scores, true)
        if scores.type.broadcastable != true.type.broadcastable:
            scores, true = pt.broadcast_arrays(scores, true)
        return op(*promote(scores, true))
    if not sparse:
        p, true = promote(p, true)
        log_p = pt.log(p)
        return -(true * pt.switch(pt.eq(true, 0) & pt.isinf(log_p), 0, log_p)).sum(-1)
    check = CheckAndRaise(ValueError, f"{args.function}: each label must be one of the classes")
    true = check(true, pt.all((true >= 0) & (true < p.shape[-1])))
    return -pt.log(pt.take_along_axis(*promote(p), true[..., None], -1).squeeze(-1))


def cross_channel_normalization(
    x: TensorLike, alpha: float = 1e-4, k: float = 2, beta: float = 0.75, n: int = 5
) -> TensorVariable:
    """Lasagne's local response normalisation: ``x / (k + alpha * sum(x**2)) ** beta``.

    Parameters
    ----------
    x : tensor_like
        ``(batch, channels, *spatial)``.
    alpha, k, beta : float
        Unlike in `po.lrn`, `alpha` is not divided by the window's size.
    n : int
        Channels in each sum, which is centred if `n` is odd and else as in `po.lrn`.

    Returns
    -------
    TensorVariable
        With the shape of `x`.

    Examples
    --------
    >>> from pytensor_ops.theano import cross_channel_normalization
    >>> cross_channel_normalization([[1.0, 2.0]], alpha=1, k=5, beta=1).eval().round(3).tolist()
    [[0.1, 0.2]]
    """
    args = Arguments("cross_channel_normalization")
    n = args.integer("n", n, least=1)
    return lrn(
        args.tensor("x", x, ANY_RANK[2:], "with a batch and a channel axis"),
        n,
        alpha=args.real("alpha", alpha, least=0) * n,
        beta=args.real("beta", beta),
        k=args.real("k", k, above=0),
    )
