"""Checks and normalises what users pass to a public function."""

import math
import numbers
import operator
import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.tensor import TensorVariable

from pytensor_ops.ops._folding import folded

# The native code adds a few such lengths in 64 bits.
LONGEST = 2**50

ANY_RANK = range(65)

Ints = int | Sequence[int]


class Arguments:
    """Each method takes an argument's name and value, and names `function` in its errors."""

    def __init__(self, function: str) -> None:
        self.function = function

    def error(self, kind: type[Exception], name: str, rule: str, value: Any) -> Exception:
        return kind(f"{self.function}: {name} must {rule}, got {_described(value)}")

    def integer(self, name: str, value: Any, least: int) -> int:
        value = folded(value)
        try:
            number = None if isinstance(value, Variable | bool) else operator.index(value)
        except TypeError:
            number = None
        if number is None:
            raise self.error(TypeError, name, "be a constant integer", value)
        if number < least:
            raise self.error(ValueError, name, f"be at least {least}", number)
        if number > LONGEST:
            raise self.error(ValueError, name, "be at most 2**50", number)
        return number

    def axis(self, name: str, value: Any, rank: int) -> int:
        """An axis of a tensor with `rank` of them, counted from the end."""
        axis = self.integer(name, value, least=-LONGEST)
        if not -rank <= axis < rank:
            raise self.error(ValueError, name, f"be from {-rank} to {rank - 1}", axis)
        return axis % rank - rank

    def per_axis(self, name: str, value: Any, rank: int) -> list[Any]:
        value = folded(value)
        if not is_sequence(value):
            return [value] * rank
        if len(value) != rank:
            raise self.error(ValueError, name, f"have one entry per spatial axis ({rank})", value)
        return list(value)

    def integers(self, name: str, value: Any, rank: int, least: int) -> tuple[int, ...]:
        return tuple(self.integer(name, item, least) for item in self.per_axis(name, value, rank))

    def real(
        self,
        name: str,
        value: Any,
        *,
        least: float = -math.inf,
        above: float = -math.inf,
        most: float = math.inf,
        below: float = math.inf,
    ) -> float:
        value = folded(value)
        if isinstance(value, np.ndarray) and value.ndim == 0:
            value = value.item()
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise self.error(TypeError, name, "be a constant real number", value)
        try:
            number = float(value)
        except OverflowError:
            number = math.inf
        if not math.isfinite(number):
            raise self.error(ValueError, name, "be finite", number)
        if number < least:
            raise self.error(ValueError, name, f"be at least {least}", number)
        if number <= above:
            raise self.error(ValueError, name, f"be greater than {above}", number)
        if number > most:
            raise self.error(ValueError, name, f"be at most {most}", number)
        if number >= below:
            raise self.error(ValueError, name, f"be below {below}", number)
        return number

    def flag(self, name: str, value: Any) -> bool:
        if isinstance(value := folded(value), np.ndarray):
            value = value[()]
        if not isinstance(value, int | np.integer | np.bool_) or value not in (0, 1):
            raise self.error(TypeError, name, "be True or False", value)
        return bool(value)

    def choice(self, name: str, value: Any, choices: tuple[str, ...]) -> str:
        if not isinstance(value, str) or value not in choices:
            kind = ValueError if isinstance(value, str) else TypeError
            raise self.error(kind, name, f"be one of {choices}", value)
        return value

    def tensor(self, name: str, value: Any, ranks: Sequence[int], layout: str) -> TensorVariable:
        """A real tensor with one of the `ranks`, whose axes `layout` describes."""
        try:
            tensor = pt.as_tensor_variable(value)
        except (TypeError, ValueError, NotImplementedError) as cause:
            error = self.error(TypeError, name, "be a tensor or a numeric array", value)
            if cure := _cure(value):
                raise TypeError(f"{error}. {cure}") from None
            raise error from cause
        if tensor.dtype.startswith("complex"):
            raise self.error(TypeError, name, "be real", tensor.dtype)
        if tensor.ndim not in ranks:
            count = f"{ranks[0]} to {ranks[-1]}" if len(ranks) > 1 else ranks[0]
            raise TypeError(
                f"{self.function}: {name} must have {count} dimensions, {layout}, "
                f"got {tensor.ndim} (shape {tensor.type.shape})"
            )
        return tensor

    def index_tensor(
        self, name: str, value: Any, ranks: Sequence[int], layout: str
    ) -> TensorVariable:
        tensor = self.tensor(name, value, ranks, layout)
        if np.dtype(tensor.dtype).kind not in "iu":
            raise self.error(TypeError, name, "hold integers", tensor.dtype)
        return cast(tensor, "int64")


def _described(value: Any) -> str:
    """Briefly, and never with a large array's contents."""
    if isinstance(value, Variable):
        return f"the symbolic {value}"
    shape, is_small = getattr(value, "shape", None), type(value) is np.ndarray and value.size <= 6
    if isinstance(shape, tuple) and shape and not is_small:
        return f"a {type(value).__name__} of shape {tuple(shape)}"
    return reprlib.repr(value) if isinstance(value, list | tuple) else repr(value)


def _cure(value: Any) -> str | None:
    """For the arrays that users expect to work, and that PyTensor does not take."""
    if isinstance(value, np.ma.MaskedArray):
        return "Say what the masked elements count as, with `.filled(value)`, or pass its `.data`."
    if hasattr(value, "dims"):  # An xtensor, or xarray's DataArray.
        return "Put its dimensions in order with `.transpose(...)`, and pass its `.values`."
    return None


def is_sequence(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def cast(tensor: TensorVariable, dtype: str) -> TensorVariable:
    """A constant stays one, so that its values can be checked while the graph is built."""
    if tensor.dtype != dtype and isinstance(tensor, pt.TensorConstant):
        return pt.constant(tensor.data.astype(dtype), dtype=dtype)
    return tensor.astype(dtype)


def promote(*tensors: TensorVariable) -> list[TensorVariable]:
    """Cast to the operands' widest float type, else floatX, and to float32 at least."""
    floats = [t.dtype for t in tensors if t.dtype.startswith("float")] or [pytensor.config.floatX]
    dtype = "float64" if "float64" in floats else "float32"
    return [cast(tensor, dtype) for tensor in tensors]
