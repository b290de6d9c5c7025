"""Theano's convolution, pooling and `nnet` functions, with their old signatures and results.

Old code changes only its imports: see docs/theano.md.
"""

from pytensor_ops.theano import nnet, pool
from pytensor_ops.theano.nnet import (
    categorical_crossentropy,
    conv2d,
    conv2d_transpose,
    conv3d,
    cross_channel_normalization,
    logsoftmax,
    relu,
    separable_conv2d,
    softmax,
)
from pytensor_ops.theano.pool import pool_2d, pool_3d

__all__ = [
    "categorical_crossentropy",
    "conv2d",
    "conv2d_transpose",
    "conv3d",
    "cross_channel_normalization",
    "logsoftmax",
    "nnet",
    "pool",
    "pool_2d",
    "pool_3d",
    "relu",
    "separable_conv2d",
    "softmax",
]
