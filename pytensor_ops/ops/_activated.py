"""The activation that a fused Op names, as an Op of its own."""

import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pytensor_ops.ops._base import NativeOp
from pytensor_ops.ops.activations import Activation, Relu
from pytensor_ops.ops.gelu import Gelu


def activated(op: NativeOp, name: str, parameter: float, z: TensorVariable) -> TensorVariable:
    """`name` is one of kKindNames in common_src/ops/activations.h."""
    if name == "none":
        return z
    if name == "maximum":
        zero: TensorVariable = pt.constant(0, dtype=z.dtype)
        return pt.maximum(z, zero) if parameter else pt.maximum(zero, z)
    if name.startswith("relu"):
        return op.relative(Relu, capped=name == "relu6")(z)
    if name.startswith("gelu"):
        return op.relative(Gelu, approximate="none" if name == "gelu" else "tanh")(z)
    return op.relative(Activation, activation=name, parameter=parameter)(z)
