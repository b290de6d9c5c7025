"""Batch, group, instance, layer and RMS norms. common_src/ops/norm.h shows how they view x."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply
from pytensor.tensor import TensorLike, TensorVariable

from pytensor_ops._native.call import Result
from pytensor_ops.ops._arguments import ANY_RANK, Arguments, Ints, cast, is_sequence, promote
from pytensor_ops.ops._base import (
    NativeOp,
    SymbolicShape,
    Variables,
    sizes_of,
    wide_integers,
    with_props,
)
from pytensor_ops.ops._declarations import Batching, Integers, Uses
from pytensor_ops.ops._folding import folded
from pytensor_ops.ops._norm_formulas import Formulas, split_by_role

__all__ = [
    "batch_norm",
    "batch_norm_updates",
    "batch_statistics",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "rms_norm",
]

# The positions of the statistics (mean, variance, and the mean's remainder) among an Op's inputs.
STATISTICS = slice(3, 6)


@with_props
class NormOp(NativeOp):
    batching = Batching.ANY_RANK

    # How many sample, outer, channel and inner axes x has. Any before these are stacks.
    axes: tuple[int, ...]
    groups: int = 0  # 0 for as many as there are channels.
    centered: bool = True  # Otherwise the mean counts as 0.

    def statistics_results(self, x: TensorVariable) -> list[Result]:
        return [Result(x.dtype, x.ndim - sum(self.axes[1:]) + 1)] * 3

    def statistics_shapes(self, x_shape: SymbolicShape) -> list[SymbolicShape]:
        stacks, samples, _, channels, _ = split_by_role(x_shape, self.axes)
        return [(*stacks, *samples, self.groups or channels[0])] * 3

    def graph(self, inputs: Variables) -> Variables:
        return getattr(Formulas(self, inputs[0]), self.operation)(*inputs[1:])


class Moments(NormOp):
    """x -> statistics"""

    operation = "moments"

    def results(self, inputs: Variables) -> list[Result]:
        return self.statistics_results(inputs[0])

    def output_shapes(self, shapes: list[SymbolicShape]) -> list[SymbolicShape]:
        return self.statistics_shapes(shapes[0])


@with_props
class NormalizeOp(NormOp):
    epsilon: float
    # Whether the statistics are the Moments of x. Then x's gradient includes the part that flows
    # through them, and they get none themselves.
    own: bool = True

    def options(self) -> dict[str, Any]:
        return super().options() | {"activation": "none", "parameter": 0.0}

    def is_connected(self, position: int) -> bool:
        return not (self.own and STATISTICS.start <= position < STATISTICS.stop)

    def differentiable(self, node: Apply) -> list[bool]:
        return [self.is_connected(i) for i in range(len(node.inputs))]

    def joint_gradients(self, inputs: Variables, upstreams: Variables) -> Variables:
        gradients = super().joint_gradients(inputs, upstreams)
        return [g if self.is_connected(i) else None for i, g in enumerate(gradients)]


class Normalize(NormalizeOp):
    """x, weight, bias, statistics -> y"""

    operation = "normalize"

    def may_overwrite(self, node: Apply) -> list[tuple[int, int]]:
        return [(0, 0)]

    def gradients(self, inputs: Variables, upstream: TensorVariable) -> Variables:
        dweight, dbias, dx = self.relative(NormalizeGrad)(*inputs, upstream)
        if self.own:
            return [dx, dweight, dbias]
        weight, variance, number = inputs[1], inputs[4], np.dtype(dx.dtype).type
        padded = variance + number(self.epsilon)
        dmean = -dbias * weight / pt.sqrt(padded)
        return [dx, dweight, dbias, dmean, number(-0.5) * dweight * weight / padded, dmean]


@with_props
class NormalizeGrad(NormalizeOp):
    """x, weight, bias, statistics, dy -> dweight, dbias, [dx]"""

    operation = "normalize_grad"

    gives_dx: bool = True

    def results(self, inputs: Variables) -> list[Result]:
        likes = [inputs[1], inputs[1], inputs[0]][: 2 + self.gives_dx]
        return [Result(like.dtype, like.ndim) for like in likes]

    def output_shapes(self, shapes: list[SymbolicShape]) -> list[SymbolicShape]:
        return [shapes[1], shapes[1], shapes[0]][: 2 + self.gives_dx]

    def may_overwrite(self, node: Apply) -> list[tuple[int, int]]:
        return [(2, 6), (2, 0)] if self.gives_dx else []

    def for_outputs(self, used: list[int]) -> NativeOp | None:
        return self.changed(gives_dx=False) if used == [0, 1] else None


@with_props
class RunningAverages(NativeOp):
    """The old mean and variance, the batch's, its values per channel -> the new two"""

    operation = "running_averages"
    batching = Batching.LOOP

    momentum: float

    def integer_inputs(self) -> Uses:
        return {4: Integers.SETTING}

    def results(self, inputs: Variables) -> list[Result]:
        return super().results(inputs) * 2

    def output_shapes(self, shapes: list[SymbolicShape]) -> list[SymbolicShape]:
        return shapes[:2]

    def graph(self, inputs: Variables) -> Variables:
        old_mean, old_variance, mean, variance, count = inputs
        old, new = (np.array(share, mean.dtype) for share in (1 - self.momentum, self.momentum))
        unbiased = variance * (count.astype(mean.dtype) / (count - 1).astype(mean.dtype))
        return [old * old_mean + new * mean, old * old_variance + new * unbiased]

    def joint_gradients(self, inputs: Variables, upstreams: Variables) -> Variables:
        return super().joint_gradients(inputs, upstreams)[:4]


