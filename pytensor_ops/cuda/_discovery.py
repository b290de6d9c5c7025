"""Starting NVIDIA's driver through PyCUDA, and finding a GPU that can be used."""

import ctypes
import os
from functools import cache
from typing import Any, NamedTuple

from pytensor_ops.cuda import _nvrtc

_FORKED = (
    "CUDA cannot be used in a process that was forked after its parent started CUDA. Start "
    "processes with the 'spawn' method; in PyMC, pass mp_ctx='spawn' or cores=1."
)
# Our kernels take their argument as a __grid_constant__.
_OLDEST_ARCHITECTURE = 70
MOST_DEVICES = 64  # As in host/session.h.


class Device(NamedTuple):
    """One GPU. `memory` is in bytes."""

    name: str
    compute_capability: tuple[int, int]
    memory: int


_started_in: int | None = None


def started_here() -> bool:
    return _started_in == os.getpid()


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
            f"no NVIDIA driver was found ({error}). Install one, or compile for the CPU."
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
            "CUDA_VISIBLE_DEVICES, or compile for the CPU."
        )
    return driver


def devices() -> list[Device]:
    """List the GPUs that this process can see.

    The tag "cuda_ops" always uses the first, and ``mode(device=...)`` chooses any of them.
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
    found = devices()[:MOST_DEVICES]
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
        cure = "Install pytensor_ops[cuda12] in its place" if usable else "Compile for the CPU"
        raise RuntimeError(
            f"{card} is too old: with NVRTC {compiler}, {min(known) / 10} is needed. {cure}."
        )
    if architecture not in known:
        raise RuntimeError(f"NVRTC does not know {card}. Upgrade NVRTC's wheel.")
    return architecture
