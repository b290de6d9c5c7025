"""Kernels whose source is written for a graph, around the templates in cuda_src/graph."""

import ctypes
import struct
from collections.abc import Sequence
from functools import cache, lru_cache
from math import prod
from typing import Any

import numpy as np

from pytensor_ops.cuda import _device, _driver, _kernels
from pytensor_ops.program._arrays import Shape, broadcast_strides

# As in device/kernel.h, host/session.cpp and host/launch.h.
THREADS, _BLOCKS_PER_MULTIPROCESSOR, ENOUGH_BLOCKS = 256, 32, 1024
# Most arrays collapse to this many axes, and so share one kernel.
_USUAL_RANK = 4
_MOST_ARGUMENT_BYTES = 4096
_C_TYPES = {"bool": "bool", "float32": "float", "float64": "double"} | {
    f"{prefix}int{bits}": f"{sign} {name}"
    for prefix, sign in [("", "signed"), ("u", "unsigned")]
    for bits, name in [(8, "char"), (16, "short"), (32, "int"), (64, "long")]
}


def c_type(dtype: Any) -> str:
    try:
        return _C_TYPES[str(dtype)]
    except KeyError:
        raise NotImplementedError(f"there are no {dtype} kernels") from None


class GeneratedKernel:
    """`function<parameter>` from a header, which takes the struct `arguments<parameter>`."""

    def __init__(
        self, headers: Sequence[str], code: str, function: str, arguments: str, parameter: str
    ) -> None:
        self.headers, self.code = [f"cuda_src/graph/{name}.cuh" for name in headers], code
        self.expression = f"po::cuda::{function}<{parameter}>"
        self.arguments = f"{arguments}<{parameter}>"
        self._handles: dict[int, ctypes.c_void_p] = {}

    def cubin(self, size: int, architecture: int) -> Any:
        source = "".join(f'#include "{header}"\n' for header in self.headers)
        source += f"namespace po::cuda {{\n{self.code}\n"
        source += f"static_assert(sizeof({self.arguments}) == {size});\n}}\n"
        source = _kernels.carrying_itself(source, self.expression)
        return _kernels.compiled(source, self.headers, self.expression, architecture)

    def _load(self, gpu: _device.Gpu, size: int) -> ctypes.c_void_p:
        cubin, driver = self.cubin(size, gpu.architecture), _driver.library()
        module, function = ctypes.c_void_p(), ctypes.c_void_p()
        status = driver.cuModuleLoadData(ctypes.byref(module), cubin.image)
        symbol = cubin.symbol.encode()
        status = status or driver.cuModuleGetFunction(ctypes.byref(function), module, symbol)
        _driver.check(status, f"load {self.expression}")
        return self._handles.setdefault(gpu.index, function)

    def launch(self, blocks: int, argument: bytes) -> None:
        """With at most `blocks` blocks of the usual size, over which the kernel loops."""
        grid = min(blocks, _device.current().multiprocessors * _BLOCKS_PER_MULTIPROCESSOR)
        self.launch_as((grid, 1, 1), (THREADS, 1, 1), argument)

    def launch_as(
        self,
        grid: Shape,
        block: Shape,
        argument: bytes,
        shared_bytes: int = 0,
        stream: int | None = None,
    ) -> None:
        """`shared_bytes` may be up to 48 KB. The stream is by default the GPU's own."""
        gpu = _device.current()
        handle = self._handles.get(gpu.index) or self._load(gpu, len(argument))
        pointer = ctypes.c_void_p.from_buffer(ctypes.c_char_p(argument))
        if status := _driver.library().cuLaunchKernel(
            handle, *grid, *block, shared_bytes, stream or gpu.native.stream, pointer, None
        ):
            _driver.check(status, f"launch {self.expression}")


