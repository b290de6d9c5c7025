"""Convolution and transposed convolution.

`sum(conv(x, w) * dy)` is linear in each of x, w and dy. Conv, ConvGradInput and ConvGradWeight
are its three derivatives, so the gradients of each are the other two.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply
from pytensor.tensor import TensorLike, TensorVariable

from pytensor_ops._native import call
from pytensor_ops._native.call import Result
from pytensor_ops.ops._arguments import Arguments, Ints, is_sequence, promote
from pytensor_ops.ops._base import (
    NativeOp,
    SymbolicShape,
    Variables,
    sizes_of,
    wide_integers,
    with_props,
)
from pytensor_ops.ops._declarations import (
    Batching,
    Convolution,
    Integers,
    PerSample,
    Uses,
)
from pytensor_ops.ops._folding import folded
from pytensor_ops.ops._window import (
    NAMED_PADDINGS,
    Padding,
    WindowOp,
    for_rank,
    window_data,
    window_props,
)
from pytensor_ops.ops.activations import ReluGrad
from pytensor_ops.ops.pad import MODES, Pad

__all__ = [
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_algorithm",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
]

_ALGORITHMS = ("auto", "direct")


@with_props
class ConvOp(WindowOp):
    roles: ClassVar[Any]  # As in Convolution.

    groups: int
    flip: bool
    algorithm: str  # One of kMethodNames in common_src/ops/conv.h. Tests force the later ones.
    activation: str | None = None  # Only a rewrite sets this, on Conv.

    def as_convolution(self, node: Apply) -> Convolution:
        return Convolution(
            roles=self.roles,
            epilogue=self._epilogue(node),
            stride=self.stride,
            dilation=self.dilation,
            groups=self.groups,
            flip=self.flip,
            channels_last=self.channels_last,
            may_transform=self.algorithm == "auto",
            padding=self.padding_at,
            specimen=self.specimen,
        )

    def _epilogue(self, node: Apply) -> "ConvOp | None":
        has_bias = len(node.inputs) > 2 and self.shape_index(node.inputs) is None
        return self.changed(operation="conv_epilogue") if has_bias or self.activation else None

    def specimen(self) -> "ConvOp":
        ones = (1,) * self.rank
        window = {"stride": ones, "dilation": ones, "padding": ((1, 1),) * self.rank}
        return self.relative(
            type(self),
            function="conv",
            padding_mode="explicit",
            groups=min(self.groups, 2),
            activation=None,
            **window,
        )

    def split_weight_shape(self, shape: SymbolicShape) -> tuple[Any, Any, SymbolicShape]:
        """The output channels, the input channels per group, and the kernel."""
        if self.channels_last:
            return shape[-1], shape[-2], shape[:-2]
        return shape[0], shape[1], shape[2:]

    def bias_gradient(self, inputs: Variables, upstream: TensorVariable) -> Variables:
        return [self.relative(ChannelSum)(upstream)] if len(inputs) > 2 else []


class Conv(ConvOp):
    """x, w, and optionally a bias -> y"""

    operation = "conv"
    batching = PerSample(0)
    roles = "xwy"

    def output_shapes(self, shapes: list[SymbolicShape]) -> list[SymbolicShape]:
        batch, _, sizes = self.split_shape(shapes[0])
        channels, _, kernel = self.split_weight_shape(shapes[1])
        sizes = [self.output_size(d, sizes[d], kernel[d]) for d in range(self.rank)]
        return [self.join_shape(batch, channels, sizes)]

    def gradients(self, inputs: Variables, upstream: TensorVariable) -> Variables:
        x, w = inputs[:2]
        if self.activation:
            through = ReluGrad(function=self.activation, capped=self.activation == "relu6")
            plain = self.relative(Conv, activation=None)
            return plain.gradients(inputs, through(self(*inputs), upstream))
        return [
            self.relative(ConvGradInput)(upstream, w, x.shape),
            self.relative(ConvGradWeight)(x, upstream, w.shape),
            *self.bias_gradient(inputs, upstream),
        ]


class ConvGradInput(ConvOp):
    """dy, w, the shape of x -> dx"""

    operation = "conv_grad_input"
    batching = PerSample(0)
    roles = "ywx"

    def integer_inputs(self) -> Uses:
        return {2: Integers.SHAPE}

    def output_shapes(self, shapes: list[SymbolicShape]) -> list[SymbolicShape]:
        return [(shapes[0][0], *shapes[2][1:])]

    def gradients(self, inputs: Variables, upstream: TensorVariable) -> Variables:
        dy, w = inputs[:2]
        return [
            self.relative(Conv)(upstream, w),
            self.relative(ConvGradWeight)(upstream, dy, w.shape),
        ]


class ConvTranspose(ConvGradInput):
    """ConvGradInput with an optional bias in place of the shape, which the options give."""

    operation = "conv_transpose"

    def integer_inputs(self) -> Uses:
        return {}

    def output_shapes(self, shapes: list[SymbolicShape]) -> list[SymbolicShape]:
        batch, _, sizes = self.split_shape(shapes[0])
        _, channels, kernel = self.split_weight_shape(shapes[1])
        sizes = [self.input_size(d, sizes[d], kernel[d]) for d in range(self.rank)]
        return [self.join_shape(batch, channels * self.groups, sizes)]

    def gradients(self, inputs: Variables, upstream: TensorVariable) -> Variables:
        return [*super().gradients(inputs, upstream), *self.bias_gradient(inputs, upstream)]


class ConvGradWeight(ConvOp):
    """x, dy, the shape of w -> dw"""

    operation = "conv_grad_weight"
    batching = Batching.LOOP
    roles = "xyw"

    def integer_inputs(self) -> Uses:
        return {2: Integers.SHAPE}

    def output_shapes(self, shapes: list[SymbolicShape]) -> list[SymbolicShape]:
        return [shapes[2]]

    def gradients(self, inputs: Variables, upstream: TensorVariable) -> Variables:
        x, dy, _ = inputs
        return [
            self.relative(ConvGradInput)(dy, upstream, x.shape),
            self.relative(Conv)(x, upstream),
        ]


@with_props
class ChannelSum(NativeOp):
    """dy -> its sum over all but the channel axis, which is a bias's gradient"""

    operation = "channel_sum"
    batching = Batching.LOOP

    channels_last: bool

    def results(self, inputs: Variables) -> list[Result]:
        return [Result(inputs[0].dtype, 1)]

    def output_shapes(self, shapes: list[SymbolicShape]) -> list[SymbolicShape]:
        return [(shapes[0][-1 if self.channels_last else 1],)]

    def gradients(self, inputs: Variables, upstream: TensorVariable) -> Variables:
        [dy] = inputs
        trailing = 0 if self.channels_last else dy.ndim - 2
        return [pt.broadcast_to(upstream.dimshuffle(0, *"x" * trailing), dy.shape)]


