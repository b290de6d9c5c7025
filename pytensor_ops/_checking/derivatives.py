"""Compares derivatives with finite differences, in float64."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.gradient import NullTypeGradError, verify_grad

from pytensor_ops._checking.modes import CHECKED
from pytensor_ops._checking.report import Skipped, naming
from pytensor_ops._checking.values import Arrays, floats_among, is_float, symbols_for

Build = Callable[..., list[Any]]


def gradients_of(inputs: Sequence[Any], known: dict[Any, Any]) -> list[Any]:
    """Those of the float inputs, given those of some outputs."""
    floats = floats_among(inputs)
    if not floats or not known:
        raise Skipped("no input is a float" if known else "no output is a float")
    try:
        return list(pytensor.grad(None, floats, known_grads=known, disconnected_inputs="ignore"))
    except (NullTypeGradError, NotImplementedError) as error:
        # PyTensor's text starts by calling a missing gradient a NaN.
        reason = re.split(r"implemented\. |is Null because ", str(error))[-1].strip()
        raise Skipped(f"a gradient is not implemented ({reason})") from None


def _slopes(cost: Any, inputs: Sequence[Any]) -> list[Any]:
    return gradients_of(inputs, {cost: cost.ones_like()})


def _weighted_sum(outputs: Sequence[Any]) -> Any:
    """Each float element counts with a weight of its own, so that no two errors can cancel."""
    if not (floats := floats_among(outputs)):
        raise Skipped("no output is a float")
    total = 0
    for k, y in enumerate(floats):
        weights = pt.cos(pt.arange(y.size, dtype="float64") * 1.7 + k)
        total += (y.ravel() * weights).sum()
    return total


def _widened(values: Arrays) -> Arrays:
    return [value.astype("float64") if is_float(value) else value for value in values]


def _verify(cost: Callable[[list[Any]], Any], point: Arrays) -> None:
    """One input at a time, so that a failure can name it."""
    inputs = symbols_for(point)
    total = cost(inputs)
    value, *slopes = CHECKED.compile(inputs, [total, *_slopes(total, inputs)])(*point)
    positions = [i for i, x in enumerate(point) if is_float(x)]
    for i, slope in zip(positions, slopes, strict=True):
        with naming(f"With respect to input {i}"):
            if not np.isfinite(slope).all():
                raise AssertionError(f"They are not all finite: {slope}")
            # The tolerance is a share of the largest derivative, or else of the rounding noise.
            scale = max(float(np.abs(slope).max(initial=0)), 1e-3 * abs(float(value))) or 1.0
            if slope.size:
                _verify_one(cost, point, i, scale)


def _verify_one(cost: Callable[[list[Any]], Any], point: Arrays, i: int, scale: float) -> None:
    # Shared variables, since an Op may treat a constant in another way.
    fixed = [
        pytensor.shared(value, shape=symbol.type.shape)
        for value, symbol in zip(point, symbols_for(point), strict=True)
    ]

    def of_one(x: Any) -> Any:
        # The second term connects an input that the cost does not use.
        return cost([*fixed[:i], x, *fixed[i + 1 :]]) / scale + 0 * x.sum()

    tolerances = {"eps": 1e-7, "abs_tol": 1e-4, "rel_tol": 1e-4}
    verify_grad(of_one, [point[i]], 1, np.random.default_rng(0), mode=CHECKED.mode, **tolerances)


def check_first(build: Build, values: Arrays) -> None:
    _verify(lambda inputs: _weighted_sum(build(*inputs)), _widened(values))


def check_second(build: Build, values: Arrays, results: Arrays) -> None:
    sizes = [float(np.abs(y).max(initial=0)) or 1.0 for y in floats_among(results)]

    def cost(inputs: list[Any]) -> Any:
        # Not linear in the outputs, so that the gradient is differentiated in its upstream too.
        pairs = zip(floats_among(build(*inputs)), sizes, strict=True)
        first = _weighted_sum([y + y * y / (2 * size) for y, size in pairs])
        return _weighted_sum(_slopes(first, inputs))

    _verify(cost, _widened(values))
