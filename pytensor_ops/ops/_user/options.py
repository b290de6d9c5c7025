"""Describes a signature to common_src/ops/user.h, which validates and launches by it."""

from collections.abc import Sequence
from typing import Any

from pytensor.tensor import TensorVariable

from pytensor_ops._native.call import dtype_code
from pytensor_ops.ops._user.formula import Formula
from pytensor_ops.ops._user.signature import LONGEST_NAME
from pytensor_ops.ops._user.source import Recipe, key_of


def _postfix(formulas: Sequence[Formula]) -> list[int | str]:
    return [token for formula in formulas for token in (*formula.tokens, "=")]


def _static_ones(x: TensorVariable, core_rank: int) -> int:
    leading = x.type.broadcastable[: max(x.ndim - core_rank, 0)]
    return sum(is_one << bit for bit, is_one in enumerate(reversed(leading)))


def options_of(
    recipe: Recipe, text: str, launch: Sequence[Formula], inputs: Sequence[TensorVariable]
) -> dict[str, Any]:
    """`text` is the signature as the user wrote it, for errors."""
    signature, text = recipe.signature, " ".join(text.split())
    arrays, code = signature.arrays, recipe.body + recipe.cuda_kernel
    return {
        "key": key_of(recipe),
        "signature": [text[i : i + LONGEST_NAME] for i in range(0, len(text), LONGEST_NAME)],
        "names": [array.name for array in arrays],
        "dtypes": [dtype_code(array.dtype or recipe.dtype) for array in arrays],
        "ranks": [len(array.axes) for array in arrays],
        "axes": [signature.size_number(axis) for array in arrays for axis in array.axes],
        "may_broadcast": [
            _static_ones(x, len(a.axes)) for x, a in zip(inputs, signature.inputs, strict=True)
        ],
        "size_names": [*signature.free, *(f.text[:LONGEST_NAME] for f in signature.derived)],
        "formulas": _postfix(signature.derived),
        "free_sizes": len(signature.free),
        "launch": _postfix(launch),
        "may_fail": any(word in code + recipe.header for word in ("require", "refuse")),
    }