def checked_algorithm(args: Arguments, algorithm: str) -> str:
    return args.choice("algorithm", algorithm, _ALGORITHMS)


def _conv_props(args: Arguments, groups: int, flip: bool, algorithm: str) -> dict[str, Any]:
    return {
        "groups": args.integer("groups", groups, least=1),
        "flip": args.flag("flip", flip),
        "algorithm": checked_algorithm(args, algorithm),
    }


def _operands(args: Arguments, op: ConvOp, x: Any, w: Any, bias: Any) -> list[TensorVariable]:
    whole, grouped = ("in", "out") if isinstance(op, ConvTranspose) else ("out", "in")
    axes = [whole, f"{grouped} / groups", "*kernel"]
    layout = f"({', '.join(axes[::-1] if op.channels_last else axes)})"
    operands = [
        window_data(args, x, op.rank, op.channels_last),
        args.tensor("w", w, [op.rank + 2], layout),
    ]
    if bias is not None:
        operands.append(args.tensor("bias", bias, [1], "(out,)"))
    return promote(*operands)


def _causal(op: Conv, w: TensorVariable) -> Conv:
    """The kernels have no causal mode. So unless the amounts are known, `_padded` must apply it."""
    kernel = op.split_weight_shape(w.type.shape)[2]
    if not all(kernel):
        return op
    pairs = tuple(op.span_and_padding(d, taps)[1:] for d, taps in enumerate(kernel))
    return op.changed(padding_mode="explicit", padding=pairs)


