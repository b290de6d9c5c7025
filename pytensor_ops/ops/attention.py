"""Scaled dot-product attention, which never stores its weights."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.graph.basic import Apply
from pytensor.tensor import TensorLike, TensorVariable
from pytensor.tensor.shape import Shape_i

from pytensor_ops import _compat
from pytensor_ops._native.call import CallSpec, Result
from pytensor_ops._native.options import pack
from pytensor_ops.ops._arguments import Arguments, cast, promote
from pytensor_ops.ops._base import NativeOp, SymbolicShape, Variables, wide_integers, with_props
from pytensor_ops.ops._declarations import Batching, Integers, Uses
from pytensor_ops.ops.softmax import softmax

__all__ = ["scaled_dot_product_attention"]

_RANKS = range(2, 19)  # Up to kMostLeading in common_src/ops/attention.h, and a matrix.


def _bits(axes: Sequence[int]) -> int:
    """Negative axes as the kernels take them: the last axis is the lowest bit."""
    return sum(1 << (-1 - axis) for axis in axes)


def _unit_axes(x: TensorVariable) -> list[int]:
    return [axis for axis in range(-x.ndim, 0) if x.type.broadcastable[axis]]


def _broadcast_axes(x: TensorVariable, rank: int) -> tuple[int, ...]:
    return (*range(-rank, -x.ndim), *_unit_axes(x))


def _summed(x: TensorVariable, axes: Sequence[int]) -> TensorVariable:
    axes = [axis for axis in axes if not x.type.broadcastable[axis]]
    return x.sum(axes, keepdims=True) if axes else x


def _summed_like(gradient: TensorVariable, x: TensorVariable) -> TensorVariable:
    gradient = _summed(gradient, _broadcast_axes(x, gradient.ndim))
    return gradient.squeeze(tuple(range(gradient.ndim - x.ndim)))


def _mask_in(inputs: Variables) -> Variables:
    """A list of the mask, or an empty one. The other inputs come in threes."""
    return inputs[len(inputs) - len(inputs) % 3 :]


class _Formula:
    """Attention in PyTensor's own Ops, with all the weights in memory."""

    def __init__(self, op: "AttentionOp", inputs: Variables) -> None:
        q, k, v = inputs[:3]
        number = np.dtype(q.dtype).type
        depth = pt.maximum(q.shape[-1], 1).astype(q.dtype)
        self.scale = depth ** number(-0.5) if op.scale is None else number(op.scale)
        masks, conditions = _mask_in(inputs), []
        if op.causal:
            # Under JAX, `arange` takes a size only in this form.
            queries, keys = (pt.arange(Shape_i(x.ndim - 2)(x)) for x in (q, k))
            conditions.append(keys <= queries[:, None])
        conditions += [m if m.dtype == "bool" else pt.neq(m, number(-np.inf)) for m in masks]
        if not conditions:
            self.q, self.k, self.v, self.scores = q, k, v, self.scale * q @ k.mT
            self.weights = softmax(self.scores)
            return
        # A comparison's gradient would be zeros of floatX, which may be wider than our type.
        allowed = disconnected_grad(conditions[0] & conditions[-1])
        # Zeros in the rows that take no part keep any NaN of theirs out of the products.
        is_busy, is_used = allowed.any(-1, keepdims=True), allowed.any(-2, keepdims=True).mT
        self.q = pt.switch(is_busy, q, number(0))
        self.k, self.v = (pt.switch(is_used, x, number(0)) for x in (k, v))
        added = (m for m in masks if m.dtype != "bool")
        scores = sum(added, start=self.scale * self.q @ self.k.mT)
        self.scores = pt.switch(allowed, scores, number(-np.inf))
        self.weights = softmax(pt.switch(is_busy, self.scores, number(0))) * is_busy

    def score_gradients(self, dy: TensorVariable) -> TensorVariable:
        terms = self.weights * (dy @ self.v.mT)
        return terms - self.weights * terms.sum(-1, keepdims=True)


