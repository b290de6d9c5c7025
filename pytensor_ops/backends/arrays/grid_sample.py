"""Sampling at the points of a grid, as a sum of gathers, and the grid of an affine map."""

import math
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import numpy as np

from pytensor_ops.backends.arrays._framework import Array, Framework, Shape, formula
from pytensor_ops.ops import affine_grid, grid_sample

_KEYS = -0.75
# Each tap's weight, by rising powers of the distance from the pixel before the point.
_TERMS: dict[str, list[list[float]]] = {
    "nearest": [[1]],
    "linear": [[1, -1], [0, 1]],
    "cubic": [
        [0, _KEYS, -2 * _KEYS, _KEYS],
        [1, 0, -_KEYS - 3, _KEYS + 2],
        [0, -_KEYS, 2 * _KEYS + 3, -_KEYS - 2],
        [0, 0, _KEYS, -_KEYS],
    ],
}


def _taps(fw: Framework, op: Any, size: int, coordinate: Array, order: int) -> list[Any]:
    """The (pixel, whether it is inside, weight) of each tap on one axis."""
    xp, span, shift = fw.xp, size - op.align_corners, 0 if op.align_corners else 0.5
    reflects, is_cubic = op.padding_mode == "reflection", op.method == "cubic"

    def reflected(at: Array) -> tuple[Array, Array]:
        """And whether it bounced an odd number of times."""
        period = 2 * max(span, 1)
        ahead = xp.abs(at + shift) % period
        back = period - ahead
        return xp.minimum(ahead, back) - shift, (at + shift < 0) != (back < ahead)

    at, speed = (xp.clip(coordinate, -1e18, 1e18) + 1) * (span / 2) - shift, span / 2
    direction = xp.ones_like(at)
    if reflects:
        at, flipped = reflected(at + 0 * coordinate)
        direction = xp.where(flipped, -direction, direction)
    margin = 4 if is_cubic or op.padding_mode == "zeros" else 0
    direction = xp.where((-margin < at) & (at < size - 1 + margin), direction, 0)
    at = xp.clip(at, -margin, size - 1 + margin)
    first = xp.round(at) if op.method == "nearest" else xp.floor(at)
    taps = []
    for k, terms in enumerate(_TERMS[op.method]):
        pixel, weight = first + (k - is_cubic), xp.zeros_like(at)
        if is_cubic and op.padding_mode != "zeros":
            pixel = xp.clip(reflected(pixel)[0] if reflects else pixel, 0, size - 1)
        for term in np.polynomial.polynomial.polyder(terms, order, speed)[::-1]:
            weight = weight * (at - first) + float(term)
        inside = (pixel >= 0) & (pixel <= size - 1)
        index = fw.cast(xp.where(inside, pixel, 0), fw.dtype("int64"))
        taps.append((index, inside, weight * direction**order))
    return taps


def _sampler(
    fw: Framework, op: Any, orders: Sequence[int], shape: Shape, grid: Array
) -> Callable[[Array], Array]:
    """The linear map from images of this shape to their samples."""
    xp, sizes = fw.xp, shape[1:-1] if op.channels_last else shape[2:]
    batch, points = len(grid), grid.reshape(len(grid), 1, math.prod(grid.shape[1:-1]), len(sizes))
    axes = [_taps(fw, op, n, points[..., d], orders[d]) for d, n in enumerate(sizes[::-1])]

    def sample(x: Array) -> Array:
        x = xp.moveaxis(x, -1, 1) if op.channels_last else x
        planes, y = x.reshape(batch, x.shape[1], math.prod(sizes)), 0
        for corner in product(*axes[::-1]):
            index, inside, weight = corner[0]
            for size, tap in zip(sizes[1:], corner[1:], strict=True):
                index, inside, weight = index * size + tap[0], inside & tap[1], weight * tap[2]
            index = xp.broadcast_to(index, (batch, x.shape[1], index.shape[2]))
            # The mask is on the pixel, so a NaN weight reaches the result and not the adjoint.
            y = y + weight * xp.where(inside, fw.take_along(planes, index, 2), 0)
        result = xp.reshape(y, (*x.shape[:2], *grid.shape[1:-1]))
        return xp.moveaxis(result, 1, -1) if op.channels_last else result

    return sample


@formula(grid_sample.GridSample)
def _sample(fw: Framework, op: Any, shape: Shape, x: Array, grid: Array) -> Array:
    return _sampler(fw, op, op.orders, x.shape, grid)(x)


@formula(grid_sample.GridSampleGradImage)
def _to_image(fw: Framework, op: Any, shape: Shape, dy: Array, grid: Array) -> Array:
    return fw.transposed(_sampler(fw, op, op.orders, shape, grid), shape, dy)


@formula(grid_sample.GridSampleGradGrid)
def _to_grid(fw: Framework, op: Any, shape: Shape, x: Array, grid: Array, dy: Array) -> Array:
    if op.method == "nearest":
        return fw.zeros(shape, grid)
    raised = (np.array(op.orders) + np.eye(len(op.orders), dtype=int)).tolist()
    slopes = [_sampler(fw, op, orders, x.shape, grid)(x) for orders in raised]
    return fw.xp.stack([(slope * dy).sum(-1 if op.channels_last else 1) for slope in slopes], -1)


def _lattice(fw: Framework, op: Any, sizes: Shape, like: Array) -> Array:
    """The (points, rank + 1) coordinates that theta multiplies."""
    lines = [(2 * np.arange(n) + 1 - n) / max(n - op.align_corners, 1) for n in sizes]
    columns = [*np.meshgrid(*lines, indexing="ij")[::-1], np.ones(sizes)]
    return fw.cast(fw.array(np.stack(columns, -1).reshape(-1, op.rank + 1), like), like.dtype)


@formula(affine_grid.AffineGrid)
def _affine(fw: Framework, op: Any, shape: Shape, theta: Array) -> Array:
    lattice = _lattice(fw, op, shape[1:-1], theta)
    return fw.matmul(lattice, fw.xp.swapaxes(theta, 1, 2)).reshape(shape)


@formula(affine_grid.AffineGridGrad)
def _to_theta(fw: Framework, op: Any, shape: Shape, upstream: Array) -> Array:
    lattice = _lattice(fw, op, tuple(upstream.shape[1:-1]), upstream)
    points = upstream.reshape(len(upstream), len(lattice), op.rank)
    return fw.matmul(fw.xp.swapaxes(points, 1, 2), lattice)
