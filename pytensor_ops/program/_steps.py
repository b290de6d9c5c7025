"""What turns a node into a step of a program."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import singledispatch
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op

from pytensor_ops.cuda._status import Status


class Place(Enum):
    # A small value that the host computes, such as a shape. It is never written to, so the same
    # object means the same value.
    HOST = "host"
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


@dataclass
class Context:
    """A node's surroundings."""

    settings: Any  # The linker.
    status: Status
    places: dict[Variable, Place]
    # (graph, its inputs' places) -> a program.
    compile: Callable[[Any, Sequence[Place]], Any]
    # The outputs that may take their inputs' memory.
    in_place: Collection[tuple[int, int]] = ()

    def scalars(self, node: Apply) -> list[int]:
        """The inputs that a kernel can take by value."""
        return [
            i
            for i, v in enumerate(node.inputs)
            if self.places[v] is Place.HOST and all(getattr(v.type, "broadcastable", ()))
        ]


@singledispatch
def lower(op: Op, node: Apply, context: Context) -> Step:
    """Raises NotImplementedError, with any reason, for what has to run on the host."""
    raise NotImplementedError


def dtype_of(variable: Variable) -> np.dtype:
    return np.dtype(variable.type.dtype)


def integers(values: Any) -> tuple[int, ...]:
    return tuple(map(int, values))