def _images(
    args: Arguments, x: TensorLike, channels_last: bool, least_rank: int = 2
) -> tuple[TensorVariable, int, int]:
    """x, and how many spatial axes it has before its channels and after them."""
    channels_last = args.flag("channels_last", channels_last)
    layout = "(batch, *spatial, channels)" if channels_last else "(batch, channels, *spatial)"
    tensor = args.tensor("x", x, ANY_RANK[least_rank:], layout)
    return (tensor, tensor.ndim - 2, 0) if channels_last else (tensor, 0, tensor.ndim - 2)


def _per_channel(args: Arguments, name: str, value: TensorLike) -> TensorVariable:
    return args.tensor(name, value, [1], "(channels,)")


def _filled(shape: Sequence[Any], value: int, dtype: str) -> TensorVariable:
    if all(isinstance(size, int) for size in shape):
        return pt.constant(np.full(shape, value, dtype), dtype=dtype)
    return pt.full(shape, value, dtype)


def _normalize(
    args: Arguments,
    x: TensorVariable,
    weight: TensorLike | None,
    bias: TensorLike | None,
    epsilon: float,
    statistics: Variables = (),
    layout: str = "(channels,)",
    **view: Any,
) -> TensorVariable:
    epsilon = args.real("epsilon", epsilon, least=0)
    op = Normalize(function=args.function, epsilon=epsilon, own=not statistics, **view)
    given = {
        name: args.tensor(name, value, [op.axes[2]], layout)
        for name, value in [("weight", weight), ("bias", bias)]
        if value is not None
    }
    x, *statistics = promote(x, *statistics, *given.values())[: 1 + len(statistics)]
    shape = split_by_role(sizes_of(x), op.axes)[3]
    parameters = [
        cast(given[name], x.dtype) if name in given else _filled(shape, default, x.dtype)
        for name, default in [("weight", 1), ("bias", 0)]
    ]
    if op.own:
        return op(x, *parameters, *op.relative(Moments)(x))
    return op(x, *parameters, *statistics, _filled(shape, 0, x.dtype))


