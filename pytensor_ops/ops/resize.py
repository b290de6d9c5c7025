"""Resizing of the spatial axes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorLike, TensorVariable

from pytensor_ops.ops._arguments import LONGEST, Arguments, promote
from pytensor_ops.ops._base import with_props
from pytensor_ops.ops._spatial_map import Sizes, SpatialMapOp, new_sizes, spatial_data

__all__ = ["resize"]


@with_props
class Resample(SpatialMapOp):
    operation = "resample"

    method: str  # One of kMethodNames in common_src/ops/resample.h.
    align_corners: bool = False
    antialias: bool = False


def _scaled(args: Arguments, size: Any, scale: Any) -> Any:
    factor = args.real("scale", scale, above=0, most=LONGEST)
    if not isinstance(size, int):
        return pt.floor(size * np.float64(factor)).astype("int64")
    if size and not 1 <= size * factor <= LONGEST:
        raise args.error(ValueError, "scale", f"take a size of {size} to 1 to 2**50", factor)
    return math.floor(size * factor)


def resize(
    x: TensorLike,
    size: Sizes | None = None,
    *,
    scale: float | Sequence[float] | None = None,
    method: str = "linear",
    align_corners: bool = False,
    antialias: bool = False,
    channels_last: bool = False,
) -> TensorVariable:
    """Interpolate 1 to 3 spatial axes to new sizes.

    Parameters
    ----------
    x : tensor_like
        ``(batch, channels, *spatial)``.
    size : int, sequence of int or TensorVariable, optional
        The new sizes: one number, or one per axis. They may be symbolic, such as
        ``skip.shape[2:]``. They may be symbolic, as ``skip.shape[2:]`` is.
    scale : float or sequence of float, optional
        Give either this or `size`. An axis of ``n`` elements gets ``floor(n * scale)``. The result
        is the same as for that `size`: the scale plays no further part.
    method : {"linear", "nearest", "cubic"}
        "linear" and "cubic" match PyTorch's ``interpolate``. "cubic" uses Keys's kernel with
        ``a = -0.75``, or -0.5 with `antialias`. With "nearest", on an axis with ``n`` inputs and
        ``out`` outputs, output ``j`` is input ``(2 * j + 1) * n // (2 * out)``, computed in
        integers.
    align_corners : bool
        Line up the centres of the first and last elements, not their outer edges. Not for
        "nearest".
    antialias : bool
        Widen the filter where an axis shrinks, as Pillow does. Not for "nearest".
    channels_last : bool
        Whether `x` and the result are ``(batch, *spatial, channels)``.

    Returns
    -------
    TensorVariable

    Notes
    -----
    Where the filter reaches past an end, it uses the element at that end. With `antialias` those
    weights are dropped instead, and the rest are scaled to sum to 1. An infinity or NaN reaches
    only the outputs that give it a weight.

    With both `antialias` and `align_corners`, the step between outputs is the same as for aligned
    corners, but the first output lies half a step from the edge, as in PyTorch.

    Examples
    --------
    >>> import pytensor_ops as po
    >>> po.resize([[[0.0, 4.0]]], scale=2).eval().tolist()
    [[[0.0, 1.0, 3.0, 4.0]]]
    """
    args = Arguments("resize")
    op = Resample(
        function=args.function,
        channels_last=args.flag("channels_last", channels_last),
        method=args.choice("method", method, ("nearest", "linear", "cubic")),
        align_corners=args.flag("align_corners", align_corners),
        antialias=args.flag("antialias", antialias),
    )
    for name in ("align_corners", "antialias"):
        if method == "nearest" and getattr(op, name):
            raise args.error(ValueError, name, "be False with method='nearest'", True)
    if (size is None) == (scale is None):
        given = "neither" if size is None else "both"
        raise ValueError(f"resize: exactly one of size and scale must be given, got {given}")
    [x] = promote(spatial_data(args, x, op.channels_last))
    old = op.sizes_of(x)
    if scale is None:
        return op(x, op.shape_with(x, new_sizes(args, "size", size, old)))
    scales = args.per_axis("scale", scale, len(old))
    return op(x, op.shape_with(x, [_scaled(args, *pair) for pair in zip(old, scales, strict=True)]))
