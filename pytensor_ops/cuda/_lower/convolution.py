"""Sends a convolution to cuDNN, where that can do it."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply

from pytensor_ops.cuda import _arrays, _cudnn, _device
from pytensor_ops.cuda._arrays import DeviceArray, empty
from pytensor_ops.cuda._generated import Shape
from pytensor_ops.cuda._libraries import Choice, Failure, LibraryError, self_check
from pytensor_ops.ops._base import NativeOp
from pytensor_ops.ops._declarations import Convolution
from pytensor_ops.program._arrays import transpose

_FEW_CHANNELS = 4  # In a group.
_DIRECTIONS = {"xwy": _cudnn.FORWARD, "ywx": _cudnn.DATA, "xyw": _cudnn.FILTER}


def _channels_first(conv: Convolution, role: str, shape: Shape) -> Shape:
    if not conv.channels_last:
        return shape
    return (
        (shape[-1], shape[-2], *shape[:-2]) if role == "w" else (shape[0], shape[-1], *shape[1:-1])
    )


def problem_of(
    conv: Convolution, dtype: np.dtype, shapes: Sequence[Shape], tf32: bool = False
) -> _cudnn.Problem:
    """From the shapes of the first two inputs and the output."""
    given = dict(zip(conv.roles, shapes, strict=True))
    x, y, w = (_channels_first(conv, role, given[role]) for role in "xyw")
    padding = [
        conv.padding(d, *sizes)[0] for d, sizes in enumerate(zip(x[2:], y[2:], w[2:], strict=True))
    ]
    unit = (1,) * (len(padding) == 1)  # There is no 1-D convolution.
    return _cudnn.Problem(
        dtype=dtype,
        x=(*x[:2], *unit, *x[2:]),
        w=(*w[:2], *unit, *w[2:]),
        y=(*y[:2], *unit, *y[2:]),
        padding=(0,) * len(unit) + tuple(padding),
        stride=unit + conv.stride,
        dilation=unit + conv.dilation,
        groups=conv.groups,
        flip=conv.flip,
        channels_last=conv.channels_last,
        may_transform=conv.may_transform,
        tf32=tf32 and dtype == np.float32,
    )


class _Layer:
    """A node's plain sums on cuDNN. Calling it raises LibraryError if cuDNN refuses."""

    def __init__(self, node: Apply, tf32: bool = False) -> None:
        self.tf32 = tf32
        self.conv: Convolution = node.op.as_convolution(node)
        self.direction, self.rank = _DIRECTIONS[self.conv.roles], len(self.conv.stride)
        self.plan = lru_cache(16)(self._plan)
        # With channels last, our filters have their output channel last and cuDNN's have it first.
        axes = list(range(self.rank + 2))
        self.turn, self.turn_back = axes[-1:] + axes[:-1], axes[1:] + axes[:1]

    def _plan(self, dtype: np.dtype, *shapes: Shape) -> _cudnn.Plan | str:
        """Or the reason that there is none."""
        try:
            return _cudnn.Plan(problem_of(self.conv, dtype, shapes, self.tf32), self.direction)
        except LibraryError as error:
            return str(error)

    def __call__(self, inputs: Sequence[Any], shape: Shape) -> DeviceArray:
        conv, (a, b, *_) = self.conv, inputs
        plan = self.plan(a.dtype, a.shape, b.shape, shape)
        if isinstance(plan, str):
            raise LibraryError(plan)
        turned = conv.channels_last and conv.roles[2] == "w"
        result = empty(tuple(shape[d] for d in self.turn) if turned else shape, a.dtype)
        if conv.channels_last and conv.roles[1] == "w":
            b = transpose(b, self.turn)
        a, b = map(_arrays.aligned, (a, b))  # cuDNN's kernels may load vectors.
        plan(*((b, a) if self.direction is _cudnn.DATA else (a, b)), result)
        return transpose(result, self.turn_back) if turned else result


