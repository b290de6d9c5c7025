"""What an Op declares about its inputs, so that the bridges need not know which Op it is.

Where a wrong guess would give wrong results, there is no default: see `NativeOp`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, Literal, NamedTuple

from pytensor.graph.op import Op

Shape = tuple[int, ...]


class Batching(Enum):
    """How an Op takes the new leading axes of `vectorize_graph`. `PerSample` is one more way."""

    LOOP = "no input has an axis of independent samples, so the Op is run in a loop"
    ANY_RANK = "the Op takes any leading axes, which are the same on every input"
    BROADCAST = "the Op takes any leading axes, and broadcasts them itself"


class PerSample(tuple[int, ...]):
    """The inputs whose first axis runs over independent samples, as the outputs' does."""

    def __new__(cls, *inputs: int) -> "PerSample":
        return super().__new__(cls, inputs)


class Integers(Enum):
    """What an input that is not a float is for. `Index` is one more use."""

    DATA = "the kernels are safe with any value, or only another of our Ops makes it"
    SHAPE = "it holds the shape of the first output"
    SETTING = "validation needs its value"


@dataclass(frozen=True, eq=False)
class Index:
    """An int64 input whose values validation holds to a range.

    Validation cannot read an array on the GPU, so there the "CUDA" mode checks this range instead.
    Two inputs that are given the same Index must also be in order, as a start and a stop are.
    """

    least: int
    # From the inputs' shapes and the outputs': one bound, or one for each place on the last axis.
    most: Callable[[Sequence[Shape], Sequence[Shape]], int | Sequence[int]]
    exempt: int | None = None  # A value that may lie outside the range, as an ignored label does.


Uses = dict[int, Integers | Index]


class Shortcut(NamedTuple):
    """One of PyTensor's Ops with the same inputs, which Numba runs where that beats a call."""

    op: Op
    # A function of numbers, which Numba compiles, and its arguments as Python in x0, x1...
    is_quicker: Callable[..., bool]
    arguments: str


class Convolution(NamedTuple):
    """An Op as a vendor's library, such as cuDNN, sees it."""

    # Which of x, w and y the first two inputs and the output are.
    roles: Literal["xwy", "ywx", "xyw"]
    # An Op from the plain sums and the inputs after the first two to the output, if the two differ.
    # Only the GPU has its kernel.
    epilogue: Any
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    flip: bool
    channels_last: bool
    may_transform: bool
    # (axis, size of x, size of y, size of w) -> the zeros before and after x.
    padding: Callable[[int, int, int, int], tuple[int, int]]
    # An Op of the same kind with a padding of 1, no stride or dilation, and at most two groups.
    specimen: Callable[[], Any]


class TableRow(NamedTuple):
    """An update as one row of a table, so that one launch on the GPU can make many.

    Its inputs are the settings, a gradient, the `arrays` that it replaces, and perhaps a count.
    """

    header: str  # In cuda_src/graph/.
    template: str  # The row's C++ type, with {} for the arrays' type.
    arrays: int
