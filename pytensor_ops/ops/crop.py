"""The differentiable attention cropper, and its adjoint.

A crop is linear in the image, with one weight matrix per axis. Its derivative by an axis's
location or scale is the same crop with that matrix differentiated, which the prop `orders` says.
"""

from typing import Any

import pytensor.tensor as pt
from pytensor.gradient import disconnected_type, grad_not_implemented
from pytensor.graph.basic import Apply
from pytensor.tensor import TensorLike, TensorVariable

from pytensor_ops._native.call import Result
from pytensor_ops.ops._arguments import ANY_RANK, Arguments, Ints, is_sequence, promote
from pytensor_ops.ops._base import (
    NativeOp,
    SymbolicShape,
    Variables,
    is_disconnected,
    sizes_of,
    wide_integers,
    with_props,
)
from pytensor_ops.ops._declarations import (
    Index,
    Integers,
    PerSample,
    Uses,
)
from pytensor_ops.ops._folding import folded
from pytensor_ops.ops._spatial_map import Sizes, new_sizes, spatial_data

__all__ = ["attention_crop", "attention_paste", "crop_window"]

# Per axis, how often its weights are differentiated by location and by scale.
Orders = tuple[tuple[int, int], ...]
LOCATION, SCALE = 0, 1
_HIGHEST_ORDER = 2
_UNKNOWN = -1


@with_props
class CropOp(NativeOp):
    """Inputs 1 and 2 are location and scale, and if `windowed`, 3 and 4 are start and stop."""

    batching = PerSample(0, 1, 2, 3, 4, 5)

    patch_shape: tuple[int, ...]  # _UNKNOWN where a pasted patch's size is not static.
    windowed: bool
    normalize: bool = False

    def options(self) -> dict[str, Any]:
        return super().options() | {"pastes": self.function == "attention_paste"}

    def integer_inputs(self) -> Uses:
        window = Index(least=0, most=lambda inputs, outputs: inputs[0][2:])
        return {3: window, 4: window} if self.windowed else {}

    def can_fold(self, batched: list[int]) -> bool:
        # Folding many glimpses of the same images would copy the images for each.
        return 0 in batched

    def geometry(self, inputs: Variables) -> Variables:
        return inputs[1 : 5 if self.windowed else 3]

    def crop(
        self, orders: Orders, x: TensorVariable, geometry: Variables, like: TensorVariable
    ) -> TensorVariable:
        """Crop[orders](x), whose shape is that of `like`."""
        shape = [like.shape] * (_UNKNOWN in self.patch_shape)
        return self.relative(Crop, orders=orders)(x, *geometry, *shape)

    def geometry_gradients(
        self, orders: Orders, x: TensorVariable, geometry: Variables, dy: TensorVariable
    ) -> Variables:
        """The gradients of `sum(Crop[orders](x) * dy)` for location and scale."""
        if not any(map(any, orders)):
            return self.relative(CropGradGeometry, wanted=(LOCATION, SCALE))(x, *geometry, dy)
        if max(map(sum, orders)) == _HIGHEST_ORDER:
            reason = f"{self.function} has two derivatives in location and scale"
            return [grad_not_implemented(self, 1 + by, geometry[by], reason) for by in (0, 1)]
        per_crop = tuple(range(geometry[0].ndim - 1, dy.ndim))
        gradients = []
        for by in (LOCATION, SCALE):
            crops = [self.crop(o, x, geometry, dy) for o in _raised(orders, by)]
            gradients.append(pt.stack([(crop * dy).sum(per_crop) for crop in crops], axis=-1))
        return gradients


def _plain(rank: int) -> Orders:
    return ((0, 0),) * rank


def _raised(orders: Orders, by: int) -> list[Orders]:
    """For each axis, `orders` with one more derivative there."""
    return [
        (*orders[:d], (a + (by == LOCATION), b + (by == SCALE)), *orders[d + 1 :])
        for d, (a, b) in enumerate(orders)
    ]


