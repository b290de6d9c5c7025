"""Theano's ways to make an input: `matrix`, `fmatrix`, `matrices`, `TensorType` and their kin."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import pytensor.tensor as pt

from pytensor_ops.theano._arguments import static_shape
from pytensor_ops.theano.variables import Input, making_inputs, new_input


class _StandsForTensorType(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, pt.TensorType)


class TensorType(metaclass=_StandsForTensorType):
    """Makes a `pytensor.tensor.TensorType` from flags, where 0 and 1 are not sizes."""

    def __new__(cls, dtype: str, broadcastable: Sequence[bool], name: str | None = None) -> Any:
        return making_inputs(pt.TensorType(dtype, static_shape("TensorType", broadcastable), name))


def tensor(dtype: str, broadcastable: Sequence[bool], name: str | None = None) -> Input:
    """A variable of `TensorType(dtype, broadcastable)`."""
    return new_input(pt.TensorType(dtype, static_shape("tensor", broadcastable)), name)


def _one(make: Callable[..., Any]) -> Callable[..., Input]:
    def variable(name: str | None = None, dtype: str | None = None) -> Input:
        """A variable of this rank. Unlike in PyTensor, `dtype` needs no keyword."""
        return new_input(make(dtype=dtype).type, name)

    return variable


def _several(make: Callable[..., Any]) -> Callable[..., Any]:
    def variables(*names: Any) -> Any:
        """A variable for each name."""
        made = make(*names)
        if isinstance(made, list):
            return [new_input(variable.type, variable.name) for variable in made]
        return new_input(made.type, made.name)

    return variables


CONSTRUCTORS: dict[str, Any] = {"TensorType": TensorType, "tensor": tensor}
for _name, _value in vars(pt).items():
    if isinstance(_value, pt.TensorType):
        CONSTRUCTORS[_name] = making_inputs(_value)
    elif re.fullmatch(r"scalar|vector|matrix|row|col|tensor\d", _name):
        CONSTRUCTORS[_name] = _one(_value)
    elif re.fullmatch(r"[fdil]?(scalar|vector|matrice|row|col|tensor\d)s", _name):
        CONSTRUCTORS[_name] = _several(_value)
