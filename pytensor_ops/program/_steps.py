"""What turns a node into a step of a program, and what that needs of a device."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import singledispatch
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable

from pytensor_ops.program._arrays import Array, Shape
from pytensor_ops.program._graph import Graph, Node
from pytensor_ops.program._tape import Traced

KERNEL_TYPES = {"bool", "float32", "float64"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


class Place(Enum):
    # A small value that Python computes, such as a shape. It is never written to, so the same
    # object means the same value.
    HOST = "host"
    # The same, but from a scalar input, so it may change while the shapes do not. A kernel must
    # not take it by value, or a captured step would keep that value.
    SETTING = "setting"
    DEVICE = "device"
    EITHER = "either"


@dataclass
class Step:
    """`run` takes a node's inputs, and gives the list of its outputs."""

    run: Callable[..., Sequence[Any]]
    # The inputs that it takes in NumPy, and those that it takes as they come.
    from_host: Collection[int] = ()
    as_they_are: Collection[int] = ()
    gives: Sequence[Place] | None = None  # By default, each on the device.
    may_view: bool = False  # Whether an output may share an input's memory.
    follows_settings: bool = False  # Whether the inputs that it takes as they come may be Traced.


class Device:
    """Where one function's kernels run."""

    arrays: type[Array]

    def __init__(self, linker: Any) -> None:
        self.linker = linker  # It has the mode's settings.

    def order(self, graph: Graph, places: dict[Variable, Place]) -> list[Node]:
        """The nodes to make steps of, given the inputs' places. Some may be joined in groups."""
        raise NotImplementedError

    def lower(self, node: Any, context: "Context") -> Step:
        """Raises NotImplementedError, with any reason, for a node that has no kernel."""
        raise NotImplementedError

    def fallback(self, node: Any) -> Step:
        """The step that runs a node's `perform`."""
        raise NotImplementedError

    def require(self, condition: Any, fail: Callable[[], Any]) -> None:
        """Calls `fail` if a scalar on the device is false, now or at the next `settle`."""
        raise NotImplementedError

    def is_true(self, condition: Any) -> bool:
        """For a scalar in any place."""
        if not isinstance(condition, Array):
            return bool(condition)
        self.settle()
        return bool(condition.get())

    def require_kernels(self, variables: Sequence[Variable]) -> None:
        """Raises NotImplementedError unless kernels can compute with these variables' types."""
        for variable in variables:
            if variable.type.dtype not in KERNEL_TYPES:
                raise NotImplementedError(f"there are no {variable.type.dtype} kernels")

    def keys(self, x: Any, indices: dict[int, Any], shape: Shape) -> Any:
        """The offset in bytes of each element that the indices choose on their axes of x."""
        raise NotImplementedError

    def gather(self, result: Any, rest: Any, keys: Any) -> None:
        """result[k, r] = rest[r], shifted by keys[k]. Both k and r may be several axes."""
        raise NotImplementedError

    def scatter(self, rest: Any, keys: Any, y: Any, how: str) -> None:
        """The reverse, which may "set", "add", or "add once" where a key is repeated."""
        raise NotImplementedError

    def settle(self) -> None:
        """Raises any error that a kernel has found."""

    def on_device(self, value: Any) -> Any:
        if isinstance(value, Traced):
            return value.tape.on_device(value)
        return value if isinstance(value, Array) else self.arrays.from_host(np.asarray(value))


@dataclass
class Context:
    """A node's surroundings."""

    device: Any
    places: dict[Variable, Place]
    # (graph, its inputs' places) -> a program.
    compile: Callable[[Graph, Sequence[Place]], Any]
    # Gives the outputs that may take their old values' memory. Only a device that asks pays.
    in_place: Callable[[], Collection[Variable]] = tuple

    def scalars(self, node: Node) -> list[int]:
        """The inputs that a kernel can take by value."""
        return [
            i
            for i, v in enumerate(node.inputs)
            if self.places[v] is Place.HOST and all(getattr(v.type, "broadcastable", ()))
        ]

    def inner_graph(self, op: Any) -> Graph:
        fgraph = self.device.linker.inner_graph(op)
        return Graph(fgraph.inputs, fgraph.outputs)


@singledispatch
def lower(op: Any, node: Any, context: Context) -> Step:
    """The steps that every device shares. A device's own `lower` ends up here."""
    raise NotImplementedError


def lowering_for_a_device() -> Any:
    """A function like `lower`, on which one device registers its own steps."""
    return singledispatch(lambda op, node, context: lower(op, node, context))


def dtype_of(variable: Variable) -> np.dtype:
    return np.dtype(variable.type.dtype)


def integers(values: Any) -> tuple[int, ...]:
    return tuple(map(int, values))
