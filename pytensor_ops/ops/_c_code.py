"""The C that every Op emits. Nothing else in the package knows about the C linker."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from zlib import crc32

import numpy as np

from pytensor_ops._native.call import CallSpec, Result, dtype_code
from pytensor_ops._native.library import INCLUDE


@cache
def support_code() -> str:
    return (INCLUDE / "common_src/abi.h").read_text() + Path(__file__).with_name(
        "_c_bridge.h"
    ).read_text()


@cache
def version() -> int:
    """Changes whenever the emitted code may."""
    return crc32(support_code().encode() + Path(__file__).read_bytes())


def emit(
    spec: CallSpec,
    results: Sequence[Result],
    inputs: Sequence[str],
    outputs: Sequence[str],
    fail: str,
) -> str:
    """Validation, output allocation and launch, for the named C variables."""
    shapes = ", ".join(f"po_shape{i}[{ndim + 1}]" for i, (_, ndim) in enumerate(results))
    described = ", ".join(
        f"{{NULL, {dtype_code(dtype)}, {ndim}, po_shape{i}, NULL}}"
        for i, (dtype, ndim) in enumerate(results)
    )
    offered = {i: inputs[j] for i, j in spec.overwrites}
    allocation = "\n".join(
        f"if (po_allocate_output(&{name}, {offered.get(i, 'NULL')}, {np.dtype(dtype).num}, "
        f"&po_this_call, {i})) {fail}"
        for i, (name, (dtype, _)) in enumerate(zip(outputs, results, strict=True))
    )
    # The trailing zero keeps the array from being empty.
    options = ", ".join(map(hex, [*memoryview(spec.options).cast("Q"), 0]))
    return f"""{{
    static const uint64_t po_options[] = {{{options}}};
    int64_t {shapes};
    po_tensor po_inputs[] = {{{", ".join(f"po_describe({name})" for name in inputs)}}};
    po_tensor po_outputs[] = {{{described}}};
    const po_call po_this_call = {{"{spec.operation}", "{spec.function}",
                                  (const po_option*)po_options, {spec.n_options},
                                  {len(inputs)}, {len(outputs)}, po_inputs, po_outputs}};

    if (po_raise(po_infer(&po_this_call))) {fail}
    {allocation}
    if (po_raise(po_run_{spec.device}(&po_this_call))) {fail}
    }}"""
