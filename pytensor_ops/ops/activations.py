"""ReLU, and sine with cosine."""

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply
from pytensor.tensor import TensorLike, TensorVariable

from pytensor_ops._native.call import Result
from pytensor_ops.ops._arguments import ANY_RANK, Arguments, promote
from pytensor_ops.ops._base import NativeOp, SymbolicShape, Variables, with_props
from pytensor_ops.ops._declarations import Batching

__all__ = ["relu", "relu6", "sincos"]


@with_props
class RectifierOp(NativeOp):
    batching = Batching.ANY_RANK

    capped: bool  # At 6.

    def may_overwrite(self, node: Apply) -> list[tuple[int, int]]:
        return [(0, i) for i in reversed(range(len(node.inputs)))]


class Relu(RectifierOp):
    """x -> y"""

    operation = "relu"

    def graph(self, inputs: Variables) -> Variables:
        # Under Numba a `switch` would be a branch, and twice as slow.
        [x] = inputs
        # With x's rank, so that they are constants of the loop and not arrays.
        low, high = (np.full((1,) * x.ndim, bound, x.dtype) for bound in (0, 6))
        return [pt.minimum(pt.maximum(x, low), high) if self.capped else pt.maximum(x, low)]

    def gradients(self, inputs: Variables, upstream: TensorVariable) -> Variables:
        # From y, so that nothing needs x afterwards, and y can take its place.
        return [self.relative(ReluGrad)(self(*inputs), upstream)]


class ReluGrad(RectifierOp):
    """y, dy -> dx"""

    operation = "relu_grad"

    def graph(self, inputs: Variables) -> Variables:
        y, dy = inputs
        return [pt.switch((y <= 0) | (y >= 6) if self.capped else y <= 0, 0, dy)]

    def gradients(self, inputs: Variables, upstream: TensorVariable) -> Variables:
        return [inputs[0].zeros_like(), self(inputs[0], upstream)]


class SinCos(NativeOp):
    """x -> sin(x), cos(x)"""

    operation = "sincos"
    batching = Batching.ANY_RANK

    def results(self, inputs: Variables) -> list[Result]:
        return super().results(inputs) * 2

    def output_shapes(self, shapes: list[SymbolicShape]) -> list[SymbolicShape]:
        return shapes * 2

    def may_overwrite(self, node: Apply) -> list[tuple[int, int]]:
        return [(0, 0)]

    def joint_gradients(self, inputs: Variables, upstreams: Variables) -> Variables:
        sine, cosine = self(*inputs)
        return [upstreams[0] * cosine - upstreams[1] * sine]


def _operand(function: str, x: TensorLike) -> TensorVariable:
    return promote(Arguments(function).tensor("x", x, ANY_RANK, "any shape"))[0]


def relu(x: TensorLike) -> TensorVariable:
    """``max(x, 0)``. NaN passes, and the gradient at 0 is 0.

    Parameters
    ----------
    x : tensor_like
        Of any shape.

    Returns
    -------
    TensorVariable
        With the shape of `x`.

    Examples
    --------
    >>> import pytensor_ops as po
    >>> po.relu([-1.0, 2.0, float("nan")]).eval().tolist()
    [0.0, 2.0, nan]
    """
    return Relu(function="relu", capped=False)(_operand("relu", x))


def relu6(x: TensorLike) -> TensorVariable:
    """``min(max(x, 0), 6)``. NaN passes, and the gradient at 0 and at 6 is 0.

    Parameters
    ----------
    x : tensor_like
        Of any shape.

    Returns
    -------
    TensorVariable
        With the shape of `x`.

    Examples
    --------
    >>> import pytensor_ops as po
    >>> po.relu6([-1.0, 2.0, 7.0]).eval().tolist()
    [0.0, 2.0, 6.0]
    """
    return Relu(function="relu6", capped=True)(_operand("relu6", x))


def sincos(x: TensorLike) -> tuple[TensorVariable, TensorVariable]:
    """The sine and the cosine, in one pass.

    Parameters
    ----------
    x : tensor_like
        Angles in radians, of any shape.

    Returns
    -------
    sin, cos : TensorVariable
        With the shape of `x`.

    Examples
    --------
    >>> import pytensor_ops as po
    >>> [value.eval().round(3).tolist() for value in po.sincos([0.0, 1.0])]
    [[0.0, 0.841], [1.0, 0.54]]
    """
    sine, cosine = SinCos(function="sincos")(_operand("sincos", x))
    return sine, cosine
