"""Local response normalisation."""

from typing import Any

from pytensor.tensor import TensorLike, TensorVariable

from pytensor_ops.ops._arguments import ANY_RANK, Arguments, promote
from pytensor_ops.ops._base import NativeOp, Variables, with_props
from pytensor_ops.ops._declarations import (
    PerSample,
)

__all__ = ["lrn"]


@with_props
class ChannelWindowOp(NativeOp):
    """Channel c looks at the channels from c - below to c + above."""

    below: int
    above: int
    channels_last: bool

    def window_sum(self, x: TensorVariable) -> TensorVariable:
        return self.relative(ChannelWindowSum)(x)

    def mirrored_sum(self, x: TensorVariable) -> TensorVariable:
        """The adjoint of `window_sum`."""
        return self.relative(ChannelWindowSum, below=self.above, above=self.below)(x)


class ChannelWindowSum(ChannelWindowOp):
    """x -> its sums over the window. Higher derivatives are written with this."""

    operation = "channel_window_sum"
    batching = PerSample(0)

    def gradients(self, inputs: Variables, upstream: TensorVariable) -> Variables:
        return [self.mirrored_sum(upstream)]


@with_props
class LRNOp(ChannelWindowOp):
    alpha: float
    beta: float
    k: float

    @property
    def gain(self) -> float:
        return self.alpha / (self.below + self.above + 1)

    def options(self) -> dict[str, Any]:
        return super().options() | {"gain": self.gain}


class LRN(LRNOp):
    """x -> y"""

    operation = "lrn"
    batching = PerSample(0)

    def gradients(self, inputs: Variables, upstream: TensorVariable) -> Variables:
        return [self.relative(LRNGrad)(inputs[0], upstream)]


class LRNGrad(LRNOp):
    """x, dy -> dx"""

    operation = "lrn_grad"
    batching = PerSample(0, 1)

    def gradients(self, inputs: Variables, upstream: TensorVariable) -> Variables:
        # sum(upstream * dx) is sum(dy * y'), where y' is y's change along `upstream`.
        x, dy = inputs
        gain, beta, k = (x.type.numpy_dtype.type(value) for value in (self.gain, self.beta, self.k))
        base = k + gain * self.window_sum(x * x)
        factor = base**-beta
        slope = -2 * gain * beta * factor / base
        change = self.window_sum(x * upstream)
        curvature = -2 * gain * (beta + 1) * x * change / base
        weighted = dy * slope
        d_x = (
            weighted * change
            + upstream * self.mirrored_sum(weighted * x)
            + x * self.mirrored_sum(weighted * (upstream + curvature))
        )
        return [d_x, upstream * factor + x * slope * change]


def lrn(
    x: TensorLike,
    size: int = 5,
    *,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    channels_last: bool = False,
) -> TensorVariable:
    """Apply local response normalisation: divide by the energy of the neighbouring channels.

    ``y[c] = x[c] * (k + alpha / size * sum(x[j]**2)) ** -beta``, over the channels ``j`` from
    ``c - (size - 1) // 2`` to ``c + size // 2`` that exist. This is Caffe's and ONNX's window;
    PyTorch's differs for even sizes.

    Parameters
    ----------
    x : tensor_like
        ``(batch, channels, *spatial)``, with any number of spatial axes or none.
    size : int
        The number of channels in a window, at least 1.
    alpha : float
        The weight of the window's mean square, at least 0.
    beta : float
        The exponent.
    k : float
        The offset, above 0.
    channels_last : bool
        Whether `x` is ``(batch, *spatial, channels)``.

    Returns
    -------
    TensorVariable
        With the shape of `x`.

    Examples
    --------
    >>> import pytensor_ops as po
    >>> po.lrn([[1.0, 2.0, 3.0]], 2, alpha=2, beta=1).eval().round(3).tolist()
    [[0.167, 0.143, 0.3]]
    """
    args = Arguments("lrn")
    size = args.integer("size", size, least=1)
    op = LRN(
        function=args.function,
        below=(size - 1) // 2,
        above=size // 2,
        channels_last=args.flag("channels_last", channels_last),
        alpha=args.real("alpha", alpha, least=0),
        beta=args.real("beta", beta),
        k=args.real("k", k, above=0),
    )
    return op(*promote(args.tensor("x", x, ANY_RANK[2:], "with a batch and a channel axis")))
