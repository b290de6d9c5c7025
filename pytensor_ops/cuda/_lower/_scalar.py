"""PyTensor's scalar Ops as CUDA C++. Their own `c_code` calls Python and NumPy's headers."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
from pytensor.graph.basic import Constant
from pytensor.scalar import Composite

from pytensor_ops.cuda._generated import c_type

# By class name. Operands are first cast to the result's type.
_SAME_NAME = "Cos Cosh Erf Erfc Exp Exp2 Expm1 Log Log10 Log1mexp Log1p Log2 Sin Sinh Softplus Sqrt"
_FORMULAS = (
    {name: f"{name.lower()}({{0}})" for name in f"{_SAME_NAME} Tan Tanh".split()}
    | {f"Arc{n}": f"a{n.lower()}({{0}})" for n in ("Cos", "Cosh", "Sin", "Sinh", "Tan", "Tanh")}
    | {
        "Abs": "{0} <= 0 ? 0 - {0} : {0}",
        "ArcTan2": "atan2({0}, {1})",
        "Cast": "{0}",
        "Clip": "{0} < {1} ? {1} : {0} > {2} ? {2} : {0}",
        "Erfcx": "scaled_erfc({0})",
        "Gamma": "tgamma({0})",
        "GammaLn": "lgamma({0})",
        "Identity": "{0}",
        "IntDiv": "floor_divide({0}, {1})",
        "Mod": "modulo({0}, {1})",
        "MulWithoutZeros": "{0} == 0 ? {1} : {1} == 0 ? {0} : {0} * {1}",
        "Neg": "-{0}",
        "Pow": "power({0}, {1})",
        "Psi": "digamma({0})",
        "Reciprocal": "1 / {0}",
        "Second": "{1}",
        "Sigmoid": "1 / (1 + exp(-{0}))",
        "Sign": "{0} != {0} ? {0} : ({0} > 0) - ({0} < 0)",
        "Sqr": "{0} * {0}",
        "Sub": "{0} - {1}",
        "TriGamma": "trigamma({0})",
        "TrueDiv": "{0} / {1}",
    }
)
# These take any number of operands.
_FOLDS = {"Maximum": "maximum({}, {})", "Minimum": "minimum({}, {})"} | {
    name: f"({{}} {sign} {{}})"
    for name, sign in {"Add": "+", "Mul": "*", "AND": "&", "OR": "|", "XOR": "^"}.items()
}
# An integer stays as it is.
_ROUNDINGS = {
    "Ceil": "ceil",
    "Floor": "floor",
    "RoundHalfAwayFromZero": "round",
    "RoundHalfToEven": "rint",
    "Trunc": "trunc",
}
_COMPARISONS = {"EQ": "==", "GE": ">=", "GT": ">", "LE": "<=", "LT": "<", "NEQ": "!="}


def literal(value: Any, dtype: str) -> str:
    kind, number = c_type(dtype), np.asarray(value).item()
    if not dtype.startswith("float"):
        return f"({kind}){int(number) % 2**64}ul"
    if math.isfinite(number):
        return f"({kind}){float(number).hex()}"
    return f"{'-' * (number < 0)}{'infinity' if math.isinf(number) else 'not_a_number'}<{kind}>()"


def expression(op: Any, operands: Sequence[str], dtypes: Sequence[str], result: str) -> str:
    name = type(op).__name__ if type(op).__module__.startswith("pytensor.") else ""
    common = np.result_type(*dtypes).name if name in _COMPARISONS else result
    cast = [f"(({c_type(common)}){operand})" for operand in operands]
    if name in _FORMULAS:
        return _FORMULAS[name].format(*cast)
    if name in _FOLDS:
        return reduce(_FOLDS[name].format, cast)
    if name in _COMPARISONS:
        return f"{cast[0]} {_COMPARISONS[name]} {cast[1]}"
    if name in _ROUNDINGS:
        return f"{_ROUNDINGS[name] * result.startswith('float')}({cast[0]})"
    first = operands[0]
    others = {
        "Invert": f"{'!' if result == 'bool' else '~'}{first}",
        "IsInf": f"fabs((double){first}) == infinity<double>()",
        "IsNan": f"{first} != {first}",
        "Switch": f"{first} ? {cast[-2 % len(cast)]} : {cast[-1]}",
    }
    if name not in others:
        raise NotImplementedError(f"there is no kernel for {op}")
    return others[name]


def statements(
    op: Any,
    operands: Sequence[str],
    dtypes: Sequence[str],
    results: Sequence[str],
    lines: list[str],
) -> list[str]:
    """Appends to `lines`, and gives the results' names."""
    if not isinstance(op, Composite):
        value = expression(op, operands, dtypes, results[0])
        lines.append(f"const {c_type(results[0])} t{len(lines)} = {value};")
        return [f"t{len(lines) - 1}"]
    names = dict(zip(op.fgraph.inputs, operands, strict=True))

    def name(v: Any) -> str:
        return f"({literal(v.data, v.dtype)})" if isinstance(v, Constant) else names[v]

    for node in op.fgraph.toposort():
        types = ([v.dtype for v in side] for side in (node.inputs, node.outputs))
        given = statements(node.op, [name(v) for v in node.inputs], next(types), next(types), lines)
        names.update(zip(node.outputs, given, strict=True))
    return [name(v) for v in op.fgraph.outputs]
