"""A GPU's context and its memory, through PyCUDA."""

import atexit
import os
import threading
import weakref
from typing import Any

from pytensor_ops._native.call import CurrentDevice
from pytensor_ops.cuda._discovery import check_usable, pycuda_driver, started_here


class _Entered(threading.local):
    def __init__(self) -> None:
        self.stack: list[Gpu] = []


entered = _Entered()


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
        self.native = CurrentDevice(index, self.multiprocessors)
        self.context = device.retain_primary_context()
        with self:
            self.pool = driver.DeviceMemoryPool()
        self.pooled = int(os.environ.get("PYTENSOR_OPS_POOL_MB") or 1) > 0
        self._lent: dict[weakref.ref[Block], Any] = {}
        self._dropped: list[weakref.ref[Block]] = []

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
        block = Block()
        # In no local variable, which a Ctrl-C's traceback would keep until the context is gone.
        self._lent[key := weakref.ref(block, self._dropped.append)] = None
        self._lent[key] = self.allocate(size)
        block.pointer = int(self._lent[key])
        return block

    def collect(self) -> None:
        while self._dropped:
            try:
                del self._lent[self._dropped.pop()]
            except IndexError:  # Another thread took the last.
                return

    def allocate(self, size: int) -> Any:
        """Uninitialised memory, which must also be freed while the context is current."""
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


def release_memory() -> int:
    """Give the pools' idle blocks back to the driver, and return their size."""
    released = 0
    for device in list(_gpus.values()) if started_here() else []:
        with device:
            before = device.pool.managed_bytes
            device.collect()
            device.pool.free_held()
            released += int(before - device.pool.managed_bytes)
    return released
