"""A group of elementwise Ops and reductions, as one loop."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from pytensor.graph.basic import Apply, Variable
from pytensor.scalar import ScalarOp
from pytensor.tensor.elemwise import CAReduce, Elemwise

from pytensor_ops import _compat
from pytensor_ops.native import _scalar
from pytensor_ops.native._arrays import LoopProgram, NativeArray, run_loop
from pytensor_ops.native._assembler import Assembler, Value
from pytensor_ops.native._expressions import (
    FOLDS,
    fits_a_loop,
    is_reduction,
    is_scalar_constant,
    pattern_of,
    reduced_axes,
    scalar_op_of,
)
from pytensor_ops.native._fusion import Loop
from pytensor_ops.native._lower._base import lower
from pytensor_ops.program._arrays import Shape, broadcast_to, transpose
from pytensor_ops.program._graph import Graph, Group
from pytensor_ops.program._program import name_node
from pytensor_ops.program._steps import Context, Step, dtype_of

_IDENTITIES = {"add": 0, "multiply": 1, "multiply_nonzero": 0, "and": -1, "or": 0, "xor": 0}


def _fold_name(node: Apply) -> str:
    return FOLDS[_scalar.name_of(node.op.scalar_op)]


def _emit_fold(code: Assembler, node: Apply, x: Value) -> None:
    name, dtype = _fold_name(node), node.outputs[0].dtype
    total = node.op.acc_dtype or dtype
    if x.dtype == "bool" and name in ("and", "or"):
        code.fold("minimum" if name == "and" else "maximum", x, name == "and", dtype)
        return
    # Floats are folded in float64 anyway, and truth values can be counted in any type.
    counts = x.dtype == "bool" and name == "add"
    if not counts and not (x.dtype.startswith("float") and total.startswith("float")):
        x = code.cast(x, "float64" if total.startswith("float") else total)
    if name in ("maximum", "minimum"):
        kind = np.dtype(x.dtype).kind
        low, high = {"f": (-np.inf, np.inf), "b": (0, 1)}.get(kind) or _limits(x.dtype)
        code.fold(name, x, low if name == "maximum" else high, dtype)
    else:
        code.fold(name, code.in_integers(x) if name == "xor" else x, _IDENTITIES[name], dtype)


def _limits(dtype: str) -> tuple[int, int]:
    return np.iinfo(dtype).min, np.iinfo(dtype).max


class _Assembled(NamedTuple):
    program: LoopProgram | None
    # Outputs that need no computing, such as zeros: a constant, or the position of a leaf.
    broadcasts: dict[Variable, NativeArray | int]


def _assemble(op: Loop) -> _Assembled:
    code = Assembler()
    leaves = [code.operand(v.dtype, pattern_of(v) == op.pattern) for v in op.leaves]
    values: dict[Variable, Any] = dict(zip(op.leaves, leaves, strict=True))

    def value(v: Any) -> Any:
        return code.constant(v.data.item(), v.dtype) if is_scalar_constant(v) else values.get(v)

    for node in op.nodes:
        if not is_reduction(node):
            operands = list(map(value, node.inputs))
            made = _scalar.emit(code, scalar_op_of(node), operands, node.outputs)
            values.update(zip(node.outputs, made, strict=True))
    broadcasts: dict[Variable, NativeArray | int] = {}
    for variable in (v for node in op.roots for v in node.outputs if v in op.stored):
        if is_reduction(variable.owner):
            _emit_fold(code, variable.owner, value(variable.owner.inputs[0]))
        elif (x := values[variable]).constant is not None:
            broadcasts[variable] = NativeArray.from_host(np.array(x.constant, variable.dtype))
        elif x in leaves:
            broadcasts[variable] = leaves.index(x)
        else:
            code.store(x)
    program = LoopProgram.of(code) if len(broadcasts) < len(op.stored) else None
    return _Assembled(program, broadcasts)


def _refuse(node: Group, shapes: Sequence[Shape]) -> None:
    """Raises PyTensor's own error, for the first node whose operands do not fit."""
    known = dict(zip(node.inputs, shapes, strict=True))
    for member in node.op.nodes:
        own = [known.get(v, (1,) * len(pattern_of(v))) for v in member.inputs]
        try:
            if isinstance(member.op, Elemwise):
                _compat.check_elementwise_broadcast(member, [np.broadcast_to(0, s) for s in own])
            known.update(dict.fromkeys(member.outputs, np.broadcast_shapes(*own)))
        except ValueError as error:
            name_node(error, member)
            raise
    raise ValueError(f"operands of shapes {list(shapes)} do not fit their types' static shapes")


def _reduction_of_nothing(node: Apply, result: NativeArray, shape: Shape) -> None:
    if (name := _fold_name(node)) in _IDENTITIES:
        result.assign(result.from_host(np.array(_IDENTITIES[name]).astype(result.dtype)))
    elif not all(shape[d] for d in reduced_axes(node) or ()):
        error = ValueError(f"zero-size array to reduction operation {name} which has no identity")
        name_node(error, node)
        raise error


@lower.register
def _loop(op: Loop, node: Group, context: Context) -> Step:
    program, broadcasts = _assemble(op) if op.stored else (None, {})
    patterns, rank = list(map(pattern_of, node.inputs)), len(op.pattern)

    @lru_cache(32)
    def shape_of_loop(*shapes: Shape) -> Shape:
        sizes = []
        for d in range(rank):
            own = {shape[d] for shape, p in zip(shapes, patterns, strict=True) if not p[d]} or {1}
            ones = all(shape[d] == 1 for shape, p in zip(shapes, patterns, strict=True) if p[d])
            if len(own) > 1 or not ones:
                _refuse(node, shapes)
            sizes.append(own.pop())
        return tuple(sizes)

    def run(*inputs: Any) -> list[Any]:
        shape = shape_of_loop(*[x.shape for x in inputs])
        operands, results, written = inputs[: len(op.leaves)], [], []
        for variable in node.outputs:
            axes = reduced_axes(variable.owner)
            own = shape if axes is None else tuple(n for d, n in enumerate(shape) if d not in axes)
            if variable not in op.stored:
                results.append(NativeArray.outline(own, dtype_of(variable)))
                continue
            if (source := broadcasts.get(variable)) is not None:
                results.append(
                    broadcast_to(inputs[source] if isinstance(source, int) else source, shape)
                )
                continue
            alike = [x for x in operands if axes is None and x.shape == shape]
            results.append(result := NativeArray.empty_like(alike, own, dtype_of(variable)))
            if axes is not None:
                if 0 in shape:
                    _reduction_of_nothing(variable.owner, result, shape)
                kept = iter(range(len(own)))
                result = transpose(result, ["x" if d in axes else next(kept) for d in range(rank)])
            written.append(result)
        if program:
            run_loop(program, shape, operands, written)
        return results

    return Step(run, as_they_are=range(len(op.leaves), len(node.inputs)), may_view=True)


@lower.register(CAReduce)
@lower.register(Elemwise)
@lower.register(ScalarOp)
def _alone(op: Any, node: Apply, context: Context) -> Step:
    """For a node that the planner's order has not put in a loop, as inside a Blockwise."""
    context.device.require_kernels([*node.inputs, *node.outputs])
    if not fits_a_loop(node):
        raise NotImplementedError
    inputs = [variable.type() for variable in node.inputs]
    graph = Graph(inputs, node.clone_with_new_inputs(inputs).outputs)
    program = context.compile(graph, [context.places[variable] for variable in node.inputs])
    return Step(program, as_they_are=range(len(inputs)), gives=program.gives)