@with_props
class LinearCropOp(CropOp):
    orders: Orders

    def options(self) -> dict[str, Any]:
        options = super().options()
        location, scale = zip(*options.pop("orders"), strict=True)
        return options | {"location_orders": location, "scale_orders": scale}


class Crop(LinearCropOp):
    """x, geometry, and if `patch_shape` lacks a size the shape of y -> y"""

    operation = "crop"

    def integer_inputs(self) -> Uses:
        uses = super().integer_inputs()
        return uses | {-1: Integers.SHAPE} if _UNKNOWN in self.patch_shape else uses

    def results(self, inputs: Variables) -> list[Result]:
        return [Result(inputs[0].dtype, inputs[1].ndim + len(self.patch_shape))]

    def output_shapes(self, shapes: list[SymbolicShape]) -> list[SymbolicShape]:
        (batch, channels, *sizes), glimpses = shapes[0], shapes[1][1:-1]
        patch = shapes[-1][-len(sizes) :] if _UNKNOWN in self.patch_shape else self.patch_shape
        return [(batch, *glimpses, channels, *patch)]

    def gradients(self, inputs: Variables, upstream: TensorVariable) -> Variables:
        x, geometry = inputs[0], self.geometry(inputs)
        return [
            self.relative(CropGradImage)(upstream, *geometry, x.shape),
            *self.geometry_gradients(self.orders, x, geometry, upstream),
        ]


class CropGradImage(LinearCropOp):
    """dy, geometry, the shape of x -> dx"""

    operation = "crop_grad_image"

    def integer_inputs(self) -> Uses:
        window = Index(least=0, most=lambda inputs, outputs: outputs[0][2:])
        return {3: window, 4: window, 5: Integers.SHAPE} if self.windowed else {3: Integers.SHAPE}

    def results(self, inputs: Variables) -> list[Result]:
        return [Result(inputs[0].dtype, 2 + len(self.patch_shape))]

    def output_shapes(self, shapes: list[SymbolicShape]) -> list[SymbolicShape]:
        return [(shapes[0][0], *shapes[-1][1:])]

    def can_fold(self, batched: list[int]) -> bool:
        return True

    def gradients(self, inputs: Variables, upstream: TensorVariable) -> Variables:
        dy, geometry = inputs[0], self.geometry(inputs)
        return [
            self.crop(self.orders, upstream, geometry, dy),
            *self.geometry_gradients(self.orders, upstream, geometry, dy),
        ]


@with_props
class CropGradGeometry(CropOp):
    """x, geometry, dy -> the `wanted` ones of dlocation and dscale, in one pass over x"""

    operation = "crop_grad_geometry"

    wanted: tuple[int, ...]

    def options(self) -> dict[str, Any]:
        return super().options() | {"by_location": LOCATION in self.wanted}

    def results(self, inputs: Variables) -> list[Result]:
        return [Result(inputs[0].dtype, inputs[1].ndim)] * len(self.wanted)

    def output_shapes(self, shapes: list[SymbolicShape]) -> list[SymbolicShape]:
        return [shapes[1]] * len(self.wanted)

    def for_outputs(self, used: list[int]) -> NativeOp:
        return self.relative(CropGradGeometry, wanted=tuple(self.wanted[i] for i in used))

    def pullback(self, inputs: Variables, outputs: Variables, cotangents: Variables) -> Variables:
        # Each column of an output is sum(Crop[orders](x) * dy), for orders of its own.
        x, geometry, dy = inputs[0], self.geometry(inputs), inputs[-1]
        terms = []
        for by, cotangent in zip(self.wanted, cotangents, strict=True):
            if is_disconnected(cotangent):
                continue
            for axis, orders in enumerate(_raised(_plain(len(self.patch_shape)), by)):
                weight = pt.shape_padright(cotangent[..., axis].astype(x.dtype), x.ndim - 1)
                patch = self.crop(orders, x, geometry, dy)
                gradients = patch.owner.op.gradients(patch.owner.inputs, weight * dy)
                terms.append([*gradients, weight * patch])
        totals = [pt.add(*column) for column in zip(*terms, strict=True)]
        return [*totals[:3], *(disconnected_type() for _ in geometry[2:]), totals[3]]


