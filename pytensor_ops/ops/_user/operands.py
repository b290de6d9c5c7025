"""Gives a KernelOp's inputs the types in its signature, and its gradients the inputs' shapes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pytensor_ops.ops._arguments import ANY_RANK, Arguments, cast, promote
from pytensor_ops.ops._base import sizes_of
from pytensor_ops.ops._user.signature import Operand


def default_float_type() -> str:
    return "float64" if pytensor.config.floatX == "float64" else "float32"


def converted(
    args: Arguments, operands: Sequence[Operand], values: Sequence[Any]
) -> list[TensorVariable]:
    inputs = [
        args.tensor(own.name, value, ANY_RANK, "any shape")
        for own, value in zip(operands, values, strict=True)
    ]
    # A plain number takes the type of the arrays, as in NumPy.
    arrays = [
        x
        for own, value, x in zip(operands, values, inputs, strict=True)
        if not own.dtype and type(value) not in (bool, int, float)
    ]
    float_type = promote(*arrays)[0].dtype if arrays else default_float_type()
    for i, (own, value) in enumerate(zip(operands, values, strict=True)):
        if own.dtype:
            inputs[i] = _as_integers(args, own.name, inputs[i], own.dtype)
        elif type(value) is float:  # PyTensor may have rounded it to floatX.
            inputs[i] = pt.constant(np.array(value, float_type))
        else:
            inputs[i] = cast(inputs[i], float_type)
    return inputs


def _as_integers(args: Arguments, name: str, x: TensorVariable, dtype: str) -> TensorVariable:
    if x.dtype.startswith("float"):
        raise args.error(TypeError, name, f"hold integers, as its type is {dtype}", x.dtype)
    data = getattr(x, "data", None)
    if not np.can_cast(x.dtype, dtype) and (data is None or (data.astype(dtype) != data).any()):
        raise args.error(TypeError, name, f"fit its type, {dtype}, or be cast to it", x.dtype)
    return cast(x, dtype)


def summed_back(
    name: str, gradient: TensorVariable, x: TensorVariable, rank: int, leading: list[Any]
) -> TensorVariable:
    """x's gradient, from those of all the core problems. x has `rank` of the `leading` axes."""
    core = sizes_of(x)[rank:]
    if not len(core) <= gradient.ndim <= len(leading) + len(core):
        raise ValueError(
            f"{name} must have {len(core)} core axes after at most {len(leading)} leading ones, "
            f"got {gradient.ndim} dimensions"
        )
    # A gradient that is the same for several problems counts for each of them.
    total = pt.atleast_Nd(gradient, n=len(leading) + len(core))
    if any(total.type.broadcastable):
        sizes = zip(total.type.broadcastable, sizes_of(total), leading + core, strict=True)
        total = pt.broadcast_to(total, [full if one else own for one, own, full in sizes])
    if missing := len(leading) - rank:
        total = total.sum(tuple(range(missing)))
    if ones := [d for d in range(rank) if x.type.broadcastable[d]]:
        total = total.sum(ones, keepdims=True)
    return total.astype(x.dtype)
