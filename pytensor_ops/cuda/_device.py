"""A GPU's context and its memory, through PyCUDA."""

import atexit
import ctypes
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from pytensor_ops._native.call import CurrentDevice
from pytensor_ops.cuda import _driver
from pytensor_ops.cuda._discovery import check_usable, pycuda_driver, started_here


class _Entered(threading.local):
    def __init__(self) -> None:
        self.stack: list[Gpu] = []
        self.capture: Any = None  # The Capture that takes this thread's launches and arrays.


entered = _Entered()
# Each can `release` its graphs, and the memory that they hold.
graph_owners: weakref.WeakSet[Any] = weakref.WeakSet()


class NotCapturable(Exception):
    """A step has done what a CUDA graph cannot repeat."""


@contextmanager
def outside_capture() -> Iterator[None]:
    """For work that must happen now, and not when a graph is launched."""
    capture, entered.capture = entered.capture, None
    try:
        yield
    finally:
        entered.capture = capture


def current() -> "Gpu":
    """The GPU selected by the innermost `with gpu(...)` block."""
    return entered.stack[-1]


class Block:
    """Device memory that lives for as long as this does, and may be dropped anywhere."""

    __slots__ = "__weakref__", "pointer"
    pointer: int


class Gpu:
    """A device's primary context, which PyTorch and CuPy share, and a memory pool."""

    def __init__(self, index: int) -> None:
        self.index, self.architecture = index, check_usable(index)
        self.driver = driver = pycuda_driver()
        device = driver.Device(index)
        self.multiprocessors = int(device.multiprocessor_count)
        self._native, self.is_capturing = CurrentDevice(index, self.multiprocessors), False
        self.context = device.retain_primary_context()
        with self:
            self.pool = driver.DeviceMemoryPool()
        self.pooled = int(os.environ.get("PYTENSOR_OPS_POOL_MB") or 1) > 0
        self._lent: dict[weakref.ref[Any], Any] = {}
        self._dropped: list[weakref.ref[Any]] = []

    @property
    def native(self) -> CurrentDevice:
        """With the stream that this thread's work goes to."""
        return capture.native if (capture := entered.capture) else self._native

    @cached_property
    def capturing_stream(self) -> ctypes.c_void_p:
        """The legacy stream cannot capture, nor be used while a blocking stream does."""
        stream, flags = ctypes.c_void_p(), _driver.CONSTANTS["CU_STREAM_NON_BLOCKING"]
        _driver.check(_driver.library().cuStreamCreate(ctypes.byref(stream), flags), "add a stream")
        return stream

    # A context left current would abort the process at exit, so it is pushed for each use.
    def __enter__(self) -> "Gpu":
        # Ctrl-C shows after a call returns, so each push is paired with its entry in the stack.
        try:
            self.context.push()
        except KeyboardInterrupt:
            self.context.pop()
            raise
        entered.stack += [self]
        return self

    def __exit__(self, *exception: Any) -> None:
        del entered.stack[-1]
        # After a kernel's fault the driver may refuse, and that fault is the error to report.
        try:
            self.context.pop()
        except self.driver.Error:
            return

    def block(self, size: int) -> Block:
        """PyCUDA's pool aborts if memory comes back with no context current, so that waits."""
        if capture := entered.capture:
            return capture.allocate(size)
        block = Block()
        # In no local variable, which a Ctrl-C's traceback would keep until the context is gone.
        self._lent[key := weakref.ref(block, self._dropped.append)] = None
        self._lent[key] = self.allocate(size)
        block.pointer = int(self._lent[key])
        return block

    def when_dropped(self, owner: Any, free: Callable[[], Any]) -> None:
        """Calls `free` some time after `owner` is gone, while the context is current."""
        self._lent[weakref.ref(owner, self._dropped.append)] = free

    def collect(self) -> None:
        if not self._dropped:
            return
        with _driver.not_capturing:
            while self._dropped and not self.is_capturing:
                if callable(self._lent[key := self._dropped.pop()]):
                    self._lent[key]()
                del self._lent[key]

    def allocate(self, size: int) -> Any:
        """Uninitialised memory, which must also be freed while the context is current."""
        if capture := entered.capture:
            return capture.allocate(size)
        try:
            return self._allocate(size)
        except MemoryError:
            release_graphs()  # They only save time.
        return self._allocate(size)

    def _allocate(self, size: int) -> Any:
        self.collect()
        try:
            return self.pool.allocate(size) if self.pooled else self.driver.mem_alloc(size)
        except self.driver.MemoryError as error:
            free, total = self.driver.mem_get_info()
            raise MemoryError(
                f"cannot allocate {size} bytes on the GPU, where {free} of {total} are free. "
                "Use a smaller batch, or free what other programs hold there."
            ) from error
        except self.driver.Error as error:
            # A kernel's fault shows at whichever call comes next.
            raise RuntimeError(
                f"{error}. After a kernel fails, CUDA is unusable until the process restarts. Run "
                "on the CPU meanwhile, and report this with the output of `python -m pytensor_ops`."
            ) from error


_gpus: dict[int, Gpu] = {}
_opening = threading.Lock()


def gpu(index: int = 0) -> Gpu:
    pycuda_driver()
    with _opening:
        if index not in _gpus:
            _gpus[index] = Gpu(index)
    return _gpus[index]


# On import, so that a user's own handler, which may save parameters, runs before it.
@atexit.register
def _close() -> None:
    if not started_here():
        return
    while entered.stack:  # Left by a Ctrl-C just as a `with` ended.
        current().__exit__()
    for device in _gpus.values():
        with device:
            device.collect()
            device.pool.stop_holding()
        device.context.detach()


def release_graphs() -> None:
    for owner in list(graph_owners):
        owner.release()


def release_memory() -> int:
    """Give the pools' idle blocks and the graphs' arenas back, and return their size."""
    release_graphs()
    released = 0
    for device in list(_gpus.values()) if started_here() else []:
        with device, _driver.not_capturing:
            before = device.pool.managed_bytes
            device.collect()
            device.pool.free_held()
            released += int(before - device.pool.managed_bytes)
    return released
