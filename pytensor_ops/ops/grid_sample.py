"""Sampling an image at the points of a grid.

Sampling is linear in the image. Its derivative by a coordinate is the same sampling with that
axis's weights differentiated, which the prop `orders` says.
"""

import pytensor.tensor as pt
from pytensor.tensor import TensorLike, TensorVariable

from pytensor_ops.ops._arguments import Arguments, promote
from pytensor_ops.ops._base import NativeOp, SymbolicShape, Variables, with_props
from pytensor_ops.ops._declarations import Integers, PerSample, Uses
from pytensor_ops.ops._spatial_map import spatial_data

__all__ = ["grid_sample"]


@with_props
class GridSampleOp(NativeOp):
    """Input 1 is the grid."""

    batching = PerSample(0, 1, 2)

    # These two are among the names in common_src/ops/grid_sample.h.
    method: str
    padding_mode: str
    align_corners: bool
    channels_last: bool
    orders: tuple[int, ...]  # How often the weights are differentiated by each of the components.

    def can_fold(self, batched: list[int]) -> bool:
        # Folding many grids for the same images would copy the images for each.
        return 0 in batched


class GridSample(GridSampleOp):
    """x, grid -> y"""

    operation = "grid_sample"

    def output_shapes(self, shapes: list[SymbolicShape]) -> list[SymbolicShape]:
        x, (_, *points, _) = shapes
        return [(x[0], *points, x[-1]) if self.channels_last else (*x[:2], *points)]

    def gradients(self, inputs: Variables, upstream: TensorVariable) -> Variables:
        x, grid = inputs
        return [
            self.relative(GridSampleGradImage)(upstream, grid, x.shape),
            self.relative(GridSampleGradGrid)(x, grid, upstream),
        ]


class GridSampleGradImage(GridSampleOp):
    """dy, grid, the shape of x -> dx"""

    operation = "grid_sample_grad_image"

    def integer_inputs(self) -> Uses:
        return {2: Integers.SHAPE}

    def output_shapes(self, shapes: list[SymbolicShape]) -> list[SymbolicShape]:
        return [(shapes[0][0], *shapes[2][1:])]

    def can_fold(self, batched: list[int]) -> bool:
        return True

    def gradients(self, inputs: Variables, upstream: TensorVariable) -> Variables:
        dy, grid, _ = inputs
        return [
            self.relative(GridSample)(upstream, grid),
            self.relative(GridSampleGradGrid)(upstream, grid, dy),
        ]


class GridSampleGradGrid(GridSampleOp):
    """x, grid, dy -> dgrid"""

    operation = "grid_sample_grad_grid"

    def output_shapes(self, shapes: list[SymbolicShape]) -> list[SymbolicShape]:
        return [shapes[1]]

    def gradients(self, inputs: Variables, upstream: TensorVariable) -> Variables:
        # Each component of the output is dy times a sampling of one more order, over the channels.
        x, grid, dy = inputs
        terms = []
        for d in range(len(self.orders)):
            orders = tuple(order + (i == d) for i, order in enumerate(self.orders))
            sample = self.relative(GridSample, orders=orders)
            weight = pt.expand_dims(upstream[..., d], -1 if self.channels_last else 1)
            terms.append([*sample.gradients([x, grid], weight * dy), weight * sample(x, grid)])
        return [pt.add(*column) for column in zip(*terms, strict=True)]


def grid_sample(
    x: TensorLike,
    grid: TensorLike,
    *,
    method: str = "linear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
    channels_last: bool = False,
) -> TensorVariable:
    """Interpolate an image at the points of a grid, differentiably in both.

    The conventions are those of PyTorch's ``grid_sample``.

    Parameters
    ----------
    x : tensor_like
        ``(batch, channels, *spatial)``, with ``D`` = 1, 2 or 3 spatial axes. An empty spatial axis
        is a ValueError.
    grid : tensor_like
        ``(batch, *size, D)``, as from `affine_grid`. Coordinates run from -1 to 1 across the image,
        and the last spatial axis comes first: ``(x, y)`` in 2-D.
    method : {"linear", "nearest", "cubic"}
        Halfway between two pixels, "nearest" takes the one with the even index. "cubic" uses Keys's
        kernel with ``a = -0.75``.
    padding_mode : {"zeros", "border", "replicate", "reflection"}
        What lies outside the image. "replicate" is another name for "border".
    align_corners : bool
        Whether -1 and 1 are the centres of the outer pixels, and not their outer edges.
    channels_last : bool
        Whether `x` and the result have their channels last. `grid` stays as it is.

    Returns
    -------
    TensorVariable
        ``(batch, channels, *size)``.

    Notes
    -----
    A coordinate may lie any distance outside the image. An infinite one gives 0 with "zeros", the
    edge's value with "border", and NaN with "reflection". A NaN coordinate always gives NaN. In
    those last two cases the point adds nothing to the gradient of `x`.

    Linear sampling has a kink at each pixel's centre. There, as in PyTorch, the derivative with
    respect to `grid` is the slope towards the next pixel, or 0 on the edge with "border". With
    "nearest" that derivative is always 0.

    The gradient of `x` is bit for bit the same on every run, on the GPU too.

    One image may have up to 2**30 pixels, and one grid as many points. More is a ValueError.

    Examples
    --------
    >>> import pytensor_ops as po
    >>> image = [[[[0.0, 10.0], [20.0, 30.0]]]]
    >>> po.grid_sample(image, [[[[0.0, -1.0], [1.0, 0.5]]]], align_corners=True).eval().tolist()
    [[[[5.0, 25.0]]]]
    """
    args = Arguments("grid_sample")
    channels_last = args.flag("channels_last", channels_last)
    data = spatial_data(args, x, channels_last)
    points = args.tensor("grid", grid, [data.ndim], "(batch, *size, spatial axes)")
    paddings = "zeros", "border", "replicate", "reflection"
    padding_mode = args.choice("padding_mode", padding_mode, paddings)
    op = GridSample(
        function=args.function,
        method=args.choice("method", method, ("nearest", "linear", "cubic")),
        padding_mode="border" if padding_mode == "replicate" else padding_mode,
        align_corners=args.flag("align_corners", align_corners),
        channels_last=channels_last,
        orders=(0,) * (data.ndim - 2),
    )
    return op(*promote(data, points))
