"""Horn-Schunck optical flow."""

from typing import Any

import numpy as np

from pytensor_ops.backends.arrays._framework import Array, Framework, Shape, formula
from pytensor_ops.ops import flow


@formula(flow.HornSchunck)
def _flow(fw: Framework, op: flow.FlowOp, shape: Shape, *inputs: Array) -> Any:
    frame0, frame1, *initial = inputs

    def shifted(x: Array, axis: int, by: int) -> Array:
        size = shape[axis]
        return fw.take(x, np.clip(np.arange(size) + by, 0, size - 1), x.ndim + axis)

    def slope(axis: int) -> Array:
        near, far = (shifted(frame1, axis, n) - shifted(frame1, axis, -n) for n in (1, 2))
        return (8 * near - far) / 12

    def average(x: Array) -> Array:
        sides = shifted(x, -1, -1) + shifted(x, -1, 1)
        rows = sides + 2 * x
        return (shifted(rows, -2, -1) + shifted(rows, -2, 1) + 2 * sides) / 12

    ix, iy, it = slope(-1), slope(-2), frame1 - frame0
    denom = ix**2 + iy**2 + op.alpha**2

    def step(state: Any) -> Any:
        u, v = map(average, state)
        t = (ix * u + iy * v + it) / denom
        return u - ix * t, v - iy * t

    return fw.repeat(
        op.iterations, step, tuple(initial) or (fw.xp.zeros_like(it), fw.xp.zeros_like(it))
    )


@formula(flow.HornSchunckGrad)
def _flow_gradient(fw: Framework, op: flow.HornSchunckGrad, shape: Shape, *inputs: Array) -> Any:
    gradients = fw.pullback(lambda *at: _flow(fw, op, shape, *at), *inputs[:-2])(inputs[-2:])
    return [gradients[i] for i in op.wanted]
