"""Writes the C++ around a user's body, for each device.

The body becomes the method of a struct Problem, whose members are the operands, sizes and props.
"""

import json
import math
from collections.abc import Mapping
from functools import lru_cache
from hashlib import sha256
from typing import Any, NamedTuple

from pytensor_ops._native.library import included_files
from pytensor_ops.ops._user.origins import Texts
from pytensor_ops.ops._user.signature import C_TYPES, LONGEST_NAME, Operand, Signature

LANGUAGE, CHECKED = "common_src/ops/user/language.h", "common_src/ops/user/checked.h"
CUDA_HEADERS = "cuda_src/device/common.cuh", LANGUAGE
CUDA_KERNEL = "po_user::kernel"

# One thread takes each core problem in turn.
_GENERATED_KERNEL = """
__global__ void kernel(const __grid_constant__ Operands all) {
  const int64_t worker = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  po::cuda::for_each_index(all.problems(), [&](int64_t i) { all.problem(i, worker).po_solve(); });
}
"""
_OPERANDS = """
using po::cuda::dynamic_shared;
struct Operands {
  int64_t problems() const { return po_all.count; }
  Problem problem(int64_t i, int64_t worker) const { return {{po_all, i}, worker, po_all.failure}; }
  Problem operator[](int64_t i) const { return problem(i, i); }
  void refuse(const char* text) const { po_user::refuse(po_all.failure, text); }
  po::user::Problems po_all;
};
"""
# A launch passes one Operands, whatever the user has written.
_KERNEL_CHECK = """
#line 1 "generated"
static_assert(po::cuda::kSame<decltype(&kernel), void (*)(Operands)>,
              "cuda_kernel must define __global__ void kernel(Operands all)");
"""
_SOLVE = """
extern "C" __attribute__((visibility("default")))
void po_solve(const po::user::Problems* all, long begin, long end, long worker,
              po::user::Failure* failure) {{
  for (long i = begin; i < end && !failure->status; ++i) {{
    const Problem problem({{*all, i}}, worker, failure);
    {solve}
  }}
}}
"""
_CATCHING = """
    try {
      problem.po_solve();
    } catch (const OutOfRange& error) {
      error.report(failure, po_describe);
    }
"""


class Recipe(NamedTuple):
    """All that the compiled code depends on."""

    signature: Signature
    header: str
    body: str
    cuda_kernel: str
    props: tuple[str, ...]  # As declarations of C++.
    dtype: str
    checked: bool


def _literal(value: Any) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        return "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"
    return f"T({value!r})" if isinstance(value, float) else json.dumps(value)


def _c_type(values: tuple[Any, ...]) -> str | None:
    kinds = set(map(type, values))
    if kinds in ({bool}, {int}):
        return "bool" if kinds == {bool} else "int64_t"
    return "T" if kinds and kinds <= {int, float} else None


def declarations(props: Mapping[str, Any]) -> tuple[str, ...]:
    """Of the props that a body can read: numbers, and tuples of them."""
    lines = []
    for name, value in props.items():
        values = value if isinstance(value, tuple) else (value,)
        if (kind := _c_type(values)) is None:
            continue
        text = ", ".join(_literal(float(v) if kind == "T" else v) for v in values)
        if isinstance(value, tuple):
            lines.append(f"const {kind} {name}[{len(values)}] = {{{text}}};")
        else:  # An integer is a constant, so that it can be the size of a local array.
            qualifier = "const" if kind == "T" else "static constexpr"
            lines.append(f"{qualifier} {kind} {name} = {text};")
    return tuple(lines)


def _users(part: str, text: str) -> str:
    return f'\n#line 1 "{part}"\n{text}\n'


def _problem(recipe: Recipe) -> str:
    signature = recipe.signature
    members = [f"const int64_t {name};" for name in signature.free]
    values = [f"{name}(po_at.problems.sizes[{i}])" for i, name in enumerate(signature.free)]
    for k, array in enumerate(signature.arrays):
        element = C_TYPES[array.dtype] if array.dtype else "T"
        element = f"const {element}" if array in signature.inputs else element
        data = f"of_scratch({k}, po_worker)" if array in signature.scratch else f"of_operand({k})"
        shape = ", ".join(f"po_at.problems.sizes[{signature.size_number(a)}]" for a in array.axes)
        members.append(f"const {_array_type(array, element, recipe.checked)} {array.name};")
        name = f', "{array.name}"' if recipe.checked else ""
        values.append(f"{array.name}{{({element}*)po_at.{data}, {{{shape}}}{name}}}")
    return f"""namespace po_user {{
using T = {"float" if recipe.dtype == "float32" else "double"};
{_users("header", recipe.header)}
#line 1 "generated"
struct Problem {{
  {" ".join([*members, *recipe.props])}
  po::user::Failure* const po_failure;
  Problem(const Place& po_at, int64_t po_worker, po::user::Failure* po_failure)
      : {", ".join(values)}, po_failure(po_failure) {{}}
  void po_solve() const {{{_users("body", recipe.body)}}}
#line 1 "generated"
}};
"""


def _array_type(array: Operand, element: str, checked: bool) -> str:
    if checked:
        return f"CheckedArray<{', '.join([element, *['Index'] * len(array.axes)])}>"
    return f"Array<{element}, {len(array.axes)}>"


def _describing(texts: Texts) -> str:
    """A function from a line of the user's text to where that is and what it says."""
    lines = ["const char* po_describe(const char* part, int line) {"]
    for part in ("header", "body"):
        for line in range(1, texts.parts[part].count("\n") + 2):
            text = f"{texts.place(part, line)}: {texts.line(part, line)}"
            lines.append(f'if (!strcmp(part, "{part}") && line == {line})')
            lines.append(f"  return {json.dumps(text, ensure_ascii=False)};")
    return "\n".join([*lines, 'return "?"; }'])


def for_cpu(recipe: Recipe, texts: Texts) -> str:
    if not recipe.checked:
        entry = _SOLVE.format(solve="problem.po_solve();")
        return f'#include "{LANGUAGE}"\n{_problem(recipe)}{entry}}}\n'
    outputs, scratch = recipe.signature.outputs, recipe.signature.scratch
    before = [f"problem.{array.name}.mark_unwritten();" for array in outputs + scratch]
    after = [f"problem.{array.name}.require_written(failure);" for array in outputs]
    entry = _SOLVE.format(solve=" ".join([*before, _CATCHING, *after]))
    return f'#include "{CHECKED}"\n{_problem(recipe)}{_describing(texts)}{entry}}}\n'


def for_gpu(recipe: Recipe) -> str:
    includes = "".join(f'#include "{header}"\n' for header in CUDA_HEADERS)
    kernel = _users("cuda_kernel", recipe.cuda_kernel) if recipe.cuda_kernel else _GENERATED_KERNEL
    problem = _problem(recipe._replace(checked=False))
    return f"{includes}{problem}{_OPERANDS}{kernel}{_KERNEL_CHECK}}}\n"


@lru_cache(1024)
def key_of(recipe: Recipe) -> str:
    """Names the code in this process, and in the caches of Numba and the C linker."""
    return sha256(repr(recipe).encode()).hexdigest()[:LONGEST_NAME]


def with_headers(source: str) -> str:
    """All the text that the CPU's compiler will read from us, for a cache's key."""
    return source + repr(included_files(CHECKED))
