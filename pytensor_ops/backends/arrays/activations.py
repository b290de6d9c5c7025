"""Sine with cosine. The other activations have a `graph`."""

from typing import Any

from pytensor_ops.backends.arrays._framework import Array, Framework, Shape, formula
from pytensor_ops.ops import activations


@formula(activations.SinCos)
def _sincos(fw: Framework, op: Any, shape: Shape, x: Array) -> list[Array]:
    return [fw.xp.sin(x), fw.xp.cos(x)]
