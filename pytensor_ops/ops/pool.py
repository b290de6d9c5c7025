"""Max and average pooling."""

import math
from collections.abc import Callable
from typing import Any

import pytensor
from pytensor.graph.basic import Apply
from pytensor.tensor import TensorLike, TensorVariable

from pytensor_ops._native.call import Result
from pytensor_ops.ops._arguments import Arguments, Ints, promote
from pytensor_ops.ops._base import NativeOp, SymbolicShape, Variables, is_disconnected, with_props
from pytensor_ops.ops._declarations import (
    Integers,
    PerSample,
    Uses,
)
from pytensor_ops.ops._window import Padding, WindowOp, for_rank, window_data, window_props

__all__ = ["avg_pool1d", "avg_pool2d", "avg_pool3d", "max_pool1d", "max_pool2d", "max_pool3d"]


@with_props
class PoolOp(WindowOp):
    kernel_size: tuple[int, ...]
    ceil_mode: bool
    count_include_pad: bool = False
    summed: bool = False  # An average that divides by 1.

    def options(self) -> dict[str, Any]:
        count = "one" if self.summed else "padded" if self.count_include_pad else "real"
        return super().options() | {"count": count}

    def output_shapes(self, shapes: list[SymbolicShape]) -> list[SymbolicShape]:
        batch, channels, sizes = self.split_shape(shapes[0])
        pooled = [
            self.output_size(axis, size, self.kernel_size[axis], self.ceil_mode)
            for axis, size in enumerate(sizes)
        ]
        return [self.join_shape(batch, channels, pooled)]


@with_props
class MaxPool(PoolOp):
    """x -> y, and where the maxima are unless `positions` is None

    The gradient needs those. They are "indices" into the plane, or, in an eighth of the memory,
    the numbers of the "taps" that won.
    """

    operation = "max_pool"
    batching = PerSample(0)

    positions: str | None

    def integer_inputs(self) -> Uses:
        return {0: Integers.DATA}

    def results(self, inputs: Variables) -> list[Result]:
        dtypes = {None: [], "taps": ["uint8"], "indices": ["int64"]}[self.positions]
        return [Result(dtype, inputs[0].ndim) for dtype in [inputs[0].dtype, *dtypes]]

    def output_shapes(self, shapes: list[SymbolicShape]) -> list[SymbolicShape]:
        return super().output_shapes(shapes) * (2 if self.positions else 1)

    def differentiable(self, node: Apply) -> list[bool]:
        return [True]

    def for_outputs(self, used: list[int]) -> NativeOp | None:
        return self.relative(type(self), positions=None) if used == [0] else None

    def pullback(self, inputs: Variables, outputs: Variables, cotangents: Variables) -> Variables:
        [x], upstream = inputs, cotangents[0]
        if not x.dtype.startswith("float"):
            # PyTensor's rule for an integer-valued function.
            return [x.zeros_like(dtype=pytensor.config.floatX)]
        if is_disconnected(upstream):
            return [x.zeros_like()]
        _, positions = (
            outputs if self.positions else self.relative(type(self), positions="indices")(x)
        )
        return [self.relative(MaxPoolGrad)(upstream.astype(x.dtype), positions, x.shape)]


class MaxPoolByComparison(MaxPool):
    """As pytensor-ml's under Numba, where a NaN wins only from a window's first tap."""

    operation = "max_pool_by_comparison"
    has_cuda = False


class PoolGradOp(PoolOp):
    def integer_inputs(self) -> Uses:
        return {-1: Integers.SHAPE}

    def output_shapes(self, shapes: list[SymbolicShape]) -> list[SymbolicShape]:
        return [(shapes[0][0], *shapes[-1][1:])]


class MaxPoolGrad(PoolGradOp):
    """dy, the positions, the shape of x -> dx"""

    operation = "max_pool_grad"
    batching = PerSample(0, 1)

    def integer_inputs(self) -> Uses:
        return {1: Integers.DATA, 2: Integers.SHAPE}

    def differentiable(self, node: Apply) -> list[bool]:
        # Through the positions, so that the second derivative is zero rather than an error.
        return [True, True, False]

    def gradients(self, inputs: Variables, upstream: TensorVariable) -> Variables:
        dy, positions, _ = inputs
        return [self.relative(MaxPoolSelect)(upstream, positions), dy.zeros_like()]


