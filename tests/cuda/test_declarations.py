"""Our own declarations against NVIDIA's, so that the simulator cannot share a mistake with them."""

import ctypes
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from pytensor_ops._native.library import INCLUDE, included_files
from pytensor_ops.cuda import _cublas, _cudnn, _driver, _kernels, _nvrtc
from tests.cuda_sim.build import cxx, nvidia_headers
from tests.support.processes import ROOT, python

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
#define EXPANDED(name) TEXT(name)
"""


def check(package, source):
    folders = [*map(nvidia_headers, (package, "nvidia-cuda-runtime")), ROOT]
    cxx(
        "-fsyntax-only", *(f"-I{folder}" for folder in folders), "-xc++", "-", source=PLAIN + source
    )


def check_driver(calls):
    check(
        "nvidia-cuda-runtime",
        f"""
        #include "cuda_src/host/driver.h"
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
        static_assert(po::cuda::kMostDynamicSharedBytes ==
                      CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
        static_assert(po::cuda::kFirstFault == CUDA_ERROR_ILLEGAL_ADDRESS);
        static_assert(po::cuda::kLastFault == CUDA_ERROR_LAUNCH_FAILED);
    """)


@pytest.mark.parametrize("wrong", ["cuMemFree, unsigned long long", "cuMemFree_v2, unsigned"])
def test_a_wrong_symbol_or_type_would_be_noticed(wrong):
    with pytest.raises(RuntimeError, match=r"static.assert"):
        check_driver(f"CHECK(cuMemFree, {wrong})")


# The same again with every pointer as void*, for the libraries whose handles we do not name.
OPAQUE = """
template <class T> struct Opaque { using Type = plain<T>; };
template <class T> struct Opaque<T*> {
  static constexpr bool kKept = std::is_same_v<plain<T>, int> || std::is_same_v<plain<T>, size_t>;
  using Type = std::conditional_t<kKept, plain<T>*, void*>;
};
template <class R, class... P> struct Opaque<R(P...)> {
  using Type = plain<R>(typename Opaque<P>::Type...);
};
"""
NAMES = {ctypes.c_int: "int", ctypes.c_uint: "unsigned", ctypes.c_size_t: "size_t"}


def c_type(kind):
    names = NAMES | {ctypes.c_char_p: "char*", ctypes.c_void_p: "nvrtcProgram"}
    return names.get(kind) or f"{c_type(kind._type_)}*"


def test_nvrtc_calls():
    lines = [
        f"SAME(plain<decltype({name})>, int({', '.join(map(c_type, parameters))}))"
        for name, parameters in _nvrtc.PARAMETERS.items()
    ]
    check("nvidia-cuda-nvrtc", "\n".join(["#include <nvrtc.h>", *lines]))


def check_module(module, header, package, more=()):
    """A module's PARAMETERS and CONSTANTS. ctypes cannot tell `long` from `long long`."""

    def opaque(kind):
        if kind in (ctypes.POINTER(ctypes.c_int), ctypes.POINTER(ctypes.c_size_t)):
            return c_type(kind)
        return (NAMES | {ctypes.c_long: "long"}).get(kind, "void*")

    lines = [
        "template <> struct Plain<long long> { using Type = long; };",
        "template <> struct Plain<unsigned long long> { using Type = size_t; };",
        OPAQUE,
        f"#include <{header}>",
        *(f"static_assert({name} == {value});" for name, value in module.CONSTANTS.items()),
        *more,
    ]
    for name, parameters in module.PARAMETERS.items():
        lines += [
            f"SAME(Opaque<decltype({name})>::Type, int({', '.join(map(opaque, parameters))}))",
            f'static_assert(std::string_view(EXPANDED({name})) == "{name}");',
        ]
    check(package, "\n".join(lines))


def test_the_driver_calls_made_from_python():
    check_module(_driver, "cuda.h", "nvidia-cuda-runtime")
    wrong = SimpleNamespace(CONSTANTS={}, PARAMETERS={"cuMemFree": [ctypes.c_ulonglong]})
    with pytest.raises(RuntimeError, match=r"static.assert"):
        check_module(wrong, "cuda.h", "nvidia-cuda-runtime")


if sys.version_info >= (3, 12):  # The libraries are installed for one Python only.

    def test_cublas_calls():
        check_module(_cublas, "cublas_v2.h", "nvidia-cublas")

    def test_cudnn_calls():
        own, facts = _cudnn.Performance, []
        for way in ("Fwd", "BwdData", "BwdFilter"):
            struct = f"cudnnConvolution{way}AlgoPerf_t"
            facts.append(f"static_assert(sizeof({struct}) == {ctypes.sizeof(own)});")
            for name, _ in own._fields_:
                offset = getattr(own, name).offset
                facts.append(f"static_assert(offsetof({struct}, {name}) == {offset});")
        check_module(_cudnn, "cudnn.h", "nvidia-cudnn-cu13", facts)

    def test_the_real_cudnn_takes_our_descriptors():
        counts = python("-m", "tests.cuda.real_descriptors", PYTENSOR_OPS_CUDNN="").split()
        accepted, asymmetric = map(int, counts)
        assert accepted > 200 and asymmetric > 20


def declarations():
    """The text that both compilers read, by file: the headers, and the top of each .cu file."""
    files = {
        str(path.relative_to(INCLUDE)): path.read_text()
        for path in (INCLUDE / "cuda_src").rglob("*.*")
        if path.parent.name != "graph"  # Python packs graph's structs.
    }
    for name in list(files):
        files |= included_files(name)
    del files["cuda_src/ops/conv/layer.h"]  # It is only for launchers.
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
                    re.sub(r"\[[\w:]+\]", "[0]", field.lstrip("*")),
                )
                for kind, names in lines
                for field in re.findall(r"([*\w:\[\]]+)(?:,|$)", names)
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
    # cuda_src comes last, so that its structs win over those of the same name in common_src.
    fields = struct_fields(headers[name] for name in sorted(headers))
    types = sorted({k.argument.replace("po::cuda::", "") for k in _kernels.all_kernels()})
    start = "".join(
        text if name.endswith(".cu") else f'#include "{name}"\n'
        for name, text in headers.items()
        if name.startswith("cuda_src") and not name.endswith(".cuh")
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
    source = f"#include <cstdio>\n{start}int main() {{ {prints} }}"
    cxx(
        f"-I{ROOT}",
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