def batch_norm(
    x: TensorLike,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    *,
    statistics: Sequence[TensorLike] | None = None,
    epsilon: float = 1e-5,
    channels_last: bool = False,
) -> TensorVariable:
    """Normalise each channel over the batch and the spatial axes, then scale and shift it.

    The result is ``(x - mean) / sqrt(variance + epsilon) * weight + bias``, with the biased
    variance.

    Parameters
    ----------
    x : tensor_like
        ``(batch, channels, *spatial)``, with any number of spatial axes.
    weight, bias : tensor_like, optional
        ``(channels,)``. By default ones and zeros.
    statistics : (mean, variance), optional
        Each ``(channels,)``. For inference, pass the running averages here. By default the batch's
        own statistics are used, as `batch_statistics` gives them. Gradients flow through the
        statistics in both cases.
    epsilon : float
        At least 0.
    channels_last : bool
        Whether `x` is ``(batch, *spatial, channels)``.

    Returns
    -------
    TensorVariable
        With the shape of `x`.

    Notes
    -----
    An axis that ``vectorize_graph`` adds does not join the batch: each entry along it gets its own
    statistics.

    These hold for the other norms too:

    - Results stay accurate when the mean is much larger than the spread.
    - A NaN or an infinity affects only the values that share its statistics.
    - A sum and an activation after the norm, as in ``relu(batch_norm(x) + skip)``, run in the
      norm's kernel, both forward and backward. ``pt.maximum(y, 0)`` counts as an activation.

    Examples
    --------
    >>> import pytensor_ops as po
    >>> po.batch_norm([[1.0], [5.0]], epsilon=0).eval().tolist()
    [[-1.0], [1.0]]
    >>> po.batch_norm([[1.0], [5.0]], statistics=([1.0], [4.0]), epsilon=0).eval().tolist()
    [[0.0], [2.0]]
    """
    args = Arguments("batch_norm")
    x, before, after = _images(args, x, channels_last)
    given = []
    if statistics is not None:
        if not is_sequence(statistics) or len(statistics) != 2:
            raise args.error(TypeError, "statistics", "be a pair (mean, variance)", statistics)
        names = "the mean", "the variance"
        given = [_per_channel(args, *named) for named in zip(names, statistics, strict=True)]
    return _normalize(args, x, weight, bias, epsilon, given, axes=(0, 1 + before, 1, after))


def _batch_moments(x: TensorVariable, before: int, after: int) -> Variables:
    # The very Op that batch_norm uses, so that the two merge. It has no error to name itself in.
    return Moments(function="batch_norm", axes=(0, 1 + before, 1, after))(*promote(x))[:2]


def batch_statistics(
    x: TensorLike, *, channels_last: bool = False
) -> tuple[TensorVariable, TensorVariable]:
    """Compute each channel's mean and biased variance.

    If the graph also holds a `batch_norm` of `x`, the two share the work.

    Parameters
    ----------
    x : tensor_like
        ``(batch, channels, *spatial)``, with any number of spatial axes.
    channels_last : bool
        Whether `x` is ``(batch, *spatial, channels)``.

    Returns
    -------
    mean, variance : TensorVariable
        ``(channels,)``. Both are 0 for an empty batch.

    Examples
    --------
    >>> import pytensor_ops as po
    >>> [value.eval().tolist() for value in po.batch_statistics([[1.0], [5.0]])]
    [[3.0], [4.0]]
    """
    mean, variance = _batch_moments(*_images(Arguments("batch_statistics"), x, channels_last))
    return mean, variance


