"""Steps that run on the host: shape arithmetic, Ops that have no kernel, and transfers."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from math import prod
from operator import is_
from typing import Any

import numpy as np
from pytensor.compile.ops import DeepCopyOp, TypeCastingOp
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.scalar import ScalarOp, ScalarType
from pytensor.scan.op import Scan
from pytensor.tensor import basic, subtensor
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from pytensor.tensor.type import DenseTensorType

from pytensor_ops import _compat
from pytensor_ops.cuda import _arrays
from pytensor_ops.cuda._arrays import DeviceArray
from pytensor_ops.cuda._lower import Place, Step
from pytensor_ops.cuda._status import Status
from pytensor_ops.program import _host_scalars

# A constant with more elements is data, and what is computed from it belongs on the device.
_MOST_ELEMENTS = 64
_ARITHMETIC = (
    *(CAReduce, DeepCopyOp, DimShuffle, Elemwise, Reshape, ScalarOp, SpecifyShape, TypeCastingOp),
    *(basic.Join, basic.MakeVector, basic.ScalarFromTensor, basic.TensorFromScalar),
    *(subtensor.IncSubtensor, *_compat.READERS.values()),
)


def is_array(variable: Variable) -> bool:
    return isinstance(variable.type, DenseTensorType | ScalarType)


def _is_small(variable: Variable) -> bool:
    if not isinstance(variable.type, DenseTensorType):
        return True
    shape = variable.type.shape
    if None not in shape:
        return prod(shape) <= _MOST_ELEMENTS
    return variable.type.ndim == 1 and "int" in variable.type.dtype


def _counts_steps(fgraph: FunctionGraph, variable: Variable) -> bool:
    """Whether it is only a scan's sequence, whose elements may then index without waiting."""
    return all(
        isinstance(node.op, Scan | Shape | Shape_i)
        or (isinstance(node.op, subtensor.Subtensor) and _counts_steps(fgraph, node.outputs[0]))
        for node, _ in fgraph.clients[variable]
    )


def _performer(node: Apply) -> Callable[..., list[Any]]:
    if _host_scalars.suits(node.op):
        return _host_scalars.evaluator(node)
    cells: dict[Variable, list[Any]] = {v: [None] for v in (*node.inputs, *node.outputs)}
    computed = {v: [v not in node.outputs] for v in cells}
    # An Op that has only C code is compiled.
    impl = None if type(node.op).perform is Op.perform else "py"
    thunk = node.op.make_thunk(node, cells, computed, [], impl=impl)

    def run(*inputs: Any) -> list[Any]:
        try:
            for variable, value in zip(node.inputs, inputs, strict=True):
                cells[variable][0] = value
            with np.errstate(all="ignore"):  # Compiled code does not warn of an overflow either.
                thunk()
            return [
                np.asarray(cells[v][0], v.type.dtype)
                if isinstance(v.type, DenseTensorType)
                else cells[v][0]
                for v in node.outputs
            ]
        finally:
            for cell in cells.values():
                cell[0] = None

    return run


def _remembering(function: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
    """Gives the same objects for the same objects, so that a steady loop computes nothing here."""
    last: list[Any] = [None, None]

    def run(*inputs: Any) -> list[Any]:
        if last[0] is None or not all(map(is_, inputs, last[0])):
            last[:] = inputs, function(*inputs)
        return last[1]

    return run


@lru_cache(4096)
def _sizes(sizes: int | tuple[int, ...]) -> list[np.ndarray]:
    return [np.array(sizes, "int64")]


def arithmetic(fgraph: FunctionGraph, node: Apply, places: dict[Variable, Place]) -> Step | None:
    """The step for a node that works on shapes, and scalars that the host has anyway."""
    op, hosts = node.op, [Place.HOST] * len(node.outputs)
    if isinstance(op, Shape):
        return Step(lambda x: _sizes(x.shape), as_they_are=[0], gives=hosts)
    if isinstance(op, Shape_i):
        return Step(lambda x: _sizes(x.shape[op.i]), as_they_are=[0], gives=hosts)
    if any(places[v] is not Place.HOST for v in node.inputs):
        return None
    small = isinstance(op, _ARITHMETIC) and all(map(_is_small, node.outputs))
    if small or (isinstance(op, basic.ARange) and _counts_steps(fgraph, node.outputs[0])):
        return Step(_remembering(_performer(node)), from_host=range(len(node.inputs)), gives=hosts)
    return None


def fallback(node: Apply) -> Step:
    outputs = [Place.EITHER] * len(node.outputs)
    return Step(_performer(node), from_host=range(len(node.inputs)), gives=outputs)


def uploader(place: Place) -> Callable[..., Sequence[Any]]:
    def keep(x: Any) -> list[Any]:
        array = _arrays.send(np.asarray(x))
        array.memory = _arrays.Kept(array.memory)
        return [array]

    if place is Place.HOST:
        return _remembering(keep)
    return lambda x: [x if isinstance(x, DeviceArray) else _arrays.upload(np.asarray(x))]


def downloader(variable: Variable, status: Status) -> Callable[..., Sequence[Any]]:
    def run(x: Any) -> list[Any]:
        if not isinstance(x, DeviceArray):
            return [x]
        status.settle()
        return [x.get()[()] if isinstance(variable.type, ScalarType) else x.get()]

    return run
