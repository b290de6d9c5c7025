"""Calls the native library from nopython code.

An intrinsic builds the po_call on the stack and calls the library by symbol name, so the compiled
code holds no address and Numba can cache it. The library allocates the outputs, from memory that
it keeps warm, and Numba frees them through po_free.
"""

from collections.abc import Callable, Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any

import llvmlite.binding
import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array
from numba.np.numpy_support import as_dtype
from pytensor.graph.basic import Apply
from pytensor.link.numba.cache import compile_numba_function_src
from pytensor.link.numba.dispatch.basic import (
    numba_funcify_and_cache_key,
    numba_njit,
    register_funcify_and_cache_key,
)

from pytensor_ops import _compat
from pytensor_ops._native import library
from pytensor_ops._native.call import ERRORS, CallSpec, Result, dtype_code, last_error
from pytensor_ops.backends import _numba_failures, _numba_linker
from pytensor_ops.ops._base import NativeOp
from pytensor_ops.ops._declarations import Shortcut

llvmlite.binding.load_library_permanently(str(library.find("core")))

_SOURCES = Path(__file__), Path(_numba_failures.__file__), library.INCLUDE / "common_src/abi.h"
_SOURCE_HASH = sha256(b"".join(path.read_bytes() for path in _SOURCES))

_INT = ir.IntType(64)
_POINTER = cgutils.voidptr_t
_TENSOR = ir.LiteralStructType([_POINTER, _INT, _INT, _POINTER, _POINTER])
_CALL = ir.LiteralStructType([_POINTER] * 3 + [_INT] * 3 + [_POINTER] * 2)
_RUN = ir.FunctionType(ir.IntType(32), [_POINTER])
_ALLOCATE_AND_RUN = ir.FunctionType(ir.IntType(32), [_POINTER, _RUN.as_pointer()])
_FREE = ir.FunctionType(ir.VoidType(), [_POINTER])
# NRT_api_functions.manage_memory, in Numba's nrt_external.h.
_MANAGE_MEMORY, _MANAGE_MEMORY_SLOT = ir.FunctionType(_POINTER, [_POINTER, _POINTER]), 2


class _NativeError(Exception):
    """Numba raises only constants; constructing this one gives the thread's last error."""

    def __new__(cls, status: int) -> Any:
        return last_error(status)


def _on_stack(builder: ir.IRBuilder, item_type: ir.Type, values: Sequence[ir.Value]) -> ir.Value:
    array = cgutils.pack_array(builder, values, item_type)
    return builder.bitcast(cgutils.alloca_once_value(builder, array), _POINTER)


def _constant_words(builder: ir.IRBuilder, data: bytes) -> ir.Value:
    words = memoryview(data).cast("q").tolist()
    constant = ir.Constant(ir.ArrayType(_INT, len(words)), words)
    return builder.bitcast(cgutils.global_constant(builder, "po_options", constant), _POINTER)


def _struct(builder: ir.IRBuilder, struct_type: ir.Type, values: Sequence[ir.Value]) -> ir.Value:
    struct = struct_type(ir.Undefined)
    for index, value in enumerate(values):
        struct = builder.insert_value(struct, value, index)
    return struct


def _describe_input(builder: ir.IRBuilder, array_type: Any, array: Any) -> ir.Value:
    shape, strides = (
        _on_stack(builder, _INT, cgutils.unpack_tuple(builder, sizes, array_type.ndim))
        for sizes in (array.shape, array.strides)
    )
    dtype = _INT(dtype_code(as_dtype(array_type.dtype)))
    data = builder.bitcast(array.data, _POINTER)
    return _struct(builder, _TENSOR, [data, dtype, _INT(array_type.ndim), shape, strides])


def _describe_output(builder: ir.IRBuilder, result: Result, offered: Any) -> ir.Value:
    shape = _on_stack(builder, _INT, [_INT(0)] * result.ndim)
    data = _POINTER(None) if offered is None else builder.bitcast(offered.data, _POINTER)
    fields = [data, _INT(dtype_code(result.dtype)), _INT(result.ndim), shape]
    return _struct(builder, _TENSOR, [*fields, _POINTER(None)])


def _adopt_output(context: Any, builder: ir.IRBuilder, array_type: Any, tensor: Any) -> ir.Value:
    """A Numba array that owns the data of a po_tensor."""
    data = builder.extract_value(tensor, 0)
    sizes = builder.bitcast(builder.extract_value(tensor, 3), _INT.as_pointer())
    shape = [builder.load(builder.gep(sizes, [_INT(d)])) for d in range(array_type.ndim)]
    itemsize = _INT(as_dtype(array_type.dtype).itemsize)
    strides = [itemsize]
    for size in shape[:0:-1]:
        strides.insert(0, builder.mul(strides[0], size))

    table = context.nrt.get_nrt_api(builder)
    table = builder.bitcast(table, _MANAGE_MEMORY.as_pointer().as_pointer())
    manage = builder.load(builder.gep(table, [_INT(_MANAGE_MEMORY_SLOT)]))
    free = cgutils.get_or_insert_function(builder.module, _FREE, "po_free")
    meminfo = builder.call(manage, [data, builder.bitcast(free, _POINTER)])

    array = context.make_array(array_type)(context, builder)
    data = builder.bitcast(data, array.data.type)
    populate_array(array, data, shape, strides[: len(shape)], itemsize, meminfo)
    return _compat.llvm_value(array)