def _epilogue(node: Apply, conv: Convolution, own_kernels: Any) -> Any:
    """From the plain sums and the node's later inputs to its outputs, in at most one pass."""
    if conv.epilogue is None:
        return lambda sums, *rest: [sums]
    like = node.outputs[0].type
    return own_kernels(Apply(conv.epilogue, [like(), *node.inputs[2:]], [like()]))


def _suits_our_kernels(conv: Convolution, shapes: Sequence[Shape]) -> bool:
    """cuDNN's deterministic algorithms are poor at depthwise layers, and at the weight gradient
    of one with few input channels."""
    outputs, inputs, *_ = _channels_first(conv, "w", shapes[conv.roles.index("w")])
    is_depthwise = conv.groups > 1 and inputs == 1 and outputs <= _FEW_CHANNELS * conv.groups
    return is_depthwise or (conv.roles[2] == "w" and inputs <= _FEW_CHANNELS)


class _Specimen(NamedTuple):
    op: NativeOp
    shapes: tuple[Shape, ...]  # Of its first two inputs and its output.


def _specimen_of(conv: Convolution) -> _Specimen:
    groups, sizes = min(conv.groups, 2), (5, 4, 6)[: len(conv.stride)]
    ins, outs, kernel = 8 * groups, 16 * groups, (3,) * len(sizes)
    if conv.channels_last:
        shapes = {"x": (2, *sizes, ins), "w": (*kernel, 8, outs), "y": (2, *sizes, outs)}
    else:
        shapes = {"x": (2, ins, *sizes), "w": (outs, 8, *kernel), "y": (2, outs, *sizes)}
    return _Specimen(conv.specimen(), tuple(shapes[role] for role in conv.roles))


@cache
def _check_cudnn(
    gpu: _device.Gpu, specimen: _Specimen, dtype: np.dtype, own_kernels: Any
) -> Failure | None:
    """On a small layer of the Op's kind, with enough channels for tensor cores to be tempted."""
    rng, (*operands, shape) = np.random.default_rng(0), specimen.shapes
    values = [rng.standard_normal(own).astype(dtype) for own in operands]
    sizes = [np.array(shape)] if specimen.op.integer_inputs() else []
    node = specimen.op.make_node(*map(pt.constant, values + sizes))
    layer, inputs = _Layer(node), [*map(_arrays.upload, values), *sizes]
    return self_check(
        f"cuDNN's {dtype} convolution ({layer.direction.name})",
        lambda compute: [compute().get()],
        lambda: layer(inputs, shape),
        lambda: own_kernels(node)(*inputs)[0],
    )


def with_cudnn(
    node: Apply, own_kernels: Any, choice: Choice, tf32: bool
) -> Callable[..., list[Any]]:
    """`own_kernels(node)` makes the call that serves where cuDNN does not."""
    op, ours, layer = node.op, own_kernels(node), _Layer(node, tf32)
    specimen, finish = _specimen_of(layer.conv), _epilogue(node, layer.conv, own_kernels)
    checked: dict[_device.Gpu, Failure | None] = {}

    def run(*inputs: Any) -> list[Any]:
        [shape], (a, b, *rest) = ours.shapes(inputs), inputs
        if (
            0 in (*shape, *a.shape, *b.shape)
            or (choice == "auto" and _suits_our_kernels(layer.conv, [a.shape, b.shape, shape]))
            or not _cudnn.LIBRARY.is_chosen(choice)
        ):
            return ours(*inputs)
        if a.gpu not in checked:
            checked[a.gpu] = _check_cudnn(a.gpu, specimen, a.dtype, own_kernels)
        if _cudnn.LIBRARY.passes(choice, checked[a.gpu]):
            try:
                return finish(layer(inputs, shape), *rest)
            except LibraryError as error:
                refusal = f"{op.function}: cuDNN refuses a convolution ({error})"
                _cudnn.LIBRARY.give_way(choice, refusal)
        return ours(*inputs)

    return run
