"""Softmax and cross-entropy. One kernel computes them all, and their gradients."""

from typing import Any, ClassVar

import pytensor.tensor as pt
from pytensor.graph.basic import Apply
from pytensor.tensor import TensorLike, TensorVariable

from pytensor_ops._native.call import Result
from pytensor_ops.ops._arguments import ANY_RANK, LONGEST, Arguments, promote
from pytensor_ops.ops._base import NativeOp, SymbolicShape, Variables, with_props
from pytensor_ops.ops._declarations import (
    Batching,
    Index,
    Uses,
)

__all__ = ["log_softmax", "softmax", "softmax_cross_entropy", "sparse_softmax_cross_entropy"]


@with_props
class RowOp(NativeOp):
    operation = "softmax"
    batching = Batching.ANY_RANK
    formula: ClassVar[str]  # One of kFormulaNames in common_src/ops/softmax.h.

    axis: int  # Counted from the end, so that new leading axes leave it alone.

    def options(self) -> dict[str, Any]:
        return super().options() | {"formula": self.formula}

    def row_sum(self, x: TensorVariable) -> TensorVariable:
        return x.sum(self.axis, keepdims=True)

    def softmax_gradient(self, x: TensorVariable, dy: TensorVariable) -> TensorVariable:
        return self.relative(SoftmaxGrad)(self.relative(Softmax)(x), dy)


class Softmax(RowOp):
    """x -> y"""

    formula = "softmax"

    def gradients(self, inputs: Variables, upstream: TensorVariable) -> Variables:
        return [self.softmax_gradient(inputs[0], upstream)]


class SoftmaxGrad(RowOp):
    """y, dy -> y * (dy - sum(y * dy))"""

    formula = "softmax gradient"

    def gradients(self, inputs: Variables, upstream: TensorVariable) -> Variables:
        y, dy = inputs
        d_y = upstream * (dy - self.row_sum(y * dy)) - dy * self.row_sum(y * upstream)
        return [d_y, self(y, upstream)]


class LogSoftmax(RowOp):
    """x -> y"""

    formula = "log softmax"

    def gradients(self, inputs: Variables, upstream: TensorVariable) -> Variables:
        return [self.relative(LogSoftmaxGrad)(self(*inputs), upstream)]


class LogSoftmaxGrad(RowOp):
    """y, dy -> dy - exp(y) * sum(dy)"""

    formula = "log softmax gradient"

    def gradients(self, inputs: Variables, upstream: TensorVariable) -> Variables:
        y, dy = inputs
        weighted = upstream * pt.exp(y)
        return [-weighted * self.row_sum(dy), upstream - self.row_sum(weighted)]


@with_props
class LossOp(RowOp):
    sparse: bool  # Whether input 1 is labels, rather than targets.
    label_smoothing: float = 0.0
    ignore_index: int | None = None

    def integer_inputs(self) -> Uses:
        labels = Index(0, lambda inputs, outputs: inputs[0][self.axis] - 1, self.ignore_index)
        return {1: labels} if self.sparse else {}

    def options(self) -> dict[str, Any]:
        return super().options() | {"formula": "sparse " * self.sparse + self.formula}


class CrossEntropy(LossOp):
    """logits, targets or labels -> the loss of each row"""

    formula = "loss"

    def results(self, inputs: Variables) -> list[Result]:
        return [Result(inputs[0].dtype, inputs[0].ndim - 1)]

    def output_shapes(self, shapes: list[SymbolicShape]) -> list[SymbolicShape]:
        rows = list(shapes[0])
        del rows[self.axis]
        return [rows]

    def gradients(self, inputs: Variables, upstream: TensorVariable) -> Variables:
        d_logits = self.relative(CrossEntropyGrad)(*inputs, upstream)
        if self.sparse:
            return [d_logits]
        return [d_logits, self.relative(CrossEntropyGradTargets)(*inputs, upstream)]