class MaxPoolSelect(PoolOp):
    """An array like x, the positions -> its values there. The adjoint of MaxPoolGrad."""

    operation = "max_pool_select"
    batching = PerSample(0, 1)

    def integer_inputs(self) -> Uses:
        return {1: Integers.DATA}

    def gradients(self, inputs: Variables, upstream: TensorVariable) -> Variables:
        values, positions = inputs
        return [self.relative(MaxPoolGrad)(upstream, positions, values.shape)]


class TiedMaxPool(PoolOp):
    """x -> y, with Theano's gradient: every tied maximum takes all of it"""

    operation = "max_pool"
    batching = PerSample(0)

    def integer_inputs(self) -> Uses:
        return {0: Integers.DATA}

    def gradients(self, inputs: Variables, upstream: TensorVariable) -> Variables:
        return [self.relative(TiedMaxPoolGrad)(upstream, inputs[0], self(*inputs))]


class TiedMaxPoolGrad(PoolOp):
    """dy, x, y -> dx"""

    operation = "tied_max_pool_grad"
    batching = PerSample(0, 1, 2)

    def output_shapes(self, shapes: list[SymbolicShape]) -> list[SymbolicShape]:
        return [shapes[1]]

    def gradients(self, inputs: Variables, upstream: TensorVariable) -> Variables:
        _, x, y = inputs
        return [self.relative(TiedMaxPoolSelect)(upstream, x, y), x.zeros_like(), y.zeros_like()]


class TiedMaxPoolSelect(PoolOp):
    """An array like x, x, y -> its sum over each window's maxima. TiedMaxPoolGrad's adjoint."""

    operation = "tied_max_pool_select"
    batching = PerSample(0, 1, 2)

    def output_shapes(self, shapes: list[SymbolicShape]) -> list[SymbolicShape]:
        return [shapes[2]]

    def gradients(self, inputs: Variables, upstream: TensorVariable) -> Variables:
        _, x, y = inputs
        return [self.relative(TiedMaxPoolGrad)(upstream, x, y), x.zeros_like(), y.zeros_like()]


class AvgPool(PoolOp):
    """x -> y"""

    operation = "avg_pool"
    batching = PerSample(0)

    def gradients(self, inputs: Variables, upstream: TensorVariable) -> Variables:
        return [self.relative(AvgPoolGrad)(upstream, inputs[0].shape)]


class AvgPoolGrad(PoolGradOp):
    """dy, the shape of x -> dx"""

    operation = "avg_pool_grad"
    batching = PerSample(0)

    def gradients(self, inputs: Variables, upstream: TensorVariable) -> Variables:
        return [self.relative(AvgPool)(upstream)]


def least_positions(props: dict[str, Any]) -> str:
    """The smaller form of a maximum's positions that its window allows."""
    return "taps" if math.prod(props["kernel_size"]) <= 256 else "indices"


def _pool_props(
    args: Arguments,
    rank: int,
    kernel_size: Ints,
    stride: Ints | None,
    padding: Padding,
    dilation: Ints,
    ceil_mode: bool,
    channels_last: bool,
) -> dict[str, Any]:
    kernel = args.integers("kernel_size", kernel_size, rank, least=1)
    stride = kernel if stride is None else stride
    props = window_props(args, rank, stride, padding, dilation, channels_last)
    for axis, pair in enumerate(props["padding"]):
        span = props["dilation"][axis] * (kernel[axis] - 1) + 1
        if max(pair) >= span:
            rule = f"be below the window's span ({span} on spatial axis {axis})"
            raise args.error(ValueError, "padding", rule, padding)
    return props | {"kernel_size": kernel, "ceil_mode": args.flag("ceil_mode", ceil_mode)}


