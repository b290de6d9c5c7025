"""Reads a signature such as `x(n), int64 at(k) -> y(k, n + 1)`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from pytensor_ops.ops._user.formula import Formula, parse_formulas

# The types that an operand may be given, and their names in the body. Any other operand is a T.
C_TYPES = {"bool": "bool"} | {
    f"{sign}int{bits}": f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
# As in common_src/ops/user/problems.h, and the longest text of an option.
_MOST_ARRAYS, _MOST_SIZES, LONGEST_NAME = 24, 64, 31
_RESERVED = """
    T require refuse problems itemsize std Problem Operands INFINITY NAN
    alignas alignof and asm auto bool break case catch char class const constexpr continue decltype
    default delete do double else enum explicit export extern false float for friend goto if inline
    int long mutable namespace new noexcept not nullptr operator or private protected public
    register return short signed sizeof static struct switch template this throw true try typedef
    typeid typename union unsigned using virtual void volatile while xor
""".split()  # noqa: SIM905


class Operand(NamedTuple):
    name: str
    dtype: str | None  # None is the float type.
    axes: tuple[Formula, ...]


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    scratch: tuple[Operand, ...]
    free: tuple[str, ...]  # The sizes that the inputs give.
    derived: tuple[Formula, ...]  # Every other size that an axis has.

    @property
    def arrays(self) -> tuple[Operand, ...]:
        return self.inputs + self.outputs + self.scratch

    def size_number(self, axis: Formula) -> int:
        """Sizes are numbered with the free ones first."""
        if axis in self.derived:
            return len(self.free) + self.derived.index(axis)
        return self.free.index(axis.text)


def _split(text: str) -> list[str]:
    """At the commas that are outside all brackets."""
    parts, depth = [""], 0
    for character in text:
        depth += (character == "(") - (character == ")")
        if character == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += character
    return [part.strip() for part in parts]


def _operands(text: str, constants: Mapping[str, int]) -> tuple[Operand, ...]:
    operands = []
    for part in _split(text):
        if not (match := re.fullmatch(r"(?:(\w+)\s+)?(\w+)\s*\((.*)\)", part, re.DOTALL)):
            found = f"'{part}' is not an operand" if part else "an operand is missing"
            raise ValueError(f"{found}: write a name and its core axes, as in x(n, m) or rate()")
        dtype, name, axes = match.groups()
        if dtype not in (None, "T", *C_TYPES):
            raise ValueError(
                f"the type of {name} must be one of T, {', '.join(C_TYPES)}, got '{dtype}'"
            )
        operands.append(
            Operand(name, None if dtype == "T" else dtype, tuple(parse_formulas(axes, constants)))
        )
    return tuple(operands)


def check_names(names: list[str]) -> None:
    """Each becomes a name in C++."""
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"'{name}' names two things among the operands, sizes and props")
        if name in _RESERVED or name.startswith("po_"):
            raise ValueError(f"'{name}' is reserved: choose another name")
        if not (name.isascii() and name.isidentifier() and len(name) <= LONGEST_NAME):
            raise ValueError(f"'{name}' must be a name of at most {LONGEST_NAME} ASCII characters")


@lru_cache(1024)
def parse(signature: str, scratch: str, constants: tuple[tuple[str, int], ...]) -> Signature:
    """`constants` are the integer props. A mistake is a ValueError."""
    sides = signature.split("->")
    if len(sides) != 2:
        raise ValueError("there must be one '->', between the inputs and the outputs")
    known = dict(constants)
    inputs, outputs = (_operands(side, known) for side in sides)
    own = _operands(scratch, known) if scratch.strip() else ()
    arrays = inputs + outputs + own
    free = tuple(
        dict.fromkeys(a.text for x in inputs for a in x.axes if a.names == [*a.tokens] == [a.text])
    )
    derived = tuple(dict.fromkeys(a for x in arrays for a in x.axes if a.text not in free))
    for array in arrays:
        for name in (name for axis in array.axes for name in axis.names if name not in free):
            raise ValueError(
                f"the size '{name}' of {array.name} must be an axis of an input or an integer "
                "prop. A size that follows from others is written as a formula, as in y(n + 1)"
            )
    check_names([*(array.name for array in arrays), *free, *known])
    if len(arrays) > _MOST_ARRAYS or len(free) + len(derived) > _MOST_SIZES:
        raise ValueError(f"there may be at most {_MOST_ARRAYS} arrays and {_MOST_SIZES} sizes")
    return Signature(inputs, outputs, own, free, derived)
