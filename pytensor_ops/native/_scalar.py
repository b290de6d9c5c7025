"""PyTensor's scalar Ops as primitives. An Op is known by its class's name."""

import ctypes
import math
import re
from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import Any

from pytensor.graph.basic import Constant
from pytensor.scalar import Composite

from pytensor_ops.native._assembler import COSTS, Assembler, Value
from pytensor_ops.program._steps import KERNEL_TYPES

# Their operands are cast to the result's type. Those with two take any number.
_SAME_NAME = "Abs Add Cos Cosh Erf Erfc Exp Exp2 Expm1 Log Log10 Log1p Log2 Maximum Minimum Sigmoid"
_PRIMITIVES = (
    {name: name.lower() for name in f"{_SAME_NAME} Sign Sin Sinh Softplus Sqrt Tan Tanh".split()}
    | {f"Arc{n}": f"a{n.lower()}" for n in ("Cos", "Cosh", "Sin", "Sinh", "Tan", "Tan2", "Tanh")}
    | {"IntDiv": "floor_divide", "Mod": "modulo", "Mul": "multiply", "Neg": "negate"}
    | {"Sub": "subtract", "TrueDiv": "divide"}
)
# An integer stays as it is.
_ROUNDINGS = {"RoundHalfAwayFromZero": "round", "RoundHalfToEven": "rint"} | {
    name: name.lower() for name in ("Ceil", "Floor", "Trunc")
}
# The primitive, and whether it takes the operands the other way round.
_COMPARISONS = {
    "EQ": ("equal", False),
    "NEQ": ("unequal", False),
    "LT": ("less", False),
    "GT": ("less", True),
    "LE": ("at_most", False),
    "GE": ("at_most", True),
}
# For integers, and for truth values.
_BITWISE = {"AND": ("and", "multiply"), "OR": ("or", "maximum"), "XOR": ("xor", "unequal")}


@cache
def _scipy_address(name: str, operands: int) -> int:
    """That of its form for doubles, from the table that Cython modules share; or else 0."""
    from scipy.special import cython_special

    wanted = b"double (" + b"double, " * operands + b"int __pyx_skip_dispatch)"
    takes = ctypes.py_object, ctypes.c_char_p
    matches = ctypes.PYFUNCTYPE(ctypes.c_int, *takes)(("PyCapsule_IsValid", ctypes.pythonapi))
    unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, *takes)(("PyCapsule_GetPointer", ctypes.pythonapi))
    for key, capsule in cython_special.__pyx_capi__.items():
        if re.fullmatch(rf"(__pyx_fuse_\d+)?{name}", key) and matches(capsule, wanted):
            return int(unwrap(capsule, wanted))
    return 0


def _scipy_function(op: Any) -> int:
    """For an Op that we have no primitive for, and that names its function. PyMC has some too."""
    path, operands, results = getattr(op, "nfunc_spec", None) or ("", 0, 0)
    module, _, name = path.rpartition(".")
    is_scipys = module == "scipy.special" and results == 1 and name_of(op) not in _OWN
    return _scipy_address(name, operands) if is_scipys else 0


def _power(code: Assembler, dtype: str, base: Value, exponent: Value) -> Value:
    base, one = code.cast(base, dtype), code.constant(1, dtype)
    if (power := exponent.constant) is not None:
        if power in (0, 1, 2, 3, 4):
            factors = [base] * int(power) or [one]
            return reduce(lambda a, b: code.arithmetic("multiply", dtype, a, b), factors)
        if dtype.startswith("float") and power == 0.5:
            return code.arithmetic("sqrt", dtype, base)
        if dtype.startswith("float") and power in (-0.5, -1, -2):
            opposite = code.constant(-float(power), dtype)
            return code.arithmetic("divide", dtype, one, _power(code, dtype, base, opposite))
    return code.arithmetic("power", dtype, base, exponent)


def _clip(code: Assembler, dtype: str, x: Value, low: Value, high: Value) -> Value:
    capped = code.select(dtype, code.comparison("less", high, x), high, x)
    return code.select(dtype, code.comparison("less", x, low), low, capped)


def _invert(code: Assembler, dtype: str, x: Value) -> Value:
    if dtype == "bool":
        return code.logic("equal", x, code.constant(0, dtype))
    return code.arithmetic("xor", dtype, x, code.constant(-1, dtype))


def _is_infinite(code: Assembler, dtype: str, x: Value) -> Value:
    if not x.dtype.startswith("float"):
        return code.constant(0, dtype)
    infinity = code.constant(math.inf, x.dtype)
    return code.comparison("equal", code.arithmetic("abs", x.dtype, x), infinity)


def _log1mexp(code: Assembler, dtype: str, x: Value) -> Value:
    def through(*names: str) -> Value:
        return reduce(lambda value, name: code.arithmetic(name, dtype, value), names, x)

    is_far = code.comparison("less", code.cast(x, dtype), code.constant(-math.log(2), dtype))
    far, near = through("exp", "negate", "log1p"), through("expm1", "negate", "log")
    return code.select(dtype, is_far, far, near)


