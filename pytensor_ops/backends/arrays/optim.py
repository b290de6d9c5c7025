"""The optimisers' steps, and the norm that clipping needs."""

import math
from typing import Any

from pytensor_ops.backends.arrays._framework import Array, Framework, Shape, formula
from pytensor_ops.ops import optim


@formula(optim.CheckGradients)
def _checked(fw: Framework, op: Any, shape: Shape, settings: Array, *rest: Array) -> Array:
    return settings


@formula(optim.OptimiserStep)
def _step(
    fw: Framework, op: optim.OptimiserStep, shape: Shape, settings: Array, g: Array, *arrays: Array
) -> list[Array]:
    """The arithmetic of common_src/ops/optim.h."""
    root, (parameter, *state) = fw.xp.sqrt, arrays
    rate, momentum, decay, epsilon, *newer = fw.cast(settings, g.dtype)
    fresh_momentum, fresh_decay = fw.cast(1 - settings[1:3], g.dtype)
    if newer:
        weight_decay, _, gradient_scale = newer
        g = g * gradient_scale + fw.xp.where(weight_decay == 0, 0, weight_decay * parameter)
        parameter = parameter * fw.cast(1 - settings[0] * settings[5], g.dtype)

    def blend(slot: int, value: Array, fresh: Array) -> Array:
        state[slot] = state[slot] + fresh * (value - state[slot])
        return state[slot]

    def mean_square(slot: int, value: Array) -> Array:
        state[slot] = state[slot] * decay + fresh_decay * value * value
        return state[slot]

    def with_momentum(slot: int, value: Array) -> Array:
        if slot < len(state):
            state[slot] = value = state[slot] * momentum + value
        return value

    if op.rule == "sgd":
        direction = with_momentum(0, g)
    elif op.rule == "nesterov":
        direction = g + momentum * with_momentum(0, g)
    elif op.rule == "adagrad":
        state[0] = state[0] + g * g
        direction = g / (root(state[0]) + epsilon)
    elif op.rule == "adadelta":
        direction = root(state[1] + epsilon) / root(mean_square(0, g) + epsilon) * g
        mean_square(1, direction)
    elif op.rule == "rmsprop":
        direction = with_momentum(1, g / (root(mean_square(0, g)) + epsilon))
    elif op.rule == "centred rmsprop":
        variance = fw.xp.clip(mean_square(0, g) - blend(1, g, fresh_decay) ** 2, 0, None)
        direction = with_momentum(2, g / (root(variance) + epsilon))
    else:
        state[2] = state[2] + 1
        first, second = fw.cast(1 - settings[1:3] ** state[2], g.dtype)
        spread = root(mean_square(1, g)) / root(second) + epsilon
        direction = blend(0, g, fresh_momentum) / first / spread
    least, slots = fw.xp.finfo(g.dtype).tiny, len(state) - (op.rule == "adam")
    state[:slots] = [fw.xp.where(abs(value) < least, 0, value) for value in state[:slots]]
    return [parameter - rate * direction, *state]


@formula(optim.GlobalNorm)
def _global_norm(fw: Framework, op: Any, shape: Shape, norm: Array, *arrays: Array) -> Array:
    for x in arrays:
        if math.prod(x.shape):
            # Dividing by the largest element keeps the squares in range.
            largest = abs(x).max()
            unit = fw.xp.where((largest > 0) & fw.xp.isfinite(largest), largest, 1)
            own = fw.cast(fw.xp.sqrt(((x / unit) ** 2).sum()), norm.dtype) * unit
            norm = fw.xp.hypot(norm, own)
    return norm