def collapse(shape: Shape, strides: Sequence[Shape]) -> list[tuple[int, Shape]]:
    """Each axis's size and strides, from the innermost, with as few axes as the arrays allow."""
    axes: list[tuple[int, Shape]] = []
    for size, steps in reversed(list(zip(shape, zip(*strides, strict=True), strict=True))):
        if axes and steps == tuple(step * axes[-1][0] for step in axes[-1][1]):
            axes[-1] = size * axes[-1][0], axes[-1][1]
        elif size != 1:
            axes.append((size, steps))
    return axes


def capacity(rank: int) -> int:
    return max(rank, _USUAL_RANK)


def pack_walk(axes: list[tuple[int, Shape]], arrays: int, room: int) -> bytes:
    """A Walk of graph/map.cuh. The divisors are those of host/launch.h."""
    packed = struct.pack("q", len(axes))
    for size, strides in axes:
        shift = (max(size, 1) - 1).bit_length()
        multiplier = (((1 << shift) - size) << 64) // size + 1 if size else 0
        packed += struct.pack(f"qQq{arrays}q", size, multiplier, shift, *strides)
    return packed.ljust(8 + room * 8 * (3 + arrays), b"\0")


@lru_cache(4096)
def _geometry(shape: Shape, *layouts: tuple[Shape, Shape]) -> tuple[int, int, bytes]:
    axes = collapse(shape, [broadcast_strides(shape, *layout) for layout in layouts])
    room, size = capacity(len(axes)), prod(shape)
    return -(-size // THREADS), room, struct.pack("q", size) + pack_walk(axes, len(layouts), room)


class Map:
    """Runs C++ `code` for each element `i`. The arrays are a0, a1..., and host scalars v0, v1..."""

    def __init__(
        self,
        name: str,
        arrays: tuple[Any, ...],
        values: tuple[Any, ...],
        code: str,
        headers: tuple[str, ...],
    ) -> None:
        self.name, self.headers = name, ("map", *headers)
        self.counts = len(arrays), max(len(values), 1)
        lines = [f"auto& a{k} = *({c_type(t)}*)at[{k}];" for k, t in enumerate(arrays)]
        lines += [f"auto v{k} = *({c_type(t)}*)&values[{k}];" for k, t in enumerate(values)]
        self.code = "\n".join([*lines, code])
        formats = "".join(
            f"{np.dtype(t).char}{8 - np.dtype(t).itemsize}x" for t in values or ["int64"]
        )
        self._pack = struct.Struct(f"{len(arrays)}Q{formats}").pack
        self._kernels: dict[int, GeneratedKernel] = {}

    def fits(self, rank: int) -> bool:
        arrays, values = self.counts
        words = arrays + values + 2 + capacity(rank) * (3 + arrays)
        return 8 * words <= _MOST_ARGUMENT_BYTES

    def _kernel(self, room: int) -> GeneratedKernel:
        arrays, values = self.counts
        body = f"""struct {self.name} {{
            static constexpr int kArrays = {arrays}, kValues = {values}, kRank = {room};
            static PO_DEVICE void apply(char* const* at, const i64* values, i64 i) {{
            {self.code}
            }} }};"""
        kernel = GeneratedKernel(
            self.headers, body, "map", "MapArguments", f"po::cuda::{self.name}"
        )
        return self._kernels.setdefault(room, kernel)

    def __call__(self, shape: Shape, arrays: Sequence[Any], values: Sequence[Any] = ()) -> None:
        blocks, room, walk = _geometry(shape, *[(a.shape, a.strides) for a in arrays])
        if blocks:
            head = self._pack(*[a.pointer for a in arrays], *(values or [0]))
            (self._kernels.get(room) or self._kernel(room)).launch(blocks, head + walk)


@cache
def mapping(
    name: str,
    arrays: tuple[Any, ...],
    values: tuple[Any, ...],
    code: str,
    headers: tuple[str, ...] = (),
) -> Map:
    """One for each source, so that a kernel is loaded once."""
    return Map(name, arrays, values, code, headers)