@with_props
class CropWindow(NativeOp):
    """location, scale, the image's shape -> start, stop"""

    operation = "crop_window"
    batching = PerSample(0, 1, 2)

    patch_shape: tuple[int, ...]
    cutoff: float

    def integer_inputs(self) -> Uses:
        return {2: Index(least=1, most=lambda inputs, outputs: 2**63 - 1)}

    def results(self, inputs: Variables) -> list[Result]:
        return [Result("int64", inputs[0].ndim)] * 2

    def output_shapes(self, shapes: list[SymbolicShape]) -> list[SymbolicShape]:
        return [shapes[0]] * 2

    def differentiable(self, node: Apply) -> list[bool]:
        return [False] * 3

    def pullback(self, inputs: Variables, outputs: Variables, cotangents: Variables) -> Variables:
        return [disconnected_type() for _ in inputs]


_PER_AXIS = "(batch, spatial axes)"


def _geometry(args: Arguments, location: Any, scale: Any, window: Any = None) -> Variables:
    """Location, scale, and any start and stop. All have an axis of glimpses, or none does."""
    centres = args.tensor("location", location, ANY_RANK, _PER_AXIS)
    form = ([3], "(batch, glimpses, spatial axes)") if centres.ndim > 2 else ([2], _PER_AXIS)
    tensors = [args.tensor("location", centres, *form), args.tensor("scale", scale, *form)]
    if window is not None:
        if not is_sequence(window) or len(window) != 2:
            raise args.error(TypeError, "window", "be a pair (start, stop)", window)
        for name, bound in zip(("start", "stop"), window, strict=True):
            tensors.append(args.index_tensor(f"window's {name}", bound, *form))
    return tensors


