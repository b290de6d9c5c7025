"""The Ops whose outputs are like their inputs: activations, LRN, optical flow and optimisers."""

from typing import Any

import numpy as np

from pytensor_ops.backends.arrays._framework import Array, Axis, Framework, Shape, formula
from pytensor_ops.backends.arrays.windows import windows_along
from pytensor_ops.ops import activations, flow, lrn, optim


@formula(activations.SinCos)
def _sincos(fw: Framework, op: Any, shape: Shape, x: Array) -> list[Array]:
    return [fw.xp.sin(x), fw.xp.cos(x)]


@formula(lrn.ChannelWindowSum)
def _window_sum(fw: Framework, op: lrn.ChannelWindowOp, shape: Shape, x: Array) -> Array:
    d = x.ndim - 1 if op.channels_last else 1
    below, above = min(op.below, shape[d] - 1), min(op.above, shape[d] - 1)
    axis = Axis(shape[d], shape[d], below + above + 1, 1, 1, below, above)
    return windows_along(fw, x, axis, d).sum(d + 1)


@formula(lrn.LRN)
def _lrn(fw: Framework, op: lrn.LRNOp, shape: Shape, x: Array) -> Array:
    return x * (op.k + op.gain * _window_sum(fw, op, shape, x * x)) ** -op.beta


@formula(lrn.LRNGrad)
def _lrn_gradient(fw: Framework, op: lrn.LRNOp, shape: Shape, x: Array, dy: Array) -> Array:
    return fw.pullback(lambda x: _lrn(fw, op, shape, x), x)(dy)[0]


@formula(flow.HornSchunck)
def _flow(fw: Framework, op: flow.FlowOp, shape: Shape, frame0: Array, frame1: Array) -> Any:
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

    return fw.repeat(op.iterations, step, (fw.xp.zeros_like(it), fw.xp.zeros_like(it)))


@formula(flow.HornSchunckGrad)
def _flow_gradient(fw: Framework, op: flow.FlowOp, shape: Shape, *inputs: Array) -> Any:
    pullback = fw.pullback(lambda *frames: _flow(fw, op, shape, *frames), *inputs[:2])
    return pullback(inputs[2:])[: op.output_count()]


@formula(optim.CheckGradients)
def _checked(fw: Framework, op: Any, shape: Shape, settings: Array, *rest: Array) -> Array:
    return settings


@formula(optim.Step)
def _step(
    fw: Framework, op: optim.Step, shape: Shape, settings: Array, g: Array, *arrays: Array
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
