"""The GPU, its context and its memory, all through PyCUDA."""

import atexit
import ctypes
import os
import threading
import weakref
from functools import cache
from typing import Any, NamedTuple

from pytensor_ops.cuda import _nvrtc

_FORKED = (
    "CUDA cannot be used in a process that was forked after its parent started CUDA. Start "
    "processes with the 'spawn' method; in PyMC, pass mp_ctx='spawn' or cores=1."
)
# Our kernels take their argument as a __grid_constant__.
_OLDEST_ARCHITECTURE = 70
_MOST_DEVICES = 64  # As in host/session.h.


class Device(NamedTuple):
    """One GPU. `memory` is in bytes."""

    name: str
    compute_capability: tuple[int, int]
    memory: int


_started_in: int | None = None


def pycuda_driver() -> Any:
    """`pycuda.driver`, initialised. Raises RuntimeError with the cause and the cure."""
    global _started_in
    if _started_in not in (None, os.getpid()):
        raise RuntimeError(_FORKED)
    driver = _start_driver()
    _started_in = os.getpid()
    return driver


@cache
def _start_driver() -> Any:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise RuntimeError(
            f"no NVIDIA driver was found ({error}). Install one, or compile without cuda_ops."
        ) from error
    try:
        import pycuda.driver as driver
    except ImportError as error:
        raise RuntimeError(
            f"PyCUDA cannot be imported ({error}). Build it for this machine with "
            "`python -m pytensor_ops.cuda.build_pycuda`."
        ) from error
    try:
        driver.init()
        count = driver.Device.count()
    except driver.Error as error:
        # That is how the driver refuses a child when another library had started it.
        if "initialization error" in str(error):
            raise RuntimeError(f"{error}. {_FORKED}") from error
        count, reason = 0, str(error)
    else:
        reason = "it lists none"
    if not count:
        raise RuntimeError(
            f"NVIDIA's driver offers no device ({reason}). Check nvidia-smi and "
            "CUDA_VISIBLE_DEVICES, or compile without cuda_ops."
        )
    return driver


def devices() -> list[Device]:
    """List the GPUs that this process can see. "cuda_ops" uses the first.

    This starts NVIDIA's driver, which a child forked afterwards cannot use.

    Returns
    -------
    list of (name, compute_capability, memory)
        Named tuples, with the memory in bytes.

    Raises
    ------
    RuntimeError
        If there is no driver, no PyCUDA or no device. The message says what to do.

    Examples
    --------
    >>> import pytensor_ops as po
    >>> po.cuda.devices()[0].compute_capability >= (7, 0)
    True
    """
    driver = pycuda_driver()
    found = map(driver.Device, range(driver.Device.count()))
    return [Device(d.name(), d.compute_capability(), d.total_memory()) for d in found]


def driver_version() -> tuple[int, int]:
    """The newest CUDA that the driver supports."""
    major, rest = divmod(pycuda_driver().get_driver_version(), 1000)
    return major, rest // 10


def check_usable(index: int = 0) -> int:
    """Check that NVRTC can compile for a device, and give its architecture, such as 90."""
    found = devices()[:_MOST_DEVICES]
    if index >= len(found):
        raise RuntimeError(f"there is no device {index}: the driver lists {len(found)}")
    name, (major, minor), _ = found[index]
    architecture, driver, compiler = 10 * major + minor, driver_version()[0], _nvrtc.version()[0]
    if compiler > driver:
        raise RuntimeError(
            f"NVRTC {compiler} is newer than the driver, which supports CUDA {driver}. Update the "
            "driver, or uninstall nvidia-cuda-nvrtc and install pytensor_ops[cuda12]."
        )
    known = [number for number in _nvrtc.architectures() if number >= _OLDEST_ARCHITECTURE]
    card = f"the {name} (compute capability {major}.{minor})"
    if architecture < min(known):
        usable = architecture >= _OLDEST_ARCHITECTURE
        cure = "Install pytensor_ops[cuda12] in its place" if usable else "Compile without cuda_ops"
        raise RuntimeError(
            f"{card} is too old: with NVRTC {compiler}, {min(known) / 10} is needed. {cure}."
        )
    if architecture not in known:
        raise RuntimeError(f"NVRTC does not know {card}. Upgrade NVRTC's wheel.")
    return architecture


class _Entered(threading.local):
    def __init__(self) -> None:
        self.stack: list[Gpu] = []


entered = _Entered()


def current() -> "Gpu":
    """That of the innermost `with`."""
    return entered.stack[-1]


class Block:
    """Device memory that lives for as long as this does, and may be dropped anywhere."""

    __slots__ = "__weakref__", "pointer"

    def __init__(self, pointer: int) -> None:
        self.pointer = pointer


class Gpu:
    """A device's primary context, which PyTorch and CuPy share, and a memory pool."""

    def __init__(self, index: int) -> None:
        self.index, self.architecture = index, check_usable(index)
        self.driver = driver = pycuda_driver()
        device = driver.Device(index)
        self.multiprocessors = int(device.multiprocessor_count)
        self.card = self.multiprocessors * _MOST_DEVICES + index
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
        allocation = self.allocate(size)
        block = Block(int(allocation))
        self._lent[weakref.ref(block, self._dropped.append)] = allocation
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
    if _started_in != os.getpid():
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
    for device in list(_gpus.values()) if _started_in == os.getpid() else []:
        with device:
            before = device.pool.managed_bytes
            device.collect()
            device.pool.free_held()
            released += int(before - device.pool.managed_bytes)
    return released
