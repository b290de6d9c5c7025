"""What a call has done, in a form that holds none of its memory. _plan.py makes a plan of it."""

from collections.abc import Callable, Collection, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from pytensor_ops.native._encoding import Kernel
from pytensor_ops.program._arrays import Shape

# A longer recording would take too much memory, so such a function is never replayed.
MOST_ENTRIES = 200_000


@dataclass(eq=False, slots=True)
class Buffer:
    """Memory that a call uses. Unless it is a constant or an input, the plan finds room for it."""

    size: int = 0
    constant: np.ndarray | None = None
    input: int | None = None  # Its position among the function's.


class View(NamedTuple):
    buffer: Buffer
    offset: int
    dtype: np.dtype
    shape: Shape
    strides: Shape


class KernelCall(NamedTuple):
    kernel: Kernel
    inputs: list[View]
    outputs: list[View]
    # The (output, input) pairs that may be one array, if they have the same layout.
    overwrites: Collection[tuple[int, int]]
    node: Any

    @property
    def may_fail(self) -> bool:
        return self.kernel.may_fail


class PythonCall(NamedTuple):
    """Each input is a View, a Box or a constant, and each output a View or a Box."""

    function: Callable[..., Sequence[Any]]
    inputs: list[Any]
    outputs: list[Any]
    node: Any
    overwrites: Collection[tuple[int, int]] = ()
    may_fail: bool = True


Entry = KernelCall | PythonCall


@dataclass
class Recording:
    entries: list[Entry] = field(default_factory=list)
    is_complete: bool = True
    node: Any = None  # The one that is running, for a profile.
    # All the Boxes, so that they can be emptied after a call.
    boxes: list[Any] = field(default_factory=list)

    def add(self, entry: Entry) -> None:
        if len(self.entries) == MOST_ENTRIES:
            self.entries, self.boxes, self.is_complete = [], [], False
        if self.is_complete:
            self.entries.append(entry)


current: ContextVar[Recording] = ContextVar("recording")
