"""A size written as arithmetic on other sizes, such as `n + m - 1`."""

import ast
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import pytensor.tensor as pt

# By their tokens in common_src/ops/user/sizes.h.
_OPERATIONS: dict[str, Any] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.floordiv,
    "<": pt.minimum,
    ">": pt.maximum,
}
_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.FloorDiv: "/"}
_FUNCTIONS = {"min": "<", "max": ">"}


class Formula(NamedTuple):
    text: str
    tokens: tuple[int | str, ...]  # In postfix order.

    @property
    def names(self) -> list[str]:
        return [t for t in self.tokens if isinstance(t, str) and t not in _OPERATIONS]

    def evaluate(self, sizes: Mapping[str, Any]) -> Any:
        """With symbolic sizes. The native library does the same with numbers."""
        stack: list[Any] = []
        for token in self.tokens:
            if token in _OPERATIONS:
                stack[-2:] = [_OPERATIONS[str(token)](*stack[-2:])]
            else:
                stack.append(sizes[token] if isinstance(token, str) else token)
        return stack[0]


def _tokens(node: ast.expr, constants: Mapping[str, int]) -> list[int | str]:
    match node:
        case ast.Constant(int(value)) if abs(value) < 2**63:
            return [int(value)]
        case ast.Name(name):
            return [constants.get(name, name)]
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return [*_tokens(left, constants), *_tokens(right, constants), _OPERATORS[type(op)]]
        case ast.Call(ast.Name(name), [left, right], []) if name in _FUNCTIONS:
            return [*_tokens(left, constants), *_tokens(right, constants), _FUNCTIONS[name]]
    raise ValueError(
        f"'{ast.unparse(node)}' is not a size: use names, whole numbers, +, -, *, //, min and max"
    )


def parse_formulas(text: str, constants: Mapping[str, int]) -> list[Formula]:
    """A list with commas between. Names in `constants` are replaced by their values."""
    try:
        listed: Any = ast.parse(f"[{text}]", mode="eval").body
    except SyntaxError:
        listed = None
    if not isinstance(listed, ast.List):
        raise ValueError(f"cannot read the sizes '{text}'")
    return [Formula(ast.unparse(node), tuple(_tokens(node, constants))) for node in listed.elts]
