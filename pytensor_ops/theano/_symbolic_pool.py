"""Pooling by a window whose size is known only at run time, which our kernels do not take."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import TensorVariable

from pytensor_ops.ops._arguments import Arguments, promote


def _along(x: TensorVariable, axis: int, window: Any, whole: bool, mode: str) -> TensorVariable:
    (size, step, pad), n = window, x.shape[axis]
    if whole:
        count = pt.maximum((n + 2 * pad - size) // step + 1, 0)
    else:
        # Windows follow each other until one reaches the end, or would start beyond it.
        count = pt.minimum((n - 1) // step, pt.maximum(n - 1 - size + step, 0) // step) + 1
    places = pt.arange(count)[:, None] * step - pad + pt.arange(size)
    inside = pt.shape_padright((places >= 0) & (places < n), x.ndim - 1 - axis)
    values = pt.take(x, pt.clip(places, 0, n - 1), axis)
    if mode == "max":
        lowest = -np.inf if x.dtype.startswith("float") else np.iinfo(x.dtype).min
        return pt.switch(inside, values, np.array(lowest, x.dtype)).max(axis + 1)
    total = pt.switch(inside, values, 0).sum(axis + 1)
    if mode == "sum":
        return total
    divisor = size if whole and mode == "average_inc_pad" else inside.sum(1)
    return total / divisor.astype(x.dtype)


def pool_by_indexing(
    args: Arguments,
    x: TensorVariable,
    kernel: Sequence[Any],
    steps: Sequence[Any],
    pads: Sequence[Any],
    whole: bool,
    mode: str,
) -> TensorVariable:
    """It pools one axis at a time, which gives the same result in every mode."""
    warnings.warn(
        f"{args.function}: a symbolic ws, stride or pad is pooled by indexing, which is slow. "
        "Constants reach our kernels.",
        stacklevel=3,
    )
    if mode != "max" or x.dtype == "bool":
        [x] = promote(x)
    rule = "ws and stride must be at least 1, and pad below ws, and 0 unless ignore_border=True"
    check = CheckAndRaise(ValueError, f"{args.function}: {rule}")
    for axis, given in enumerate(zip(kernel, steps, pads, strict=True), x.ndim - len(kernel)):
        size, step, pad = (pt.as_tensor(value, dtype="int64") for value in given)
        is_valid = (step >= 1) & (pad >= 0) & (pad < (size if whole else pt.minimum(size, 1)))
        x = _along(x, axis, (check(size, is_valid), check(step, is_valid), pad), whole, mode)
    return x