@wide_integers()
def _padded(op: Conv, mode: str, x: TensorVariable, w: TensorVariable) -> TensorVariable:
    """x with the padding that `op` would give it, as an array of its own."""
    sizes, kernel = op.split_shape(sizes_of(x))[2], op.split_weight_shape(sizes_of(w))[2]
    amounts = []
    for d, size in enumerate(sizes):
        span, before, after = op.span_and_padding(d, kernel[d])
        amount = before + after
        if op.padding_mode == "same":
            step = op.stride[d]
            amount = span - 1 if step == 1 else (size - 1) // step * step + span - size
        amounts.append(max(amount, 0) if isinstance(amount, int) else pt.maximum(amount, 0))
    named = {"same": "half", "full": "half", "causal": "all"}.get(op.padding_mode)
    first = named or tuple(before for before, _ in op.padding)
    return op.relative(Pad, mode=mode, before=first).by(x, amounts)


_SHARED_PARAMETERS = """dilation : int or sequence of int
    The step between neighbouring elements of a filter: one number, or one per spatial axis.
groups : int
    Splits the channels into this many independent convolutions.
channels_last : bool
    Whether `x` and the result are ``(batch, {spatial}, channels)``.
algorithm : {{"auto", "direct"}}
    "auto" chooses the method that it estimates to be fastest, which may be a transform (Winograd's
    algorithm or an FFT). "direct" only multiplies and adds, so a NaN reaches only the outputs whose
    window holds it, and non-negative operands give non-negative outputs. Choose "direct" where the
    sign matters, as for a Poisson rate, or where `x` holds a fill value such as 1e6."""


def _conv(rank: int) -> Callable[..., TensorVariable]:
    @for_rank(rank, shared_parameters=_SHARED_PARAMETERS)
    def conv(
        x: TensorLike,
        w: TensorLike,
        bias: TensorLike | None = None,
        *,
        stride: Ints = 1,
        padding: Padding = 0,
        padding_mode: str = "zeros",
        dilation: Ints = 1,
        groups: int = 1,
        flip: bool = False,
        channels_last: bool = False,
        algorithm: str = "auto",
    ) -> TensorVariable:
        """Slide a bank of {rank}-D filters over a batch.

        Parameters
        ----------
        x : tensor_like
            ``(batch, in, {spatial})``.
        w : tensor_like
            ``(out, in / groups, *kernel)``, or ``(*kernel, in / groups, out)`` with
            `channels_last`.
        bias : tensor_like, optional
            ``(out,)``.
        stride : int or sequence of int
            The step between windows: one number, or one per spatial axis.
        padding : int, sequence or {{"valid", "same", "full", "causal"}}
            How many elements to add around `x`. With the filter's span
            ``K = dilation * (kernel - 1) + 1``:

            - ``1`` pads both sides of every axis, and ``(1, 2)`` gives an amount for each axis.
            - ``((1, 2), (0, 0))`` gives ``(before, after)`` for each axis. In 1-D, write
              ``((1, 2),)``.
            - "valid" adds nothing, and "full" adds ``K - 1`` on both sides.
            - "same" gives ``ceil(size / stride)`` outputs. If the total padding is odd, the extra
              element goes at the end, as in TensorFlow.
            - "causal" adds ``K - 1`` before, so that no output sees a later input.
        padding_mode : {{"zeros", "reflect", "replicate", "circular"}}
            What the added elements are, as in `pad`. Any mode but "zeros" makes a padded copy of
            `x`. So does "causal" padding if the kernel's size is not static.
        flip : bool
            Reverse the filters, for a true convolution. The default is cross-correlation. With a
            filter of even length ``k``, our "same" is then shifted by one sample from NumPy's and
            SciPy's. To match theirs, pad each axis by ``(k // 2, (k - 1) // 2)``.
        {shared_parameters}

        Returns
        -------
        TensorVariable
            ``(batch, out, *spatial)``.

        Notes
        -----
        **Accuracy of "auto".** A transform mixes all the values in a tile of the input. So it may
        give tiny negative results, and may spread a NaN within its sample. Its error depends on the
        largest values in the tile, even those that a zero weight or a zero upstream gradient would
        otherwise hide. The error's L2 norm is at most 2e-5 (float32) or 1e-12 (float64) times the
        norm that the result would have if all values were that large. On evenly scaled data this is
        the usual relative error, and single elements can be a few times worse.

        Where a transform would overflow or underflow, "auto" acts as "direct". The choice of
        method, and so the rounding, also depends on the batch size. `conv_algorithm` reports it.

        **Edge cases.** A spatial axis of size 0, in `x`, `w` or the result, is a ValueError. With
        no input channels, the result is the bias. The product of a non-finite weight with padding
        is unspecified.

        Examples
        --------
        >>> import numpy as np, pytensor_ops as po
        >>> x, w = np.ones((8, 3, {each[10]})), np.ones((16, 3, {each[3]}))
        >>> po.conv{rank}d(x, w, stride=2, padding="same").type.shape
        (8, 16, {each[5]})
        """
        args = Arguments(f"conv{rank}d")
        mode = args.choice("padding_mode", padding_mode, MODES)
        names = (*NAMED_PADDINGS, "causal")
        props = window_props(args, rank, stride, padding, dilation, channels_last, names)
        op = Conv(**props, **_conv_props(args, groups, flip, algorithm))
        x, w, *rest = _operands(args, op, x, w, bias)
        if op.padding_mode == "causal":
            op = _causal(op, w)
        unpadded = op.changed(padding_mode="explicit", padding=((0, 0),) * rank)
        if (mode == "zeros" and op.padding_mode != "causal") or op == unpadded:
            return op(x, w, *rest)
        return unpadded(_padded(op, mode, x, w), w, *rest)

    return conv