@with_props
class AttentionOp(NativeOp):
    """The leading axes of all the inputs broadcast, and each output has them all."""

    batching = Batching.BROADCAST

    causal: bool
    scale: float | None

    def options(self) -> dict[str, Any]:
        return {"causal": self.causal, "scale": () if self.scale is None else self.scale}

    def spec(self, inputs: Variables) -> CallSpec:
        options = self.options() | {"broadcast": [_bits(_unit_axes(x)) for x in inputs]}
        return super().spec(inputs)._replace(options=pack(options))

    def integer_inputs(self) -> Uses:
        return {-1: Integers.DATA}

    def leading_ranks(self, inputs: Variables) -> list[int]:
        return [x.ndim - 2 for x in inputs]

    def matrix_shapes(self, q: Any, k: Any, v: Any) -> list[SymbolicShape]:
        """The last two sizes of each output, from the shapes of the first three inputs."""
        raise NotImplementedError

    def results(self, inputs: Variables) -> list[Result]:
        count = len(self.matrix_shapes(*(x.type.shape for x in inputs[:3])))
        return [Result(inputs[0].dtype, max(x.ndim for x in inputs))] * count

    @wide_integers()
    def infer_shape(self, *args: Any) -> list[tuple[Any, ...]]:
        node, shapes = _compat.node_and_shapes(args)
        sizes: dict[int, Any] = {}
        for x, shape in reversed(list(zip(node.inputs, shapes, strict=True))):
            sizes |= {d: shape[d] for d in range(-x.ndim, -2) if not x.type.broadcastable[d]}
        return [
            (*(1 if y.type.broadcastable[d] else sizes[d] for d in range(-y.ndim, -2)), *matrix)
            for y, matrix in zip(node.outputs, self.matrix_shapes(*shapes[:3]), strict=True)
        ]


class Attention(AttentionOp):
    """q, k, v, any mask -> y, and the statistics that its gradients start from"""

    operation = "attention"
    laid_out_like = (0,)

    def matrix_shapes(self, q: Any, k: Any, v: Any) -> list[SymbolicShape]:
        return [(q[-2], v[-1]), (2, q[-2])]

    def graph(self, inputs: Variables) -> Variables:
        plain = _Formula(self, inputs)
        y = plain.weights @ plain.v
        highest = [x.max(-1, keepdims=True).mT for x in (plain.scores, plain.weights)]
        return [y, pt.concatenate(highest, -2)]

    def joint_gradients(self, inputs: Variables, upstreams: Variables) -> Variables:
        masks = _mask_in(inputs)
        operands = [*inputs[:3], *self(*inputs), upstreams[0], *masks]
        gradients = list(self.relative(AttentionGrad)(*operands))
        if masks and masks[0].dtype != "bool":
            summed = _broadcast_axes(masks[0], upstreams[0].ndim)
            gradients.append(self.relative(AttentionGradMask, summed=summed)(*operands))
        return list(map(_summed_like, gradients, inputs))


class AttentionGradOp(AttentionOp):
    """The inputs are q, k, v, y, its statistics, dy, and any mask.

    y and the statistics only save work. Derivatives reach q, k and v directly.
    """

    def differentiable(self, node: Apply) -> list[bool]:
        return [flag and i not in (3, 4) for i, flag in enumerate(super().differentiable(node))]

    def joint_gradients(self, inputs: Variables, upstreams: Variables) -> Variables:
        connected = self.differentiable(self.make_node(*inputs))
        gradients = super().joint_gradients(inputs, upstreams)
        return [g if flag else None for g, flag in zip(gradients, connected, strict=True)]


class AttentionGrad(AttentionGradOp):
    """... -> dq, dk, dv"""

    operation = "attention_grad"
    laid_out_like = (0, 1, 2)

    def matrix_shapes(self, q: Any, k: Any, v: Any) -> list[SymbolicShape]:
        return [q[-2:], k[-2:], v[-2:]]

    def graph(self, inputs: Variables) -> Variables:
        plain, dy = _Formula(self, inputs), inputs[5]
        ds = plain.scale * plain.score_gradients(dy)
        return [ds @ plain.k, ds.mT @ plain.q, plain.weights.mT @ dy]


