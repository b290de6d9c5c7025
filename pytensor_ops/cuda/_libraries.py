"""What cuBLAS and cuDNN have in common: finding one, choosing it, and checking it."""

import ctypes
import logging
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np

from pytensor_ops.cuda import _device, _driver

Choice = bool | Literal["auto"]
# Of a result's norm, by the float's size. TF32 would miss the first by far.
_TOLERANCES = {4: 2e-5, 8: 1e-12}


class LibraryError(RuntimeError):
    """A library has refused some work."""


@cache
def note(message: str) -> None:
    logging.getLogger("pytensor_ops").warning(message)


@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)


class Library:
    """`create` and `set_stream` name its functions that make a handle and give it a stream."""

    def __init__(
        self, title: str, parameters: dict[str, list[Any]], create: str, set_stream: str
    ) -> None:
        self.title, self.name, self.parameters = title, title.lower(), parameters
        self._create, self._set_stream, self._lock = create, set_stream, threading.Lock()
        self._loaded: Any = None
        self._handles: dict[int, Any] = {}
        self._failure: str | None = None

    def load(self) -> Any:
        if self._loaded is None:
            if not (path := os.environ.get(f"PYTENSOR_OPS_{self.name.upper()}")):
                from cuda.pathfinder import load_nvidia_dynamic_lib

                path = load_nvidia_dynamic_lib(self.name).abs_path
            # It keeps the GIL, since threads must not use a handle at once.
            self._loaded = _driver.declare(ctypes.PyDLL(path), self.parameters)
        return self._loaded

    def call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self.load(), function)(*arguments):
            raise LibraryError(f"{function} failed with status {status}")

    def handle(self) -> Any:
        index = _device.current().index
        if index not in self._handles:
            self.call(self._create, ctypes.byref(handle := ctypes.c_void_p()))
            self._handles[index] = handle
        return self._handles[index]

    @contextmanager
    def queueing(self) -> Iterator[Any]:
        """The handle, on this thread's stream. No other thread changes its settings meanwhile."""
        with self._lock:
            self.call(self._set_stream, handle := self.handle(), _device.current().native.stream)
            yield handle

    def is_chosen(self, choice: Choice) -> bool:
        if choice is False:
            return False
        if self._failure is None:
            try:
                self.handle()
                return True
            except (AttributeError, ImportError, OSError, RuntimeError) as error:
                self._failure = str(error).splitlines()[0]
        problem = f"{self.title} cannot be used ({self._failure})"
        cure = "Install pytensor_ops[cuda13-libraries] or [cuda12-libraries]"
        if choice is True:
            raise RuntimeError(f"{problem}. {cure}, or leave {self.name}='auto'.")
        note(f"{problem}, so our own kernels run. {cure}, or pass {self.name}=False.")
        return False

    def give_way(self, choice: Choice, problem: str) -> None:
        """Tell the user that our own kernel takes some work, or raise if they forbade that."""
        if choice is True:
            raise RuntimeError(f"{problem}. With {self.name}='auto' our own kernel runs.") from None
        note(f"{problem}, so our own kernel runs.")

    def passes(self, choice: Choice, failure: "Failure | None") -> bool:
        """Whether the library may be used, given the outcome of `self_check`."""
        if failure and failure.is_wrong and choice is not True:
            _warn_once(f"{failure.problem}, so ours runs instead")
        elif failure:
            self.give_way(choice, failure.problem)
        return failure is None


class Failure(NamedTuple):
    """Refusing a case is within a library's rights. A wrong result is not."""

    problem: str
    is_wrong: bool


def self_check(
    what: str, results: Callable[[Any], list[np.ndarray]], theirs: Any, ours: Any
) -> Failure | None:
    """Compare the `results` of a library's way of computing them with those of ours."""
    try:
        given = results(theirs)
    except LibraryError as error:
        return Failure(f"{what} refuses the case that we check it on ({error})", is_wrong=False)
    for a, b in zip(given, results(ours), strict=True):
        if not np.linalg.norm(a - b) <= _TOLERANCES[b.itemsize] * np.linalg.norm(b):
            return Failure(f"{what} differs from our own kernel's", is_wrong=True)
    return None