class CrossEntropyGradTargets(LossOp):
    """logits, targets, dloss -> -dloss * log_softmax(logits), where a zero hides a logit of -inf

    It is an Op so that its own derivatives, which `pushforward` takes, keep that rule too.
    """

    formula = "loss gradient of targets"

    def differentiable(self, node: Apply) -> list[bool]:
        return [True, False, True]

    def gradients(self, inputs: Variables, upstream: TensorVariable) -> Variables:
        logits, _, d_loss = inputs
        d_logits = self.relative(CrossEntropyGrad)(logits, upstream, d_loss)
        return [d_logits, None, self.relative(CrossEntropy)(logits, upstream)]


class CrossEntropyGrad(LossOp):
    """logits, targets or labels, dloss -> dloss * (softmax(logits) * sum(targets) - targets)"""

    formula = "loss gradient"

    def gradients(self, inputs: Variables, upstream: TensorVariable) -> Variables:
        logits, targets, d_loss = inputs
        weight = pt.expand_dims(d_loss, self.axis)
        total = 1 if self.sparse else self.row_sum(targets)
        d_logits = weight * total * self.softmax_gradient(logits, upstream)
        slope = (upstream * self(logits, targets, pt.ones_like(d_loss))).sum(self.axis)
        if self.ignore_index is not None:
            ignored = pt.expand_dims(pt.eq(targets, self.ignore_index), self.axis)
            d_logits = pt.switch(ignored, 0, d_logits)
        if self.sparse:
            return [d_logits, None, slope]
        mean = self.row_sum(upstream * self.relative(Softmax)(logits))
        return [d_logits, weight * (mean - upstream), slope]


class CrossEntropyGradAndLoss(LossOp):
    """logits, labels, dloss -> CrossEntropyGrad's output and CrossEntropy's, in one pass"""

    formula = "loss gradient and loss"

    def results(self, inputs: Variables) -> list[Result]:
        return [Result(inputs[0].dtype, inputs[i].ndim) for i in (0, 1)]

    def output_shapes(self, shapes: list[SymbolicShape]) -> list[SymbolicShape]:
        return shapes[:2]

    def joint_gradients(self, inputs: Variables, upstreams: Variables) -> Variables:
        d_logits, _, d_upstream = self.relative(CrossEntropyGrad).gradients(inputs, upstreams[0])
        [through_loss] = self.relative(CrossEntropy).gradients(inputs[:2], upstreams[1])
        return [d_logits + through_loss, None, d_upstream]


def _normalise(cls: type[RowOp], function: str, x: TensorLike, axis: int) -> TensorVariable:
    args = Arguments(function)
    [x] = promote(args.tensor("x", x, ANY_RANK, "any shape"))
    op = cls(function=function, axis=args.axis("axis", axis, max(x.ndim, 1)))
    return op(x) if x.ndim else op(x[None])[0]


def softmax(x: TensorLike, axis: int = -1) -> TensorVariable:
    """Turn scores into probabilities that sum to 1 along an axis.

    Parameters
    ----------
    x : tensor_like
        Of any shape.
    axis : int
        The axis of the classes, such as 1 for the channels of an image.

    Returns
    -------
    TensorVariable
        With the shape of `x`.

    Notes
    -----
    A row that holds ``+inf`` or NaN, or only ``-inf``, gives NaN. A probability near or below the
    smallest normal float may come out as 0. When one class has nearly all the probability, the
    small loss and gradient keep their relative accuracy. All this holds for `log_softmax` and the
    two softmax losses too.

    ``log(softmax(x))`` is rewritten to `log_softmax`, even with indexing, reshaping or transposing
    between the two, and its gradient becomes stable too. For a stable second derivative, write
    `log_softmax` yourself.

    Examples
    --------
    >>> import pytensor_ops as po
    >>> po.softmax([[1000.0, 1000.0], [0.0, float("-inf")]]).eval().tolist()
    [[0.5, 0.5], [1.0, 0.0]]
    """
    return _normalise(Softmax, "softmax", x, axis)


