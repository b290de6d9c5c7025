"""Pooling to given sizes, whatever the input's are."""

import math
from collections.abc import Callable
from typing import Any

import pytensor
import pytensor.tensor as pt
from pytensor.graph.basic import Apply
from pytensor.tensor import TensorLike, TensorVariable

from pytensor_ops._native.call import Result
from pytensor_ops.ops._arguments import Arguments, promote
from pytensor_ops.ops._base import SymbolicShape, Variables, sizes_of
from pytensor_ops.ops._declarations import Integers, PerSample, Uses
from pytensor_ops.ops._spatial_map import Sizes, SpatialMapOp, new_sizes
from pytensor_ops.ops._window import for_rank, window_data
from pytensor_ops.ops.resize import Resample

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
]


class GlobalAvgPool(Resample):
    """An average whose output has one position

    Its gradient is a broadcast, which the loop that uses it reads without a pass of its own.
    """

    def gradients(self, inputs: Variables, upstream: TensorVariable) -> Variables:
        x = inputs[0]
        count = pt.as_tensor(math.prod(self.sizes_of(x))).astype(x.dtype)
        share = pt.specify_broadcastable(upstream, *range(x.ndim)[self.spatial]) / count
        return [pt.broadcast_to(share, sizes_of(x))]


class AdaptiveMaxPool(SpatialMapOp):
    """x, a shape -> y, and the indices of its values in x's planes"""

    operation = "adaptive_max"

    def integer_inputs(self) -> Uses:
        return {0: Integers.DATA, 1: Integers.SHAPE}

    def results(self, inputs: Variables) -> list[Result]:
        return [Result(dtype, inputs[0].ndim) for dtype in (inputs[0].dtype, "int64")]

    def output_shapes(self, shapes: list[SymbolicShape]) -> list[SymbolicShape]:
        return super().output_shapes(shapes) * 2

    def differentiable(self, node: Apply) -> list[bool]:
        return [True, False]

    def joint_gradients(self, inputs: Variables, upstreams: Variables) -> Variables:
        x = inputs[0]
        if not x.dtype.startswith("float"):
            # PyTensor's rule for an integer-valued function.
            return [x.zeros_like(dtype=pytensor.config.floatX)]
        scatter = self.relative(AdaptiveMaxRouting, transposed=True)
        return [scatter(upstreams[0], self(*inputs)[1], self.shape_like(x))]


class AdaptiveMaxRouting(SpatialMapOp):
    """An array like x, the indices, a shape -> its values there

    The transpose is the pooling's gradient.
    """

    operation = "adaptive_max_routing"
    batching = PerSample(0, 1)

    def integer_inputs(self) -> Uses:
        return {1: Integers.DATA, 2: Integers.SHAPE}

    def differentiable(self, node: Apply) -> list[bool]:
        # Through the indices, so that the second derivative is zero rather than an error.
        return [True, True, False]

    def gradients(self, inputs: Variables, upstream: TensorVariable) -> Variables:
        return [*super().gradients(inputs, upstream), inputs[1].zeros_like(dtype=upstream.dtype)]


_PARAMETERS = """x : tensor_like
    ``(batch, channels, {spatial})``.
output_size : int, sequence or TensorVariable
    One number, or one per spatial axis, where None keeps that axis's size. The sizes may be
    symbolic, and 1 gives global pooling. On an axis with ``n`` inputs and ``out`` outputs, output
    ``j`` pools the slice from ``floor(j * n / out)`` to ``ceil((j + 1) * n / out)``.
channels_last : bool
    Whether `x` and the result are ``(batch, {spatial}, channels)``."""


def _adaptive_avg_pool(rank: int) -> Callable[..., TensorVariable]:
    @for_rank(rank, parameters=_PARAMETERS)
    def adaptive_avg_pool(
        x: TensorLike, output_size: Sizes, *, channels_last: bool = False
    ) -> TensorVariable:
        """Average over {rank}-D windows that are sized to give `output_size` outputs.

        Parameters
        ----------
        {parameters}

        Returns
        -------
        TensorVariable

        Examples
        --------
        >>> import numpy as np, pytensor_ops as po
        >>> x = np.ones((8, 3, {each[7]}))
        >>> po.adaptive_avg_pool{rank}d(x, 1).eval().shape
        (8, 3, {each[1]})
        """
        args = Arguments(f"adaptive_avg_pool{rank}d")
        last = args.flag("channels_last", channels_last)
        op = Resample(function=args.function, channels_last=last, method="average")
        [x] = promote(window_data(args, x, rank, last))
        sizes = new_sizes(args, "output_size", output_size, op.sizes_of(x))
        if sizes == [1] * rank:
            op = op.relative(GlobalAvgPool)
        return op(x, op.shape_with(x, sizes))

    return adaptive_avg_pool


def _adaptive_max_pool(rank: int) -> Callable[..., Any]:
    @for_rank(rank, parameters=_PARAMETERS)
    def adaptive_max_pool(
        x: TensorLike,
        output_size: Sizes,
        *,
        return_indices: bool = False,
        channels_last: bool = False,
    ) -> TensorVariable | tuple[TensorVariable, TensorVariable]:
        """Take the maxima of {rank}-D windows that are sized to give `output_size` outputs.

        NaNs and equal maxima are treated as in `max_pool{rank}d`.

        Parameters
        ----------
        {parameters}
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
        >>> x = np.ones((8, 3, {each[7]}))
        >>> po.adaptive_max_pool{rank}d(x, 2).eval().shape
        (8, 3, {each[2]})
        """
        args = Arguments(f"adaptive_max_pool{rank}d")
        last = args.flag("channels_last", channels_last)
        wanted = args.flag("return_indices", return_indices)
        op = AdaptiveMaxPool(function=args.function, channels_last=last)
        data = window_data(args, x, rank, last)
        data = promote(data)[0] if data.dtype.startswith("float") else data
        sizes = new_sizes(args, "output_size", output_size, op.sizes_of(data))
        values, indices = op(data, op.shape_with(data, sizes))
        return (values, indices) if wanted else values

    return adaptive_max_pool


adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = map(_adaptive_avg_pool, (1, 2, 3))
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = map(_adaptive_max_pool, (1, 2, 3))
