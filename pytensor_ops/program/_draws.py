"""The random draws that both devices have kernels for, as formulas in uniform draws."""

from collections.abc import Callable
from copy import copy
from functools import cache
from inspect import signature
from typing import Any, NamedTuple

import numpy as np
from pytensor import scalar as ps
from pytensor.graph.basic import Apply, Constant
from pytensor.scalar import Composite

WORDS_OF_KEY = 2  # Of 64 bits.


class Draw(NamedTuple):
    """The formulas take float64 scalars."""

    uniforms: int  # How many make a value.
    value: Composite  # Of those and the parameters.
    is_valid: Composite  # Of the parameters.
    rule: str  # The same in words.


def _normal(u: Any, v: Any, mean: Any, scale: Any) -> Any:
    """Box and Muller's transform."""
    return mean + scale * (ps.sqrt(-2 * ps.log(1 - u)) * ps.cos(v * np.float64(2 * np.pi)))


# By class name: the value, and what the parameters must satisfy, as a formula and in words.
_DRAWS: dict[str, tuple[Callable[..., Any], Callable[..., Any], str]] = {
    "UniformRV": (
        lambda u, low, high: low + (high - low) * u,
        lambda low, high: (high - low >= 0) & (high - low < np.inf),
        "high - low must be finite and at least 0",
    ),
    "NormalRV": (_normal, lambda _, scale: ~(scale < 0), "the scale must be at least 0"),
    "BernoulliRV": (lambda u, p: u < p, lambda p: (p >= 0) & (p <= 1), "p must be in [0, 1]"),
    "BinomialRV": (lambda u, _, p: u < p, lambda _, p: (p >= 0) & (p <= 1), "p must be in [0, 1]"),
}


def _composite(formula: Callable[..., Any]) -> Composite:
    inputs = [ps.float64() for _ in signature(formula).parameters]
    return Composite(inputs, [formula(*inputs)])


@cache
def _draw(name: str) -> Draw:
    value, is_valid = map(_composite, _DRAWS[name][:2])
    return Draw(value.nin - is_valid.nin, value, is_valid, _DRAWS[name][2])


def draw_of(node: Apply) -> Draw:
    """Raises NotImplementedError for a RandomVariable that has no kernel."""
    kind, trials = type(node.op), node.inputs[2:3]
    if kind.__name__ not in _DRAWS or not kind.__module__.startswith("pytensor."):
        raise NotImplementedError
    is_single = all(isinstance(n, Constant) and (n.data == 1).all() for n in trials)
    if kind.__name__ == "BinomialRV" and not is_single:
        raise NotImplementedError("only a single trial has a kernel")
    return _draw(kind.__name__)


def _copy_of(rng: np.random.Generator) -> np.random.Generator:
    bits: Any = rng.bit_generator
    if (kind := type(bits)) is not np.random.PCG64:
        return np.random.Generator(copy(bits))
    # `copy` would first ask the system for a seed, which takes longer than a small draw.
    twin = kind(bits.seed_seq)
    twin.state = bits.state
    return np.random.Generator(twin)


def advanced(rng: np.random.Generator) -> list[Any]:
    """The generator's successor, and the key for Philox that it has given."""
    rng = _copy_of(rng)
    if type(bits := rng.bit_generator) is np.random.PCG64:  # The same words, ten times sooner.
        return [rng, bits.random_raw(WORDS_OF_KEY)]
    return [rng, rng.integers(2**64, size=WORDS_OF_KEY, dtype="uint64")]