@with_props
class AttentionGradMask(AttentionGradOp):
    """... -> the gradient of the scores, with size 1 on the `summed` axes"""

    operation = "attention_grad_mask"

    summed: tuple[int, ...]  # They are negative.

    def options(self) -> dict[str, Any]:
        return super().options() | {"summed": _bits(self.summed)}

    def matrix_shapes(self, q: Any, k: Any, v: Any) -> list[SymbolicShape]:
        return [(1 if -2 in self.summed else q[-2], 1 if -1 in self.summed else k[-2])]

    def graph(self, inputs: Variables) -> Variables:
        return [_summed(_Formula(self, inputs).score_gradients(inputs[5]), self.summed)]


def scaled_dot_product_attention(
    q: TensorLike,
    k: TensorLike,
    v: TensorLike,
    mask: TensorLike | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
) -> TensorVariable:
    """Compute ``softmax(scale * q @ k.mT + mask) @ v`` without storing the attention weights.

    Memory grows linearly with the numbers of queries and keys, for the gradients too.

    Parameters
    ----------
    q : tensor_like
        ``(..., queries, depth)``. Up to 16 leading axes broadcast between all four arrays, where
        they are missing or have a static size of 1.
    k : tensor_like
        ``(..., keys, depth)``.
    v : tensor_like
        ``(..., keys, width)``.
    mask : tensor_like, optional
        Broadcasts to ``(..., queries, keys)``. A boolean mask is true where a key takes part. A
        float mask is cast to the type of the other three arrays and added to the scores, and has a
        gradient. An integer mask is a TypeError.
    causal : bool
        Whether query ``i`` attends only to the keys ``j <= i``. It combines with `mask`. If `k`
        starts with cached keys from earlier steps, use `mask` instead.
    scale : float, optional
        By default ``1 / sqrt(depth)``.

    Returns
    -------
    TensorVariable
        ``(..., queries, width)``.

    Notes
    -----
    A query whose keys are all masked gives 0, and a masked key has no effect even if it holds NaN.
    On the CPU, a weight below ``exp(-50)`` times the largest in its row counts as 0. In float64
    that threshold is ``exp(-500)``.

    For grouped-query attention, give `q` the shape ``(batch, groups, heads, queries, depth)``, and
    pass ``k[:, :, None]`` and ``v[:, :, None]``.

    The operands are read in place, so the heads may be a transposed view, as in
    ``x.reshape((batch, tokens, heads, -1)).swapaxes(1, 2)``. In the "NATIVE" mode, transposing the
    result back copies nothing either.

    Second derivatives, and the "JAX" and "PYTORCH" modes, store all the weights. They ignore a NaN
    in a key only if every query masks that key. Those two modes need at least one key.

    Examples
    --------
    >>> import numpy as np, pytensor_ops as po
    >>> q = k = np.zeros((3, 8))
    >>> v = [[2.0], [4.0], [9.0]]
    >>> po.scaled_dot_product_attention(q, k, v, causal=True).eval().round(4).tolist()
    [[2.0], [3.0], [5.0]]
    """
    args = Arguments("scaled_dot_product_attention")
    inputs = promote(
        args.tensor("q", q, _RANKS, "(..., queries, depth)"),
        args.tensor("k", k, _RANKS, "(..., keys, depth)"),
        args.tensor("v", v, _RANKS, "(..., keys, width)"),
    )
    if mask is not None:
        mask = args.tensor("mask", mask, range(_RANKS.stop), "(..., queries, keys)")
        if "int" in mask.dtype:
            raise args.error(TypeError, "mask", "be boolean or float", mask.dtype)
        inputs.append(pt.atleast_2d(mask if mask.dtype == "bool" else cast(mask, inputs[0].dtype)))
    op = Attention(
        function=args.function,
        causal=args.flag("causal", causal),
        scale=None if scale is None else args.real("scale", scale),
    )
    return op(*inputs)[0]
