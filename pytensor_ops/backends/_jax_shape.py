"""Shape arithmetic in NumPy. While JAX traces, its own would give values that are not known yet."""

from collections.abc import Callable
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import walk
from pytensor.link.basic import PerformLinker
from pytensor.link.jax.dispatch.basic import jax_funcify
from pytensor.link.jax.dispatch.shape import JAXShapeTuple
from pytensor.tensor.shape import Shape, Shape_i


class ConcreteShape(JAXShapeTuple):
    """`shape`, from its `sources`. The base class has JAX take a function's scalars as static."""

    def __init__(self, sources: list[Variable], shape: Variable) -> None:
        self.sources, self.shape = sources, shape

    def make_node(self, *inputs: Variable) -> Apply:
        return Apply(self, inputs, [self.shape.type()])


def _is_source(variable: Variable) -> bool:
    return not variable.owner or isinstance(variable.owner.op, Shape | Shape_i)


def concrete(shape: Variable) -> Variable:
    if not shape.owner or isinstance(shape.owner.op, Shape | Shape_i | JAXShapeTuple):
        return shape
    reached = walk([shape], lambda v: [] if _is_source(v) else v.owner.inputs)
    sources = [v for v in reached if _is_source(v) and not isinstance(v, Constant)]
    if any(not v.owner and v.type.ndim for v in sources):  # It depends on an array's values.
        return shape
    stand_ins = [variable.type() for variable in sources]
    own = clone_replace(shape, dict(zip(sources, stand_ins, strict=True)))
    return ConcreteShape(stand_ins, own)(*sources)


@jax_funcify.register(ConcreteShape)
def _funcify(op: ConcreteShape, **kwargs: Any) -> Callable[..., Any]:
    fgraph = FunctionGraph(op.sources, [op.shape])

    def concrete_shape(*values: Any) -> Any:
        thunk, inputs, [output] = PerformLinker().accept(fgraph).make_thunk()
        for container, value in zip(inputs, values, strict=True):
            container.storage[0] = np.asarray(value, container.type.dtype)
        thunk()
        return output.storage[0]

    return concrete_shape
