"""The optimisers' steps."""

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
    rate, momentum, decay, epsilon = fw.cast(settings, g.dtype)
    _, fresh_momentum, fresh_decay, _ = fw.cast(1 - settings, g.dtype)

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
