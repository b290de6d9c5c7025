"""Running sums and products."""

import struct
from functools import cache, lru_cache
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply
from pytensor.tensor.extra_ops import CumOp

from pytensor_ops.cuda._arrays import DeviceArray, empty
from pytensor_ops.cuda._generated import GeneratedKernel, c_type
from pytensor_ops.cuda._lower._base import lower
from pytensor_ops.cuda._lower._teams import Teams, form_teams, lies_across
from pytensor_ops.cuda._walks import Walk, collapse, count, index_type
from pytensor_ops.program._arrays import Shape, dense_strides
from pytensor_ops.program._steps import Context, Step

# The elements that a thread takes at least before its team grows: a multiple of the kernel's kRun.
_EACH = 16
# Each operation's sign and identity. Adding 0.0 would lose the sign of -0.0.
_OPERATIONS = {"add": ("+", "-0.0"), "mul": ("*", "1")}


def _state(dtype: np.dtype) -> np.dtype:
    """Unsigned integers wrap as NumPy's do, and C++ promises that of no others."""
    return np.dtype("float64" if dtype.kind == "f" else "uint64")


@cache
def _kernel(mode: str, dtype: np.dtype, index: str, walk: str) -> GeneratedKernel:
    sign, identity = _OPERATIONS[mode]
    code = f"""struct Rule {{
        using Index = {index};
        using Lines = {walk};
        using Value = {c_type(dtype)};
        using State = {c_type(_state(dtype))};
        static constexpr bool kAdds = {int(mode == "add")};
        static PO_DEVICE State start() {{ return State({identity}); }}
        static PO_DEVICE State join(State a, State b) {{ return a {sign} b; }}
    }};"""
    return GeneratedKernel(
        ["accumulate"], code, "accumulate", "AccumulateArguments", "po::cuda::Rule"
    )


@lru_cache(4096)
def _plan(
    mode: str, dtype: np.dtype, shape: Shape, strides: Shape, axis: int
) -> tuple[GeneratedKernel, Teams, bytes]:
    """With AccumulateArguments after the pointers."""
    both, others = (strides, dense_strides(shape, dtype)), [*range(len(shape))]
    others.remove(axis)
    lines = collapse(tuple(shape[d] for d in others), [tuple(s[d] for d in others) for s in both])
    along = (shape[axis], tuple(s[axis] for s in both))
    index, across = index_type([*lines, along]), lies_across(lines, [along])
    teams = form_teams(count(lines), shape[axis], _EACH, across, dtype.itemsize)
    walk = Walk(lines, 2, index, exact=False)
    packed = struct.pack("2q", *along[1]) + teams.packed(index) + walk.packed()
    return _kernel(mode, dtype, index, walk.c_type), teams, packed


def _accumulated(mode: str, x: DeviceArray, axis: int) -> DeviceArray:
    result = empty(x.shape, x.dtype)
    if not result.size:
        return result
    kernel, teams, packed = _plan(mode, x.dtype, x.shape, x.strides, axis)
    totals = None
    if teams.parts > 1:
        totals = empty((teams.lines, teams.parts), _state(x.dtype))
        kernel.launch(teams.blocks, struct.pack("3Q", x.pointer, 0, totals.pointer) + packed)
        totals = _accumulated(mode, totals, 1)
    pointers = struct.pack("3Q", x.pointer, result.pointer, totals.pointer if totals else 0)
    kernel.launch(teams.blocks, pointers + packed)
    return result


@lower.register
def _accumulate(op: CumOp, node: Apply, context: Context) -> Step:
    context.device.require_kernels(node.outputs)

    def run(x: DeviceArray) -> list[Any]:
        return [_accumulated(op.mode, x, op.axis)]

    return Step(run)
