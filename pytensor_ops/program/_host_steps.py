"""Steps that run on the host: shape arithmetic, Ops that have no kernel, and transfers."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from math import prod
from operator import is_
from typing import Any

import numpy as np
from pytensor.compile.ops import DeepCopyOp, TypeCastingOp
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.op import Op
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar import ScalarOp, ScalarType
from pytensor.scan.op import Scan
from pytensor.tensor import basic, subtensor
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from pytensor.tensor.type import DenseTensorType

from pytensor_ops import _compat
from pytensor_ops.program import _host_scalars
from pytensor_ops.program._arrays import Array
from pytensor_ops.program._graph import Graph, Node
from pytensor_ops.program._steps import Device, Place, Step
from pytensor_ops.program._tape import Traced, calculate, fixed

# A constant with more elements is data, and what is computed from it belongs on the device.
_MOST_ELEMENTS = 64
_ON_HOST = Place.HOST, Place.SETTING
_ARITHMETIC = (
    *(CAReduce, DeepCopyOp, DimShuffle, Elemwise, Reshape, ScalarOp, SpecifyShape, TypeCastingOp),
    *(basic.Join, basic.MakeVector, basic.ScalarFromTensor, basic.TensorFromScalar),
    *(CheckAndRaise, subtensor.IncSubtensor, *_compat.READERS.values()),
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


def _counts_steps(graph: Graph, variable: Variable) -> bool:
    """Whether it is only a scan's sequence, whose elements may then index without waiting."""
    return variable not in graph.outputs and all(
        isinstance(node.op, Scan | Shape | Shape_i)
        or (isinstance(node.op, subtensor.Subtensor) and _counts_steps(graph, node.outputs[0]))
        for node in graph.users[variable]
    )


def performer(node: Apply) -> Callable[..., list[Any]]:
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


def is_arithmetic(graph: Graph, node: Node, places: dict[Variable, Place]) -> bool:
    """Whether a node works on shapes, and on scalars that the host has anyway."""
    if isinstance(node.op, Shape | Shape_i):
        return True
    if not all(isinstance(v, Constant) or places.get(v) in _ON_HOST for v in node.inputs):
        return False
    if isinstance(node.op, basic.ARange):
        return _counts_steps(graph, node.outputs[0])
    return isinstance(node.op, _ARITHMETIC) and all(map(_is_small, node.outputs))


def arithmetic(node: Any, places: dict[Variable, Place]) -> Step:
    def step(run: Callable[..., Sequence[Any]], place: Place = Place.HOST) -> Step:
        gives = [place] * len(node.outputs)
        return Step(run, as_they_are=range(len(node.inputs)), gives=gives, follows_settings=True)

    if isinstance(node.op, Shape):
        return step(lambda x: _sizes(x.shape))
    if isinstance(node.op, Shape_i):
        return step(lambda x: _sizes(x.shape[node.op.i]))
    run = _remembering(performer(node))
    if any(places[v] is Place.SETTING for v in node.inputs):
        return step(partial(calculate, run), Place.SETTING)
    return step(run)


def uploader(place: Place, device: Device) -> Callable[..., Sequence[Any]]:
    if place not in _ON_HOST:
        return lambda x: [device.on_device(x)]
    upload = _remembering(lambda x: [device.arrays.from_host(np.asarray(x), kept=True)])
    return lambda x: [device.on_device(x) if isinstance(x, Traced) else upload(x)[0].note_use()]


def downloader(variable: Variable, device: Device) -> Callable[..., Sequence[Any]]:
    def run(x: Any) -> list[Any]:
        if not isinstance(x, Array):
            return [fixed(x)]
        device.settle()
        return [x.get()[()] if isinstance(variable.type, ScalarType) else x.get()]

    return run
