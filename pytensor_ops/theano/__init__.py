"""Theano's interface on top of PyTensor and our Ops. docs/theano.md says what it covers.

`install` makes `import theano` work. The modules here offer the same functions without it. Only
`nnet` and `pool` load with the package, so import the others by name.
"""

from pytensor_ops.theano import nnet, pool
from pytensor_ops.theano.nnet import (
    binary_crossentropy,
    categorical_crossentropy,
    conv2d,
    conv2d_transpose,
    conv3d,
    cross_channel_normalization,
    elu,
    hard_sigmoid,
    logsoftmax,
    relu,
    selu,
    separable_conv2d,
    sigmoid,
    sigmoid_binary_crossentropy,
    softmax,
    softplus,
    softsign,
)
from pytensor_ops.theano.pool import pool_2d, pool_3d

__all__ = [
    "binary_crossentropy",
    "categorical_crossentropy",
    "conv2d",
    "conv2d_transpose",
    "conv3d",
    "cross_channel_normalization",
    "elu",
    "hard_sigmoid",
    "install",
    "logsoftmax",
    "nnet",
    "pool",
    "pool_2d",
    "pool_3d",
    "relu",
    "selu",
    "separable_conv2d",
    "sigmoid",
    "sigmoid_binary_crossentropy",
    "softmax",
    "softplus",
    "softsign",
]


def install() -> None:
    """Make ``import theano`` work in this process, so that old code runs unchanged.

    That import then applies ``THEANO_FLAGS`` and ``~/.theanorc`` to `pytensor.config`. Nothing
    else of PyTensor changes. A second call does nothing.

    Raises
    ------
    RuntimeError
        If a real Theano is installed.

    Examples
    --------
    >>> import pytensor_ops.theano
    >>> pytensor_ops.theano.install()
    >>> import theano, theano.tensor as T
    >>> x = T.matrix("x")
    >>> theano.function([x], T.nnet.softmax(x))([[0, 0], [3, 3]]).tolist()
    [[0.5, 0.5], [0.5, 0.5]]
    """
    from pytensor_ops.theano import _importer  # Only now, to keep importing the package quick.

    _importer.install()
