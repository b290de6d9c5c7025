"""Dropout, with the mask of common_src/ops/dropout.h. JAX may have no wider integers than int32."""

import math

import numpy as np

from pytensor_ops.backends.arrays._framework import Array, Framework, Shape, formula
from pytensor_ops.ops.dropout import Dropout

_BLOCKS, _ROTATIONS = 64, (13, 15, 26, 6, 17, 29, 16, 24)


def _threefry(key: Array, first: Array, second: Array) -> list[Array]:
    keys = [key[0], key[1], key[0] ^ key[1] ^ 0x1BD11BDA]
    for step in range(13):
        turn, stage = _ROTATIONS[step % 8], step // 4
        if step % 4 == 0:
            first, second = first + keys[stage % 3], second + keys[(stage + 1) % 3] + stage
        first = first + second
        second = (second << turn | second >> (32 - turn) & (2**turn - 1)) ^ first
    return [first, second]


@formula(Dropout)
def _dropout(fw: Framework, op: Dropout, shape: Shape, x: Array, rate: Array, key: Array) -> Array:
    xp, size = fw.xp, math.prod(shape)
    starts = np.arange(0, (size + 1) // 2, _BLOCKS)[:, None]
    low, high, lanes = (
        fw.array(part.astype("int32"), x) for part in (starts, starts >> 32, np.arange(_BLOCKS))
    )
    words = xp.stack(_threefry(key, low + lanes, high), 1).reshape(-1)[:size].reshape(shape)
    # By way of a negative number, since 2**31 does not fit.
    limit = ~fw.cast(rate * -(2.0**31), words.dtype)
    return xp.where(words & 0x7FFFFFFF > limit, x * (1 / xp.where(rate < 1, 1 - rate, 1)), 0)
