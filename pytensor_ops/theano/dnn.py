"""In place of Theano's cuDNN functions. They build our Ops, so they work in every mode.

`direction_hint`, `workmem`, `algo` and `precision` chose among cuDNN's kernels, and have no effect.
"""

from collections.abc import Sequence
from typing import Any

import pytensor.tensor as pt
from pytensor.tensor import TensorLike, TensorVariable

from pytensor_ops.ops._arguments import Arguments, Ints
from pytensor_ops.ops._window import Padding
from pytensor_ops.ops.pool import max_pool2d, max_pool3d
from pytensor_ops.theano import bn, nnet, pool
from pytensor_ops.theano._arguments import variables_in
from pytensor_ops.theano.configuration import uses_cuda

__all__ = [
    "dnn_available",
    "dnn_batch_normalization_test",
    "dnn_batch_normalization_train",
    "dnn_conv",
    "dnn_conv3d",
    "dnn_pool",
    "dnn_present",
    "gpu_contiguous",
]


def dnn_present(context_name: str | None = None) -> bool:
    """Whether the configured mode is "CUDA". Old code asks this to learn if it is on a GPU."""
    return uses_cuda()


dnn_available = dnn_present


def gpu_contiguous(x: TensorLike) -> TensorVariable:
    """`x` itself, since our Ops take any strides."""
    return pt.as_tensor(x)


def _flips(function: str, conv_mode: str) -> bool:
    return Arguments(function).choice("conv_mode", conv_mode, ("conv", "cross")) == "conv"


def dnn_conv(
    img: TensorLike,
    kerns: TensorLike,
    border_mode: Padding = "valid",
    subsample: Ints = (1, 1),
    dilation: Ints = (1, 1),
    conv_mode: str = "conv",
    direction_hint: Any = None,
    workmem: Any = None,
    algo: Any = None,
    precision: Any = None,
    num_groups: int = 1,
) -> TensorVariable:
    """`nnet.conv2d`, which flips the filters unless `conv_mode` is "cross".

    Examples
    --------
    >>> from pytensor_ops.theano.dnn import dnn_conv
    >>> dnn_conv([[[[1.0, 2.0, 4.0]]]], [[[[1.0, -1.0]]]], conv_mode="cross").eval().tolist()
    [[[[-1.0, -2.0]]]]
    """
    flip = _flips("dnn_conv", conv_mode)
    return nnet.conv2d(
        img, kerns, None, None, border_mode, subsample, flip, None, dilation, num_groups
    )


def sandbox_dnn_conv(
    img: TensorLike,
    kerns: TensorLike,
    border_mode: Padding = "valid",
    subsample: Ints = (1, 1),
    conv_mode: str = "conv",
    direction_hint: Any = None,
    workmem: Any = None,
    algo: Any = None,
    precision: Any = None,
) -> TensorVariable:
    """The `dnn_conv` of `theano.sandbox.cuda`, which had no `dilation` before `conv_mode`."""
    return dnn_conv(img, kerns, border_mode, subsample, conv_mode=conv_mode)


def dnn_conv3d(
    img: TensorLike,
    kerns: TensorLike,
    border_mode: Padding = "valid",
    subsample: Ints = (1, 1, 1),
    dilation: Ints = (1, 1, 1),
    conv_mode: str = "conv",
    direction_hint: Any = None,
    algo: Any = None,
    precision: Any = None,
    num_groups: int = 1,
) -> TensorVariable:
    """`nnet.conv3d`, which flips the filters unless `conv_mode` is "cross"."""
    flip = _flips("dnn_conv3d", conv_mode)
    return nnet.conv3d(img, kerns, None, None, border_mode, subsample, flip, dilation, num_groups)


def dnn_pool(
    img: TensorLike,
    ws: Sequence[int],
    stride: Ints | None = None,
    mode: str = "max",
    pad: Ints | None = None,
) -> TensorVariable:
    """Pool whole windows. Unlike in `pool_2d`, `stride` is 1 by default.

    One maximum of a tie takes the gradient. With a symbolic window each does, as in `pool_2d`.

    Examples
    --------
    >>> from pytensor_ops.theano.dnn import dnn_pool
    >>> dnn_pool([[[[1.0, 3.0, 2.0]]]], (1, 2)).eval().tolist()
    [[[[3.0, 3.0]]]]
    """
    x = Arguments("dnn_pool").tensor("img", img, [4, 5], "(batch, channels, *spatial)")
    stride, pad = 1 if stride is None else stride, 0 if pad is None else pad
    mode = {"average": "average_inc_pad", "max_deterministic": "max"}.get(mode, mode)
    if mode == "max" and not variables_in(ws, stride, pad):
        return (max_pool2d if x.ndim == 4 else max_pool3d)(x, ws, stride=stride, padding=pad)
    return (pool.pool_2d if x.ndim == 4 else pool.pool_3d)(x, ws, True, stride, pad, mode)


def dnn_batch_normalization_train(
    inputs: TensorLike,
    gamma: TensorLike,
    beta: TensorLike,
    mode: str = "per-activation",
    *args: Any,
    **kwargs: Any,
) -> tuple[TensorVariable, ...]:
    """`bn.batch_normalization_train`, with `mode` for `axes`."""
    return bn.batch_normalization_train(inputs, gamma, beta, mode, *args, **kwargs)


def dnn_batch_normalization_test(
    inputs: TensorLike,
    gamma: TensorLike,
    beta: TensorLike,
    mean: TensorLike,
    var: TensorLike,
    mode: str = "per-activation",
    epsilon: float = 1e-4,
) -> TensorVariable:
    """`bn.batch_normalization_test`, with `mode` for `axes`."""
    return bn.batch_normalization_test(inputs, gamma, beta, mean, var, mode, epsilon)
