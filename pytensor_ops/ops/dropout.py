"""Dropout, whose mask is a function of a small random key."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import TensorLike, TensorVariable
from pytensor.tensor.random.type import RandomGeneratorType

from pytensor_ops.ops._arguments import ANY_RANK, Arguments, promote
from pytensor_ops.ops._base import NativeOp, Variables, with_props
from pytensor_ops.ops._declarations import Batching, Integers, Uses
from pytensor_ops.ops._folding import folded

__all__ = ["dropout"]


@with_props
class Dropout(NativeOp):
    """x, rate, a key of two int32 -> y"""

    operation = "dropout"
    # The mask follows an element's index, so a vectorised gradient must count from 0 in each copy.
    batching = Batching.LOOP

    def integer_inputs(self) -> Uses:
        return {2: Integers.DATA}

    def may_overwrite(self, node: Apply) -> list[tuple[int, int]]:
        return [(0, 0)]

    def differentiable(self, node: Apply) -> list[bool]:
        return [True, False, False]

    def gradients(self, inputs: Variables, upstream: TensorVariable) -> Variables:
        return [self.relative(Dropout)(upstream, *inputs[1:])]


def _checked_rate(args: Arguments, rate: Any, dtype: str) -> TensorVariable:
    if not isinstance(folded(rate), Variable):
        return pt.constant(np.array(args.real("rate", rate, least=0, most=1), dtype), dtype=dtype)
    rate = args.tensor("rate", rate, [0], "a scalar").astype(dtype)
    check = CheckAndRaise(ValueError, f"{args.function}: rate must be from 0 to 1")
    return check(rate, (rate >= 0) & (rate <= 1))


def dropout(x: TensorLike, rate: TensorLike, rng: Variable) -> tuple[Variable, TensorVariable]:
    """Set each element to 0 with probability `rate`, and scale the others by ``1 / (1 - rate)``.

    A function drops the same elements at every call unless it updates `rng`, as in the example.
    PyMC and pytensor-ml add that update by themselves. If ``vectorize_graph`` adds axes, the same
    mask is used all along them. PyTensor's "PYTORCH" mode does not support random generators, so it
    cannot run dropout.

    Parameters
    ----------
    x : tensor_like
        Of any shape.
    rate : float or scalar tensor
        From 0, which changes nothing, to 1, which gives zeros. It has no gradient.
    rng : RandomGeneratorVariable
        From `pt.random.shared_rng`, or the `next_rng` of an earlier draw.

    Returns
    -------
    next_rng : RandomGeneratorVariable
        For the next draw, or for the update of `rng`.
    y : TensorVariable
        With the shape of `x`.

    Examples
    --------
    >>> import numpy as np, pytensor, pytensor.tensor as pt, pytensor_ops as po
    >>> x, rng = pt.vector(), pt.random.shared_rng(seed=0)
    >>> next_rng, y = po.dropout(x, 0.75, rng)
    >>> noisy = pytensor.function([x], y, updates={rng: next_rng}, mode="NATIVE")
    >>> np.unique(noisy(np.ones(100))).tolist()
    [0.0, 4.0]
    """
    args = Arguments("dropout")
    [x] = promote(args.tensor("x", x, ANY_RANK, "any shape"))
    if not isinstance(getattr(rng, "type", None), RandomGeneratorType):
        raise args.error(TypeError, "rng", "be a generator from pt.random.shared_rng", rng)
    rate = _checked_rate(args, rate, x.dtype)
    # One of PyTensor's own draws, which every mode and every collector of updates knows.
    next_rng, key = pt.random.uniform(0, 2**30, size=2, rng=rng, return_next_rng=True)
    return next_rng, Dropout(function=args.function)(x, rate, key.astype("int32"))
