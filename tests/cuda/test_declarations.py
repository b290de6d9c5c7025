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


def declarations():
    """The text that both compilers read, by file: the headers, and the top of each .cu file."""
    files = {
        str(path.relative_to(_kernels.SOURCES)): path.read_text()
        for path in _kernels.SOURCES.rglob("*.*")
    }
    for name in [name for name in files if name.endswith(".cu")]:
        top, found, _ = files.pop(name).partition("#ifdef __CUDACC_RTC__")
        if found:
            files[name] = top
    return files


def struct_fields(texts):
    """For each struct, its fields' types and names, with `[0]` after an array's."""
    fields = {}
    for text in texts:
        text = re.sub(r"//.*|#ifndef __CUDACC_RTC__[^#]*#endif|PO_KERNEL.*", "", text)
        for name, body in re.findall(r"struct (\w+) \{([^}]*)\};", text):
            lines = re.findall(r"(?:const )?(\S+) ([^;]+);", re.sub(r"<.*>", "", body))
            fields[name] = [
                (
                    None if "*" in kind + field else kind,
                    re.sub(r"\[\w+\]", "[0]", field.lstrip("*")),
                )
                for kind, names in lines
                for field in re.findall(r"([*\w\[\]]+)(?:,|$)", names)
            ]
    return fields


def members(struct, fields):
    for kind, field in fields[struct]:
        yield field
        yield from (
            f"{field}.{inner}" for inner in (members(kind, fields) if kind in fields else [])
        )


def test_each_field_has_the_same_place_for_both_compilers(tmp_path):
    headers = declarations()
    fields = struct_fields(headers.values())
    types = sorted({k.argument.replace("po::cuda::", "") for k in _kernels.all_kernels()})
    start = "".join(
        text if name.endswith(".cu") else f'#include "{name}"\n'
        for name, text in headers.items()
        if not name.endswith(".cuh")
    )
    start += "using namespace po::cuda;\n"
    start += "".join(f"using S{i} = {name};\n" for i, name in enumerate(types))
    facts = [
        fact
        for i, name in enumerate(types)
        for member in members(name.split("<")[0], fields)
        for fact in (f"OFFSET(S{i}, {member})", f"sizeof(((S{i}*)0)->{member})")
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
        len(facts) > 5000
        and _nvrtc.compile_kernel(source, headers, "k", _kernels.options(80)).image
    )
