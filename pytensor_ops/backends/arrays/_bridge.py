"""Registers the formulas with a linker's dispatch, behind the native library's validation."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply, Constant
from pytensor.graph.fg import FunctionGraph
from pytensor.tensor.blockwise import Blockwise

from pytensor_ops import _compat
from pytensor_ops._native import call
from pytensor_ops.backends.arrays._framework import FORMULAS, Array, Framework
from pytensor_ops.ops._base import NativeOp
from pytensor_ops.ops._looped import Looped, older_pickles

Function = Callable[..., Any]


def _output_shapes(fw: Framework, node: Apply, inputs: Sequence[Any]) -> list[Any]:
    op, operands = node.op, []
    for i, (variable, value) in enumerate(zip(node.inputs, inputs, strict=True)):
        # Validation reads shapes, labels and windows.
        values = fw.values(value) if variable.dtype == "int64" else None
        if values is None and i == op.shape_index(inputs):
            raise TypeError(
                f"{op.function}: under JAX a shape must follow from constants, other shapes and "
                "scalar arguments, and not from an array's values"
            )
        values = None if values is None else values.astype("int64")
        shape = np.shape(value if values is None else values)
        operands.append(call.Operand(variable.dtype, tuple(shape), values))
    return call.infer(op.spec(node.inputs), operands, op.results(node.inputs))


def _function(fw: Framework, funcify: Any, node: Apply) -> Function:
    """From a node's inputs to the list of its outputs."""
    op, formula = node.op, FORMULAS.get(type(node.op))
    if formula is None:
        stand_ins = [variable.type() for variable in node.inputs]
        # A constant stays one, since JAX needs to know a convolution's mode.
        pairs = zip(node.inputs, stand_ins, strict=True)
        operands = [v if isinstance(v, Constant) else stand_in for v, stand_in in pairs]
        plain = funcify(FunctionGraph(stand_ins, op.outputs_in_pytensor(operands)))

    def run(*inputs: Any) -> list[Array]:
        shapes = _output_shapes(fw, node, inputs)
        arrays = [fw.array(x) for i, x in enumerate(inputs) if i != op.shape_index(inputs)]
        dtypes = [fw.dtype(output.dtype) for output in node.outputs]
        if not any(map(math.prod, shapes)):
            results = [fw.zeros(shape, arrays[0]) for shape in shapes]
        else:
            results = formula(fw, op, shapes[0], *arrays) if formula else plain(*arrays)
        results = results if isinstance(results, list | tuple) else [results]
        return [fw.cast(result, dtype) for result, dtype in zip(results, dtypes, strict=True)]

    return run


def _looped(fw: Framework, funcify: Any, node: Apply) -> Function:
    """The same for a Blockwise of our Op. PyTensor's own would hide a shape's values."""
    core_node, _ = _compat.core_node(node)
    core, count = _function(fw, funcify, core_node), node.op.batch_ndim(node)
    shape_index = core_node.op.shape_index(node.inputs)

    def along(axis: int, *inputs: Any) -> list[Array]:
        if axis == count:
            return core(*inputs)
        mapped = [
            i != shape_index and not variable.type.broadcastable[axis]
            for i, variable in enumerate(node.inputs)
        ]
        rest = [x if m else x[0] for x, m in zip(inputs, mapped, strict=True)]
        if not any(mapped):
            return [result[None] for result in along(axis + 1, *rest)]
        sizes = {len(x) for x, m in zip(inputs, mapped, strict=True) if m}
        if len(sizes) > 1:
            raise ValueError(f"{core_node.op.function}: the batch axes differ: {sorted(sizes)}")
        if sizes == {0}:  # One row of zeros gives the shapes.
            rest = [fw.zeros(x.shape[1:], x) if m else x for x, m in zip(rest, mapped, strict=True)]
            return [result[None][:0] for result in along(axis + 1, *rest)]
        return list(fw.map(lambda *row: along(axis + 1, *row), rest, mapped))

    return lambda *inputs: along(0, *inputs)


def register(funcify: Any, fw: Framework, wrap: Callable[[Function], Function]) -> None:
    def finished(function: Function) -> Function:
        def native_op(*inputs: Any) -> Any:
            results = function(*inputs)
            return results[0] if len(results) == 1 else results

        return wrap(native_op)

    @funcify.register(NativeOp)
    def native(op: NativeOp, node: Apply, **kwargs: Any) -> Function:
        return finished(_function(fw, funcify, node))

    @funcify.register(Looped)
    def looped(op: Blockwise, node: Apply, **kwargs: Any) -> Function:
        return finished(_looped(fw, funcify, node))

    @older_pickles.when_opened
    def look_inside_every_blockwise() -> None:
        theirs = funcify.dispatch(Blockwise)

        @funcify.register(Blockwise)
        def blockwise(op: Blockwise, node: Apply, **kwargs: Any) -> Function:
            return (looped if isinstance(op.core_op, NativeOp) else theirs)(op, node=node, **kwargs)
