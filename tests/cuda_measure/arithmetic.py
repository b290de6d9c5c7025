"""What the sm_90 instructions that touch only registers compute.

NVIDIA does not document them, so watch.py holds kernels' results against the simulator's. Floats
may differ from a card's in the last bits. Each function takes the registers, the instruction's
modifiers and its operands.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tests.cuda_measure.registers import WARP, Lanes, Registers, is_predicate

Modifiers = list[str]
OPERATIONS: dict[str, Callable[..., None]] = {}
LOW = 0xFFFFFFFF
JOIN = {"AND": operator.and_, "OR": operator.or_, "XOR": operator.xor}
COMPARE = {name.upper(): getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")}
ROUND = {"TRUNC": np.trunc, "FLOOR": np.floor, "CEIL": np.ceil}
FUNCTIONS = {"RCP": np.reciprocal, "RSQ": lambda x: x**-0.5, "SQRT": np.sqrt, "TANH": np.tanh}
FUNCTIONS |= {"EX2": np.exp2, "LG2": np.log2}


def operation(names: str, **fixed: Any) -> Callable[..., Any]:
    def register(function: Callable[..., None]) -> Callable[..., None]:
        for name in names.split():
            OPERATIONS[name] = lambda *given: function(*given, **fixed)
        return function

    return register


def _carries(operands: tuple[str, ...]) -> tuple[list[str], list[str], list[str]]:
    """The carries out, the sources and the carries in."""
    sources = [o for o in operands if not is_predicate(o)]
    first = operands.index(sources[0])
    return list(operands[:first]), sources, list(operands[first + len(sources) :])


def _signed_as(operand: str, value: Lanes) -> Lanes:
    """An adder negates by inverting and adding one, which may carry."""
    if operand[0] not in "-~" or operand[1] == "0":
        return value
    return (value ^ LOW) + (operand[0] == "-")


def _addend(r: Registers, operand: str) -> Lanes:
    return _signed_as(operand, r.integer(operand if "-0x" in operand else operand.lstrip("-~")))


def _set_sum(r: Registers, to: str, total: Lanes, out: list[str], into: list[str]) -> None:
    for carry in into:
        total = total + r.predicate(carry)
    r.set(to, total)
    for k, carry in enumerate(out):
        r.set(carry, total >> 32 > k)


@operation("MOV UMOV S2R S2UR R2UR")
def move(r: Registers, m: Modifiers, to: str, source: str, mask: str = "") -> None:
    r.set(to, r.word(source))


@operation("CS2R")
def move_pair(r: Registers, m: Modifiers, to: str, source: str) -> None:
    r.set(to, r.word(source)) if "32" in m else r.set_pair(to, r.pair(source))


@operation("HFMA2")
def move_halves(r: Registers, m: Modifiers, to: str, a: str, b: str, high: str, low: str) -> None:
    """The compiler's other way to load a constant: -0 * 0 + (high, low)."""
    r.set(to, r.zero + np.array([float(low), float(high)], np.float16).view(np.uint32))


@operation("SEL USEL")
def select(r: Registers, m: Modifiers, to: str, a: str, b: str, first: str) -> None:
    r.set(to, np.where(r.predicate(first), r.word(a), r.word(b)))


@operation("IADD3 UIADD3 VIADD")
def add(r: Registers, m: Modifiers, to: str, *operands: str) -> None:
    out, sources, into = _carries(operands)
    if "64" in m:
        return r.set_pair(to, sum(map(r.pair, sources)))
    _set_sum(r, to, sum(_addend(r, source) for source in sources), out, into)


@operation("IMAD UIMAD")
def multiply_add(r: Registers, m: Modifiers, to: str, *operands: str) -> None:
    out, (a, b, c), into = _carries(operands)
    product = r.integer(a, "U32" not in m) * r.integer(b, "U32" not in m)
    if "WIDE" not in m and "HI" not in m:
        return _set_sum(r, to, (product & LOW) + _addend(r, c), out, into)
    total = product + r.pair(c) + sum(map(r.predicate, into))
    r.set(to, total >> 32) if "HI" in m else r.set_pair(to, total)
    for carry in out:
        r.set(carry, total.view(np.uint64) < product.view(np.uint64))


