"""Kernels whose source is written for a graph, around the templates in cuda_src/graph."""

import ctypes
import struct
from collections.abc import Sequence
from functools import cache, lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from pytensor_ops.cuda import _device, _driver, _kernels
from pytensor_ops.cuda._walks import (
    LARGE,
    Axes,
    Walk,
    capacity,
    collapse,
    in_strips,
    index_type,
    pack_width,
    step_in_packs,
)
from pytensor_ops.program._arrays import Shape, broadcast_strides

# As in device/kernel.h, host/session.cpp and host/launch.h.
THREADS, _BLOCKS_PER_MULTIPROCESSOR, ENOUGH_BLOCKS = 256, 32, 1024
_MOST_ARGUMENT_BYTES = 4096
# The packs of more arrays might not fit a thread's registers.
_MOST_PACKED_ARRAYS = 24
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


class _Form(NamedTuple):
    """What a Map's kernel knows at compile time, beside its code."""

    index_type: str
    walk: str
    width: int = 1
    layouts: tuple[str, ...] = ()  # If a thread takes several elements: see graph/map.cuh.


def _layout(axes: Axes, itemsize: int, width: int, misalignment: int) -> str | None:
    """For one array. None if neighbouring threads had better take neighbouring elements."""
    (length, (step,)), strides = axes[0], [stride for _, (stride,) in axes]
    whole_rows, aligned = length % width == 0, misalignment % (width * itemsize) == 0
    if not any(strides):
        return "kScalar"
    if aligned and all(
        stride == itemsize * prod(size for size, _ in axes[:d]) for d, stride in enumerate(strides)
    ):
        return "kDense"
    if aligned and whole_rows and step_in_packs(strides, itemsize, width):
        return "kRows"
    if whole_rows and not step:
        return "kRepeated"
    if whole_rows and step != itemsize:
        return "kStrided"
    # What is broadcast is small, and so is read from the cache.
    return None if all(strides) else "kApart"


@lru_cache(4096)
def _geometry(
    shape: Shape,
    arrays: tuple[tuple[Shape, Shape, int], ...],
    itemsizes: Shape,
    access: str,
) -> tuple[int, _Form, bytes]:
    """The blocks, the kernel's form, and MapArguments after the values."""
    axes = collapse(shape, [broadcast_strides(shape, own, strides) for own, strides, _ in arrays])
    size, index = prod(shape), index_type(axes)
    if access and size >= LARGE:
        axes = in_strips(axes, itemsizes)
    walk = Walk(axes, len(arrays), index, exact=size >= LARGE)
    form = _Form(index, walk.c_type)
    if walk.exact and 0 < len(access) <= _MOST_PACKED_ARRAYS:
        each: list[Axes] = [[(n, (strides[k],)) for n, strides in axes] for k in range(len(arrays))]
        varying = [n for k, n in enumerate(itemsizes) if any(steps[k] for _, steps in axes)]
        width = pack_width(max(varying, default=1))
        layouts = [
            _layout(own, itemsize, width, misalignment)
            for own, itemsize, (_, _, misalignment) in zip(each, itemsizes, arrays, strict=True)
        ]
        written = {layout for layout, use in zip(layouts, access, strict=True) if use != "r"}
        if all(layouts) and written <= {"kDense", "kRows"}:
            form = _Form(index, walk.c_type, width, tuple(map(str, layouts)))
    return -(-size // (form.width * THREADS)), form, struct.pack("q", size) + walk.packed()


class Map:
    """Runs C++ `code` for each element `i`. The arrays are a0, a1..., and host scalars v0, v1...

    With `access`, large arrays move in packs of up to 16 bytes. It has a letter for each array:
    "r" if the code only reads it, "w" if it always writes it, and "u" if it updates it. The code
    must then take no element's address, and may run more than once for the last element. Where an
    array is transposed, `i` numbers the elements in another order than C's.
    """

    def __init__(
        self,
        name: str,
        arrays: tuple[Any, ...],
        values: tuple[Any, ...],
        code: str,
        headers: tuple[str, ...],
        access: str = "",
    ) -> None:
        self.name, self.headers, self.access = name, ("map", *headers), access
        self.counts = len(arrays), max(len(values), 1)
        self._types = list(map(c_type, arrays))
        self._itemsizes = tuple(np.dtype(t).itemsize for t in arrays)
        lines = [f"auto v{k} = *({c_type(t)}*)&values[{k}];" for k, t in enumerate(values)]
        self.code = "\n".join([*lines, code])
        formats = "".join(
            f"{np.dtype(t).char}{8 - np.dtype(t).itemsize}x" for t in values or ["int64"]
        )
        self._pack = struct.Struct(f"{len(arrays)}Q{formats}").pack
        self._kernels: dict[_Form, GeneratedKernel] = {}

    def fits(self, rank: int) -> bool:
        arrays, values = self.counts
        words = arrays + values + 2 + capacity(rank) * (3 + arrays)
        return 8 * words <= _MOST_ARGUMENT_BYTES

    def _on_one_element(self) -> list[str]:
        lines = [
            f"auto& a{k} = *elements.template address<{t}>({k});" for k, t in enumerate(self._types)
        ]
        return [*lines, "const i64 i = elements.first;", self.code]

    def _on_packs(self, layouts: Sequence[str]) -> list[str]:
        loads, names, stores = [], [], []
        for k, (t, layout, use) in enumerate(zip(self._types, layouts, self.access, strict=True)):
            load = f" = elements.template load<Layout::{layout}, {t}>({k})"
            loads.append(f"Pack<{t}, kWidth> pack{k}{load * (use != 'w')};")
            names.append(f"auto& a{k} = pack{k}.at[in_pack];")
            if use != "r":
                stores.append(f"elements.template store<Layout::{layout}>({k}, pack{k});")
        loop = ["#pragma unroll", "for (int in_pack = 0; in_pack < kWidth; ++in_pack) {"]
        index = "const i64 i = elements.index(in_pack);"
        return [*loads, *loop, *names, index, self.code, "}", *stores]

    def _kernel(self, form: _Form) -> GeneratedKernel:
        arrays, values = self.counts
        code = "\n".join(self._on_packs(form.layouts) if form.layouts else self._on_one_element())
        body = f"""struct {self.name} {{
            using Index = {form.index_type};
            using Axes = {form.walk};
            static constexpr int kArrays = {arrays}, kValues = {values}, kWidth = {form.width};
            template <class Own>
            static PO_DEVICE void apply(const Own& elements, const i64* values) {{
            {code}
            }} }};"""
        kernel = GeneratedKernel(
            self.headers, body, "map", "MapArguments", f"po::cuda::{self.name}"
        )
        return self._kernels.setdefault(form, kernel)

    def __call__(self, shape: Shape, arrays: Sequence[Any], values: Sequence[Any] = ()) -> None:
        layouts = tuple([(a.shape, a.strides, a.pointer % 16) for a in arrays])
        blocks, form, walk = _geometry(shape, layouts, self._itemsizes, self.access)
        if blocks:
            head = self._pack(*[a.pointer for a in arrays], *(values or [0]))
            (self._kernels.get(form) or self._kernel(form)).launch(blocks, head + walk)


@cache
def mapping(
    name: str,
    arrays: tuple[Any, ...],
    values: tuple[Any, ...],
    code: str,
    headers: tuple[str, ...] = (),
    access: str = "",
) -> Map:
    """One for each source, so that a kernel is loaded once."""
    return Map(name, arrays, values, code, headers, access)
