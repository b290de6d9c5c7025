"""Our own declarations against NVIDIA's, so that the simulator cannot share a mistake with them."""

import ctypes
import re
import subprocess

import pytest

from pytensor_ops.cuda import _kernels, _nvrtc
from tests.cuda_sim.build import cxx, nvidia_headers
from tests.processes import ROOT

pytestmark = [pytest.mark.cuda, pytest.mark.simulator]

# What matters to a call: NVIDIA's enumerations are ints, and const changes nothing.
PLAIN = """
#include <string_view>
#include <type_traits>
template <class T> struct Plain { using Type = std::conditional_t<std::is_enum_v<T>, int, T>; };
template <class T> using plain = typename Plain<std::remove_const_t<T>>::Type;
template <class T> struct Plain<T*> { using Type = plain<T>*; };
template <class R, class... P> struct Plain<R(P...)> { using Type = plain<R>(plain<P>...); };
#define SAME(...) static_assert(std::is_same_v<__VA_ARGS__>);
#define TEXT(name) #name
"""


def check(package, source):
    folders = [f"-I{nvidia_headers(package)}", f"-I{ROOT / 'cuda_src'}"]
    cxx("-fsyntax-only", *folders, "-xc++", "-", source=PLAIN + source)


def check_driver(calls):
    check(
        "nvidia-cuda-runtime",
        f"""
        #include "host/driver.h"
        #include <cuda.h>
        #define CHECK(name, symbol, ...) \\
          SAME(plain<decltype(name)>, plain<int(__VA_ARGS__)>) \\
          static_assert(std::string_view(TEXT(name)) == #symbol);
        {calls}
        """,
    )


def test_driver_calls():
    check_driver("""
        PO_DRIVER_CALLS(CHECK)
        static_assert(po::cuda::kOutOfMemory == CUDA_ERROR_OUT_OF_MEMORY);
        static_assert(po::cuda::kFirstFault == CUDA_ERROR_ILLEGAL_ADDRESS);
        static_assert(po::cuda::kLastFault == CUDA_ERROR_LAUNCH_FAILED);
    """)


@pytest.mark.parametrize("wrong", ["cuMemFree, unsigned long long", "cuMemFree_v2, unsigned"])
def test_a_wrong_symbol_or_type_would_be_noticed(wrong):
    with pytest.raises(RuntimeError, match=r"static.assert"):
        check_driver(f"CHECK(cuMemFree, {wrong})")


def c_type(kind):
    names = {ctypes.c_int: "int", ctypes.c_size_t: "size_t", ctypes.c_char_p: "char*"}
    return (names | {ctypes.c_void_p: "nvrtcProgram"}).get(kind) or f"{c_type(kind._type_)}*"


def test_nvrtc_calls():
    lines = [
        f"SAME(plain<decltype({name})>, int({', '.join(map(c_type, parameters))}))"
        for name, parameters in _nvrtc.PARAMETERS.items()
    ]
    check("nvidia-cuda-nvrtc", "\n".join(["#include <nvrtc.h>", *lines]))


def struct_fields():
    """Each struct of the headers that both compilers read, with the names of its fields."""
    fields = {}
    for header in _kernels.SOURCES.rglob("*.h"):
        text = re.sub(r"//.*|#ifndef __CUDACC_RTC__[^#]*#endif", "", header.read_text())
        for name, body in re.findall(r"struct (\w+) \{([^}]*)\};", text):
            fields[name] = re.findall(
                r"(\w+)(?:\[\d+\])*[,;]", re.sub(r"PO_KERNEL.*|<.*>", "", body)
            )
    return fields


def test_each_field_has_the_same_place_for_both_compilers(tmp_path):
    headers = {
        str(p.relative_to(_kernels.SOURCES)): p.read_text() for p in _kernels.SOURCES.rglob("*.h")
    }
    fields, types = (
        struct_fields(),
        {k.argument.replace("po::cuda::", "") for k in _kernels.all_kernels()},
    )
    for t in ("float", "double"):
        types |= {
            f"{name}<{t}>" for name in ("Lrn", "Depthwise", "Band", "Crop", "Stage", "CropStep")
        }
        types |= {f"{name}<{t}, {i}>" for name in ("Pool", "Conv") for i in ("int", "long")}
    indexed = ["Divisor", "Axis", "Slide", "ConvAxis", "DataStrides", "WeightStrides"]
    types |= {f"{name}<{i}>" for name in indexed for i in ("int", "long")} | {
        "Reach",
        "Row",
        "Order",
        "Tile",
    }
    assert {name.split("<")[0] for name in types} == set(fields)

    start = "".join(f'#include "{name}"\n' for name in headers) + "using namespace po::cuda;\n"
    start += "".join(f"using S{i} = {name};\n" for i, name in enumerate(sorted(types)))
    facts = [
        fact
        for i, name in enumerate(sorted(types))
        for field in fields[name.split("<")[0]]
        for fact in (f"OFFSET(S{i}, {field})", f"sizeof(S{i}::{field})")
    ]
    prints = "".join(f'printf("%zu ", {fact});\n' for fact in facts)
    folders = [
        f"-I{ROOT / f}" for f in ("cuda_src", "cpu_src", "cpu_src/kernels", "pytensor_ops/_native")
    ]
    source = f"#include <cstdio>\n{start}int main() {{ {prints} }}"
    cxx(
        *folders,
        "-DOFFSET=__builtin_offsetof",
        "-o",
        tmp_path / "host",
        "-xc++",
        "-",
        source=source,
    )
    values = subprocess.check_output([tmp_path / "host"], text=True).split()
    claims = "".join(f"static_assert({f} == {v});\n" for f, v in zip(facts, values, strict=True))
    offset = "#define OFFSET(S, field) __INTADDR__(&((S*)0)->field)\n"
    source = f"{offset}{start}{claims}__global__ void k() {{}}"
    assert (
        len(facts) > 500 and _nvrtc.compile_kernel(source, headers, "k", _kernels.options(80)).image
    )
