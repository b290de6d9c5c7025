"""Sums, extremes and their kin, and Argmax."""

import struct
from collections.abc import Sequence
from functools import cache, lru_cache
from math import prod
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply
from pytensor.tensor.elemwise import CAReduce
from pytensor.tensor.math import Argmax

from pytensor_ops.cuda._arrays import DeviceArray, empty
from pytensor_ops.cuda._generated import (
    ENOUGH_BLOCKS,
    THREADS,
    GeneratedKernel,
    Shape,
    c_type,
    capacity,
    collapse,
    pack_walk,
)
from pytensor_ops.cuda._lower._base import lower
from pytensor_ops.cuda._lower._scalar import expression, literal
from pytensor_ops.program._steps import Context, Step, dtype_of

_WARP = 32
# What a thread takes at least: before its team grows, and before the work is split among blocks.
_EACH_IN_A_TEAM, _EACH_IN_A_SPLIT = 4, 32


def _power_of_two(least: int) -> int:
    return 1 << (max(least, 1) - 1).bit_length()


@lru_cache(4096)
def _plan(shape: Shape, strides: Shape, axes: Shape, last: bool) -> tuple[int, int, int, bytes]:
    """The splits, the blocks, the kernel's rank, and ReduceArguments after the pointers.

    None of them depends on the card, so neither does the order of a sum.
    """
    kept, reduced = (
        collapse(tuple(shape[d] for d in chosen), [tuple(strides[d] for d in chosen)])
        for chosen in ([d for d in range(len(shape)) if d not in axes], axes)
    )
    outputs, count = (prod(size for size, _ in walk) for walk in (kept, reduced))
    across = bool(kept and reduced and abs(kept[0][1][0]) < abs(reduced[0][1][0]))
    columns = min(_WARP, _power_of_two(outputs)) if across else 1
    team = min(THREADS // columns, _power_of_two(count // _EACH_IN_A_TEAM))
    groups = -(-outputs * team // THREADS)
    splits = 1 if last else max(1, min(ENOUGH_BLOCKS // groups, count // team // _EACH_IN_A_SPLIT))
    room = capacity(max(len(kept), len(reduced)))
    packed = struct.pack("6q", outputs, count, splits, team, across, last)
    return (
        splits,
        groups * splits,
        room,
        packed + pack_walk(kept, 1, room) + pack_walk(reduced, 1, room),
    )


@cache
def _kernel(rule: str, room: int) -> GeneratedKernel:
    code = f"struct Rule {rule} static constexpr int kRank = {room}; }};"
    return GeneratedKernel(
        ["reduce", "scalar"], code, "reduce", "ReduceArguments", "po::cuda::Rule"
    )


def _reduce(rule: str, state: np.dtype, x: DeviceArray, axes: Shape, dtype: np.dtype) -> Any:
    result = empty(tuple(size for d, size in enumerate(x.shape) if d not in axes), dtype)
    last = False
    while result.size and x is not result:
        splits, blocks, room, packed = _plan(x.shape, x.strides, axes, last)
        to = result if splits == 1 else empty((splits, result.size), state)
        _kernel(rule, room).launch(blocks, struct.pack("QQ", x.pointer, to.pointer) + packed)
        x, axes, last = to, (0,), True
    return result


def _axes(axis: Sequence[int] | None, node: Apply) -> Shape:
    return tuple(range(node.inputs[0].ndim) if axis is None else axis)


def _require_elements(x: DeviceArray, axes: Shape, name: str) -> None:
    if not all(x.shape[d] for d in axes):
        raise ValueError(f"zero-size array to reduction operation {name} which has no identity")


@lower.register
def _fold(op: CAReduce, node: Apply, context: Context) -> Step:
    axes, dtype, name = _axes(op.axis, node), dtype_of(node.outputs[0]), type(op.scalar_op).__name__
    state = np.dtype(op.acc_dtype or dtype)
    start: Any = -1 if name == "AND" else getattr(op.scalar_op, "identity", None)
    if extreme := name in ("Maximum", "Minimum"):
        limits = (0, 1) if state.kind == "b" else (-np.inf, np.inf)
        limits = (np.iinfo(state).min, np.iinfo(state).max) if state.kind in "iu" else limits
        start = limits[name == "Minimum"]
    if start is None:
        raise NotImplementedError(f"{op.scalar_op} has no identity")
    rule = f"""{{
        using In = {c_type(node.inputs[0].dtype)};
        using State = {c_type(state)};
        using Out = {c_type(dtype)};
        static PO_DEVICE State start() {{ return {literal(start, state.name)}; }}
        static PO_DEVICE State lift(In x, i64) {{ return x; }}
        static PO_DEVICE Out finish(State x) {{ return x; }}
        static PO_DEVICE State join(State a, State b) {{
          return {expression(op.scalar_op, "ab", [state.name] * 2, state.name)};
        }}"""

    def run(x: DeviceArray) -> list[Any]:
        if extreme:
            _require_elements(x, axes, name.lower())
        return [_reduce(rule, state, x, axes, dtype)]

    return Step(run)


@lower.register
def _argmax(op: Argmax, node: Apply, context: Context) -> Step:
    axes, rule = _axes(op.axis, node), f": FirstGreatest<{c_type(node.inputs[0].dtype)}> {{"

    def run(x: DeviceArray) -> list[Any]:
        _require_elements(x, axes, "argmax")
        return [_reduce(rule, np.dtype("V16"), x, axes, np.dtype("int64"))]

    return Step(run)
