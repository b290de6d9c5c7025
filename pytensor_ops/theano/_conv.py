"""Theano's convolutions. `nnet` publishes them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.tensor import TensorLike, TensorVariable

from pytensor_ops.ops._arguments import Arguments, Ints, is_sequence, promote
from pytensor_ops.ops._base import sizes_of, wide_integers
from pytensor_ops.ops._folding import folded
from pytensor_ops.ops._window import Padding, window_props
from pytensor_ops.ops.conv import Conv, ConvGradInput, checked_algorithm

Hint = Sequence[Any] | None
_IMAGES, _FILTERS = "(batch, channels, *spatial)", "(out, in / num_groups, *kernel)"


def conv_props(
    args: Arguments,
    rank: int,
    border_mode: Padding,
    stride: tuple[str, Ints],
    filter_flip: bool,
    filter_dilation: Ints,
    num_groups: int,
    algorithm: str,
) -> dict[str, Any]:
    """The props of a ConvOp. `stride` comes with its name."""
    mode, pairs = "explicit", [(0, 0)] * rank
    if isinstance(border_mode, str):
        if border_mode not in ("valid", "half", "full"):
            rule = "be 'valid', 'half', 'full' or sizes"
            raise args.error(ValueError, "border_mode", rule, border_mode)
        mode = mode if border_mode == "valid" else border_mode
    else:
        entries = args.per_axis("border_mode", border_mode, rank)
        pairs = [args.integers("border_mode", entry, 2, least=0) for entry in entries]  # type: ignore[misc]
    steps = args.integers(stride[0], stride[1], rank, least=1)
    dilation = args.integers("filter_dilation", filter_dilation, rank, least=1)
    return window_props(args, rank, steps, pairs, dilation, False) | {
        "padding_mode": mode,
        "groups": args.integer("num_groups", num_groups, least=1),
        "flip": args.flag("filter_flip", filter_flip),
        "algorithm": checked_algorithm(args, algorithm),
    }


def _tensor(args: Arguments, name: str, value: Any, rank: int, hint: Hint = None) -> TensorVariable:
    """Theano used a shape only to choose an algorithm, and took arrays that differed from it."""
    layout = {"input": _IMAGES}.get(name, _FILTERS)
    layout = "(out, rows, columns, in / num_groups, *kernel)" if rank == 6 else layout
    if is_sequence(hint) and len(hint or ()) != rank:
        raise args.error(ValueError, f"the shape given for {name}", f"have {rank} entries", hint)
    return args.tensor(name, value, [rank], layout)


@wide_integers()
def _unshared(props: dict[str, Any], x: TensorVariable, w: TensorVariable) -> TensorVariable:
    batch, channels, *sizes = sizes_of(x)
    out, rows, columns, each, height, width = sizes_of(w)
    groups, taps = props["groups"], height * width
    # One filter for each tap copies out the windows. Unlike im2col, that needs no constant size.
    pick = pt.eye(taps, dtype=x.dtype).reshape((taps, 1, height, width))
    copy = replace(Conv(**props), groups=1, algorithm="direct")
    windows = copy(x.reshape((batch * channels, 1, *sizes)), pick)
    windows = windows.reshape((batch, groups, channels // groups * taps, *sizes_of(windows)[2:]))
    w = w.reshape((groups, out // groups, rows, columns, each * taps))
    y = windows.transpose(1, 3, 4, 0, 2) @ w.transpose(0, 2, 3, 4, 1)
    return y.transpose(3, 0, 4, 1, 2).reshape((batch, out, rows, columns))


def conv2d(
    input: TensorLike,
    filters: TensorLike,
    input_shape: Hint = None,
    filter_shape: Hint = None,
    border_mode: Padding = "valid",
    subsample: Ints = (1, 1),
    filter_flip: bool = True,
    image_shape: Hint = None,
    filter_dilation: Ints = (1, 1),
    num_groups: int = 1,
    unshared: bool = False,
    *,
    algorithm: str = "direct",
) -> TensorVariable:
    """Convolve a batch of images with a bank of filters, as Theano did.

    Parameters
    ----------
    input : tensor_like
        ``(batch, in, rows, columns)``.
    filters : tensor_like
        ``(out, in / num_groups, height, width)``, or if `unshared`
        ``(out, out_rows, out_columns, in / num_groups, height, width)``.
    input_shape, filter_shape, image_shape : tuple, optional
        Hints, which are not needed. `image_shape` is an older name for `input_shape`.
    border_mode : {"valid", "half", "full"}, int or sequence
        With a filter's span ``K``, the names pad 0, ``K // 2`` and ``K - 1`` zeros on each side.
        Otherwise one number, one per axis, or ``(before, after)`` per axis.
    subsample : sequence of int
        Step between outputs.
    filter_flip : bool
        Reverse the filters, for a true convolution.
    filter_dilation : sequence of int
        Step between a filter's taps.
    num_groups : int
        Splits the channels into this many independent convolutions.
    unshared : bool
        Whether each output position has filters of its own.
    algorithm : {"direct", "auto"}
        "direct" sums plain products, as Theano did. "auto" is often faster, but may give tiny
        negatives and spread a NaN: see `pytensor_ops.conv2d`.

    Returns
    -------
    TensorVariable
        ``(batch, out, out_rows, out_columns)``.

    Examples
    --------
    >>> from pytensor_ops.theano import conv2d
    >>> conv2d([[[[1.0, 2.0, 4.0]]]], [[[[1.0, -1.0]]]]).eval().tolist()
    [[[[1.0, 2.0]]]]
    """
    args = Arguments("conv2d")
    unshared = args.flag("unshared", unshared)
    hint = image_shape if input_shape is None else input_shape
    x, w = promote(
        _tensor(args, "input", input, 4, hint),
        _tensor(args, "filters", filters, 6 if unshared else 4, filter_shape),
    )
    stride = "subsample", subsample
    props = conv_props(
        args, 2, border_mode, stride, filter_flip, filter_dilation, num_groups, algorithm
    )
    if not unshared:
        return Conv(**props)(x, w)
    # The shared convolution checks what is known, and says how many positions there are.
    shared = pt.tensor(dtype=w.dtype, shape=[w.type.shape[d] for d in (0, 3, 4, 5)])
    positions = Conv(**props)(x, shared).type.shape[2:]
    if any(
        None not in (a, b) and a != b for a, b in zip(positions, w.type.shape[1:3], strict=True)
    ):
        rule = f"have the output's size {positions} on axes 1 and 2"
        raise args.error(ValueError, "unshared filters", rule, w.type.shape)
    return _unshared(props, x, w)


def conv3d(
    input: TensorLike,
    filters: TensorLike,
    input_shape: Hint = None,
    filter_shape: Hint = None,
    border_mode: Padding = "valid",
    subsample: Ints = (1, 1, 1),
    filter_flip: bool = True,
    filter_dilation: Ints = (1, 1, 1),
    num_groups: int = 1,
    *,
    algorithm: str = "direct",
) -> TensorVariable:
    """Convolve a batch of volumes with a bank of filters, as Theano did.

    Parameters
    ----------
    input : tensor_like
        ``(batch, in, depth, rows, columns)``.
    filters : tensor_like
        ``(out, in / num_groups, depth, height, width)``.
    input_shape, filter_shape, border_mode, subsample, filter_flip, filter_dilation, num_groups
        As for `conv2d`, with three spatial axes.
    algorithm : {"direct", "auto"}
        As for `conv2d`.

    Returns
    -------
    TensorVariable
        ``(batch, out, out_depth, out_rows, out_columns)``.

    Examples
    --------
    >>> import numpy as np
    >>> from pytensor_ops.theano import conv3d
    >>> conv3d(np.ones((1, 2, 4, 4, 4)), np.ones((5, 2, 3, 3, 2)), border_mode="half").type.shape
    (1, 5, 4, 4, 5)
    """
    args, stride = Arguments("conv3d"), ("subsample", subsample)
    x = _tensor(args, "input", input, 5, input_shape)
    w = _tensor(args, "filters", filters, 5, filter_shape)
    props = conv_props(
        args, 3, border_mode, stride, filter_flip, filter_dilation, num_groups, algorithm
    )
    return Conv(**props)(*promote(x, w))


@wide_integers()
def _transposed_shape(
    args: Arguments, op: ConvGradInput, dy: TensorVariable, w: TensorVariable, given: Sequence[Any]
) -> TensorVariable:
    sizes = [sizes_of(dy)[0], sizes_of(w)[1] * op.groups]
    for d, size in enumerate(map(folded, given)):
        if size is None:
            size = op.input_size(d, sizes_of(dy)[2 + d], sizes_of(w)[2 + d])
        if isinstance(size, Variable):
            sizes.append(args.index_tensor("an entry of output_shape", size, [0], "a scalar"))
        else:
            sizes.append(args.integer("output_shape", size, least=1))
    return pt.stack([pt.as_tensor_variable(size, dtype="int64") for size in sizes])


def conv2d_transpose(
    input: TensorLike,
    filters: TensorLike,
    output_shape: Sequence[Any] | TensorVariable,
    filter_shape: Hint = None,
    border_mode: Padding = "valid",
    input_dilation: Ints = (1, 1),
    filter_flip: bool = True,
    filter_dilation: Ints = (1, 1),
    num_groups: int = 1,
    *,
    algorithm: str = "direct",
) -> TensorVariable:
    """Apply the transpose of the `conv2d` that takes `output_shape` to the shape of `input`.

    Parameters
    ----------
    input : tensor_like
        ``(batch, in, rows, columns)``.
    filters : tensor_like
        ``(in, out / num_groups, height, width)``.
    output_shape : sequence or TensorVariable
        Four sizes, each of which may be symbolic or None. The first two follow from the
        operands, and None for one of the others is the least size that fits.
    input_dilation : sequence of int
        The factor of upsampling, which is that convolution's `subsample`.
    filter_shape, border_mode, filter_flip, filter_dilation, num_groups, algorithm
        As for `conv2d`.

    Returns
    -------
    TensorVariable
        ``(batch, out, *output_shape[2:])``.

    Examples
    --------
    >>> from pytensor_ops.theano import conv2d_transpose
    >>> x, w = [[[[1.0, 2.0]]]], [[[[1.0, 1.0]]]]
    >>> conv2d_transpose(x, w, (None, None, 1, 5), input_dilation=(1, 2)).eval().tolist()
    [[[[1.0, 1.0, 2.0, 2.0, 0.0]]]]
    """
    args, stride = Arguments("conv2d_transpose"), ("input_dilation", input_dilation)
    dy, w = promote(
        _tensor(args, "input", input, 4), _tensor(args, "filters", filters, 4, filter_shape)
    )
    op = ConvGradInput(
        **conv_props(
            args, 2, border_mode, stride, filter_flip, filter_dilation, num_groups, algorithm
        )
    )
    if isinstance(output_shape, Variable):
        vector = args.index_tensor("output_shape", output_shape, [1], "four sizes")
        output_shape = [vector[d] for d in range(vector.type.shape[0] or 4)]
    if not is_sequence(output_shape) or len(output_shape) != 4:
        raise args.error(ValueError, "output_shape", "have 4 entries", output_shape)
    return op(dy, w, _transposed_shape(args, op, dy, w, output_shape[2:]))


def separable_conv2d(
    input: TensorLike,
    depthwise_filters: TensorLike,
    pointwise_filters: TensorLike,
    num_channels: int,
    input_shape: Hint = None,
    depthwise_filter_shape: Hint = None,
    pointwise_filter_shape: Hint = None,
    border_mode: Padding = "valid",
    subsample: Ints = (1, 1),
    filter_flip: bool = True,
    filter_dilation: Ints = (1, 1),
    *,
    algorithm: str = "direct",
) -> TensorVariable:
    """Convolve each channel by itself, and then mix the channels.

    Parameters
    ----------
    input : tensor_like
        ``(batch, num_channels, rows, columns)``.
    depthwise_filters : tensor_like
        ``(middle, 1, height, width)``, where ``middle`` is a multiple of `num_channels`.
    pointwise_filters : tensor_like
        ``(out, middle, 1, 1)``.
    num_channels : int
        The channels of `input`.
    input_shape, depthwise_filter_shape, pointwise_filter_shape : tuple, optional
        Hints, which are not needed.
    border_mode, subsample, filter_flip, filter_dilation
        As for `conv2d`. They apply to the first step.
    algorithm : {"direct", "auto"}
        As for `conv2d`.

    Returns
    -------
    TensorVariable
        ``(batch, out, out_rows, out_columns)``.

    Examples
    --------
    >>> import numpy as np
    >>> from pytensor_ops.theano import separable_conv2d
    >>> x, each, mix = np.ones((1, 2, 3, 3)), np.ones((4, 1, 3, 3)), np.ones((1, 4, 1, 1))
    >>> separable_conv2d(x, each, mix, 2).eval().tolist()
    [[[[36.0]]]]
    """
    args, stride = Arguments("separable_conv2d"), ("subsample", subsample)
    x, depthwise, pointwise = promote(
        _tensor(args, "input", input, 4, input_shape),
        _tensor(args, "depthwise_filters", depthwise_filters, 4, depthwise_filter_shape),
        _tensor(args, "pointwise_filters", pointwise_filters, 4, pointwise_filter_shape),
    )
    groups = args.integer("num_channels", num_channels, least=1)
    first = Conv(
        **conv_props(args, 2, border_mode, stride, filter_flip, filter_dilation, groups, algorithm)
    )
    second = Conv(**conv_props(args, 2, "valid", ("subsample", 1), filter_flip, 1, 1, algorithm))
    return second(first(x, depthwise), pointwise)