def attention_crop(
    x: TensorLike,
    location: TensorLike,
    scale: TensorLike,
    patch_shape: Ints,
    *,
    window: tuple[TensorLike, TensorLike] | None = None,
    normalize: bool = False,
    channels_last: bool = False,
) -> TensorVariable:
    """Crop a patch from each image and zoom it, with gradients for the image, place and zoom.

    Each patch pixel is a Gaussian-weighted sum of input pixels. On an axis where the patch has
    ``P`` pixels, the weights of pixel ``j`` are a normal density with::

        mean  = location + (j - (P - 1) / 2) / scale
        sigma = 0.5 / min(scale, 1)

    The cost depends on the area that the patch covers, not on the image's size.

    Parameters
    ----------
    x : tensor_like
        ``(batch, channels, *spatial)``, with ``D`` = 1, 2 or 3 spatial axes.
    location : tensor_like
        ``(batch, D)``: the patch's centre as a pixel index, so the image's middle is
        ``(size - 1) / 2``. With ``(batch, glimpses, D)``, several patches (glimpses) are cut from
        each image, and the image is not copied.
    scale : tensor_like
        With the shape of `location`: patch pixels per input pixel, so below 1 zooms out.
    patch_shape : int or sequence of int
        The patch's size: one number, or one per spatial axis.
    window : (start, stop), optional
        Two integer arrays with the shape of `location`, and ``0 <= start <= stop <= size``. Each
        crop then reads only the pixels ``start <= i < stop``. Take them from `crop_window`, or use
        them for images of different sizes that were padded into one batch.
    normalize : bool
        Make each patch pixel's weights sum to 1 inside the image and the window, so that a constant
        image gives a constant patch. A pixel that no weight reaches is 0, as are its derivatives.
    channels_last : bool
        Whether `x` and the result have their channels last. The kernels work with channels first,
        so this costs a transposed copy.

    Returns
    -------
    TensorVariable
        ``(batch, channels, *patch_shape)``, or ``(batch, glimpses, channels, *patch_shape)``.

    Notes
    -----
    Without `normalize`, a patch fades to zero at the image's edge.

    A non-finite `location` or `scale`, or ``scale <= 0``, makes that patch and its sample's
    gradients NaN. It raises no error, so that an MCMC sampler can reject the proposal.

    First and second derivatives with respect to `location` and `scale` exist, but no higher ones.

    Weights beyond 6.5 sigma (9.5 in float64) are skipped. That changes the values and those two
    derivatives by no more than rounding, and a NaN further away has no effect.

    Give `x`, `location` and `scale` the same float type, or promotion may convert the whole image.
    `x` is read in place, whatever its strides.

    At ``scale == 1`` a crop that is aligned with the pixels is not the identity: it blurs with the
    weights (0.108, 0.798, 0.108). The derivative with respect to `scale` has a kink there, and is
    taken from below. The patch of a constant image varies by up to 1.44% per axis at
    ``scale >= 1``, and by 0.03% at 0.75.

    The idea comes from the cropper in Tim Cooijmans's tsa-rnn, whose location is ours plus
    ``0.5 / scale``.

    Examples
    --------
    >>> import numpy as np, pytensor_ops as po
    >>> spike = np.eye(9)[None, None, 4]
    >>> po.attention_crop(spike, [[4.0]], [[1.0]], 3).eval().round(3).tolist()
    [[[0.108, 0.798, 0.108]]]
    """
    args = Arguments("attention_crop")
    channels_last = args.flag("channels_last", channels_last)
    data = spatial_data(args, x, channels_last)
    geometry, rank = _geometry(args, location, scale, window), data.ndim - 2
    op = Crop(
        function=args.function,
        patch_shape=args.integers("patch_shape", patch_shape, rank, least=1),
        windowed=window is not None,
        normalize=args.flag("normalize", normalize),
        orders=_plain(rank),
    )
    # The kernels read an image with any strides, so this moves no pixel that they do not reach.
    data = pt.moveaxis(data, -1, 1) if channels_last else data
    patch = op(*promote(data, *geometry[:2]), *geometry[2:])
    return pt.moveaxis(patch, -1 - rank, -1) if channels_last else patch


def attention_paste(
    patch: TensorLike,
    location: TensorLike,
    scale: TensorLike,
    image_shape: Sizes,
    *,
    window: tuple[TensorLike, TensorLike] | None = None,
    normalize: bool = False,
    channels_last: bool = False,
) -> TensorVariable:
    """Spread a patch over a blank image with the weights of `attention_crop`.

    This is the "write" step of the DRAW model, and the adjoint of `attention_crop`:
    ``(attention_paste(p, ...) * x).sum()`` equals ``(p * attention_crop(x, ...)).sum()``. So the
    patch's total is kept, while its brightness is multiplied by about ``scale.prod(-1)``. It has
    the same derivatives as `attention_crop`.

    Parameters
    ----------
    patch : tensor_like
        ``(batch, channels, *patch_shape)``, with ``D`` = 1, 2 or 3 spatial axes. If `location` has
        an axis of glimpses, ``(batch, glimpses, channels, *patch_shape)``, and these are summed.
    location, scale, window, normalize
        As for `attention_crop`.
    image_shape : int or sequence of int
        The image's spatial sizes. They may be symbolic, such as ``x.shape[2:]``.
    channels_last : bool
        Whether `patch` and the result have their channels last. This costs a transposed copy.

    Returns
    -------
    TensorVariable
        ``(batch, channels, *image_shape)``. An image is NaN if any of its glimpses has a non-finite
        `location` or `scale`, or ``scale <= 0``.

    Examples
    --------
    >>> import pytensor_ops as po
    >>> po.attention_paste([[[1.0]]], [[3.0]], [[1.0]], 6).eval().round(3).tolist()
    [[[0.0, 0.0, 0.108, 0.798, 0.108, 0.0]]]
    """
    args = Arguments("attention_paste")
    channels_last = args.flag("channels_last", channels_last)
    geometry = _geometry(args, location, scale, window)
    leading = geometry[0].ndim - 1
    layout = "*spatial, channels" if channels_last else "channels, *spatial"
    layout = f"(batch, {'glimpses, ' * (leading - 1)}{layout})"
    data = args.tensor("patch", patch, range(leading + 2, leading + 5), layout)
    data = pt.moveaxis(data, -1, leading) if channels_last else data
    sizes = data.type.shape[leading + 1 :]
    op = CropGradImage(
        function=args.function,
        patch_shape=tuple(_UNKNOWN if size is None else size for size in sizes),
        windowed=window is not None,
        normalize=args.flag("normalize", normalize),
        orders=_plain(len(sizes)),
    )
    extents = new_sizes(args, "image_shape", image_shape, [0] * len(sizes))
    with wide_integers():
        shape = pt.stack([0, sizes_of(data)[leading], *extents])  # The batch size is not read.
    image = op(*promote(data, *geometry[:2]), *geometry[2:], shape)
    return pt.moveaxis(image, 1, -1) if channels_last else image