_WINDOW_PARAMETERS = """x : tensor_like
    ``(batch, channels, {spatial})``. A spatial size of 0, here or in the result, is a ValueError.
kernel_size : int or sequence of int
    The window's size: one number, or one per spatial axis.
stride : int or sequence of int, optional
    The step between windows. The default is `kernel_size`.
padding : int, sequence or {{"valid", "same", "full"}}
    Written as in `conv2d`. The padding on each side must be less than the window's span,
    ``dilation * (kernel_size - 1) + 1``, and every window must hold an element of `x`.
dilation : int or sequence of int
    The step between neighbouring elements of a window.
ceil_mode : bool
    Keep a last window that extends past the end, unless it starts in the padding.
channels_last : bool
    Whether `x` and the result are ``(batch, {spatial}, channels)``."""


def _max_pool(rank: int) -> Callable[..., Any]:
    @for_rank(rank, window_parameters=_WINDOW_PARAMETERS)
    def max_pool(
        x: TensorLike,
        kernel_size: Ints,
        *,
        stride: Ints | None = None,
        padding: Padding = 0,
        dilation: Ints = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
        channels_last: bool = False,
    ) -> TensorVariable | tuple[TensorVariable, TensorVariable]:
        """Take the maximum of each {rank}-D window.

        A window that holds a NaN gives NaN, and padding is never the maximum. If there are several
        equal maxima or several NaNs, the first in row-major order gets the index and the gradient.

        Parameters
        ----------
        {window_parameters}
        return_indices : bool
            Also return where each maximum is.

        Returns
        -------
        values : TensorVariable
            With the type of `x`, which may be an integer type or bool.
        indices : TensorVariable
            With `return_indices`: int64 offsets into the flattened spatial axes.

        Examples
        --------
        >>> import numpy as np, pytensor_ops as po
        >>> x = np.ones((8, 3, {each[10]}))
        >>> po.max_pool{rank}d(x, 2).eval().shape
        (8, 3, {each[5]})
        """
        args = Arguments(f"max_pool{rank}d")
        props = _pool_props(
            args, rank, kernel_size, stride, padding, dilation, ceil_mode, channels_last
        )
        wanted = args.flag("return_indices", return_indices)
        op = MaxPool(**props, positions="indices" if wanted else least_positions(props))
        data = window_data(args, x, rank, op.channels_last)
        values, positions = op(*promote(data)) if data.dtype.startswith("float") else op(data)
        return (values, positions) if wanted else values

    return max_pool


def _avg_pool(rank: int) -> Callable[..., TensorVariable]:
    @for_rank(rank, window_parameters=_WINDOW_PARAMETERS)
    def avg_pool(
        x: TensorLike,
        kernel_size: Ints,
        *,
        stride: Ints | None = None,
        padding: Padding = 0,
        dilation: Ints = 1,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        channels_last: bool = False,
    ) -> TensorVariable:
        """Take the mean of each {rank}-D window.

        Parameters
        ----------
        {window_parameters}
        count_include_pad : bool
            Whether padded elements count in the divisor. The part of a window that `ceil_mode` lets
            extend past the padding never counts.

        Returns
        -------
        TensorVariable

        Examples
        --------
        >>> import numpy as np, pytensor_ops as po
        >>> x = np.ones((1, 1, {each[4]}))
        >>> po.avg_pool{rank}d(x, 3, padding=1, count_include_pad=False).eval().min().item()
        1.0
        """
        args = Arguments(f"avg_pool{rank}d")
        op = AvgPool(
            **_pool_props(
                args, rank, kernel_size, stride, padding, dilation, ceil_mode, channels_last
            ),
            count_include_pad=args.flag("count_include_pad", count_include_pad),
        )
        return op(*promote(window_data(args, x, rank, op.channels_last)))

    return avg_pool


max_pool1d, max_pool2d, max_pool3d = _max_pool(1), _max_pool(2), _max_pool(3)
avg_pool1d, avg_pool2d, avg_pool3d = _avg_pool(1), _avg_pool(2), _avg_pool(3)
