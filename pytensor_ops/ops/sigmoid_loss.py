"""Cross-entropy of independent yes-or-no logits."""

import pytensor.tensor as pt
from pytensor.graph.basic import Apply
from pytensor.tensor import TensorLike, TensorVariable

from pytensor_ops.ops._arguments import ANY_RANK, Arguments, promote
from pytensor_ops.ops._base import NativeOp, Variables
from pytensor_ops.ops._declarations import Batching

__all__ = ["sigmoid_cross_entropy"]


class SigmoidLossOp(NativeOp):
    operation = "sigmoid_loss"
    batching = Batching.ANY_RANK

    def may_overwrite(self, node: Apply) -> list[tuple[int, int]]:
        return [(0, i) for i in reversed(range(len(node.inputs)))]


class SigmoidLoss(SigmoidLossOp):
    """logits, targets -> the loss of each"""

    def graph(self, inputs: Variables) -> Variables:
        x, targets = inputs
        distance, wrong = pt.switch(x < 0, -x, x), pt.switch(x < 0, targets, 1 - targets)
        hidden = pt.eq(wrong, 0) & pt.isinf(x)
        return [pt.log1p(pt.exp(-distance)) + wrong * pt.switch(hidden, 0, distance)]

    def gradients(self, inputs: Variables, upstream: TensorVariable) -> Variables:
        return [self.relative(SigmoidLossGrad)(*inputs, upstream), -inputs[0] * upstream]


class SigmoidLossGrad(SigmoidLossOp):
    """logits, targets, dloss -> dloss * (sigmoid(logits) - targets)"""

    def graph(self, inputs: Variables) -> Variables:
        x, targets, d_loss = inputs
        return [d_loss * ((1 - targets) * pt.sigmoid(x) - targets * pt.sigmoid(-x))]


def sigmoid_cross_entropy(logits: TensorLike, targets: TensorLike) -> TensorVariable:
    """``-targets * log(p) - (1 - targets) * log(1 - p)``, where ``p = sigmoid(logits)``.

    This is the binary cross-entropy. Nothing overflows, and the small loss and gradient of a large,
    correct logit keep their relative accuracy.

    Parameters
    ----------
    logits : tensor_like
        Of any shape.
    targets : tensor_like
        Probabilities, or zeros and ones, with the shape of `logits`. An infinite logit that agrees
        with its target has a loss of 0.

    Returns
    -------
    TensorVariable
        One loss for each logit.

    Examples
    --------
    >>> import pytensor_ops as po
    >>> po.sigmoid_cross_entropy([0.0, 1000.0, 1000.0], [1, 1, 0]).eval().round(3).tolist()
    [0.693, 0.0, 1000.0]
    """
    args = Arguments("sigmoid_cross_entropy")
    logits = args.tensor("logits", logits, ANY_RANK, "any shape")
    targets = args.tensor("targets", targets, [logits.ndim], "like logits")
    return SigmoidLoss(function=args.function)(*promote(logits, targets))
