"""Errors that only the device can find, such as a label out of range.

A kernel leaves its check's number in one word, and carries on with a harmless value. The host
reads that word before anything else leaves the device or a parameter changes. In a captured step
the kernels that change parameters read it instead, and the host gets it with the results.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from pytensor_ops.cuda import _arrays, _device


class Status:
    def __init__(self) -> None:
        self._word: Any = None
        self._pending: list[Callable[[], Any]] = []

    def expect(self, explain: Callable[[], Any]) -> list[int]:
        """The arguments of `report` in graph/map.cuh. `explain` raises the error on the host."""
        if capture := _device.entered.capture:  # Running the steps again will explain it.
            return [capture.status, 1]
        if self._word is None:
            self._word = _arrays.send(np.zeros((), "int64"))
        self._pending.append(explain)
        return [self._word.pointer, len(self._pending)]

    def settle(self) -> None:
        if not self._pending:
            return
        number = int(self._word.get())
        pending, self._pending = self._pending, []
        if number:
            self._word = None
            pending[number - 1]()
            # A scan has since written over the value.
            raise ValueError("an index, a label or a parameter was out of range on the GPU")

    def guard(self) -> int:
        """Before a kernel changes a variable: the address of a word that it must find 0, or 0."""
        self.settle()
        return capture.status if (capture := _device.entered.capture) else 0

    def forget(self) -> None:
        """After a call has failed otherwise."""
        if self._pending:
            self._word, self._pending = None, []