def _window_rank(args: Arguments, patch_shape: Any, tensors: Variables) -> int:
    known = [t.type.shape[-1] for t in tensors if t.type.shape[-1] is not None]
    if not known and not is_sequence(patch_shape):
        rule = "have one entry per spatial axis when no other argument shows their number"
        raise args.error(ValueError, "patch_shape", rule, patch_shape)
    rank = len(patch_shape) if is_sequence(patch_shape) else known[0]
    if not 1 <= rank <= 3:
        raise args.error(ValueError, "patch_shape", "be for 1 to 3 spatial axes", rank)
    return rank


def crop_window(
    image_shape: TensorLike,
    location: TensorLike,
    scale: TensorLike,
    patch_shape: Ints,
    *,
    cutoff: float = 3.0,
) -> tuple[TensorVariable, TensorVariable]:
    """Find the part of each image that contributes most to a crop.

    On an axis where the patch has ``P`` pixels, that is
    ``location -/+ (P / 2 / scale + cutoff * sigma)``, rounded outward and clipped to a non-empty
    range inside the image. With a non-finite `location` or `scale`, or ``scale <= 0``, it is the
    whole axis.

    Parameters
    ----------
    image_shape : tensor_like
        Positive integers, ``(D,)`` or ``(batch, D)``. It may be symbolic.
    location, scale, patch_shape
        As for `attention_crop`.
    cutoff : float
        The margin, at least 0, in units of the ``sigma`` of `attention_crop`.

    Returns
    -------
    start, stop : TensorVariable
        int64, with the shape of `location`: the `window` argument of `attention_crop`.

    Examples
    --------
    >>> import pytensor_ops as po
    >>> start, stop = po.crop_window((100, 100), [[50.0, 2.0]], [[0.5, 0.5]], (8, 8))
    >>> start.eval().tolist(), stop.eval().tolist()
    ([[39, 0]], [[61, 13]])
    """
    args = Arguments("crop_window")
    inputs = [
        *promote(*_geometry(args, location, scale)),
        args.index_tensor("image_shape", image_shape, [1, 2], f"(spatial axes,) or {_PER_AXIS}"),
    ]
    rank = _window_rank(args, folded(patch_shape), inputs)
    op = CropWindow(
        function=args.function,
        patch_shape=args.integers("patch_shape", patch_shape, rank, least=1),
        cutoff=args.real("cutoff", cutoff, least=0),
    )
    start, stop = op(*inputs)
    return start, stop