def _with_output_padding(args: Arguments, props: dict[str, Any], given: Ints) -> dict[str, Any]:
    extra = args.integers("output_padding", given, len(props["stride"]), least=0)
    if any(extra) and props["padding_mode"] == "same":
        raise args.error(ValueError, "output_padding", "be 0 with padding='same'", given)
    if any(
        e >= max(s, d) for e, s, d in zip(extra, props["stride"], props["dilation"], strict=True)
    ):
        raise args.error(ValueError, "output_padding", "be below the stride or the dilation", given)
    pairs = zip(props["padding"], extra, strict=True)
    return props | {"padding": tuple((before, after - e) for (before, after), e in pairs)}


def _conv_transpose(rank: int) -> Callable[..., TensorVariable]:
    @for_rank(rank, shared_parameters=_SHARED_PARAMETERS)
    def conv_transpose(
        x: TensorLike,
        w: TensorLike,
        bias: TensorLike | None = None,
        *,
        stride: Ints = 1,
        padding: Padding = 0,
        output_padding: Ints = 0,
        dilation: Ints = 1,
        groups: int = 1,
        channels_last: bool = False,
        algorithm: str = "auto",
    ) -> TensorVariable:
        """Upsample by a transposed convolution: the input gradient of `conv{rank}d` with this `w`.

        Parameters
        ----------
        x : tensor_like
            ``(batch, in, {spatial})``.
        w : tensor_like
            ``(in, out / groups, *kernel)``, or ``(*kernel, out / groups, in)`` with
            `channels_last`.
        bias : tensor_like, optional
            ``(out,)``.
        stride : int or sequence of int
            The factor of upsampling: one number, or one per spatial axis.
        padding : int, sequence or {{"valid", "same", "full"}}
            The padding of the forward convolution, written as in `conv{rank}d`. That much is cut
            from the result. "same" gives ``size * stride`` outputs.
        output_padding : int or sequence of int
            Extra outputs at the end of each axis. It must be less than the stride or the dilation,
            and 0 with "same".
        {shared_parameters}

        Returns
        -------
        TensorVariable
            ``(batch, out, *spatial)``.

        Notes
        -----
        The notes of `conv{rank}d` on accuracy and edge cases apply here too.

        Examples
        --------
        >>> import numpy as np, pytensor_ops as po
        >>> x, w = np.ones((8, 16, {each[5]})), np.ones((16, 3, {each[3]}))
        >>> po.conv_transpose{rank}d(x, w, stride=2, padding="same").type.shape
        (8, 3, {each[10]})
        """
        args = Arguments(f"conv_transpose{rank}d")
        props = window_props(args, rank, stride, padding, dilation, channels_last)
        props = _with_output_padding(args, props, output_padding)
        op = ConvTranspose(**props, **_conv_props(args, groups, False, algorithm))
        return op(*_operands(args, op, x, w, bias))

    return conv_transpose


