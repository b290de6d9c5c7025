"""The cropper, as one dense matrix per sample and axis."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pytensor_ops.backends.arrays._framework import Array, Framework, Shape, formula
from pytensor_ops.ops import crop

# Weights further out are too small for the float type, by its size in bytes.
_SIGMAS = {4: 6.5, 8: 9.5}


def _usable(fw: Framework, location: Array, scale: Array) -> Array:
    return fw.xp.isfinite(location) & fw.xp.isfinite(scale) & (scale > 0)


def _matrix(
    fw: Framework,
    size: int,
    patch: int,
    order: tuple[int, int],
    geometry: Sequence[Array],
    normalize: bool,
) -> tuple[Array, Array]:
    """One axis's (batch, patch, size) weights or a derivative of them, and where they reach."""
    xp, dtype, wide = fw.xp, geometry[0].dtype, fw.dtype("float64")
    columns = [column[:, None, None] for column in geometry]
    at = [fw.cast(xp.where(_usable(fw, *columns[:2]), v, 1), wide) for v in columns[:2]]
    pixel = fw.array(np.arange(size), at[0])
    offset = fw.cast(fw.array(np.arange(patch)[:, None] - (patch - 1) / 2, at[0]), wide)

    def distance(location: Array, scale: Array) -> tuple[Array, Array]:
        """In sigmas, and 1 / sigma. At a scale of 1, `where` takes the derivative from below."""
        low, high = xp.where(scale <= 1, scale, 1), xp.where(scale <= 1, 1, scale)
        return 2 * (low * (pixel - location) - offset / high), 2 * low

    reached = xp.abs(distance(*at)[0]) <= _SIGMAS[dtype.itemsize]
    if columns[2:]:
        reached = reached & (columns[2] <= pixel) & (pixel < columns[3])

    def weight(location: Array, scale: Array) -> Array:
        z, sharpness = distance(location, scale)
        bell = xp.where(reached, xp.exp(-0.5 * xp.where(reached, z, 0) ** 2), 0)
        if normalize:
            return bell / xp.where(reached.any(2), bell.sum(2), 1)[..., None]
        return bell * sharpness / math.sqrt(2 * math.pi)

    def derivative(of: Callable[..., Array], by: int) -> Callable[..., Array]:
        """The pullback's pullback, since each crop's one number moves all of its weights."""

        def pushed(*at: Array) -> Array:
            back, ones = fw.pullback(of, *at), xp.ones_like(at[0])
            return fw.pullback(lambda seed: back(seed)[by], xp.zeros_like(of(*at)))(ones)[0]

        return pushed

    function: Callable[..., Array] = weight
    for by in [crop.LOCATION] * order[0] + [crop.SCALE] * order[1]:
        function = derivative(function, by)
    return fw.cast(xp.where(reached, function(*at), 0), dtype), reached


def _blank(
    fw: Framework, x: Array, sizes: Shape, geometry: Sequence[Array], of_images: bool = False
) -> Array:
    """x, with NaN for each crop, or image, whose geometry is unusable or window out of range."""
    good = _usable(fw, *geometry[:2])
    if geometry[2:]:
        start, stop = geometry[2:]
        good = good & (start >= 0) & (start <= stop) & (stop <= fw.array(np.array(sizes), x))
    good = good.all(-1)
    good = good.all(1) if of_images and good.ndim == 2 else good
    return fw.xp.where(good.reshape(*good.shape, *[1] * (x.ndim - good.ndim)), x, math.nan)


def _apply(
    fw: Framework, op: Any, orders: crop.Orders, x: Array, geometry: Sequence[Array], shape: Shape
) -> Array:
    """The crops, which have this shape."""
    rank, matrices = len(orders), []
    if geometry[0].ndim == 3:  # Each glimpse becomes a sample.
        crops, image = shape[0] * shape[1], tuple(x.shape[1:])
        x = fw.xp.broadcast_to(x[:, None], (*shape[:2], *image)).reshape(crops, *image)
        geometry = [v.reshape(crops, rank) for v in geometry]
    for d, (patch, order) in enumerate(zip(shape[-rank:], orders, strict=True)):
        own = [v[:, d] for v in geometry]
        matrix, reached = _matrix(fw, x.shape[2 + d], patch, order, own, op.normalize)
        matrices.append(matrix)
        # A NaN out of reach has no effect, on any axis's gradient either.
        along = [size if axis in (0, 2 + d) else 1 for axis, size in enumerate(x.shape)]
        x = fw.xp.where(reached.any(1).reshape(along), x, 0)
    for patch, matrix in zip(shape[-rank:], matrices, strict=True):
        # The axis goes to the end, so after the last they are in order again.
        x = fw.xp.moveaxis(x, 2, -1)
        rows = x.reshape(len(x), math.prod(x.shape[1:-1]), x.shape[-1])
        x = fw.matmul(rows, fw.xp.swapaxes(matrix, 1, 2)).reshape(*x.shape[:-1], patch)
    return x.reshape(shape)


@formula(crop.Crop)
def _crop(fw: Framework, op: crop.Crop, shape: Shape, x: Array, *geometry: Array) -> Array:
    return _blank(fw, _apply(fw, op, op.orders, x, geometry, shape), x.shape[2:], geometry)


@formula(crop.CropGradImage)
def _to_image(fw: Framework, op: Any, shape: Shape, dy: Array, *geometry: Array) -> Array:
    dx = fw.transposed(lambda x: _apply(fw, op, op.orders, x, geometry, dy.shape), shape, dy)
    return _blank(fw, dx, shape[2:], geometry, of_images=True)


@formula(crop.CropGradGeometry)
def _to_geometry(fw: Framework, op: Any, shape: Shape, x: Array, *rest: Array) -> list[Array]:
    *geometry, dy = rest
    plain = ((0, 0),) * len(op.patch_shape)
    pullback = fw.pullback(
        lambda *v: _apply(fw, op, plain, x, [*v, *geometry[2:]], dy.shape), *geometry[:2]
    )
    return [
        _blank(fw, g, x.shape[2:], geometry) for by, g in enumerate(pullback(dy)) if by in op.wanted
    ]


@formula(crop.CropWindow)
def _window(
    fw: Framework, op: crop.CropWindow, shape: Shape, location: Array, scale: Array, sizes: Array
) -> list[Array]:
    xp, usable = fw.xp, _usable(fw, location, scale)
    location, scale, sizes, patch = (
        fw.cast(fw.array(v, location), fw.dtype("float64"))
        for v in (location, scale, sizes, np.array(op.patch_shape))
    )
    sizes = sizes[:, None] if sizes.ndim == 2 and location.ndim == 3 else sizes
    half = patch / 2 / scale + op.cutoff * 0.5 / xp.clip(scale, None, 1)
    start = xp.where(usable, xp.minimum(xp.clip(xp.floor(location - half), 0, None), sizes - 1), 0)
    stop = xp.minimum(xp.maximum(xp.ceil(location + half), start + 1), sizes)
    return [start, xp.where(usable, stop, sizes)]
