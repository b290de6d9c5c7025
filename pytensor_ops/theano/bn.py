"""In place of `theano.tensor.nnet.bn`.

`axes` are those that the statistics are taken over: "per-activation" is the first, and "spatial"
all but the second. Parameters have the remaining axes, or else the inputs' rank with sizes of 1.
"""

import math
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorLike, TensorVariable

from pytensor_ops.ops._arguments import ANY_RANK, Arguments, is_sequence, promote
from pytensor_ops.ops._base import sizes_of
from pytensor_ops.ops.norm import batch_norm, batch_statistics

__all__ = ["batch_normalization", "batch_normalization_test", "batch_normalization_train"]


class _View:
    """The inputs as (batch, channels, ...), where the axes that are kept form the channels."""

    def __init__(self, args: Arguments, inputs: TensorLike, axes: Any) -> None:
        self.args = args
        [x] = promote(args.tensor("inputs", inputs, ANY_RANK[1:], "with a batch axis"))
        if isinstance(axes, str):
            is_spatial = args.choice("axes", axes, ("per-activation", "spatial")) == "spatial"
            axes = [0, *range(2, x.ndim)] if is_spatial else [0]
        if not is_sequence(axes) or not len(axes):
            raise args.error(ValueError, "axes", "be a name, or one or more axes", axes)
        self.axes = sorted({args.axis("axes", d, x.ndim) + x.ndim for d in axes})
        kept = [d for d in range(x.ndim) if d not in self.axes]
        self.order = [self.axes[0], *kept, *self.axes[1:]]
        self.kept_sizes = [x.shape[d] for d in kept]
        self.moved = self.x = x.transpose(self.order)
        if len(kept) != 1:
            batch, *rest = (sizes_of(x)[d] for d in self.axes)
            self.x = self.moved.reshape((batch, math.prod(self.kept_sizes), *rest))

    def vector(self, name: str, value: TensorLike) -> TensorVariable:
        ranks = [len(self.kept_sizes), len(self.order)]
        tensor = self.args.tensor(name, value, ranks, "those that are kept or all")
        if tensor.ndim == len(self.order):
            tensor = pt.specify_broadcastable(tensor, *self.axes).squeeze(self.axes)
        if any(tensor.broadcastable):
            tensor = pt.broadcast_to(tensor, self.kept_sizes)
        return tensor.flatten()

    def like_parameter(self, vector: TensorVariable, like: TensorLike) -> TensorVariable:
        value = vector if len(self.kept_sizes) == 1 else vector.reshape(self.kept_sizes)
        is_full = pt.as_tensor(like).ndim == len(self.order)
        return pt.expand_dims(value, self.axes) if is_full else value

    def like_inputs(self, y: TensorVariable) -> TensorVariable:
        y = y if self.x is self.moved else y.reshape(sizes_of(self.moved))
        return y.transpose(np.argsort(self.order).tolist())


def batch_normalization(
    inputs: TensorLike,
    gamma: TensorLike,
    beta: TensorLike,
    mean: TensorLike,
    std: TensorLike,
    mode: str = "low_mem",
) -> TensorVariable:
    """``(inputs - mean) * (gamma / std) + beta``, where all broadcast. `mode` has no effect."""
    Arguments("batch_normalization").choice("mode", mode, ("low_mem", "high_mem"))
    return pt.sub(inputs, mean) * pt.true_div(gamma, std) + beta


def batch_normalization_train(
    inputs: TensorLike,
    gamma: TensorLike,
    beta: TensorLike,
    axes: Any = "per-activation",
    epsilon: float = 1e-4,
    running_average_factor: TensorLike = 0.1,
    running_mean: TensorLike | None = None,
    running_var: TensorLike | None = None,
) -> tuple[TensorVariable, ...]:
    """Normalise by the batch's own statistics.

    Parameters
    ----------
    inputs, gamma, beta : tensor_like
        The data, the scale and the shift.
    axes : "per-activation", "spatial" or tuple of int
    epsilon : float
        Added to the variance.
    running_average_factor : tensor_like
        The batch's share in the new running averages.
    running_mean, running_var : tensor_like, optional
        Both or neither.

    Returns
    -------
    out, mean, invstd : TensorVariable
    new_running_mean, new_running_var : TensorVariable
        Only if the old ones are given. The batch's variance in the average is unbiased.

    Examples
    --------
    >>> from pytensor_ops.theano.bn import batch_normalization_train
    >>> results = batch_normalization_train([[1.0], [5.0]], [1.0], [0.0], epsilon=0)
    >>> [result.eval().tolist() for result in results]
    [[[-1.0], [1.0]], [3.0], [0.5]]
    """
    args = Arguments("batch_normalization_train")
    if (running_mean is None) != (running_var is None):
        raise ValueError(f"{args.function}: give both running_mean and running_var, or neither")
    view, epsilon = _View(args, inputs, axes), args.real("epsilon", epsilon, least=0)
    y = batch_norm(view.x, view.vector("gamma", gamma), view.vector("beta", beta), epsilon=epsilon)
    mean, variance = (view.like_parameter(v, gamma) for v in batch_statistics(view.x))
    results = [view.like_inputs(y), mean, 1 / pt.sqrt(variance + np.array(epsilon, mean.dtype))]
    if running_mean is not None and running_var is not None:
        count = (view.x.size // view.x.shape[1]).astype(mean.dtype)
        for given, new in [(running_mean, mean), (running_var, variance * (count / (count - 1)))]:
            old = pt.as_tensor(given)
            share = pt.cast(running_average_factor, old.dtype)
            old = pt.specify_broadcastable(old, *view.axes) if old.ndim == len(view.order) else old
            results.append(((1 - share) * old + share * new).astype(old.dtype))
    return tuple(results)


def batch_normalization_test(
    inputs: TensorLike,
    gamma: TensorLike,
    beta: TensorLike,
    mean: TensorLike,
    var: TensorLike,
    axes: Any = "per-activation",
    epsilon: float = 1e-4,
) -> TensorVariable:
    """Normalise by a given mean and variance. The rest is as in `batch_normalization_train`.

    Examples
    --------
    >>> from pytensor_ops.theano.bn import batch_normalization_test
    >>> batch_normalization_test([[5.0]], [1.0], [0.0], [1.0], [4.0], epsilon=0).eval().tolist()
    [[2.0]]
    """
    view = _View(Arguments("batch_normalization_test"), inputs, axes)
    named = {"gamma": gamma, "beta": beta, "mean": mean, "var": var}
    weight, bias, *statistics = (view.vector(*item) for item in named.items())
    return view.like_inputs(
        batch_norm(view.x, weight, bias, statistics=statistics, epsilon=epsilon)
    )
