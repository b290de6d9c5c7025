"""Serves the native launchers: see cuda_src/host/session.h.

It is installed on import, since a function from Numba's cache calls the library directly.
"""

import ctypes
import threading
from contextlib import suppress
from typing import Any

from pytensor_ops._native.call import ERRORS
from pytensor_ops._native.library import core
from pytensor_ops.cuda import _device, _kernels
from pytensor_ops.cuda._nvrtc import Cubin

_STATUS = {kind: status for status, kind in ERRORS.items()}


class _Request(ctypes.Structure):
    _fields_ = (
        ("kind", ctypes.c_int64),
        ("value", ctypes.c_int64),
        ("status", ctypes.c_int64),
        ("text", ctypes.c_void_p),
    )


class _Session(threading.local):
    """What a thread holds during one call. Each method answers with a number and a text."""

    def __init__(self) -> None:
        self.gpu: Any = None
        self.is_current = False
        self.blocks: list[Any] = []
        # Native code reads these after the answer.
        self.image = self.text = ctypes.create_string_buffer(0)

    def begin(self, address: int) -> tuple[int, str]:
        self.gpu = _device.gpu()
        # Python checks for Ctrl-C after a call, so the flag is always changed before it.
        self.is_current = True
        try:
            self.gpu.context.push()
        except self.gpu.driver.Error:
            self.is_current = False
            raise
        ctypes.memmove(address, bytes(self.gpu.native), ctypes.sizeof(self.gpu.native))
        return 0, ""

    def _gpu_in_use(self) -> Any:
        """A function in the "CUDA" mode makes its own device current, and does not `begin`."""
        return self.gpu if self.is_current else _device.current()

    def allocate(self, size: int) -> tuple[int, str]:
        self.blocks.append(self._gpu_in_use().allocate(size))
        return int(self.blocks[-1]), ""

    def _offer(self, cubin: Cubin) -> tuple[int, str]:
        self.image = ctypes.create_string_buffer(cubin.image)
        return ctypes.addressof(self.image), cubin.symbol

    def compile(self, index: int) -> tuple[int, str]:
        kernel = _kernels.all_kernels()[index]
        return self._offer(_kernels.cubin(kernel, self._gpu_in_use().architecture))

    def compile_users(self, address: int) -> tuple[int, str]:
        key = ctypes.string_at(address).decode()
        return self._offer(_kernels.users_cubin(key, self._gpu_in_use().architecture))

    def end(self, _: int) -> tuple[int, str]:
        self.blocks.clear()
        if self.is_current:
            # After a kernel's fault the driver may refuse, and that fault is the error to report.
            with suppress(self.gpu.driver.Error):
                self.is_current = False
                self.gpu.context.pop()
        return 0, ""


_session = _Session()
# By Request::Kind.
_METHODS = (
    _Session.begin,
    _Session.allocate,
    _Session.compile,
    _Session.compile_users,
    _Session.end,
)


@ctypes.CFUNCTYPE(None, ctypes.POINTER(_Request))
def _serve(pointer: Any) -> None:
    request = pointer.contents
    try:
        request.value, text = _METHODS[request.kind](_session, request.value)
        status = 0
    except Exception as error:
        kind = MemoryError if isinstance(error, MemoryError) else RuntimeError
        status, text = _STATUS[kind], str(error)
    except KeyboardInterrupt:
        return  # The request starts out as interrupted.
    if text or status:
        _session.text = ctypes.create_string_buffer(text.encode(errors="replace"))
        request.text = ctypes.addressof(_session.text)
    request.status = status


core.po_cuda_use_service(_serve)
