"""Writes the program of a loop: see cpu_src/graph/loop.cpp.

Blocks are computed in float32, float64, int64 or uint64. A value has its own `dtype`, and the type
in which its block is `held`: a smaller integer may be held in int64, and a truth value in anything.
"""

import ctypes
from collections import Counter
from functools import cache
from itertools import count, takewhile
from typing import Any, NamedTuple

import numpy as np

from pytensor_ops._native import library

_MOST_OPERANDS = 4
_STORE = [-1, -1, -1, 0]  # The end of an Output that is no reduction.
# Only these tell uint64 from int64.
_ORDERED = {"less", "at_most", "maximum", "minimum", "modulo", "floor_divide", "power"}
_COMMUTING = {"add", "multiply"}
_VECTORISED = "exp expm1 log log1p tanh sigmoid softplus sin cos"
_ONE_AT_A_TIME = "acos acosh asin asinh atan atan2 atanh cosh exp2 floor_divide log10 log2 modulo"
# In additions, roughly. Fusion weighs these against memory, and a loop chooses its threads by them.
COSTS = (
    {"divide": 2, "sqrt": 2, "erf": 16, "erfc": 24}
    | dict.fromkeys(_VECTORISED.split(), 8)
    | dict.fromkeys(f"{_ONE_AT_A_TIME} power scipy sinh tan trigamma".split(), 100)
)
_CYCLES_OF_AN_ADDITION = 0.25


@cache
def _primitives() -> dict[str, int]:
    name_of = library.kernels.po_primitive_name
    name_of.argtypes, name_of.restype = [ctypes.c_int64], ctypes.c_char_p
    names = takewhile(bool, map(name_of, count()))
    return {name.decode(): number for number, name in enumerate(names)}


def computed_in(dtype: str) -> str:
    return dtype if dtype in ("float32", "float64", "uint64") else "int64"


class Value(NamedTuple):
    """`origin` is an _Operand, an _Instruction, or a constant's bytes."""

    origin: Any
    held: str
    dtype: str

    @property
    def is_whole(self) -> bool:
        return getattr(self.origin, "is_whole", False)

    @property
    def constant(self) -> Any:
        return np.frombuffer(self.origin, self.held)[0] if type(self.origin) is bytes else None


class _Operand(NamedTuple):
    position: int
    is_whole: bool  # As opposed to broadcast.


class _Instruction:
    def __init__(self, name: str, operands: tuple[Value, ...], held: str, function: int) -> None:
        self.name, self.operands, self.held, self.function = name, operands, held, function
        self.is_whole = any(x.is_whole for x in operands)


