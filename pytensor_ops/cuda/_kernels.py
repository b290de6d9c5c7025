"""The kernels that the launchers can start, compiled on first use and cached on disk."""

import ctypes
import json
import logging
import os
import re
import tempfile
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

import pytensor

from pytensor_ops._native.library import INCLUDE, core
from pytensor_ops.cuda import _nvrtc
from pytensor_ops.cuda._nvrtc import Cubin

_DIGEST_BYTES = sha256().digest_size
_logger = logging.getLogger("pytensor_ops")


class DeviceKernel(NamedTuple):
    """The fields of `DeviceKernel` in session.h."""

    file: str
    expression: str
    argument: str
    argument_size: int
    launches: int


def _describe(index: int) -> DeviceKernel | None:
    texts, numbers = (ctypes.c_char_p * 3)(), (ctypes.c_int64 * 2)()
    if not core.po_cuda_describe(ctypes.c_int64(index), texts, numbers):
        return None
    file, expression, argument = ((text or b"").decode() for text in texts)
    return DeviceKernel(file, expression, argument, *numbers)


def all_kernels() -> list[DeviceKernel]:
    kernels: list[DeviceKernel] = []
    while kernel := _describe(len(kernels)):
        kernels.append(kernel)
    return kernels


def included_files(*names: str) -> dict[str, str]:
    """The text of some files and of all that they include, except the launchers' headers."""
    files: dict[str, str] = {}
    waiting = list(names)
    while waiting:
        if (name := waiting.pop()) not in files and (INCLUDE / name).exists():
            files[name] = (INCLUDE / name).read_text()
            waiting += re.findall(r'^#include "(.+)"', files[name], re.MULTILINE)
    return files


def options(architecture: int) -> list[str]:
    # A cubin for the exact card, as an older driver refuses a newer compiler's PTX.
    chosen = [f"--gpu-architecture=sm_{architecture}", "--std=c++17", "--ptxas-options=-v"]
    # Older versions take a generic lambda for host code otherwise.
    chosen.append("--device-as-default-execution-space")
    # NVRTC's own cache would start the driver, and lose the report of registers.
    return [*chosen, "--no-cache"] if _nvrtc.version() >= (12, 9) else chosen


def cubin(kernel: DeviceKernel, architecture: int) -> Cubin:
    source = f"""
        #include "{kernel.file}"
        static_assert(sizeof({kernel.argument}) == {kernel.argument_size} &&
                      po::cuda::kSame<decltype(&{kernel.expression}), void (*)({kernel.argument})>,
                      "the kernel does not match its launcher");
    """
    return compiled(source, [kernel.file], kernel.expression, architecture)


def carrying_itself(source: str, expression: str) -> str:
    """Source whose cubin will hold its text, for whoever debugs it and for the simulated driver."""
    text = json.dumps(f"// {expression}\n{source}", ensure_ascii=False)
    return f'{source}extern "C" {{ __device__ char po_source[] = {text}; }}\n'


def compiled(source: str, includes: list[str], expression: str, architecture: int) -> Cubin:
    files = included_files(*includes)
    recipe = source, files, expression, options(architecture)
    key = sha256(repr((recipe, _nvrtc.version())).encode()).hexdigest()
    path = _cache_folder() / f"{key}.cubin"
    found = _load(path)
    if found is None:
        found = _nvrtc.compile_kernel(*recipe)
        _store(path, found)
    return found


def _cache_folder() -> Path:
    return Path(pytensor.config.base_compiledir, "pytensor_ops_cuda")


def _load(path: Path) -> Cubin | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    digest, content = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    if sha256(path.name.encode() + content).digest() != digest:
        _logger.warning("%s is corrupt, so its kernel is compiled again", path)
        return None
    symbol, log, image = content.split(b"\0", 2)
    return Cubin(image, symbol.decode(), log.decode())


def _store(path: Path, compiled: Cubin) -> None:
    content = b"\0".join([compiled.symbol.encode(), compiled.log.encode(), compiled.image])
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Other processes must see the whole file or none.
        descriptor, draft = tempfile.mkstemp(dir=path.parent)
        try:
            with open(descriptor, "wb") as file:
                file.write(sha256(path.name.encode() + content).digest() + content)
            os.replace(draft, path)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(draft)
    except OSError as error:
        _warn_unwritable(path.parent, error.strerror)


@cache
def _warn_unwritable(folder: Path, reason: str) -> None:
    _logger.warning(
        "cannot write to %s (%s), so each process compiles the CUDA kernels again", folder, reason
    )
