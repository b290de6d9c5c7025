"""The structs of abi.h, and calls through ctypes."""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pytensor_ops._native.library import core
from pytensor_ops._native.options import RECORD_BYTES

# By po_status.
ERRORS: dict[int, type[BaseException]] = {
    1: ValueError,
    2: TypeError,
    3: MemoryError,
    4: RuntimeError,
    5: KeyboardInterrupt,
    6: IndexError,
}

StaticShape = tuple[int | None, ...]


class CallSpec(NamedTuple):
    """The part of a po_call that is the same at every call of a node."""

    operation: str
    function: str
    options: bytes  # From `options.pack`.
    device: str  # "cpu" or "cuda", as in the names of abi.h.
    # (output, input) pairs. The output takes that input's memory if it is dense and writable.
    overwrites: tuple[tuple[int, int], ...] = ()

    @property
    def n_options(self) -> int:
        return len(self.options) // RECORD_BYTES


class Operand(NamedTuple):
    """What is known about an input."""

    dtype: str
    shape: StaticShape
    values: np.ndarray | None


class Result(NamedTuple):
    """What is known about an output before its shape."""

    dtype: str
    ndim: int


_Sizes = ctypes.POINTER(ctypes.c_int64)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("dtype", ctypes.c_int64),
        ("ndim", ctypes.c_int64),
        ("shape", _Sizes),
        ("strides", _Sizes),
    )


class _Call(ctypes.Structure):
    _fields_ = (
        ("operation", ctypes.c_char_p),
        ("function", ctypes.c_char_p),
        ("options", ctypes.c_char_p),
        ("n_options", ctypes.c_int64),
        ("n_inputs", ctypes.c_int64),
        ("n_outputs", ctypes.c_int64),
        ("inputs", ctypes.POINTER(_Tensor)),
        ("outputs", ctypes.POINTER(_Tensor)),
    )


class CurrentDevice(ctypes.Structure):
    """A po_device."""

    _fields_ = (
        ("index", ctypes.c_int64),
        ("multiprocessors", ctypes.c_int64),
        ("stream", ctypes.c_void_p),
    )


def dtype_code(dtype: Any) -> int:
    dtype = np.dtype(dtype)
    return 256 * ord(dtype.kind) + int(dtype.itemsize)


def last_error(status: int) -> BaseException:
    return ERRORS[status](core.po_error_message().decode())


def _array(item_type: Any, values: Sequence[Any]) -> Any:
    return (item_type * len(values))(*values)


def _describe(operand: Operand) -> _Tensor:
    sizes = _array(ctypes.c_int64, [-1 if size is None else size for size in operand.shape])
    tensor = _Tensor(None, dtype_code(operand.dtype), len(sizes), sizes)
    if operand.values is not None:
        tensor.data = operand.values.ctypes.data
        tensor.strides = _array(ctypes.c_int64, operand.values.strides)
    return tensor


def validated(spec: CallSpec, operands: Sequence[Operand], results: Sequence[Result]) -> _Call:
    """A po_call with the outputs' shapes filled in, and no memory for them yet."""
    outputs = [_describe(Operand(dtype, (None,) * ndim, None)) for dtype, ndim in results]
    call = _Call(
        spec.operation.encode(),
        spec.function.encode(),
        spec.options,
        spec.n_options,
        len(operands),
        len(results),
        _array(_Tensor, [_describe(operand) for operand in operands]),
        _array(_Tensor, outputs),
    )
    if status := core.po_infer(ctypes.byref(call)):
        raise last_error(status)
    return call


def infer(
    spec: CallSpec, operands: Sequence[Operand], results: Sequence[Result]
) -> list[StaticShape]:
    """Validate what is known of the inputs, and give what follows about the outputs."""
    call = validated(spec, operands, results)
    return [
        tuple(None if size < 0 else size for size in call.outputs[i].shape[:ndim])
        for i, (_, ndim) in enumerate(results)
    ]


def run(spec: CallSpec, inputs: Sequence[Any], results: Sequence[Result]) -> list[np.ndarray]:
    """Validate, allocate and compute."""
    arrays = [np.asarray(value) for value in inputs]
    arrays = [np.require(array, array.dtype.newbyteorder("="), "A") for array in arrays]
    call = validated(spec, [Operand(a.dtype.str, a.shape, a) for a in arrays], results)
    offered = {i: arrays[j] for i, j in spec.overwrites if arrays[j].flags.carray}
    outputs = []
    for i, (dtype, ndim) in enumerate(results):
        shape = tuple(call.outputs[i].shape[:ndim])
        fits = i in offered and (offered[i].shape, offered[i].dtype) == (shape, dtype)
        try:
            outputs.append(offered[i] if fits else np.empty(shape, dtype))
        except MemoryError:
            size = int(np.prod(shape)) * np.dtype(dtype).itemsize
            raise MemoryError(f"{spec.function}: cannot allocate {size} bytes") from None
        call.outputs[i].data = outputs[i].ctypes.data
    if status := getattr(core, f"po_run_{spec.device}")(ctypes.byref(call)):
        raise last_error(status)
    return outputs