def log_softmax(x: TensorLike, axis: int = -1) -> TensorVariable:
    """Compute the logarithm of `softmax`, which stays finite where a probability underflows.

    Parameters
    ----------
    x : tensor_like
        Of any shape.
    axis : int
        The axis of the classes.

    Returns
    -------
    TensorVariable
        With the shape of `x`.

    Examples
    --------
    >>> import pytensor_ops as po
    >>> po.log_softmax([0.0, -1000.0]).eval().tolist()
    [0.0, -1000.0]
    """
    return _normalise(LogSoftmax, "log_softmax", x, axis)


def softmax_cross_entropy(
    logits: TensorLike, targets: TensorLike, *, axis: int = -1
) -> TensorVariable:
    """Compute the cross-entropy ``-sum(targets * log_softmax(logits), axis)``.

    The loss and its gradient each take one pass over the data. See `softmax` for infinities and
    NaN.

    Parameters
    ----------
    logits : tensor_like
        Scores, with one or more axes.
    targets : tensor_like
        Weights with the shape of `logits`, which need not sum to 1. A zero contributes 0, even
        against a logit of ``-inf``.
    axis : int
        The axis of the classes.

    Returns
    -------
    TensorVariable
        One loss for each row: the shape of `logits` without `axis`. Take their mean yourself.

    Examples
    --------
    >>> import pytensor_ops as po
    >>> po.softmax_cross_entropy([[0.0, 0.0]], [[0.25, 0.75]]).eval().round(3).tolist()
    [0.693]
    """
    args = Arguments("softmax_cross_entropy")
    logits = args.tensor("logits", logits, ANY_RANK[1:], "with an axis of classes")
    targets = args.tensor("targets", targets, [logits.ndim], "like logits")
    op = CrossEntropy(
        function=args.function, axis=args.axis("axis", axis, logits.ndim), sparse=False
    )
    return op(*promote(logits, targets))


def sparse_softmax_cross_entropy(
    logits: TensorLike,
    labels: TensorLike,
    *,
    axis: int = -1,
    label_smoothing: float = 0.0,
    ignore_index: int | None = None,
) -> TensorVariable:
    """Compute the cross-entropy for integer labels: ``-log_softmax(logits)`` at each row's label.

    The loss and its gradient each take one pass over the data. See `softmax` for infinities and
    NaN.

    Parameters
    ----------
    logits : tensor_like
        Scores, with one or more axes.
    labels : tensor_like of int
        With the shape of `logits` without `axis`. A label outside ``range(classes)`` is a
        ValueError.
    axis : int
        The axis of the classes, such as 1 to label each pixel of ``(batch, classes, H, W)``.
    label_smoothing : float
        From 0 to 1: this share of each row's target is spread evenly over all the classes.
    ignore_index : int, optional
        A row with this label has a loss and a gradient of 0, whatever its logits. Unlike in
        PyTorch, ``mean()`` still counts that row. The last example leaves it out.

    Returns
    -------
    TensorVariable
        One loss for each label. Take their mean yourself.

    Examples
    --------
    >>> import pytensor_ops as po
    >>> po.sparse_softmax_cross_entropy([[0.0, 0.0], [9.0, 0.0]], [1, 0]).eval().round(3).tolist()
    [0.693, 0.0]
    >>> import pytensor.tensor as pt
    >>> labels = pt.as_tensor([1, -1])
    >>> losses = po.sparse_softmax_cross_entropy(pt.zeros((2, 2)), labels, ignore_index=-1)
    >>> (losses.sum() / pt.maximum(pt.neq(labels, -1).sum(), 1)).eval().round(3).item()
    0.693
    """
    args = Arguments("sparse_softmax_cross_entropy")
    logits = args.tensor("logits", logits, ANY_RANK[1:], "with an axis of classes")
    labels = args.index_tensor(
        "labels", labels, [logits.ndim - 1], "those of logits but the classes"
    )
    if ignore_index is not None:
        ignore_index = args.integer("ignore_index", ignore_index, least=-LONGEST)
    op = CrossEntropy(
        function=args.function,
        axis=args.axis("axis", axis, logits.ndim),
        sparse=True,
        label_smoothing=args.real("label_smoothing", label_smoothing, least=0, most=1),
        ignore_index=ignore_index,
    )
    return op(*promote(logits), labels)
