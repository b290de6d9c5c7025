"""NVRTC, NVIDIA's run-time compiler, through ctypes."""

import ctypes
from collections.abc import Mapping, Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from typing import Any, NamedTuple

from pytensor_ops.cuda._driver import declare

_Texts = POINTER(c_char_p)
# Each returns a status. tests/cuda/test_declarations.py checks them against nvrtc.h.
PARAMETERS: dict[str, list[Any]] = {
    "nvrtcVersion": [POINTER(c_int), POINTER(c_int)],
    "nvrtcGetNumSupportedArchs": [POINTER(c_int)],
    "nvrtcGetSupportedArchs": [POINTER(c_int)],
    "nvrtcCreateProgram": [POINTER(c_void_p), c_char_p, c_char_p, c_int, _Texts, _Texts],
    "nvrtcAddNameExpression": [c_void_p, c_char_p],
    "nvrtcCompileProgram": [c_void_p, c_int, _Texts],
    "nvrtcGetProgramLogSize": [c_void_p, POINTER(c_size_t)],
    "nvrtcGetProgramLog": [c_void_p, c_char_p],
    "nvrtcGetLoweredName": [c_void_p, c_char_p, _Texts],
    "nvrtcGetCUBINSize": [c_void_p, POINTER(c_size_t)],
    "nvrtcGetCUBIN": [c_void_p, c_char_p],
    "nvrtcDestroyProgram": [POINTER(c_void_p)],
}


class Cubin(NamedTuple):
    image: bytes
    symbol: str  # The kernel's name in the image.
    log: str  # With the registers, shared memory and spills.


class CompileError(RuntimeError):
    def __init__(self, expression: str, log: str) -> None:
        super().__init__(f"NVRTC cannot compile {expression}; please report this.\n{log}")
        self.log = log


@cache
def _library() -> ctypes.CDLL:
    try:
        # A bare CDLL would miss the library of builtins beside it.
        from cuda.pathfinder import load_nvidia_dynamic_lib

        library = ctypes.CDLL(load_nvidia_dynamic_lib("nvrtc").abs_path)
    except (ImportError, OSError, RuntimeError) as error:
        raise RuntimeError(
            f"NVRTC was not found ({str(error).splitlines()[0]}). Install pytensor_ops[cuda13], "
            "or pytensor_ops[cuda12] if the driver is older than 580."
        ) from error
    return declare(library, PARAMETERS)


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), name)(*arguments):
        raise RuntimeError(f"{name} failed with status {status}")


def _texts(texts: Any) -> Any:
    return (c_char_p * len(texts))(*(text.encode() for text in texts))


def _fetch(name: str, program: c_void_p) -> bytes:
    size = c_size_t()
    _call(f"{name}Size", program, byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    _call(name, program, buffer)
    return buffer.raw


def version() -> tuple[int, int]:
    major, minor = c_int(), c_int()
    _call("nvrtcVersion", byref(major), byref(minor))
    return major.value, minor.value


def architectures() -> list[int]:
    count = c_int()
    _call("nvrtcGetNumSupportedArchs", byref(count))
    numbers = (c_int * count.value)()
    _call("nvrtcGetSupportedArchs", numbers)
    return list(numbers)


def compile_kernel(
    source: str, headers: Mapping[str, str], expression: str, options: Sequence[str]
) -> Cubin:
    """Compile the kernel that the C++ `expression` names."""
    program, symbol = c_void_p(), c_char_p()
    included = len(headers), _texts(headers.values()), _texts(headers.keys())
    _call("nvrtcCreateProgram", byref(program), source.encode(), b"kernel.cu", *included)
    try:
        _call("nvrtcAddNameExpression", program, expression.encode())
        status = _library().nvrtcCompileProgram(program, len(options), _texts(options))
        log = _fetch("nvrtcGetProgramLog", program).decode(errors="replace").rstrip("\0")
        if status:
            raise CompileError(expression, log)
        _call("nvrtcGetLoweredName", program, expression.encode(), byref(symbol))
        return Cubin(_fetch("nvrtcGetCUBIN", program), (symbol.value or b"").decode(), log)
    finally:
        _call("nvrtcDestroyProgram", byref(program))