@operation("LEA ULEA")
def shift_add(r: Registers, m: Modifiers, to: str, *operands: str) -> None:
    out, (a, b, *high, shift), into = _carries(operands)
    value = r.integer(a.lstrip("-~"), "SX32" in m) | (r.integer(high[0]) << 32 if high else 0)
    value = value << int(shift, 16) >> (32 if "HI" in m else 0) & LOW
    _set_sum(r, to, _signed_as(a, value) + _addend(r, b), out, into)


@operation("SHF USHF")
def funnel_shift(r: Registers, m: Modifiers, to: str, low: str, by: str, high: str) -> None:
    width = 64 if {"U64", "S64"} & {*m} else 32
    shift = r.integer(by) % width if "W" in m else np.minimum(r.integer(by), width)
    value = r.integer(high) << 32 | r.integer(low)
    if not {"S32", "S64"} & {*m}:
        value, shift = value.view(np.uint64), shift.view(np.uint64)
    value = value << shift if "L" in m else value >> shift
    r.set(to, value >> 32 if "HI" in m else value)


def _look_up(table: str, a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    result = a ^ a
    for row in range(8):
        if int(table, 16) >> row & 1:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result


@operation("LOP3 ULOP3")
def logic(r: Registers, m: Modifiers, *operands: str) -> None:
    out, (to, *sources, table), (other,) = _carries(operands)
    result = _look_up(table, *map(r.word, sources))
    r.set(to, result)
    for nonzero in out:
        r.set(nonzero, (result != 0) | r.predicate(other))


@operation("PLOP3 UPLOP3")
def predicate_logic(r: Registers, m: Modifiers, p: str, q: str, *operands: str) -> None:
    sources = [
        r.predicate(o) if is_predicate(o) else r.integer(o.removesuffix(".SIGN"), True) < 0
        for o in operands[:3]
    ]
    for to, table in zip((p, q), operands[3:], strict=True):
        r.set(to, _look_up(table, *sources))


def _set_tests(r: Registers, m: Modifiers, p: str, q: str, test: Lanes, other: str) -> None:
    join, given = next(JOIN[name] for name in m if name in JOIN), r.predicate(other)
    r.set(p, join(test, given))
    r.set(q, join(~test, given))


@operation("ISETP UISETP")
def compare(r: Registers, m: Modifiers, p: str, q: str, a: str, b: str, *others: str) -> None:
    x, y = r.integer(a, "U32" not in m), r.integer(b, "U32" not in m)
    test = COMPARE[m[0]](x, y)
    if "EX" in m:  # These are the high words, and the low words' result breaks a tie.
        test = np.where(x == y, r.predicate(others[1]), test)
    _set_tests(r, m, p, q, test, others[0])


@operation("IMNMX VIMNMX VIADDMNMX")
def extreme(r: Registers, m: Modifiers, to: str, *operands: str) -> None:
    *terms, last, least = operands
    kind = np.uint32 if "U32" in m else np.int32
    x, y = sum(map(r.word, terms)).view(kind), r.word(last).view(kind)
    result = np.where(r.predicate(least), np.minimum(x, y), np.maximum(x, y))
    r.set(to, np.maximum(result, 0) if "RELU" in m else result)


@operation("IABS")
def magnitude(r: Registers, m: Modifiers, to: str, a: str) -> None:
    r.set(to, abs(r.integer(a, True)))


@operation("POPC UPOPC")
def count_bits(r: Registers, m: Modifiers, to: str, a: str) -> None:
    r.set(to, np.bitwise_count(r.word(a)))


@operation("FLO UFLO")
def leading_one(r: Registers, m: Modifiers, to: str, a: str) -> None:
    place = np.frexp(r.word(a))[1] - 1
    r.set(to, np.where(place < 0, -1, 31 - place) if "SH" in m else place)


@operation("BREV UBREV")
def reverse_bits(r: Registers, m: Modifiers, to: str, a: str) -> None:
    r.set(to, sum((r.word(a) >> bit & 1) << 31 - bit for bit in range(32)))


@operation("SGXT USGXT")
def extend(r: Registers, m: Modifiers, to: str, a: str, bits: str) -> None:
    spare = 32 - np.minimum(r.integer(bits), 32)
    kept = r.integer(a) << spare & LOW
    r.set(to, (kept if "U32" in m else kept.astype(np.int32)) >> spare)


@operation("PRMT UPRMT")
def permute(r: Registers, m: Modifiers, to: str, a: str, choice: str, b: str) -> None:
    source, result = r.integer(b) << 32 | r.integer(a), r.zero
    for k in range(4):
        chosen = r.integer(choice) >> 4 * k
        byte = source >> 8 * (chosen & 7) & 255
        result = result | np.where(chosen & 8, (byte >> 7) * 255, byte) << 8 * k
    r.set(to, result)


def _predicate_bits(m: Modifiers, mask: str) -> dict[str, int]:
    first = 8 * int(m[0][1]) if m else 0
    return {f"P{k}": first + k for k in range(7) if int(mask, 16) >> k & 1}


@operation("P2R")
def save_predicates(r: Registers, m: Modifiers, to: str, _: str, a: str, mask: str) -> None:
    value = r.integer(a)
    for name, bit in _predicate_bits(m, mask).items():
        value = value & ~(1 << bit) | r.predicate(name) << bit
    r.set(to, value)


@operation("R2P")
def restore_predicates(r: Registers, m: Modifiers, _: str, a: str, mask: str) -> None:
    source, *byte = a.split(".")
    for name, bit in _predicate_bits(byte, mask).items():
        r.set(name, r.word(source) >> bit & 1 == 1)


@operation("SHFL")
def shuffle(r: Registers, m: Modifiers, p: str, to: str, a: str, b: str, bounds: str) -> None:
    thread = np.arange(r.count)
    lane, by, segment = thread % WARP, r.integer(b) % WARP, r.integer(bounds) >> 8 & 31
    limit = lane & segment | r.integer(bounds) & 31 & ~segment
    others = {"UP": lane - by, "DOWN": lane + by, "BFLY": lane ^ by}
    source = lane & segment | by & ~segment if m[0] == "IDX" else others[m[0]]
    inside = source >= limit if m[0] == "UP" else source <= limit
    r.set(to, r.word(a)[np.where(inside, thread - lane + source, thread)])
    r.set(p, inside)


@operation("VOTE VOTEU")
def vote(r: Registers, m: Modifiers, *operands: str) -> None:
    *ballot, p, source = operands
    voters = r.active.reshape(-1, WARP)
    votes = r.predicate(source).reshape(-1, WARP) & voters
    for to in ballot:
        r.set(to, (votes << np.arange(WARP)).sum(1).repeat(WARP))
    r.set(p, {"ANY": votes.any(1), "ALL": (votes == voters).all(1)}[m[0]].repeat(WARP))


def _single(m: Modifiers, exact: Lanes) -> Lanes:
    """Rounds to float32 as the modifiers say. The range reductions of exp and / rely on that."""
    value = exact.astype(np.float32)
    if "RM" in m or "RP" in m or "RZ" in m:
        goal = np.float32(-np.inf if "RM" in m else np.inf if "RP" in m else 0)
        passed = np.where(exact > goal, value > exact, value < exact)
        value = np.where(passed, np.nextafter(value, goal), value)
    return np.fmin(np.fmax(value, 0), 1) if "SAT" in m else value


@operation("FADD", formula=operator.add)
@operation("FMUL", formula=operator.mul)
@operation("FFMA", formula=lambda a, b, c: a * b + c)
def single(r: Registers, m: Modifiers, to: str, *sources: str, formula: Any) -> None:
    exact = formula(*(r.real(source).astype(float) for source in sources))
    for name in {*m} & {"M2", "M4", "M8", "D2", "D4", "D8"}:
        exact *= int(name[1]) ** (1 if name[0] == "M" else -1)
    r.set(to, _single(m, exact))


@operation("DADD", formula=operator.add)
@operation("DMUL", formula=operator.mul)
@operation("DFMA", formula=lambda a, b, c: a.astype(np.longdouble) * b + c)
def double(r: Registers, m: Modifiers, to: str, *sources: str, formula: Any) -> None:
    r.set_pair(to, formula(*(r.real(source, True) for source in sources)).astype(float))


@operation("FSEL")
def select_real(r: Registers, m: Modifiers, to: str, a: str, b: str, first: str) -> None:
    r.set(to, np.where(r.predicate(first), r.real(a), r.real(b)))


@operation("FMNMX")
def extreme_real(r: Registers, m: Modifiers, to: str, a: str, b: str, least: str) -> None:
    lesser, greater = (np.minimum, np.maximum) if "NAN" in m else (np.fmin, np.fmax)
    x, y = r.real(a), r.real(b)
    r.set(to, np.where(r.predicate(least), lesser(x, y), greater(x, y)))


def _test_reals(name: str, x: Lanes, y: Lanes) -> Lanes:
    unordered = np.isnan(x) | np.isnan(y)
    if name in ("NAN", "NUM"):
        return unordered == (name == "NAN")
    return np.where(unordered, name.endswith("U"), COMPARE[name[:2]](x, y))


@operation("FSETP", wide=False)
@operation("DSETP", wide=True)
def compare_reals(r: Registers, m: Modifiers, p: str, q: str, *sources: str, wide: bool) -> None:
    x, y = r.real(sources[0], wide), r.real(sources[1], wide)
    if m[0] in ("MIN", "MAX"):  # Whether to take the first, and whether both are NaN.
        r.set(p, (x < y if m[0] == "MIN" else x > y) | np.isnan(y))
        return r.set(q, np.isnan(x) & np.isnan(y))
    _set_tests(r, m, p, q, _test_reals(m[0], x, y), sources[2])


@operation("FSET")
def compare_to_real(r: Registers, m: Modifiers, to: str, a: str, b: str, other: str) -> None:
    test = JOIN[m[-1]](_test_reals(m[1], r.real(a), r.real(b)), r.predicate(other))
    r.set(to, test.astype(np.float32))


@operation("FCHK")
def check_division(r: Registers, m: Modifiers, p: str, a: str, b: str) -> None:
    """Whether a quotient needs the slow path. The card's exact bounds are not known."""
    x, y = abs(r.real(a)), abs(r.real(b))
    r.set(p, ~((np.minimum(x, y) > 2.0**-100) & (np.maximum(x, y) < 2.0**100)))


@operation("MUFU")
def function(r: Registers, m: Modifiers, to: str, a: str) -> None:
    if m[0].endswith("64H"):  # On a double's high word.
        x = (r.integer(a) << 32).view(float) if a[0] in "RUc" else r.real(a, True)
        return r.set(to, FUNCTIONS[m[0][:3]](x).view(np.int64) >> 32)
    r.set(to, FUNCTIONS[m[0]](r.real(a)))


def _integer_type(m: Modifiers) -> np.dtype:
    name = next((n for n in m if n[0] in "SU" and n[1:].isdigit()), "S32")
    return np.dtype(f"{'u' * (name[0] == 'U')}int{name[1:]}")


def _whole(m: Modifiers, x: Lanes) -> Lanes:
    return next((ROUND[name] for name in m if name in ROUND), np.rint)(x)


@operation("I2F I2FP")
def integer_to_real(r: Registers, m: Modifiers, to: str, a: str) -> None:
    kind, (source, _, part) = _integer_type(m), a.partition(".")
    bits = r.pair(source) if kind.itemsize == 8 else r.word(source) >> 8 * int(part[1:] or 0)
    exact = bits.astype(kind).astype(float)
    r.set_real(to, exact if "F64" in m else _single(m, exact))


@operation("F2I")
def real_to_integer(r: Registers, m: Modifiers, to: str, a: str) -> None:
    kind, x = _integer_type(m), _whole(m, r.real(a, "F64" in m)).astype(np.longdouble)
    value = np.nan_to_num(x).clip(np.iinfo(kind).min, np.iinfo(kind).max).astype(kind)
    (r.set_pair if kind.itemsize == 8 else r.set)(to, value)


@operation("F2F")
def change_width(r: Registers, m: Modifiers, to: str, a: str) -> None:
    result, source = (name for name in m if name in ("F32", "F64"))
    exact = r.real(a, source == "F64").astype(float)
    r.set_real(to, exact if result == "F64" else _single(m, exact))


@operation("FRND")
def round_real(r: Registers, m: Modifiers, to: str, a: str) -> None:
    r.set_real(to, _whole(m, r.real(a, "F64" in m)))