def batch_norm_updates(
    x: TensorLike,
    running_mean: TensorVariable,
    running_var: TensorVariable,
    *,
    momentum: float = 0.1,
    channels_last: bool = False,
) -> dict[TensorVariable, TensorVariable]:
    """Make the updates of a batch norm's running averages, as in PyTorch.

    Each becomes ``(1 - momentum) * old + momentum * new``, where ``new`` is the batch's mean or its
    unbiased variance. If the graph also holds a `batch_norm` of `x`, the two share the work.

    Parameters
    ----------
    x : tensor_like
        ``(batch, channels, *spatial)``. Fewer than 2 values for each channel are a ValueError.
    running_mean, running_var : shared variable
        ``(channels,)``, of one float type.
    momentum : float
        From 0 to 1.
    channels_last : bool
        Whether `x` is ``(batch, *spatial, channels)``.

    Returns
    -------
    dict
        For the `updates` of `pytensor.function`.

    Examples
    --------
    >>> import numpy as np, pytensor, pytensor.tensor as pt, pytensor_ops as po
    >>> x, mean, variance = pt.matrix(), pytensor.shared(np.zeros(1)), pytensor.shared(np.ones(1))
    >>> updates = po.batch_norm_updates(x, mean, variance)
    >>> y = pytensor.function([x], po.batch_norm(x), updates=updates, mode="NATIVE")([[1], [5]])
    >>> [value.get_value().round(6).tolist() for value in (mean, variance)]
    [[0.3], [1.7]]
    """
    args = Arguments("batch_norm_updates")
    x, before, after = _images(args, x, channels_last)
    momentum = args.real("momentum", momentum, least=0, most=1)
    for name, running in [("running_mean", running_mean), ("running_var", running_var)]:
        if not isinstance(running, TensorVariable) or running.dtype not in ("float32", "float64"):
            raise args.error(TypeError, name, "be a float32 or float64 variable", running)
        _per_channel(args, name, running)
    if running_var is running_mean:
        raise args.error(ValueError, "running_var", "not be running_mean", running_var)
    statistics = [cast(value, running_mean.dtype) for value in _batch_moments(x, before, after)]
    with wide_integers():
        count = math.prod(n for d, n in enumerate(sizes_of(x)) if d != 1 + before)
        count = pt.as_tensor(count, dtype="int64")
    op = RunningAverages(function=args.function, momentum=momentum)
    new = op(running_mean, running_var, *statistics, count)
    return dict(zip((running_mean, running_var), new, strict=True))


def group_norm(
    x: TensorLike,
    groups: int,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    *,
    epsilon: float = 1e-5,
    channels_last: bool = False,
) -> TensorVariable:
    """Normalise each group of each sample's channels, then scale and shift each channel.

    Parameters
    ----------
    x : tensor_like
        ``(batch, channels, *spatial)``, with any number of spatial axes.
    groups : int
        How many groups of consecutive channels there are. It must divide the number of channels.
        Statistics are taken over one group and the spatial axes.
    weight, bias : tensor_like, optional
        ``(channels,)``. By default ones and zeros.
    epsilon : float
        Added to the biased variance. At least 0.
    channels_last : bool
        Whether `x` is ``(batch, *spatial, channels)``.

    Returns
    -------
    TensorVariable
        With the shape of `x`.

    See Also
    --------
    batch_norm : Its notes on accuracy, NaN and fusion apply here too.

    Examples
    --------
    >>> import pytensor_ops as po
    >>> po.group_norm([[1.0, 5.0, 30.0, 10.0]], 2).eval().round(4).tolist()
    [[-1.0, 1.0, 1.0, -1.0]]
    """
    args = Arguments("group_norm")
    x, before, after = _images(args, x, channels_last)
    groups = args.integer("groups", groups, least=1)
    return _normalize(args, x, weight, bias, epsilon, axes=(1, before, 1, after), groups=groups)


