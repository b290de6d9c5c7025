"""im2col and col2im, each the other's adjoint."""

import math
from typing import Any

import numpy as np
from pytensor.tensor import TensorLike, TensorVariable

from pytensor_ops._native.call import Result
from pytensor_ops.ops._arguments import Arguments, Ints, is_sequence, promote
from pytensor_ops.ops._base import SymbolicShape, Variables, with_props
from pytensor_ops.ops._declarations import (
    Integers,
    PerSample,
    Uses,
)
from pytensor_ops.ops._folding import folded
from pytensor_ops.ops._window import Padding, WindowOp, window_props

__all__ = ["col2im", "im2col"]


@with_props
class ColumnOp(WindowOp):
    batching = PerSample(0)

    kernel_size: tuple[int, ...]


class Im2Col(ColumnOp):
    """x -> cols"""

    operation = "im2col"

    def results(self, inputs: Variables) -> list[Result]:
        return [Result(inputs[0].dtype, 3)]

    def output_shapes(self, shapes: list[SymbolicShape]) -> list[SymbolicShape]:
        batch, channels, sizes = self.split_shape(shapes[0])
        outputs = [self.output_size(d, size, self.kernel_size[d]) for d, size in enumerate(sizes)]
        return [(batch, channels * math.prod(self.kernel_size), math.prod(outputs))]

    def gradients(self, inputs: Variables, upstream: TensorVariable) -> Variables:
        return [self.relative(Col2Im)(upstream, inputs[0].shape)]


class Col2Im(ColumnOp):
    """cols, the shape of x -> x. That shape's batch is ignored, and its channels may be -1."""

    operation = "col2im"

    def integer_inputs(self) -> Uses:
        return {1: Integers.SHAPE}

    def results(self, inputs: Variables) -> list[Result]:
        return [Result(inputs[0].dtype, self.rank + 2)]

    def output_shapes(self, shapes: list[SymbolicShape]) -> list[SymbolicShape]:
        return [(shapes[0][0], shapes[0][1] // math.prod(self.kernel_size), *shapes[1][2:])]

    def gradients(self, inputs: Variables, upstream: TensorVariable) -> Variables:
        return [self.relative(Im2Col)(upstream)]


def _props(
    args: Arguments, rank: int, kernel_size: Ints, stride: Ints, padding: Padding, dilation: Ints
) -> dict[str, Any]:
    kernel = args.integers("kernel_size", kernel_size, rank, least=1)
    return window_props(args, rank, stride, padding, dilation, False) | {"kernel_size": kernel}


def im2col(
    x: TensorLike, kernel_size: Ints, *, stride: Ints = 1, padding: Padding = 0, dilation: Ints = 1
) -> TensorVariable:
    """Copy each window of an image into a column, as ``torch.nn.functional.unfold`` does.

    Parameters
    ----------
    x : tensor_like
        ``(batch, channels, *spatial)``, with 1 to 3 spatial axes.
    kernel_size : int or sequence of int
        The window: one number, or one per spatial axis.
    stride, padding, dilation
        As in `conv2d`.

    Returns
    -------
    TensorVariable
        ``(batch, channels * prod(kernel_size), positions)``. The rows hold the first channel's
        window, then the second's, and so on. A window's elements, and the positions, are in
        row-major order.

    Examples
    --------
    >>> import pytensor_ops as po
    >>> po.im2col([[[1.0, 2.0, 3.0, 4.0]]], 2).eval().tolist()
    [[[1.0, 2.0, 3.0], [2.0, 3.0, 4.0]]]
    """
    args = Arguments("im2col")
    x = args.tensor("x", x, range(3, 6), "(batch, channels, *spatial)")
    return Im2Col(**_props(args, x.ndim - 2, kernel_size, stride, padding, dilation))(*promote(x))


def col2im(
    cols: TensorLike,
    output_size: Ints,
    kernel_size: Ints,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
) -> TensorVariable:
    """Add each column back into its window: the adjoint of `im2col`, and its gradient.

    Parameters
    ----------
    cols : tensor_like
        ``(batch, channels * prod(kernel_size), positions)``.
    output_size : int or sequence of int
        The image's 1 to 3 spatial sizes. The first argument that has an entry per axis sets the
        number of axes. If all are single numbers, the image is 2-D.
    kernel_size : int or sequence of int
        The window: one number, or one per spatial axis.
    stride, padding, dilation
        As in `conv2d`.

    Returns
    -------
    TensorVariable
        ``(batch, channels, *output_size)``. Where windows overlap, their values are summed.

    Examples
    --------
    >>> import pytensor_ops as po
    >>> po.col2im([[[1.0, 2.0, 3.0], [2.0, 3.0, 4.0]]], (4,), 2).eval().tolist()
    [[[1.0, 4.0, 6.0, 4.0]]]
    """
    args = Arguments("col2im")
    given: dict[str, Any] = dict(
        output_size=output_size,
        kernel_size=kernel_size,
        stride=stride,
        padding=padding,
        dilation=dilation,
    )
    given = {name: folded(value) for name, value in given.items()}
    name = next((name for name, value in given.items() if is_sequence(value)), None)
    rank = len(given[name]) if name else 2
    if name and not 1 <= rank <= 3:
        raise args.error(ValueError, name, "have 1 to 3 entries, one per spatial axis", given[name])
    shape = np.array([-1, -1, *args.integers("output_size", output_size, rank, least=1)], "int64")
    op = Col2Im(**_props(args, rank, kernel_size, stride, padding, dilation))
    layout = "(batch, channels * prod(kernel_size), positions)"
    return op(*promote(args.tensor("cols", cols, [3], layout)), shape)