def _take_output(
    context: Any, builder: ir.IRBuilder, array_type: Any, tensor: Any, offered: Any
) -> ir.Value:
    """The `offered` array if the library wrote to that, else a new one."""
    if offered is None:
        return _adopt_output(context, builder, array_type, tensor)
    result = cgutils.alloca_once(builder, _compat.llvm_value(offered).type)
    data = builder.bitcast(offered.data, _POINTER)
    reused = builder.icmp_unsigned("==", data, builder.extract_value(tensor, 0))
    with builder.if_else(reused) as (then, otherwise):
        with then:
            context.nrt.incref(builder, array_type, _compat.llvm_value(offered))
            builder.store(_compat.llvm_value(offered), result)
        with otherwise:
            builder.store(_adopt_output(context, builder, array_type, tensor), result)
    return builder.load(result)


def _make_intrinsic(spec: CallSpec, results: Sequence[Result]) -> Any:
    output_types = [types.Array(from_dtype(np.dtype(dtype)), ndim, "C") for dtype, ndim in results]

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        input_types, values = signature.args[0], cgutils.unpack_tuple(builder, arguments[0])
        given = [
            context.make_array(array_type)(context, builder, value)
            for array_type, value in zip(input_types, values, strict=True)
        ]
        inputs = [_describe_input(builder, *pair) for pair in zip(input_types, given, strict=True)]
        offered = {
            i: given[j]
            for i, j in spec.overwrites
            if input_types[j].mutable and input_types[j].copy(layout="C") == output_types[i]
        }
        described = [_describe_output(builder, r, offered.get(i)) for i, r in enumerate(results)]
        outputs = _on_stack(builder, _TENSOR, described)
        fields = [
            context.insert_const_string(builder.module, spec.operation),
            context.insert_const_string(builder.module, spec.function),
            _constant_words(builder, spec.options),
            _INT(spec.n_options),
            _INT(len(inputs)),
            _INT(len(results)),
            _on_stack(builder, _TENSOR, inputs),
            outputs,
        ]
        module, pointer = (
            builder.module,
            _on_stack(builder, _CALL, [_struct(builder, _CALL, fields)]),
        )
        run = cgutils.get_or_insert_function(module, _RUN, f"po_run_{spec.device}")
        entry = cgutils.get_or_insert_function(module, _ALLOCATE_AND_RUN, "po_allocate_and_run")
        status = builder.call(entry, [pointer, run])
        for code in ERRORS:
            with cgutils.if_unlikely(builder, builder.icmp_signed("==", status, status.type(code))):
                context.call_conv.return_user_exc(builder, _NativeError, (code,))

        tensors = builder.bitcast(outputs, _TENSOR.as_pointer())
        arrays = []
        for i, output in enumerate(output_types):
            tensor = builder.load(builder.gep(tensors, [_INT(i)]))
            arrays.append(_take_output(context, builder, output, tensor, offered.get(i)))
        if len(arrays) == 1:
            return arrays[0]
        return context.make_tuple(builder, signature.return_type, arrays)

    @intrinsic
    def call_native(typing_context: Any, inputs: Any) -> Any:
        returned = output_types[0] if len(results) == 1 else types.Tuple(output_types)
        return returned(inputs), codegen

    _numba_failures.MAY_FAIL.add(call_native)
    return call_native


def _with_shortcut(native: Any, shortcut: Shortcut, node: Apply, kwargs: Any) -> tuple[Any, str]:
    inline, inline_key = numba_funcify_and_cache_key(shortcut.op, node=node, **kwargs)
    inputs = [f"x{i}" for i in range(len(node.inputs))]
    # PyTensor's loops take a scalar as a number.
    plain = [x if v.ndim else f"{x}.item()" for x, v in zip(inputs, node.inputs, strict=True)]
    source = f"""def inline_or_native({", ".join(inputs)}):
        if is_quicker({shortcut.arguments}):
            return inline({", ".join(plain)})
        return native({", ".join(inputs)})
    """
    rule = shortcut.is_quicker
    names = {"inline": inline, "native": native, "is_quicker": numba_njit(rule, inline="always")}
    function = numba_njit(compile_numba_function_src(source, "inline_or_native", names))
    return function, repr((inline_key, source, rule.__code__.co_code, rule.__code__.co_consts))


@register_funcify_and_cache_key(NativeOp)
def _funcify(op: NativeOp, node: Apply, **kwargs: Any) -> tuple[Callable[..., Any], str]:
    _numba_linker.install()
    spec, results = op.runnable_spec(node.inputs), op.results(node.inputs)
    call_native = _make_intrinsic(spec, results)

    @numba_njit
    def native_op(*inputs: Any) -> Any:
        return call_native(inputs)

    function, shortcut_key = native_op, ""
    if op.device == "cpu" and (shortcut := op.numba_shortcut(node)):
        function, shortcut_key = _with_shortcut(native_op, shortcut, node, kwargs)
    key = _SOURCE_HASH.copy()
    key.update(repr((spec, results, shortcut_key)).encode())
    return function, key.hexdigest()