def _without_zeros(code: Assembler, dtype: str, a: Value, b: Value) -> Value:
    product = code.arithmetic("multiply", dtype, a, b)
    return code.select(dtype, a, code.select(dtype, b, product, a), b)


def _times(factor: float) -> Callable[..., Value]:
    return lambda code, dtype, x: code.arithmetic(
        "multiply", dtype, x, code.constant(factor, dtype)
    )


# Each takes the assembler, the result's type and the operands.
_FORMULAS: dict[str, Callable[..., Value]] = {
    "Cast": lambda code, dtype, x: x,
    "Clip": _clip,
    "Deg2Rad": _times(math.pi / 180),
    "Identity": lambda code, dtype, x: x,
    "Invert": _invert,
    "IsInf": _is_infinite,
    "IsNan": lambda code, dtype, x: code.comparison("unequal", x, x),
    "Log1mexp": _log1mexp,
    "MulWithoutZeros": _without_zeros,
    "Pow": _power,
    "Rad2Deg": _times(180 / math.pi),
    "Reciprocal": lambda code, dtype, x: code.arithmetic(
        "divide", dtype, code.constant(1, dtype), x
    ),
    "Second": lambda code, dtype, _, x: x,
    "Sqr": lambda code, dtype, x: code.arithmetic("multiply", dtype, x, x),
    "Switch": Assembler.select,
    "TriGamma": lambda code, dtype, x: code.arithmetic("trigamma", "float64", x),
}
_OWN = {*_PRIMITIVES, *_ROUNDINGS, *_COMPARISONS, *_BITWISE, *_FORMULAS}


def name_of(op: Any) -> str:
    return type(op).__name__ if type(op).__module__.startswith("pytensor.") else ""


def has_primitives(op: Any, variables: Sequence[Any]) -> bool:
    """For a scalar Op with these inputs and outputs."""
    if not all(v.dtype in KERNEL_TYPES for v in variables):
        return False
    if isinstance(op, Composite):
        return all(has_primitives(n.op, [*n.inputs, *n.outputs]) for n in op.fgraph.apply_nodes)
    if (name := name_of(op)) in _BITWISE and variables[-1].dtype.startswith("float"):
        return False  # PyTensor gives that type to int64 & uint64.
    return name in _OWN or bool(_scipy_function(op))


def cost_of(op: Any) -> int:
    """In additions, roughly."""
    if isinstance(op, Composite):
        return sum(cost_of(node.op) for node in op.fgraph.apply_nodes)
    if (name := name_of(op)) == "TriGamma" or _scipy_function(op):
        return COSTS["scipy"]
    return {"Second": 0, "Log1mexp": 32}.get(name, COSTS.get(_PRIMITIVES.get(name, ""), 1))


def _single(code: Assembler, op: Any, dtype: str, operands: Sequence[Value]) -> Value:
    name = name_of(op)
    if name in _FORMULAS:
        return _FORMULAS[name](code, dtype, *operands)
    if name in ("Abs", "Sign") and dtype == "uint64":  # Their primitives would see a sign bit.
        return operands[0] if name == "Abs" else code.cast(operands[0], "bool")
    if name in _COMPARISONS:
        primitive, is_reversed = _COMPARISONS[name]
        return code.comparison(primitive, *(operands[::-1] if is_reversed else operands))
    if name in _ROUNDINGS:
        [x] = operands
        return code.arithmetic(_ROUNDINGS[name], x.dtype, x) if x.dtype.startswith("float") else x
    if function := _scipy_function(op):
        return code.arithmetic(f"scipy {len(operands)}", "float64", *operands, function=function)
    if name in _BITWISE and dtype == "bool":
        return reduce(lambda a, b: code.logic(_BITWISE[name][1], a, b), operands)
    primitive = _BITWISE[name][0] if name in _BITWISE else _PRIMITIVES[name]
    if len(operands) == 1 and name not in ("Add", "Mul", "Maximum", "Minimum"):
        return code.arithmetic(primitive, dtype, *operands)
    return reduce(lambda a, b: code.arithmetic(primitive, dtype, a, b), operands)


def emit(code: Assembler, op: Any, operands: Sequence[Any], outputs: Sequence[Any]) -> list[Value]:
    """The values of a scalar Op's `outputs`."""
    if not isinstance(op, Composite):
        dtype = outputs[0].dtype
        return [code.cast(_single(code, op, dtype, operands), dtype)]
    values = dict(zip(op.fgraph.inputs, operands, strict=True))

    def value(v: Any) -> Any:
        return code.constant(v.data, v.dtype) if isinstance(v, Constant) else values[v]

    for node in op.fgraph.toposort():
        made = emit(code, node.op, list(map(value, node.inputs)), node.outputs)
        values.update(zip(node.outputs, made, strict=True))
    return list(map(value, op.fgraph.outputs))
