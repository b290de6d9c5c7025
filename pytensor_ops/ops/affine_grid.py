"""The grid of an affine map, for `grid_sample`."""

from typing import Any

import pytensor.tensor as pt
from pytensor.tensor import TensorLike, TensorVariable

from pytensor_ops._native.call import Result
from pytensor_ops.ops._arguments import Arguments, is_sequence, promote
from pytensor_ops.ops._base import (
    NativeOp,
    SymbolicShape,
    Variables,
    wide_integers,
    with_props,
)
from pytensor_ops.ops._declarations import Integers, PerSample, Uses
from pytensor_ops.ops._spatial_map import Sizes, new_sizes

__all__ = ["affine_grid"]


@with_props
class AffineGridOp(NativeOp):
    batching = PerSample(0)

    rank: int
    align_corners: bool


class AffineGrid(AffineGridOp):
    """theta, the grid's shape -> grid"""

    operation = "affine_grid"

    def integer_inputs(self) -> Uses:
        return {1: Integers.SHAPE}

    def results(self, inputs: Variables) -> list[Result]:
        return [Result(inputs[0].dtype, self.rank + 2)]

    def output_shapes(self, shapes: list[SymbolicShape]) -> list[SymbolicShape]:
        return [(shapes[0][0], *shapes[1][1:-1], self.rank)]

    def gradients(self, inputs: Variables, upstream: TensorVariable) -> Variables:
        return [self.relative(AffineGridGrad)(upstream)]


class AffineGridGrad(AffineGridOp):
    """dgrid -> dtheta"""

    operation = "affine_grid_grad"

    def results(self, inputs: Variables) -> list[Result]:
        return [Result(inputs[0].dtype, 3)]

    def output_shapes(self, shapes: list[SymbolicShape]) -> list[SymbolicShape]:
        return [(shapes[0][0], self.rank, self.rank + 1)]

    def gradients(self, inputs: Variables, upstream: TensorVariable) -> Variables:
        return [self.relative(AffineGrid)(upstream, inputs[0].shape)]


def _rank(args: Arguments, theta: TensorVariable, size: Any) -> int:
    """The number of spatial axes, from whichever argument shows it."""
    _, rows, columns = theta.type.shape
    name, rank = "theta", rows or (columns and columns - 1)
    if rank is None and is_sequence(size):
        name, rank = "size", len(size)
    if rank is None and isinstance(size, TensorVariable) and size.ndim == 1:
        name, rank = "size", size.type.shape[0]
    if rank is None:
        rule = "have one entry per spatial axis when theta's shape does not show their number"
        raise args.error(ValueError, "size", rule, size)
    if not 1 <= rank <= 3:
        raise args.error(ValueError, name, "be for 1 to 3 spatial axes", rank)
    return rank


def affine_grid(theta: TensorLike, size: Sizes, *, align_corners: bool = False) -> TensorVariable:
    """Find where each pixel of an output lies in an image, under an affine map.

    The result is the `grid` of `grid_sample`, and the two make a spatial transformer.

    Parameters
    ----------
    theta : tensor_like
        ``(batch, D, D + 1)``, for ``D`` = 1, 2 or 3 spatial axes. In 2-D the output's point
        ``(x, y)`` goes to ``theta @ (x, y, 1)``. Coordinates run from -1 to 1, and the last spatial
        axis comes first.
    size : int or sequence of int
        The output's spatial sizes, such as ``(height, width)``. Unlike in PyTorch, leave out the
        batch and the channels. The sizes may be symbolic, such as ``x.shape[2:]``.
    align_corners : bool
        Whether -1 and 1 are the centres of the outer pixels, and not their outer edges. Pass the
        same value to `grid_sample`.

    Returns
    -------
    TensorVariable
        ``(batch, *size, D)``.

    Examples
    --------
    >>> import pytensor_ops as po
    >>> po.affine_grid([[[0.5, 0.25]]], 3, align_corners=True).eval().tolist()
    [[[-0.25], [0.25], [0.75]]]
    """
    args = Arguments("affine_grid")
    [matrices] = promote(args.tensor("theta", theta, [3], "(batch, D, D + 1)"))
    rank = _rank(args, matrices, size)
    op = AffineGrid(
        function=args.function, rank=rank, align_corners=args.flag("align_corners", align_corners)
    )
    with wide_integers():
        shape = pt.stack(
            [0, *new_sizes(args, "size", size, [0] * rank), 0]
        )  # Only the sizes are read.
    return op(matrices, shape)
