"""The kernels that the launchers can start, compiled on first use and cached on disk."""

import ctypes
import json
from collections.abc import Sequence
from typing import NamedTuple

from pytensor_ops._native import disk_cache
from pytensor_ops._native.library import core, included_files
from pytensor_ops.cuda import _nvrtc
from pytensor_ops.cuda._nvrtc import Cubin
from pytensor_ops.ops._user import bodies
from pytensor_ops.ops._user import source as users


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


def compiled(source: str, includes: Sequence[str], expression: str, architecture: int) -> Cubin:
    recipe = source, included_files(*includes), expression, options(architecture)

    def compile() -> bytes:
        image, symbol, log = _nvrtc.compile_kernel(*recipe)
        return b"\0".join([symbol.encode(), log.encode(), image])

    stored = disk_cache.fetch("pytensor_ops_cuda", (recipe, _nvrtc.version()), compile)
    symbol, log, image = stored.split(b"\0", 2)
    return Cubin(image, symbol.decode(), log.decode())


def users_cubin(key: str, architecture: int) -> Cubin:
    """That of a KernelOp."""
    recipe, texts = bodies.for_gpu[key]
    text = carrying_itself(users.for_gpu(recipe), users.CUDA_KERNEL)
    try:
        return compiled(text, users.CUDA_HEADERS, users.CUDA_KERNEL, architecture)
    except _nvrtc.CompileError as error:
        # The native library puts the Op's name first.
        raise RuntimeError(texts.explain(error.log, "GPU").partition(": ")[2]) from None
