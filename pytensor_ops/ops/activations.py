"""Activations, and sine with cosine."""

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply
from pytensor.tensor import TensorLike, TensorVariable

from pytensor_ops._native.call import Result
from pytensor_ops.ops._arguments import ANY_RANK, Arguments, promote
from pytensor_ops.ops._base import NativeOp, SymbolicShape, Variables, with_props
from pytensor_ops.ops._declarations import Batching

__all__ = ["elu", "hardsigmoid", "hardswish", "leaky_relu", "relu", "relu6", "silu", "sincos"]

# Beyond this a sigmoid is exactly 0 or 1.
_FLAT = 800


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


@with_props
class ActivationOp(NativeOp):
    batching = Batching.ANY_RANK

    activation: str  # One of kKindNames in common_src/ops/activations.h.
    parameter: float = 0.0  # The leaky ReLU's slope, or the ELU's alpha.

    def may_overwrite(self, node: Apply) -> list[tuple[int, int]]:
        return [(0, i) for i in reversed(range(len(node.inputs)))]

    def value_and_slope(self, x: TensorVariable) -> tuple[TensorVariable, TensorVariable]:
        number = np.dtype(x.dtype).type  # A Python float could make the graph float64.
        parameter, one = number(self.parameter), number(1)
        if self.activation == "silu":
            floored = pt.maximum(x, number(-_FLAT))
            bounded = pt.minimum(floored, number(_FLAT))
            gate = pt.sigmoid(bounded)
            return floored * gate, gate * (one + bounded * pt.sigmoid(-bounded))
        if self.activation == "leaky_relu":
            slope = pt.switch(x <= 0, parameter, one)
            return x * slope, slope
        if self.activation == "elu":
            negative = pt.switch(x > 0, 0, x)
            value, slope = parameter * pt.expm1(negative), parameter * pt.exp(negative)
            return pt.switch(x > 0, x, value), pt.switch(x > 0, one, slope)
        is_flat = (x <= -3) | (x >= 3)
        bounded = pt.minimum(pt.maximum(x, number(-3)), number(3))
        gate = (bounded + number(3)) / number(6)
        if self.activation == "hardsigmoid":
            return gate, pt.switch(is_flat, 0, number(1 / 6))
        slope = pt.switch(is_flat, (x > 0).astype(x.dtype), (bounded + number(1.5)) / number(3))
        return pt.maximum(x, number(-3)) * gate, slope


class Activation(ActivationOp):
    """x -> y"""

    operation = "activation"

    def graph(self, inputs: Variables) -> Variables:
        return [self.value_and_slope(inputs[0])[0]]

    def gradients(self, inputs: Variables, upstream: TensorVariable) -> Variables:
        return [self.relative(ActivationGrad)(inputs[0], upstream)]


class ActivationGrad(ActivationOp):
    """x, dy -> dx"""

    operation = "activation_grad"

    def graph(self, inputs: Variables) -> Variables:
        x, dy = inputs
        return [dy * self.value_and_slope(x)[1]]

    def gradients(self, inputs: Variables, upstream: TensorVariable) -> Variables:
        # PyTensor gives the zero gradient of a comparison the type floatX.
        return [g.astype(upstream.dtype) for g in super().gradients(inputs, upstream)]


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


def _activate(function: str, x: TensorLike, parameter: float = 0.0) -> TensorVariable:
    op = Activation(function=function, activation=function, parameter=parameter)
    return op(_operand(function, x))


def relu(x: TensorLike) -> TensorVariable:
    """``max(x, 0)``. NaN gives NaN, and the gradient at 0 is 0.

    It works in place where it can. Next to an elementwise Op, as in ``relu(x @ w + b)``, it runs in
    the same loop as that Op.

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
    """``min(max(x, 0), 6)``. NaN gives NaN, and the gradient at 0 and at 6 is 0.

    Like `relu`, it works in place or joins a neighbouring loop where it can.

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


def silu(x: TensorLike) -> TensorVariable:
    """``x * sigmoid(x)``, also called swish.

    NaN gives NaN. At an infinity, the value and the gradient are their limits.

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
    >>> po.silu([-1.0, 0.0, 2.0]).eval().round(4).tolist()
    [-0.2689, 0.0, 1.7616]
    """
    return _activate("silu", x)


def leaky_relu(x: TensorLike, slope: float = 0.01) -> TensorVariable:
    """`x` where it is positive, and ``slope * x`` elsewhere. The gradient at 0 is `slope`.

    NaN gives NaN. At an infinity, the value and the gradient are their limits.

    Parameters
    ----------
    x : tensor_like
        Of any shape.
    slope : float
        Any finite constant.

    Returns
    -------
    TensorVariable
        With the shape of `x`.

    Examples
    --------
    >>> import pytensor_ops as po
    >>> po.leaky_relu([-2.0, 3.0], 0.1).eval().round(4).tolist()
    [-0.2, 3.0]
    """
    slope = Arguments("leaky_relu").real("slope", slope)
    if slope == 0:  # The product of 0 and -inf would be NaN.
        return Relu(function="leaky_relu", capped=False)(_operand("leaky_relu", x))
    return _activate("leaky_relu", x, slope)


def elu(x: TensorLike, alpha: float = 1.0) -> TensorVariable:
    """`x` where it is positive, and ``alpha * expm1(x)`` elsewhere. The gradient at 0 is `alpha`.

    NaN gives NaN. At an infinity, the value and the gradient are their limits.

    Parameters
    ----------
    x : tensor_like
        Of any shape.
    alpha : float
        Any finite constant.

    Returns
    -------
    TensorVariable
        With the shape of `x`.

    Examples
    --------
    >>> import pytensor_ops as po
    >>> po.elu([-1.0, 2.0]).eval().round(4).tolist()
    [-0.6321, 2.0]
    """
    return _activate("elu", x, Arguments("elu").real("alpha", alpha))


def hardswish(x: TensorLike) -> TensorVariable:
    """``x * hardsigmoid(x)``. The gradient is 0 at -3 and 1 at 3.

    NaN gives NaN. At an infinity, the value and the gradient are their limits.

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
    >>> po.hardswish([-4.0, 1.5, 4.0]).eval().round(4).tolist()
    [0.0, 1.125, 4.0]
    """
    return _activate("hardswish", x)


def hardsigmoid(x: TensorLike) -> TensorVariable:
    """``clip(x / 6 + 1 / 2, 0, 1)``. The gradient at -3 and at 3 is 0.

    NaN gives NaN. At an infinity, the value and the gradient are their limits.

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
    >>> po.hardsigmoid([-4.0, 1.5, 4.0]).eval().round(4).tolist()
    [0.0, 0.75, 1.0]
    """
    return _activate("hardsigmoid", x)


def sincos(x: TensorLike) -> tuple[TensorVariable, TensorVariable]:
    """Compute the sine and the cosine in one pass.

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
