"""Records what some Python queues on the GPU as a CUDA graph, with its arrays in one arena."""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from pytensor_ops._native.call import CurrentDevice
from pytensor_ops.cuda import _device, _driver
from pytensor_ops.cuda._arrays import DeviceArray
from pytensor_ops.cuda._device import NotCapturable
from pytensor_ops.program._arrays import Shape, dense_layout
from pytensor_ops.program._layout import Layout

Result = TypeVar("Result")
# That of the driver's own allocations, on which cuBLAS's choice of kernel may depend.
_ALIGNMENT = 256
# A graph's nodes take memory and time to prepare, and a scan can have any number.
_MOST_ARRAYS = 100_000


class Sizes(NamedTuple):
    """The bytes of an arena's parts, in their order. The status word lies after the first.

    So one upload also clears that word, and one download also fetches it.
    """

    downloads: int = 0
    uploads: int = 0
    work: int = 0

    @property
    def first_upload(self) -> int:
        return self.downloads + _ALIGNMENT

    @property
    def transferred(self) -> int:
        return self.first_upload + self.uploads

    @property
    def total(self) -> int:
        return self.transferred + self.work


class Arena:
    """The device's memory for a function's graphs, and a pinned twin of what they transfer."""

    def __init__(self, gpu: _device.Gpu, total: int, transferred: int) -> None:
        self.total, self.transferred, self.is_busy = total, transferred, False
        self.block, pinned = gpu.block(total), ctypes.c_void_p()
        driver = _driver.library()
        _driver.check(driver.cuMemHostAlloc(ctypes.byref(pinned), transferred, 0), "pin memory")
        gpu.when_dropped(self, partial(driver.cuMemFreeHost, pinned))
        self.pinned = pinned.value or 0
        self._bytes: Any = (ctypes.c_char * transferred).from_address(self.pinned)

    def twin(self, pointer: int, shape: Shape, dtype: np.dtype) -> np.ndarray:
        """The pinned memory that is copied to or from that address. Only the arena keeps it."""
        return np.ndarray(shape, dtype, self._bytes, pointer - self.block.pointer)


class _Lease:
    """A part of the arena, which later kernels of the graph may use once this is dropped."""

    __slots__ = "__weakref__", "_layout", "_offset", "pointer"

    def __init__(self, layout: Layout, offset: int, pointer: int) -> None:
        self._layout, self._offset, self.pointer = layout, offset, pointer

    def __int__(self) -> int:
        return self.pointer

    def __del__(self) -> None:
        self._layout.free(self._offset)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class Capture:
    """One recording. Without an arena it only finds the `sizes` that one would need."""

    def __init__(
        self, gpu: _device.Gpu, arena: Arena | None = None, sizes: Sizes | None = None
    ) -> None:
        self.gpu, self._arena, self._planned = gpu, arena, sizes or Sizes()
        self.native = CurrentDevice(gpu.index, gpu.multiprocessors, gpu.capturing_stream)
        # Arrays outside the arena that the graph reads, such as constants.
        self.held: list[Any] = []
        self._layout, self._arrays = Layout(), 0
        self._downloads = self._uploads = 0
        self._spare: list[tuple[int, Any]] = []

    @property
    def sizes(self) -> Sizes:
        return Sizes(self._downloads, self._uploads, self._layout.size)

    def _address(self, offset: int, size: int) -> int:
        if self._arena and offset + size <= self._arena.total:
            return self._arena.block.pointer + offset
        # This graph will never run, so its arrays may overlap. But a library may check an address.
        if not self._spare or self._spare[-1][0] < size:
            with _device.outside_capture():
                self._spare.append((size, self.gpu.block(max(size, 1))))
        return int(self._spare[-1][1].pointer)

    @property
    def status(self) -> int:
        """The address of the status word."""
        return self._address(self._planned.downloads, 8)

    def allocate(self, size: int) -> _Lease:
        self._arrays += 1
        if self._arrays > _MOST_ARRAYS:
            raise NotCapturable(f"a call makes more than {_MOST_ARRAYS:,} arrays")
        offset = self._layout.take(_aligned(size))
        return _Lease(self._layout, offset, self._address(self._planned.transferred + offset, size))

    def _array(self, offset: int, like: Any) -> tuple[DeviceArray, int]:
        strides, size = dense_layout(like.shape, like.dtype.itemsize)
        pointer = self._address(offset, size)
        return DeviceArray(self.gpu, object(), pointer, like.dtype, like.shape, strides), size

    def uploaded(self, like: Any) -> DeviceArray:
        """An array that the host fills before each launch."""
        array, size = self._array(self._planned.first_upload + self._uploads, like)
        self._uploads += _aligned(size)
        return array

    def downloaded(self, like: Any) -> DeviceArray:
        """An array that the host fetches after each launch."""
        array, size = self._array(self._downloads, like)
        self._downloads += _aligned(size)
        return array

    def record(self, body: Callable[[], Result]) -> tuple[Result, "Executable | None"]:
        """Nothing that `body` queues runs. There is a graph only if the arena was as planned."""
        driver, graph, stream = _driver.library(), ctypes.c_void_p(), self.native.stream
        # Only a relaxed capture lets us allocate constants, and leaves other threads free to.
        mode = _driver.CONSTANTS["CU_STREAM_CAPTURE_MODE_RELAXED"]
        with _driver.not_capturing:
            try:
                try:
                    _device.entered.capture, self.gpu.is_capturing = self, True
                    _driver.check(driver.cuStreamBeginCapture_v2(stream, mode), "start a capture")
                    result = body()
                finally:
                    _device.entered.capture, self.gpu.is_capturing = None, False
                    status = driver.cuStreamEndCapture(stream, ctypes.byref(graph))
                _driver.check(status, "end a capture")
                fits = self._arena and self.sizes == self._planned
                return result, Executable(self.gpu, graph) if fits else None
            finally:
                self._spare.clear()
                if graph:
                    driver.cuGraphDestroy(graph)


class Executable:
    """A graph that is ready to launch."""

    def __init__(self, gpu: _device.Gpu, graph: ctypes.c_void_p) -> None:
        driver, self.handle = _driver.library(), ctypes.c_void_p()
        status = driver.cuGraphInstantiateWithFlags(ctypes.byref(self.handle), graph, 0)
        _driver.check(status, "prepare a graph")
        gpu.when_dropped(self, partial(driver.cuGraphExecDestroy, self.handle))
