"""The Gaussian error linear unit."""

import math

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply
from pytensor.tensor import TensorLike, TensorVariable

from pytensor_ops.ops._arguments import ANY_RANK, Arguments, promote
from pytensor_ops.ops._base import NativeOp, Variables, with_props
from pytensor_ops.ops._declarations import Batching

__all__ = ["gelu"]

# Beyond this the gate is exactly 0 or 1, and x**3 might overflow.
_FLAT = 40


@with_props
class GeluOp(NativeOp):
    batching = Batching.ANY_RANK

    approximate: str  # One of kFormNames in common_src/ops/gelu.h.

    def may_overwrite(self, node: Apply) -> list[tuple[int, int]]:
        return [(0, i) for i in reversed(range(len(node.inputs)))]

    def gate_and_growth(self, x: TensorVariable) -> tuple[TensorVariable, TensorVariable]:
        """gate(x) and x * gate'(x), where y = x * gate(x)."""
        number = np.dtype(x.dtype).type  # A Python float could make the graph float64.
        x = pt.minimum(pt.maximum(x, number(-_FLAT)), number(_FLAT))
        if self.approximate == "none":
            density = number((2 * math.pi) ** -0.5) * pt.exp(number(-0.5) * x * x)
            return number(0.5) * pt.erfc(number(-(0.5**0.5)) * x), x * density
        linear, cubic = (number((8 / math.pi) ** 0.5 * factor) for factor in (1, 0.044715))
        logit = x * (linear + cubic * x * x)
        gate = pt.sigmoid(logit)
        return gate, x * (linear + 3 * cubic * x * x) * gate * pt.sigmoid(-logit)


class Gelu(GeluOp):
    """x -> y"""

    operation = "gelu"

    def graph(self, inputs: Variables) -> Variables:
        [x] = inputs
        return [pt.maximum(x, np.array(-_FLAT, x.dtype)) * self.gate_and_growth(x)[0]]

    def gradients(self, inputs: Variables, upstream: TensorVariable) -> Variables:
        return [self.relative(GeluGrad)(inputs[0], upstream)]


class GeluGrad(GeluOp):
    """x, dy -> dx"""

    operation = "gelu_grad"

    def graph(self, inputs: Variables) -> Variables:
        x, dy = inputs
        gate, growth = self.gate_and_growth(x)
        return [dy * (gate + growth)]


def gelu(x: TensorLike, *, approximate: str = "none") -> TensorVariable:
    """``x * Phi(x)``, where Phi is the standard normal distribution function.

    In both forms, tiny results keep their relative accuracy until they underflow, and
    ``gelu(-inf)`` is 0. For large negative and positive `x` the gradient is exactly 0 and 1. NaN
    gives NaN.

    Parameters
    ----------
    x : tensor_like
        Of any shape.
    approximate : {"none", "tanh"}
        "tanh" replaces Phi by ``(1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))) / 2``, as GPT-2
        does.

    Returns
    -------
    TensorVariable
        With the shape of `x`.

    Examples
    --------
    >>> import pytensor_ops as po
    >>> po.gelu([-1.0, 0.0, 2.0]).eval().round(4).tolist()
    [-0.1587, 0.0, 1.9545]
    """
    args = Arguments("gelu")
    form = args.choice("approximate", approximate, ("none", "tanh"))
    op = Gelu(function="gelu", approximate=form)
    return op(*promote(args.tensor("x", x, ANY_RANK, "any shape")))
