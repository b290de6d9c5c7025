"""The awkward inputs that `check_op` tries, and how it compares results."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt

Arrays = list[np.ndarray]
# As a share of the largest value. Devices round differently, and a long sum adds that up.
_TOLERANCE = {"float32": 1e-4, "float64": 1e-9}


def is_float(value: Any) -> bool:
    return str(value.dtype).startswith("float")


def floats_among(values: Sequence[Any]) -> list[Any]:
    return list(filter(is_float, values))


def symbols_for(values: Arrays, static: bool = False) -> list[Any]:
    """A size of 1 is always static, so that it may broadcast."""
    return [
        pt.tensor(dtype=x.dtype.name, shape=[n if static or n == 1 else None for n in x.shape])
        for x in values
    ]


def assert_agree(results: Sequence[Any], expected: Sequence[Any], outputs: int) -> None:
    """The first `outputs` are outputs, and the rest the gradients of the float inputs."""
    if len(results) != len(expected):
        raise AssertionError(
            f"There are {len(results)} outputs, and {len(expected)} were expected."
        )
    for k, (result, value) in enumerate(zip(results, map(np.asarray, expected), strict=True)):
        name = f"Output {k}" if k < outputs else f"The gradient of float input {k - outputs}"
        if result.shape != value.shape:
            raise AssertionError(
                f"{name} has shape {result.shape}, and {value.shape} was expected."
            )
        if result.dtype.kind != "f":
            np.testing.assert_array_equal(result, value, err_msg=f"{name} differs.")
            continue
        # JAX may compute part of a float32 graph in float64.
        coarser = min(floats_among([result, value]), key=lambda array: array.itemsize).dtype
        share = _TOLERANCE.get(coarser.name, 1e-2)
        largest = np.abs(value[np.isfinite(value)]).max(initial=0)
        # Where terms cancel to nothing, the rounding that remains is not on the result's scale.
        bound = share * largest + 4 * np.finfo(coarser).eps * (k >= outputs)
        np.testing.assert_allclose(result, value, 0, bound, err_msg=f"{name} differs.")


def restrided(values: Arrays) -> Iterator[tuple[str, Arrays]]:
    """The same values, laid out in other ways."""

    def spaced(x: np.ndarray) -> np.ndarray:
        return np.stack([x, np.ones_like(x)], axis=-1)[..., 0]

    yield "gaps between the elements", list(map(spaced, values))
    yield "Fortran's order", [np.array(x, order="F") for x in values]
    yield "negative strides", [np.flip(np.flip(x).copy()) if x.ndim else x for x in values]


def emptied(values: Arrays) -> Iterator[Arrays]:
    """The values with some axes empty.

    Axes that have to agree have equal sizes, so those are emptied together: all of them, those that
    come first, those that do not, and each alone. A size of 1 is static, and stays.
    """
    tried: list[set[tuple[int, int]]] = [set()]
    for size in sorted({n for x in values for n in x.shape} - {0, 1}):
        axes = {(i, d) for i, x in enumerate(values) for d, n in enumerate(x.shape) if n == size}
        first = {axis for axis in axes if axis[1] == 0}
        for chosen in (axes, first, axes - first, *({axis} for axis in sorted(axes))):
            if chosen not in tried:
                tried.append(chosen)
                yield [
                    np.zeros([0 if (i, d) in chosen else n for d, n in enumerate(x.shape)], x.dtype)
                    if any(owner == i for owner, _ in chosen)
                    else x
                    for i, x in enumerate(values)
                ]
