"""What a formula may ask of a framework."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

Array = Any
Shape = tuple[int, ...]


class Axis(NamedTuple):
    """Output o reads the inputs o * stride + tap * dilation - before, for tap < kernel."""

    size: int
    out: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        return self.dilation * (self.kernel - 1) + 1


Slide = Sequence[Axis]


class Framework(ABC):
    # The module with the functions that both spell as NumPy does.
    xp: Any

    @abstractmethod
    def values(self, x: Any) -> np.ndarray | None:
        """None if they are not known yet."""

    @abstractmethod
    def array(self, values: Any, like: Array | None = None) -> Array:
        """On the device of `like`."""

    @abstractmethod
    def dtype(self, name: str) -> Any: ...

    @abstractmethod
    def cast(self, x: Array, dtype: Any) -> Array: ...

    @abstractmethod
    def take(self, x: Array, indices: np.ndarray, axis: int) -> Array: ...

    @abstractmethod
    def take_along(self, x: Array, indices: Array, axis: int) -> Array: ...

    @abstractmethod
    def pullback(self, function: Callable[..., Any], *at: Array) -> Callable[..., Any]:
        """From the gradient of the function's result to those of its arguments."""

    @abstractmethod
    def repeat(self, count: int, step: Callable[[Any], Any], state: Any) -> Any: ...

    @abstractmethod
    def map(self, function: Callable[..., Any], inputs: Sequence[Any], mapped: list[bool]) -> Any:
        """The function's results, stacked along the first axis of the `mapped` inputs."""

    @abstractmethod
    def conv(self, x: Array, w: Array, slide: Slide, groups: int) -> Array:
        """A cross-correlation, with channels first."""

    @abstractmethod
    def matmul(self, a: Array, b: Array) -> Array: ...

    def conv_gradient(
        self, x: Array, w: Array, dy: Array, slide: Slide, groups: int, wanted: int
    ) -> Array:
        """That of x for `wanted` 0, and of w for 1."""
        return self.pullback(lambda x, w: self.conv(x, w, slide, groups), x, w)(dy)[wanted]

    def zeros(self, shape: Shape, like: Array) -> Array:
        return self.xp.broadcast_to(self.cast(self.array(0, like), like.dtype), tuple(shape))

    def transposed(self, linear: Callable[[Array], Array], shape: Shape, dy: Array) -> Array:
        """The adjoint of a linear function of arrays of this shape, applied to dy."""
        return self.pullback(linear, self.zeros(shape, dy))(dy)[0]


# By Op class: (framework, op, the first output's shape, *inputs) -> the outputs.
FORMULAS: dict[type, Callable[..., Any]] = {}


def formula(*classes: type) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        FORMULAS.update(dict.fromkeys(classes, function))
        return function

    return register
