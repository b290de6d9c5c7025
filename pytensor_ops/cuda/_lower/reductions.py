"""Sums, extremes and their kin, and Argmax."""

import struct
from collections.abc import Sequence
from functools import cache, lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np
from pytensor.graph.basic import Apply
from pytensor.tensor.elemwise import CAReduce
from pytensor.tensor.math import Argmax

from pytensor_ops.cuda._arrays import DeviceArray, empty
from pytensor_ops.cuda._generated import GeneratedKernel, Shape, c_type
from pytensor_ops.cuda._lower._base import lower
from pytensor_ops.cuda._lower._scalar import expression, literal
from pytensor_ops.cuda._lower._teams import form_teams, lies_across
from pytensor_ops.cuda._walks import (
    LARGE,
    Axes,
    Walk,
    collapse,
    count,
    index_type,
    pack_width,
    step_in_packs,
)
from pytensor_ops.program._steps import Context, Step, dtype_of

# The elements that a thread takes at least before its team grows. With a small array the aim is
# to finish soon, and with a large one to spend little on joining.
_EACH_IF_SMALL, _EACH_IF_LARGE = 4, 16
_LOADS_IN_FLIGHT = 4


class _Plan(NamedTuple):
    parts: int
    blocks: int
    form: str  # The members of the Rule that depend on the array.
    packed: bytes  # ReduceArguments after the pointers.


def _load_width(inner: Axes, other: Axes, itemsize: int, may_have_tail: bool) -> int:
    """The elements that one load takes from the first of the `inner` axes."""
    width, strides = pack_width(itemsize), [stride for _, (stride,) in inner + other]
    fits = inner and (inner[0][0] % width == 0 or (may_have_tail and inner[0][0] > width))
    return width if fits and step_in_packs(strides, itemsize, width) else 1


def _in_loads(axes: Axes, width: int) -> Axes:
    return [(size // width, (stride * width,)) for size, (stride,) in axes[:1]] + axes[1:]


@lru_cache(4096)
def _plan(
    shape: Shape,
    strides: Shape,
    axes: Shape,
    itemsize: int,
    misalignment: int,
    of_states: bool,
    join_cost: int,
) -> _Plan:
    """The order of a sum depends on neither the card nor the `misalignment`.

    `join_cost` is how many times as dear as a sum's it is to join two threads' states.
    """
    kept, reduced = (
        collapse(tuple(shape[d] for d in chosen), [tuple(strides[d] for d in chosen)])
        for chosen in ([d for d in range(len(shape)) if d not in axes], axes)
    )
    index, is_across = index_type(kept + reduced), lies_across(kept, reduced)
    large, along, across = prod(shape) >= LARGE and not of_states, 1, 1
    if large and is_across:
        across = _load_width(kept, reduced, itemsize, may_have_tail=False)
    elif large:
        along = _load_width(reduced, kept, itemsize, may_have_tail=len(reduced) == 1)
    tail, width = count(reduced) % along, along * across
    kept, reduced = _in_loads(kept, across), _in_loads(reduced, along)
    each = join_cost * max(_EACH_IF_LARGE // width, _LOADS_IN_FLIGHT) if large else _EACH_IF_SMALL
    teams = form_teams(
        count(kept), count(reduced), each, is_across, width * itemsize, may_split=not of_states
    )
    walks = [Walk(chosen, 1, index, exact=large) for chosen in (kept, reduced)]
    form = f"""
        using Index = {index};
        using Kept = {walks[0].c_type};
        using Reduced = {walks[1].c_type};
        static constexpr int kAlong = {along}, kAcross = {across};
        static constexpr int kInFlight = {_LOADS_IN_FLIGHT if large else 1};
        static constexpr bool kAligned = {int(width > 1 and not misalignment % (width * itemsize))};
    """
    packed = struct.pack("2q", of_states, tail) + teams.packed(index)
    return _Plan(teams.parts, teams.blocks, form, packed + walks[0].packed() + walks[1].packed())


@cache
def _kernel(rule: str, form: str) -> GeneratedKernel:
    code = f"struct Rule {rule} {form} }};"
    return GeneratedKernel(
        ["reduce", "scalar"], code, "reduce", "ReduceArguments", "po::cuda::Rule"
    )


def _reduce(rule: str, state: np.dtype, x: DeviceArray, axes: Shape, dtype: np.dtype) -> Any:
    result = empty(tuple(size for d, size in enumerate(x.shape) if d not in axes), dtype)
    # An argmax's state has a value and an index.
    of_states, join_cost = False, len(state.names or [state])
    while result.size and x is not result:
        plan = _plan(
            x.shape, x.strides, axes, x.dtype.itemsize, x.pointer % 16, of_states, join_cost
        )
        to = result if plan.parts == 1 else empty((plan.parts, result.size), state)
        pointers = struct.pack("QQ", x.pointer, to.pointer)
        _kernel(rule, plan.form).launch(plan.blocks, pointers + plan.packed)
        x, axes, of_states = to, (0,), True
    return result


def _axes(axis: Sequence[int] | None, node: Apply) -> Shape:
    return tuple(range(node.inputs[0].ndim) if axis is None else axis)


def _require_elements(x: DeviceArray, axes: Shape, name: str) -> None:
    if not all(x.shape[d] for d in axes):
        raise ValueError(f"zero-size array to reduction operation {name} which has no identity")


def _limits(dtype: np.dtype) -> tuple[Any, Any]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (0, 1) if dtype.kind == "b" else (-np.inf, np.inf)


@lower.register
def _fold(op: CAReduce, node: Apply, context: Context) -> Step:
    axes, dtype, name = _axes(op.axis, node), dtype_of(node.outputs[0]), type(op.scalar_op).__name__
    state = np.dtype(op.acc_dtype or dtype)
    start: Any = -1 if name == "AND" else getattr(op.scalar_op, "identity", None)
    if extreme := name in ("Maximum", "Minimum"):
        start = _limits(state)[name == "Minimum"]
    if start is None:
        raise NotImplementedError(f"{op.scalar_op} has no identity")
    rule = f"""{{
        using In = {c_type(node.inputs[0].dtype)};
        using State = {c_type(state)};
        using Out = {c_type(dtype)};
        static PO_DEVICE State start() {{ return {literal(start, state.name)}; }}
        static PO_DEVICE State add(State a, In x, i64) {{ return join(a, x); }}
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
    axes, dtype = _axes(op.axis, node), dtype_of(node.inputs[0])
    least = literal(_limits(dtype)[0], dtype.name)

    def run(x: DeviceArray) -> list[Any]:
        _require_elements(x, axes, "argmax")
        index = np.dtype("int32" if x.size < 2**31 else "int64")
        rule = f""": FirstGreatest<{c_type(dtype)}, {c_type(index)}> {{
            static PO_DEVICE State start() {{ return {{In({least}), 0}}; }}"""
        state = np.dtype([("value", dtype), ("index", index)], align=True)
        return [_reduce(rule, state, x, axes, np.dtype("int64"))]

    return Step(run)
