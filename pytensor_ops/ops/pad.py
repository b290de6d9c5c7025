"""Padding of the spatial axes."""

from collections.abc import Sequence

from pytensor.tensor import TensorLike, TensorVariable

from pytensor_ops.ops._arguments import Arguments, Ints, promote
from pytensor_ops.ops._base import wide_integers, with_props
from pytensor_ops.ops._spatial_map import SpatialMapOp, spatial_data
from pytensor_ops.ops._window import padding_pairs

__all__ = ["pad"]

# As kModeNames in common_src/ops/pad.h.
MODES = ("zeros", "reflect", "replicate", "circular")


@with_props
class Pad(SpatialMapOp):
    operation = "pad"

    mode: str
    # How much of the padding comes first: an amount for each axis, or "half" or "all" of it.
    before: tuple[int, ...] | str
    # All the padding of each axis, if constant. Under `trust_input` a static size may be wrong.
    amounts: tuple[int, ...] = ()

    @wide_integers()
    def by(self, x: TensorVariable, amounts: Sequence[int | TensorVariable]) -> TensorVariable:
        """x with each spatial axis longer by its amount."""
        sizes = [size + amount for size, amount in zip(self.sizes_of(x), amounts, strict=True)]
        known = tuple(amounts) if all(isinstance(amount, int) for amount in amounts) else ()
        return self.changed(amounts=known)(x, self.shape_with(x, sizes))


def pad(
    x: TensorLike,
    padding: int | Sequence[Ints],
    mode: str = "zeros",
    *,
    channels_last: bool = False,
) -> TensorVariable:
    """Extend 1 to 3 spatial axes at their ends.

    Parameters
    ----------
    x : tensor_like
        ``(batch, channels, *spatial)``.
    padding : int or sequence
        One number, one per axis, or ``(before, after)`` per axis, starting with the first spatial
        axis. The padding may be longer than the axis.
    mode : {"zeros", "reflect", "replicate", "circular"}
        The last three are NumPy's "reflect", "edge" and "wrap". Only "zeros" can pad an empty axis.
    channels_last : bool
        Whether `x` and the result are ``(batch, *spatial, channels)``.

    Returns
    -------
    TensorVariable

    Examples
    --------
    >>> import pytensor_ops as po
    >>> po.pad([[[1.0, 2.0, 3.0]]], ((2, 1),), "reflect").eval().tolist()
    [[[3.0, 2.0, 1.0, 2.0, 3.0, 2.0]]]
    """
    args = Arguments("pad")
    channels_last = args.flag("channels_last", channels_last)
    [x] = promote(spatial_data(args, x, channels_last))
    pairs = padding_pairs(args, padding, x.ndim - 2)
    op = Pad(
        function=args.function,
        channels_last=channels_last,
        mode=args.choice("mode", mode, MODES),
        before=tuple(before for before, _ in pairs),
    )
    return op.by(x, [sum(pair) for pair in pairs])
