"""Theano's elementwise activations and losses. `nnet` publishes them."""

import pytensor.tensor as pt
from pytensor.tensor import TensorLike, TensorVariable

from pytensor_ops.ops._arguments import promote
from pytensor_ops.ops.sigmoid_loss import sigmoid_cross_entropy


def sigmoid(x: TensorLike) -> TensorVariable:
    """``1 / (1 + exp(-x))``.

    Parameters
    ----------
    x : tensor_like

    Returns
    -------
    TensorVariable

    Examples
    --------
    >>> from pytensor_ops.theano import nnet
    >>> nnet.sigmoid([0.0, 1.0]).eval().astype(float).round(3).tolist()
    [0.5, 0.731]
    """
    return pt.sigmoid(x)


def hard_sigmoid(x: TensorLike) -> TensorVariable:
    """``clip(0.2 * x + 0.5, 0, 1)``. The slope of `po.hardsigmoid` is 1/6.

    Parameters
    ----------
    x : tensor_like

    Returns
    -------
    TensorVariable

    Examples
    --------
    >>> from pytensor_ops.theano import nnet
    >>> nnet.hard_sigmoid([1.0, 3.0]).eval().astype(float).round(3).tolist()
    [0.7, 1.0]
    """
    [x] = promote(pt.as_tensor(x))
    return pt.clip(x * pt.constant(0.2, dtype=x.dtype) + 0.5, 0, 1)


def softplus(x: TensorLike) -> TensorVariable:
    """``log(1 + exp(x))``, without overflow.

    Parameters
    ----------
    x : tensor_like

    Returns
    -------
    TensorVariable

    Examples
    --------
    >>> from pytensor_ops.theano import nnet
    >>> nnet.softplus([0.0, 1000.0]).eval().astype(float).round(3).tolist()
    [0.693, 1000.0]
    """
    return pt.softplus(x)


def softsign(x: TensorLike) -> TensorVariable:
    """``x / (1 + abs(x))``.

    Parameters
    ----------
    x : tensor_like

    Returns
    -------
    TensorVariable

    Examples
    --------
    >>> from pytensor_ops.theano import nnet
    >>> nnet.softsign([-1.0, 3.0]).eval().astype(float).round(3).tolist()
    [-0.5, 0.75]
    """
    return x / (1 + pt.abs(x))


def elu(x: TensorLike, alpha: TensorLike = 1) -> TensorVariable:
    """``x`` where it is positive, else ``alpha * (exp(x) - 1)``.

    Parameters
    ----------
    x, alpha : tensor_like
        They broadcast against each other.

    Returns
    -------
    TensorVariable

    Examples
    --------
    >>> from pytensor_ops.theano import nnet
    >>> nnet.elu([-1.0, 2.0]).eval().astype(float).round(3).tolist()
    [-0.632, 2.0]
    """
    is_positive = pt.gt(x, 0)
    # A large x must not reach exp, whose overflow would make the gradient NaN.
    return pt.switch(is_positive, x, alpha * pt.expm1(pt.switch(is_positive, 0, x)))


def selu(x: TensorLike) -> TensorVariable:
    """The `elu` of self-normalising networks, about ``1.051 * elu(x, 1.673)``.

    Parameters
    ----------
    x : tensor_like

    Returns
    -------
    TensorVariable

    Examples
    --------
    >>> from pytensor_ops.theano import nnet
    >>> nnet.selu([-1.0, 2.0]).eval().astype(float).round(3).tolist()
    [-1.111, 2.101]
    """
    [x] = promote(pt.as_tensor(x))
    scale, alpha = (pt.constant(c, dtype=x.dtype) for c in (1.0507009873554805, 1.6732632423543772))
    return scale * elu(x, alpha)


def binary_crossentropy(output: TensorLike, target: TensorLike) -> TensorVariable:
    """``-(target * log(output) + (1 - target) * log(1 - output))``, for each element.

    Parameters
    ----------
    output, target : tensor_like
        Probabilities. If `output` is a `sigmoid`, PyTensor's rewrites make the logarithms stable.

    Returns
    -------
    TensorVariable

    Examples
    --------
    >>> from pytensor_ops.theano import nnet
    >>> nnet.binary_crossentropy([0.5, 0.1], [1.0, 0.0]).eval().astype(float).round(3).tolist()
    [0.693, 0.105]
    """
    p, true = pt.as_tensor(output), pt.as_tensor(target)
    return -(true * pt.log(p) + (1.0 - true) * pt.log(1.0 - p))


def sigmoid_binary_crossentropy(output: TensorLike, target: TensorLike) -> TensorVariable:
    """``binary_crossentropy(sigmoid(output), target)``, stably.

    Parameters
    ----------
    output, target : tensor_like
        Scores, and probabilities.

    Returns
    -------
    TensorVariable

    Examples
    --------
    >>> from pytensor_ops.theano import nnet
    >>> loss = nnet.sigmoid_binary_crossentropy([0.0, 1000.0], [1.0, 0.0])
    >>> loss.eval().astype(float).round(3).tolist()
    [0.693, 1000.0]
    """
    return sigmoid_cross_entropy(output, target)