def instance_norm(
    x: TensorLike,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    *,
    epsilon: float = 1e-5,
    channels_last: bool = False,
) -> TensorVariable:
    """Normalise each channel of each sample over its spatial axes, then scale and shift it.

    Parameters
    ----------
    x : tensor_like
        ``(batch, channels, *spatial)``, with at least one spatial axis.
    weight, bias : tensor_like, optional
        ``(channels,)``. By default ones and zeros.
    epsilon : float
        Added to the biased variance. At least 0.
    channels_last : bool
        Whether `x` is ``(batch, *spatial, channels)``.

    Returns
    -------
    TensorVariable
        With the shape of `x`.

    See Also
    --------
    batch_norm : Its notes on accuracy, NaN and fusion apply here too.

    Examples
    --------
    >>> import pytensor_ops as po
    >>> po.instance_norm([[[1.0, 5.0], [30.0, 10.0]]]).eval().round(4).tolist()
    [[[-1.0, 1.0], [1.0, -1.0]]]
    """
    args = Arguments("instance_norm")
    x, before, after = _images(args, x, channels_last, least_rank=3)
    return _normalize(args, x, weight, bias, epsilon, axes=(1, before, 1, after))


def _normalize_along(
    args: Arguments,
    x: TensorLike,
    weight: TensorLike | None,
    bias: TensorLike | None,
    axis: Ints,
    epsilon: float,
    centered: bool,
) -> TensorVariable:
    x = args.tensor("x", x, ANY_RANK[1:], "any shape")
    named: Any = folded(axis)
    named = named if is_sequence(named) else [named]
    chosen = sorted({args.axis("axis", item, x.ndim) + x.ndim for item in named})
    if not 0 < len(chosen) == len(named):
        raise args.error(ValueError, "axis", "name one or more different axes", axis)
    others = [d for d in range(x.ndim) if d not in chosen]
    order, layout = others + chosen, "one for each normalised axis"
    is_in_order = order == sorted(order)
    view = {"axes": (len(others), 0, len(chosen), 0), "groups": 1, "centered": centered}
    x = x if is_in_order else x.transpose(order)
    y = _normalize(args, x, weight, bias, epsilon, (), layout, **view)
    return y if is_in_order else y.transpose(np.argsort(order).tolist())


def layer_norm(
    x: TensorLike,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    *,
    axis: Ints = -1,
    epsilon: float = 1e-5,
) -> TensorVariable:
    """``(x - mean) / sqrt(variance + epsilon) * weight + bias``, with statistics over `axis`.

    Parameters
    ----------
    x : tensor_like
        With at least one axis.
    weight, bias : tensor_like, optional
        With the sizes of the normalised axes, in the order that `x` has them. By default ones and
        zeros.
    axis : int or tuple of int
        The axes to normalise over. Unless they are the last axes, `x` is copied to put them last.
    epsilon : float
        Added to the biased variance. At least 0.

    Returns
    -------
    TensorVariable
        With the shape of `x`.

    See Also
    --------
    batch_norm : Its notes on accuracy, NaN and fusion apply here too.

    Examples
    --------
    >>> import pytensor_ops as po
    >>> po.layer_norm([[1.0, 5.0]], [1.0, 2.0], [0.0, 10.0]).eval().round(4).tolist()
    [[-1.0, 12.0]]
    """
    return _normalize_along(Arguments("layer_norm"), x, weight, bias, axis, epsilon, True)


def rms_norm(
    x: TensorLike, weight: TensorLike | None = None, *, axis: Ints = -1, epsilon: float = 1e-6
) -> TensorVariable:
    """``x / sqrt(mean(x**2) + epsilon) * weight``, with the mean over `axis`.

    Parameters
    ----------
    x : tensor_like
        With at least one axis.
    weight : tensor_like, optional
        With the sizes of the normalised axes, in the order that `x` has them. By default ones.
    axis : int or tuple of int
        The axes to normalise over. Unless they are the last axes, `x` is copied to put them last.
    epsilon : float
        At least 0.

    Returns
    -------
    TensorVariable
        With the shape of `x`.

    See Also
    --------
    batch_norm : Its notes on accuracy, NaN and fusion apply here too.

    Examples
    --------
    >>> import pytensor_ops as po
    >>> po.rms_norm([[1.0, 7.0]]).eval().round(4).tolist()
    [[0.2, 1.4]]
    """
    return _normalize_along(Arguments("rms_norm"), x, weight, None, axis, epsilon, False)
