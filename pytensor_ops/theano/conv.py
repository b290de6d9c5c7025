"""In place of `theano.tensor.nnet.conv`, Theano's first convolution."""

from typing import Any

from pytensor.tensor import TensorLike, TensorVariable

from pytensor_ops.ops._arguments import Ints
from pytensor_ops.theano import _conv

__all__ = ["conv2d"]

_TUNING = {"unroll_batch", "unroll_kern", "unroll_patch", "openmp", "verbose", "version"}


def conv2d(
    input: TensorLike,
    filters: TensorLike,
    image_shape: _conv.Hint = None,
    filter_shape: _conv.Hint = None,
    border_mode: str = "valid",
    subsample: Ints = (1, 1),
    **tuning: Any,
) -> TensorVariable:
    """`nnet.conv2d` with flipped filters. Options such as `unroll_batch` have no effect."""
    if unknown := sorted(set(tuning) - _TUNING):
        raise TypeError(f"conv.conv2d: there is no argument {unknown[0]}. Try nnet.conv2d.")
    return _conv.conv2d(input, filters, image_shape, filter_shape, border_mode, subsample)
