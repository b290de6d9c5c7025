"""Writes kernel calls as the words that cpu_src/runtime/replay.cpp reads."""

import ctypes
from array import array
from collections.abc import Iterable, Sequence
from enum import IntEnum
from functools import cache
from typing import Any

from pytensor_ops._native import call
from pytensor_ops._native.library import core
from pytensor_ops._native.options import RECORD_BYTES

_dtype_code = cache(call.dtype_code)


class Action(IntEnum):
    RUN = 0
    VALIDATE_AND_RUN = 1
    COMPARE = 2


class Kernel:
    """The part of a call that does not depend on its arrays.

    Only a kernel that cannot fail may run after a shared variable has been written to.
    """

    def __init__(
        self,
        operation: str,
        options: bytes = b"",
        *,
        function: str = "",
        action: Action = Action.RUN,
        may_fail: bool = False,
    ) -> None:
        self.may_fail = may_fail
        self._texts: list[Any] = [operation.encode(), (function or operation).encode(), options]
        addresses = (ctypes.cast(text, ctypes.c_void_p).value or 0 for text in self._texts)
        self._head = (action, *addresses, len(options) // RECORD_BYTES)

    def encode(
        self, n_inputs: int, arrays: Sequence[Any], places: Iterable[tuple[int, int]]
    ) -> list[int]:
        """`arrays` are the inputs and then the outputs. A place is a base and an offset from it."""
        words = [*self._head, n_inputs, len(arrays) - n_inputs]
        for x, place in zip(arrays, places, strict=True):
            words += (*place, _dtype_code(x.dtype), len(x.shape), *x.shape, *x.strides)
        return words

    def run(self, n_inputs: int, arrays: Sequence[Any]) -> None:
        words = array("q", self.encode(n_inputs, arrays, [(0, x.pointer) for x in arrays]))
        if status := _run_step(words.buffer_info()[0]):
            raise call.last_error(status)


class Replay(ctypes.Structure):
    _fields_ = (
        ("words", ctypes.c_void_p),
        ("steps", ctypes.c_int64),
        ("interruptible", ctypes.c_int64),
        ("is_long", ctypes.c_int64),
        ("seconds", ctypes.c_void_p),
        ("done", ctypes.c_int64),
    )


_run_step = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(("po_run_step", core))
# Called with the GIL held, since it reads a tuple.
replay = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.py_object)(("po_replay", core))
