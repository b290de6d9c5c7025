"""Matrix products by cuBLAS."""

from ctypes import POINTER, c_double, c_float, c_int, c_int64, c_longlong, c_void_p
from typing import Any

from pytensor_ops.cuda._arrays import DeviceArray
from pytensor_ops.cuda._libraries import Library
from pytensor_ops.program._arrays import copy

_BY_SIZE: dict[int, tuple[str, Any]] = {4: ("S", c_float), 8: ("D", c_double)}
# Each returns a status. tests/cuda/test_declarations.py checks them against cublas_api.h.
PARAMETERS: dict[str, list[Any]] = {
    "cublasCreate_v2": [POINTER(c_void_p)],
    "cublasSetMathMode": [c_void_p, c_int],
    "cublasSetStream_v2": [c_void_p, c_void_p],
}
for _letter, _real in _BY_SIZE.values():
    _head, _matrix = [c_void_p, c_int, c_int, *[c_int64] * 3, POINTER(_real)], [c_void_p, c_int64]
    PARAMETERS[f"cublas{_letter}gemm_v2_64"] = [*_head, *_matrix * 2, POINTER(_real), *_matrix]
    _matrix = [*_matrix, c_longlong]
    _batched = [*_head, *_matrix * 2, POINTER(_real), *_matrix, c_int64]
    PARAMETERS[f"cublas{_letter}gemmStridedBatched_64"] = _batched
CONSTANTS = {
    "CUBLAS_OP_N": 0,
    "CUBLAS_OP_T": 1,
    "CUBLAS_DEFAULT_MATH": 0,
    "CUBLAS_TF32_TENSOR_OP_MATH": 3,
}
LIBRARY = Library("cuBLAS", PARAMETERS, create="cublasCreate_v2", set_stream="cublasSetStream_v2")


def _operand(x: DeviceArray) -> tuple[DeviceArray, int, list[int]]:
    """x or a copy, its cublasOperation_t, and its address, leading dimension and batch stride."""
    (batches, rows, columns), (apart, down, right) = x.shape, x.strides
    item = x.dtype.itemsize
    for name, lines, length, between, along in [
        ("CUBLAS_OP_N", rows, columns, down, right),
        ("CUBLAS_OP_T", columns, rows, right, down),
    ]:
        leading = between // item if lines > 1 else length
        if (along == item or length == 1) and leading >= length and (apart >= 0 or batches == 1):
            return x, CONSTANTS[name], [x.pointer, leading, apart // item]
    return _operand(copy(x))


def multiply(a: DeviceArray, b: DeviceArray, result: DeviceArray, tf32: bool = False) -> None:
    """Of two batches of matrices, none empty. Columns come first there, so this asks for b'a'."""
    (batches, rows, depth), columns = a.shape, b.shape[2]
    (a, turn_a, of_a), (b, turn_b, of_b) = _operand(a), _operand(b)
    letter, real = _BY_SIZE[a.dtype.itemsize]
    # With a beta of 0, the result's old values are not read.
    tail = real(0), result.pointer, columns
    math = CONSTANTS["CUBLAS_TF32_TENSOR_OP_MATH" if tf32 else "CUBLAS_DEFAULT_MATH"]
    with LIBRARY.queueing() as handle:
        LIBRARY.call("cublasSetMathMode", handle, math)
        head = handle, turn_b, turn_a, columns, rows, depth, real(1)
        if batches == 1:
            LIBRARY.call(f"cublas{letter}gemm_v2_64", *head, *of_b[:2], *of_a[:2], *tail)
        else:
            function = f"cublas{letter}gemmStridedBatched_64"
            LIBRARY.call(function, *head, *of_b, *of_a, *tail, rows * columns, batches)