def conv_algorithm(
    x_shape: Sequence[int], w_shape: Sequence[int], dtype: Any, **options: Any
) -> dict[str, str]:
    """Name the algorithms that a convolution of these shapes runs on this machine's CPU.

    They are chosen by estimating their cost from the shapes, the instruction set and the cache's
    size, and never by timing. ``docs/cpu-kernels.md`` describes each.

    Parameters
    ----------
    x_shape, w_shape : sequence of int
        The shapes of `x` and `w` in `conv1d`, `conv2d` or `conv3d`.
    dtype : data-type
        float32 or float64.
    **options
        That function's keywords, such as `stride`, `padding` and `groups`.

    Returns
    -------
    dict
        A name for each of ``"forward"``, ``"grad_input"`` and ``"grad_weight"``. "direct",
        "pointwise", "planar" and "depthwise" only multiply and add; "winograd" and "fft" are
        transforms. The prefix "polyphase+" means that a strided convolution is first rearranged
        into one with a stride of 1 and more channels.

    Examples
    --------
    >>> import pytensor_ops as po
    >>> po.conv_algorithm((16, 64, 56, 56), (64, 64, 3, 3), "float32", padding=1)["forward"]
    'winograd'
    """
    args = Arguments("conv_algorithm")
    x_shape, w_shape = folded(x_shape), folded(w_shape)
    if not is_sequence(x_shape) or not 3 <= len(x_shape) <= 5:
        raise args.error(TypeError, "x_shape", "be 3 to 5 sizes", x_shape)
    if not is_sequence(w_shape) or len(w_shape) != len(x_shape):
        raise args.error(TypeError, "w_shape", f"be {len(x_shape)} sizes, like x_shape", w_shape)
    if dtype not in ("float32", "float64", np.float32, np.float64):
        raise args.error(TypeError, "dtype", "be float32 or float64", dtype)
    x, w = (
        pt.tensor(dtype=np.dtype(dtype).name, shape=args.integers(name, shape, len(shape), least=0))
        for name, shape in [("x_shape", x_shape), ("w_shape", w_shape)]
    )
    return chosen_algorithms((conv1d, conv2d, conv3d)[x.ndim - 3](x, w, **options).owner)


def chosen_algorithms(node: Apply) -> dict[str, str]:
    """For a node of Conv whose shapes are static."""
    # These take no memory.
    arrays = [np.broadcast_to(np.zeros((), v.dtype), v.type.shape) for v in node.inputs[:2]]
    spec = node.op.spec(node.inputs)._replace(operation="conv_methods")
    [texts] = call.run(spec, arrays, [Result("uint8", 3)])
    rows = texts.view(f"S{texts.shape[-1]}")[..., 0].astype(str)
    names = ["+".join(dict.fromkeys(row)) for row in rows.tolist()]
    # Users know the general one of the direct methods by that name.
    names = [name.replace("implicit_gemm", "direct") for name in names]
    return dict(zip(["forward", "grad_input", "grad_weight"], names, strict=True))


conv1d, conv2d, conv3d = _conv(1), _conv(2), _conv(3)
conv_transpose1d = _conv_transpose(1)
conv_transpose2d = _conv_transpose(2)
conv_transpose3d = _conv_transpose(3)
