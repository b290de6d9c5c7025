"""The keys of a replayed call's random draws, taken straight from their generators.

A draw leaves its generator alone and advances a copy, and that copy takes longer than the rest of
a small step. But where a call replaces a shared generator with its successor, as training with
dropout does, nothing can tell if the generator itself is advanced.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from pytensor.compile.sharedvalue import SharedVariable

from pytensor_ops.program._draws import WORDS_OF_KEY, advanced
from pytensor_ops.program._tape import Tape, Traced

if TYPE_CHECKING:
    from pytensor_ops.cuda._call import Call


def _can_step_back(value: Any) -> bool:
    return type(getattr(value, "bit_generator", None)) is np.random.PCG64


class RandomKeys:
    """Takes such draws off the tape. `updates` has the positions of the results that this saves.

    `words` is the memory that is uploaded, and `position` finds a device array's start in it.
    """

    def __init__(
        self,
        call: "Call",
        tape: Tape,
        results: list[Any],
        words: np.ndarray,
        position: Callable[[Any], int],
    ) -> None:
        self._words = words
        self._slots: list[int] = []
        self._counts: list[int] = []  # How many words the generator in each of those gives.
        self.updates: set[int] = set()
        starts: list[int] = []
        slots = {call.passed[n]: slot for slot, n in enumerate(call.traced)}
        for k, i in call.updates_on_host:
            last, is_shared = results[k], isinstance(call.fgraph.inputs[i], SharedVariable)
            if not (is_shared and isinstance(last, Traced) and _can_step_back(last.value)):
                continue
            others = [y for j, y in enumerate(results) if j != k and isinstance(y, Traced)]
            if arrays := tape.take_chain(advanced, slots[i], last.slot, others):
                self.updates.add(k)
                self._slots.append(slots[i])
                self._counts.append(WORDS_OF_KEY * len(arrays))
                starts += map(position, arrays)
        self._positions = np.add.outer(np.array(starts, int), np.arange(WORDS_OF_KEY)).ravel()

    def draw(self, values: list[Any]) -> bool:
        """False, with nothing changed, if a generator has been replaced with another kind."""
        if not self._slots:
            return True
        sources = [values[slot].bit_generator for slot in self._slots]
        if set(map(type, sources)) != {np.random.PCG64}:
            return False
        words = list(map(np.random.PCG64.random_raw, sources, self._counts))
        self._words[self._positions] = np.concatenate(words)
        return True

    def undo(self, values: list[Any]) -> None:
        """Puts each generator back as it was before `draw`."""
        for slot, count in zip(self._slots, self._counts, strict=True):
            bits = values[slot].bit_generator
            state = bits.state  # `advance` forgets half a word that an earlier draw may have left.
            bits.state = state | {"state": bits.advance(-count).state["state"]}