class Assembler:
    def __init__(self) -> None:
        self._operands = 0
        self._widest = 4  # The most bytes of an element in any register.
        self._instructions: dict[Any, _Instruction] = {}  # Equal ones are made only once.
        self._outputs: list[tuple[Value, list[int]]] = []
        # After `finish`, the constants that must follow the other operands.
        self.constants: list[np.ndarray] = []

    def operand(self, dtype: str, is_whole: bool = True) -> Value:
        self._operands, self._widest = self._operands + 1, max(self._widest, _size(dtype))
        return Value(_Operand(self._operands - 1, is_whole), dtype, dtype)

    def constant(self, number: Any, dtype: str) -> Value:
        with np.errstate(all="ignore"):
            return Value(np.asarray(number).astype(dtype).tobytes(), dtype, dtype)

    def _emit(self, name: str, operands: tuple[Value, ...], held: str, function: int = 0) -> Value:
        key = name, operands, function
        if key not in self._instructions:
            self._instructions[key] = _Instruction(name, operands, held, function)
        return Value(self._instructions[key], held, held)

    def _held_in(self, x: Value, held: str) -> Value:
        if x.held == held:
            return x
        if x.constant is not None:
            return self.constant(x.constant, held)._replace(dtype=x.dtype)
        if f"to {held} from {x.held}" not in _primitives():  # Both are small integers.
            x = self._held_in(x, "int64")
        return self._emit(f"to {held} from {x.held}", (x,), held)._replace(dtype=x.dtype)

    def cast(self, x: Value, dtype: str) -> Value:
        if x.dtype == dtype:
            return x
        if dtype == "bool":
            return self.comparison("unequal", x, self.constant(0, x.dtype))
        if x.held == "int64" == computed_in(dtype) and np.can_cast(x.dtype, dtype):
            return x._replace(dtype=dtype)
        return self._held_in(x, dtype)._replace(dtype=dtype)

    def _apply(self, name: str, held: str, *operands: Value, function: int = 0) -> Value:
        if held == "uint64" and name not in _ORDERED:
            held = "int64"
        given = tuple(self._held_in(x, held) for x in operands)
        if name in _COMMUTING and not given[0].is_whole:
            given = given[::-1]  # A primitive is quickest if only its first operand varies.
        return self._emit(f"{name} {held}", given, held, function)

    def arithmetic(self, name: str, dtype: str, *operands: Value, function: int = 0) -> Value:
        """The operands are first cast to the result's type."""
        given = [self.cast(x, dtype) for x in operands]
        return self.cast(self._apply(name, computed_in(dtype), *given, function=function), dtype)

    def logic(self, name: str, *truths: Value) -> Value:
        """A primitive that gives 0 or 1 for operands that are 0 or 1."""
        usual = (x.held for x in truths if x.constant is None and x.held != "bool")
        return self._apply(name, next(usual, "float32"), *truths)._replace(dtype="bool")

    def comparison(self, name: str, a: Value, b: Value) -> Value:
        if (common := np.result_type(a.dtype, b.dtype).name) == "bool":
            return self.logic(name, a, b)
        given = self.cast(a, common), self.cast(b, common)
        return self._apply(name, computed_in(common), *given)._replace(dtype="bool")

    def select(self, dtype: str, condition: Value, a: Value, b: Value) -> Value:
        given = self.cast(condition, "bool"), self.cast(a, dtype), self.cast(b, dtype)
        return self._apply("select", computed_in(dtype), *given)._replace(dtype=dtype)

    def in_integers(self, x: Value) -> Value:
        return self._held_in(x, "int64")

    def store(self, x: Value) -> None:
        x = self._held_in(x, x.dtype)
        self._outputs.append((x, _STORE))

    def fold(self, name: str, x: Value, identity: Any, dtype: str) -> None:
        """A reduction, whose result has the type `dtype`."""
        x = self._held_in(x, computed_in(x.held))
        total = "float64" if x.held == "float32" else x.held
        names = f"fold {name} {x.held}", f"fold {name} {total}", f"to {dtype} from {total}"
        bits = np.frombuffer(self.constant(identity, total).origin, "int64")[0]
        self._outputs.append((x, [*map(_primitives().__getitem__, names), bits]))

    def _copy_bare_operands(self) -> None:
        """A stored output may be written over an operand before a reduction has read that."""
        stores = any(rest == _STORE for _, rest in self._outputs)
        for i, (x, rest) in enumerate(self._outputs):
            if stores and rest != _STORE and isinstance(x.origin, _Operand):
                self._outputs[i] = self._emit(f"to {x.held} from {x.held}", (x,), x.held), rest

    def _needed(self) -> tuple[list[_Instruction], dict[Any, Any]]:
        """The instructions that lead to an output, and the last reader of each value."""
        last_reader: dict[Any, Any] = {x[:2]: None for x, _ in self._outputs}
        needed = []
        for instruction in reversed(self._instructions.values()):
            if (instruction, instruction.held) in last_reader:
                needed.append(instruction)
                for x in instruction.operands:
                    last_reader.setdefault(x[:2], instruction)
        return needed[::-1], last_reader

    def _join_pairs(self) -> None:
        """An arithmetic result with one use is computed inside the instruction that uses it."""
        instructions, _ = self._needed()
        uses = Counter(x.origin for own in instructions for x in own.operands)
        uses.update(x.origin for x, _ in self._outputs)
        for own in instructions:
            name = own.name.split()[0]
            for x, *other in [own.operands, own.operands[::-1]][: 1 + (name in _COMMUTING)]:
                inner = x.origin
                # A broadcast value may be computed once for a whole block.
                if isinstance(inner, _Instruction) and uses[inner] == 1 and inner.is_whole:
                    joined = f"{inner.name.split()[0]},{own.name}"
                    if joined in _primitives():
                        own.name, own.operands = joined, (*inner.operands, *other)
                        break

    def finish(self) -> np.ndarray:
        """The words of a Program, its Instructions and its Outputs."""
        self._copy_bare_operands()
        self._join_pairs()
        instructions, last_reader = self._needed()
        register = {key: key[0].position for key in last_reader if isinstance(key[0], _Operand)}
        for origin, held in last_reader:
            if type(origin) is bytes:
                register[origin, held] = self._operands + len(self.constants)
                self.constants.append(np.frombuffer(origin, held).reshape(()))
        total = self._operands + len(self.constants)
        free: list[int] = []
        words: list[int] = []
        stored = {x.origin: i for i, (x, rest) in enumerate(self._outputs) if rest == _STORE}
        for own in instructions:
            if not free:
                free, total = [total], total + 1
            result = register[own, own.held] = free.pop()
            operands = [register[x[:2]] for x in own.operands]
            operands += operands[:1] * (_MOST_OPERANDS - len(operands))
            words += _primitives()[own.name], result, _size(own.held), *operands
            words += own.function, stored.get(own, -1)
            read = {x[:2] for x in own.operands if isinstance(x.origin, _Instruction)}
            free += sorted(register[key] for key in read if last_reader[key] is own)
        for x, rest in self._outputs:
            words += register[x[:2]], _size(x.held), *rest
        cost = sum(
            COSTS.get(part, 1) for own in instructions for part in own.name.split()[0].split(",")
        )
        cycles = _CYCLES_OF_AN_ADDITION * (cost + 2 * (self._operands + len(self._outputs)))
        widest = max(self._widest, *(_size(held) for _, held in last_reader))
        head = total, widest, len(instructions), np.float64(cycles).view("int64")
        return np.array([*head, *words], "int64")


def _size(dtype: str) -> int:
    return np.dtype(dtype).itemsize
