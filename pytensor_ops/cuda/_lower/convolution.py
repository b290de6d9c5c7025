"""Sends a convolution to cuDNN, where that can do it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply

from pytensor_ops.cuda import _arrays, _cudnn, _device
from pytensor_ops.cuda._arrays import DeviceArray, empty, transpose
from pytensor_ops.cuda._generated import Map, Shape, mapping
from pytensor_ops.cuda._libraries import Choice, Failure, LibraryError, self_check
from pytensor_ops.ops.conv import Conv, ConvGradInput, ConvGradWeight, ConvOp

# cuDNN's kernels may load vectors.
_ALIGNMENT = 16


def _roles(op: ConvOp) -> tuple[_cudnn.Direction, str]:
    """cuDNN's direction, and what the Op's first two inputs and its output are."""
    if isinstance(op, ConvGradWeight):
        return _cudnn.FILTER, "xyw"
    return (_cudnn.DATA, "ywx") if isinstance(op, ConvGradInput) else (_cudnn.FORWARD, "xwy")


def problem_of(op: ConvOp, dtype: np.dtype, shapes: Sequence[Shape]) -> _cudnn.Problem:
    """From the shapes of the first two inputs and the output."""
    given = dict(zip(_roles(op)[1], shapes, strict=True))
    x, y, w = (
        op.split_shape(given["x"]),
        op.split_shape(given["y"]),
        op.split_weight_shape(given["w"]),
    )
    padding = [op.padding_at(d, x[2][d], y[2][d], w[2][d])[0] for d in range(op.rank)]
    unit = (1,) * (op.rank == 1)  # There is no 1-D convolution.
    return _cudnn.Problem(
        dtype=dtype,
        x=(*x[:2], *unit, *x[2]),
        w=(*w[:2], *unit, *w[2]),
        y=(*y[:2], *unit, *y[2]),
        padding=(0,) * len(unit) + tuple(padding),
        stride=unit + op.stride,
        dilation=unit + op.dilation,
        groups=op.groups,
        flip=op.flip,
        channels_last=op.channels_last,
        may_transform=op.algorithm == "auto",
    )


class _Layer:
    """An Op on cuDNN. Calling it raises LibraryError if cuDNN refuses."""

    def __init__(self, op: ConvOp) -> None:
        self.op, (self.direction, self.roles) = op, _roles(op)
        self.plan = lru_cache(16)(self._plan)
        # With channels last, our filters have their output channel last and cuDNN's have it first.
        axes = list(range(op.rank + 2))
        self.turn, self.turn_back = axes[-1:] + axes[:-1], axes[1:] + axes[:1]

    def _plan(self, dtype: np.dtype, *shapes: Shape) -> _cudnn.Plan | str:
        """Or the reason that there is none."""
        try:
            return _cudnn.Plan(problem_of(self.op, dtype, shapes), self.direction)
        except LibraryError as error:
            return str(error)

    def __call__(self, inputs: Sequence[Any], shape: Shape) -> DeviceArray:
        op, (a, b, *rest) = self.op, inputs
        plan = self.plan(a.dtype, a.shape, b.shape, shape)
        if isinstance(plan, str):
            raise LibraryError(plan)
        turned = op.channels_last and self.roles[2] == "w"
        result = empty(tuple(shape[d] for d in self.turn) if turned else shape, a.dtype)
        if op.channels_last and self.roles[1] == "w":
            b = transpose(b, self.turn)
        a, b = (_arrays.copy(x) if x.pointer % _ALIGNMENT else _arrays.dense(x) for x in (a, b))
        plan(*((b, a) if self.direction is _cudnn.DATA else (a, b)), result)
        if rest and op.shape_input is None:
            bias = rest[0] if op.channels_last else transpose(rest[0], [0, *"x" * op.rank])
            _add_bias(a.dtype)(shape, [result, bias])
        return transpose(result, self.turn_back) if turned else result


@cache
def _add_bias(dtype: np.dtype) -> Map:
    return mapping("AddBias", (dtype.name,) * 2, (), "a0 += a1;")


@cache
def _check_cudnn(gpu: _device.Gpu, op: ConvOp, dtype: np.dtype, launcher: Any) -> Failure | None:
    """On a small layer of the Op's kind, with enough channels for tensor cores to be tempted."""
    rng, kernel = np.random.default_rng(0), (3,) * op.rank
    shapes = {
        "x": op.join_shape(2, 8 * op.groups, (5, 4, 6)[: op.rank]),
        "w": (*kernel, 8, 16 * op.groups) if op.channels_last else (16 * op.groups, 8, *kernel),
        "y": op.join_shape(2, 16 * op.groups, (5, 4, 6)[: op.rank]),
    }
    *operands, shape = (tuple(shapes[role]) for role in _roles(op)[1])
    values = [rng.standard_normal(own).astype(dtype) for own in operands]
    sizes = [] if op.shape_input is None else [np.array(shape)]
    node = op.make_node(*map(pt.constant, values + sizes))
    inputs = [*map(_arrays.upload, values), *sizes]
    return self_check(
        f"cuDNN's {dtype} convolution ({_roles(op)[0].name})",
        lambda compute: [compute().get()],
        lambda: _Layer(op)(inputs, shape),
        lambda: launcher(node)(*inputs)[0],
    )


def with_cudnn(node: Apply, launcher: Any, choice: Choice) -> Callable[..., list[Any]]:
    op, ours = node.op, launcher(node)
    if choice is False or not isinstance(op, Conv | ConvGradInput | ConvGradWeight):
        return ours
    ones = (1,) * op.rank
    specimen = replace(
        op,
        function="conv",
        stride=ones,
        dilation=ones,
        padding_mode="explicit",
        padding=((1, 1),) * op.rank,
        groups=min(op.groups, 2),
    )
    layer = _Layer(op)
    checked: dict[_device.Gpu, Failure | None] = {}

    def run(*inputs: Any) -> list[Any]:
        [shape], (a, b, *_) = ours.shapes(inputs), inputs
        if 0 in (*shape, *a.shape, *b.shape) or not _cudnn.LIBRARY.is_chosen(choice):
            return ours(*inputs)
        if a.gpu not in checked:
            checked[a.gpu] = _check_cudnn(a.gpu, specimen, a.dtype, launcher)
        if _cudnn.LIBRARY.passes(choice, checked[a.gpu]):
            try:
                return [layer(inputs, shape)]
            except LibraryError as error:
                refusal = f"{op.function}: cuDNN refuses a convolution ({error})"
                _cudnn.LIBRARY.give_way(choice, refusal)
        return ours(*inputs)

    return run
