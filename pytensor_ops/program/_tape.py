"""What the host computes from a call's scalars and generators, noted so that it can be repeated.

A captured step runs none of its Python again. But a learning rate may change, and a draw needs a
new key. So those inputs are `Traced`, and whatever is done with them goes on a `Tape`.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

Function = Callable[..., Sequence[Any]]


class Traced(NamedTuple):
    tape: "Tape"
    slot: int
    value: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return np.shape(self.value)


class Tape:
    """`reserve` gives the array on the device that will hold a value like its argument."""

    def __init__(self, reserve: Callable[[np.ndarray], Any]) -> None:
        self.sent: list[tuple[int, Any]] = []  # Each slot that the device reads, and where.
        self._reserve = reserve
        self._first_values: list[Any] = []
        self._steps: list[tuple[Function, list[int], list[int]]] = []
        self._guards: list[tuple[int, Callable[[Any], Any], Any]] = []

    def trace(self, value: Any) -> Traced:
        """The first values traced must be the inputs, in the order that `repeat` takes them."""
        self._first_values.append(value)
        return Traced(self, len(self._first_values) - 1, value)

    def calculate(self, function: Function, inputs: Sequence[Any]) -> list[Traced]:
        given = [x if isinstance(x, Traced) else self.trace(x) for x in inputs]
        results = list(map(self.trace, function(*(x.value for x in given))))
        self._steps.append((function, [x.slot for x in given], [y.slot for y in results]))
        for result in results:
            if isinstance(result.value, np.ndarray) and result.value.ndim:
                self.guard(result, np.shape)
        return results

    def guard(self, x: Traced, aspect: Callable[[Any], Any]) -> None:
        """What is captured from here on holds only while `aspect(x)` stays the same."""
        self._guards.append((x.slot, aspect, aspect(x.value)))

    def on_device(self, x: Traced) -> Any:
        self.sent.append((x.slot, array := self._reserve(np.asarray(x.value))))
        return array

    def take_chain(
        self, function: Function, first: int, last: int, results: Sequence[Traced]
    ) -> list[Any]:
        """Removes the steps `state, y = function(state)` that lead from slot `first` to `last`.

        Returns the array on the device for each `y`, which the caller must now fill. If another
        step, or one of `results`, uses a state or a `y`, it removes nothing and returns none.
        """
        chain, states, arrays = set(), [first], dict(self.sent)
        ys: list[int] = []
        for k, (own, reads, writes) in enumerate(self._steps):
            if own is function and reads == states[-1:]:
                chain.add(k)
                states.append(writes[0])
                ys.append(writes[1])
        rest = [step for k, step in enumerate(self._steps) if k not in chain]
        used = {slot for _, reads, _ in rest for slot in reads} | {y.slot for y in results}
        sent = Counter(slot for slot, _ in self.sent)
        if states[-1] != last or used & {*states, *ys} or any(sent[y] != 1 for y in ys):
            return []
        gone = set(ys)
        self._steps = rest
        self._guards = [guard for guard in self._guards if guard[0] not in gone]
        self.sent = [pair for pair in self.sent if pair[0] not in gone]
        return [arrays[y] for y in ys]

    def repeat(self, inputs: list[Any]) -> list[Any] | None:
        """Every slot's value, or None if these inputs fail or take another path."""
        values = inputs + self._first_values[len(inputs) :]
        try:
            for function, reads, writes in self._steps:
                for slot, value in zip(writes, function(*[values[i] for i in reads]), strict=True):
                    values[slot] = value
        except Exception:  # Running the steps raises it again, and names its node.
            return None
        for slot, aspect, expected in self._guards:
            if aspect(values[slot]) != expected:
                return None
        return values


def calculate(function: Function, *inputs: Any) -> Sequence[Any]:
    """`function(*inputs)`, on the tape if any input is traced. It must not change its inputs."""
    for x in inputs:
        if isinstance(x, Traced):
            return x.tape.calculate(function, inputs)
    return function(*inputs)


def fixed(x: Any) -> Any:
    """The plain value, for use as a size, an index or a condition."""
    if not isinstance(x, Traced):
        return x
    x.tape.guard(x, lambda value: value.tobytes())
    return x.value
