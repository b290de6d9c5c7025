"""Convolution by cuDNN's legacy calls, in deterministic algorithms."""

import ctypes
import weakref
from ctypes import POINTER, byref, c_double, c_float, c_int, c_size_t, c_void_p
from math import prod
from typing import Any, NamedTuple

import numpy as np

from pytensor_ops.cuda import _device
from pytensor_ops.cuda._arrays import DeviceArray
from pytensor_ops.cuda._generated import Shape
from pytensor_ops.cuda._libraries import Library, LibraryError

# More would rather be left to the network.
_MOST_WORKSPACE = 1 << 30


class Performance(ctypes.Structure):
    """cudnnConvolutionFwdAlgoPerf_t, and its twins for the gradients."""

    _fields_ = (
        ("algo", c_int),
        ("status", c_int),
        ("time", c_float),
        ("memory", c_size_t),
        ("determinism", c_int),
        ("mathType", c_int),
        ("reserved", c_int * 3),
    )


class Direction(NamedTuple):
    name: str
    # Two operands and the result, each the input x, the filters w or the output y.
    arrays: str
    prefix: str
    # Deterministic algorithms. The first sum plain products.
    plain: dict[str, int]
    transforms: dict[str, int]


FORWARD = Direction(
    "Forward",
    "xwy",
    "CUDNN_CONVOLUTION_FWD_ALGO_",
    {"IMPLICIT_GEMM": 0, "IMPLICIT_PRECOMP_GEMM": 1, "GEMM": 2},
    {"FFT": 4, "FFT_TILING": 5, "WINOGRAD": 6, "WINOGRAD_NONFUSED": 7},
)
DATA = Direction(
    "BackwardData",
    "wyx",
    "CUDNN_CONVOLUTION_BWD_DATA_ALGO_",
    {"1": 1},
    {"FFT": 2, "FFT_TILING": 3, "WINOGRAD": 4, "WINOGRAD_NONFUSED": 5},
)
FILTER = Direction(
    "BackwardFilter",
    "xyw",
    "CUDNN_CONVOLUTION_BWD_FILTER_ALGO_",
    {"1": 1},
    {"FFT": 2, "WINOGRAD_NONFUSED": 5, "FFT_TILING": 6},
)

_P, _Ints = c_void_p, POINTER(c_int)
# Each returns a status. tests/cuda/test_declarations.py checks them against cudnn.h.
PARAMETERS: dict[str, list[Any]] = {
    "cudnnCreate": [POINTER(_P)],
    "cudnnSetStream": [_P, _P],
    "cudnnSetTensorNdDescriptor": [_P, c_int, c_int, _Ints, _Ints],
    "cudnnSetFilterNdDescriptor": [_P, c_int, c_int, c_int, _Ints],
    "cudnnSetConvolutionNdDescriptor": [_P, c_int, _Ints, _Ints, _Ints, c_int, c_int],
    "cudnnSetConvolutionGroupCount": [_P, c_int],
    "cudnnSetConvolutionMathType": [_P, c_int],
    "cudnnGetConvolutionNdForwardOutputDim": [_P, _P, _P, c_int, _Ints],
}
CONSTANTS = {
    "CUDNN_CONVOLUTION": 0,
    "CUDNN_CROSS_CORRELATION": 1,
    "CUDNN_DATA_DOUBLE": 1,
    "CUDNN_DATA_FLOAT": 0,
    "CUDNN_DEFAULT_MATH": 0,
    "CUDNN_DETERMINISTIC": 1,
    "CUDNN_FMA_MATH": 3,
    "CUDNN_TENSOR_NCHW": 0,
    "CUDNN_TENSOR_NHWC": 1,
    "CUDNN_TENSOR_OP_MATH": 1,
}
for _kind in ("Tensor", "Filter", "Convolution"):
    PARAMETERS[f"cudnnCreate{_kind}Descriptor"] = [POINTER(_P)]
    PARAMETERS[f"cudnnDestroy{_kind}Descriptor"] = [_P]
for _way in (FORWARD, DATA, FILTER):
    _query = f"cudnnGetConvolution{_way.name}"
    PARAMETERS[f"{_query}Algorithm_v7"] = [*[_P] * 5, c_int, _Ints, POINTER(Performance)]
    PARAMETERS[f"{_query}WorkspaceSize"] = [*[_P] * 5, c_int, POINTER(c_size_t)]
    PARAMETERS[f"cudnnConvolution{_way.name}"] = [*[_P] * 7, c_int, _P, c_size_t, *[_P] * 3]
    CONSTANTS |= {_way.prefix + n: v for n, v in (_way.plain | _way.transforms).items()}


LIBRARY = Library("cuDNN", PARAMETERS, create="cudnnCreate", set_stream="cudnnSetStream")


class Problem(NamedTuple):
    """Shapes have their channels on axis 1 and 2 or 3 spatial axes, whatever the layout."""

    dtype: np.dtype
    x: Shape
    w: Shape
    y: Shape
    padding: Shape
    stride: Shape
    dilation: Shape
    groups: int
    flip: bool
    channels_last: bool  # Then the filters are (out, *kernel, in) in memory.
    may_transform: bool
    tf32: bool = False


def _ints(values: Any) -> Any:
    if max(values) >= 2**31:
        raise LibraryError("a size needs more than 32 bits")
    return (c_int * len(values))(*values)


class Descriptors:
    """Making these needs no GPU."""

    def __init__(self, problem: Problem) -> None:
        p, self.problem = problem, problem
        _ints([prod(shape) for shape in (p.x, p.w, p.y)])
        real = CONSTANTS["CUDNN_DATA_FLOAT" if p.dtype.itemsize == 4 else "CUDNN_DATA_DOUBLE"]
        self.x, self.y = self._create("Tensor"), self._create("Tensor")
        self.w, self.convolution = self._create("Filter"), self._create("Convolution")
        rank = len(p.x)
        order = [0, *range(2, rank), 1] if p.channels_last else list(range(rank))
        for tensor, shape in [(self.x, p.x), (self.y, p.y)]:
            strides = [prod(shape[e] for e in order[order.index(d) + 1 :]) for d in range(rank)]
            sizes = _ints(shape), _ints(strides)
            LIBRARY.call("cudnnSetTensorNdDescriptor", tensor, real, rank, *sizes)
        layout = CONSTANTS["CUDNN_TENSOR_NHWC" if p.channels_last else "CUDNN_TENSOR_NCHW"]
        LIBRARY.call("cudnnSetFilterNdDescriptor", self.w, real, layout, rank, _ints(p.w))
        mode = CONSTANTS["CUDNN_CONVOLUTION" if p.flip else "CUDNN_CROSS_CORRELATION"]
        window = map(_ints, (p.padding, p.stride, p.dilation))
        LIBRARY.call(
            "cudnnSetConvolutionNdDescriptor", self.convolution, rank - 2, *window, mode, real
        )
        LIBRARY.call("cudnnSetConvolutionGroupCount", self.convolution, p.groups)
        self.use_math(CONSTANTS["CUDNN_DEFAULT_MATH"])
        theirs = (c_int * rank)()
        described = self.convolution, self.x, self.w
        LIBRARY.call("cudnnGetConvolutionNdForwardOutputDim", *described, rank, theirs)
        if tuple(theirs) != p.y:
            raise LibraryError("the padding is not symmetric")

    def use_math(self, kind: int) -> None:
        """Every kind but FMA allows TF32, so without that permission this always sets FMA."""
        kind = kind if self.problem.tf32 else CONSTANTS["CUDNN_FMA_MATH"]
        LIBRARY.call("cudnnSetConvolutionMathType", self.convolution, kind)

    def _create(self, kind: str) -> c_void_p:
        descriptor = c_void_p()
        LIBRARY.call(f"cudnnCreate{kind}Descriptor", byref(descriptor))
        destroy = getattr(LIBRARY.load(), f"cudnnDestroy{kind}Descriptor")
        weakref.finalize(self, destroy, descriptor).atexit = False
        return descriptor


class Plan:
    """The first algorithm in the order of cuDNN's heuristics that keeps our promises."""

    def __init__(self, problem: Problem, direction: Direction) -> None:
        self._descriptors = own = Descriptors(problem)
        self._function = f"cudnnConvolution{direction.name}"
        first, second, result = self._arrays = [getattr(own, name) for name in direction.arrays]
        allowed = direction.plain | (direction.transforms if problem.may_transform else {})
        if set(problem.w[2:]) != {3}:  # Its tiles for 5x5 filters are too large for our bound.
            allowed.pop("WINOGRAD_NONFUSED", None)
        described = LIBRARY.handle(), first, second, own.convolution, result
        query, count, offers = f"cudnnGetConvolution{direction.name}", c_int(), (Performance * 32)()
        LIBRARY.call(f"{query}Algorithm_v7", *described, len(offers), byref(count), offers)
        kinds = ["FMA", "DEFAULT", "TENSOR_OP"] if problem.tf32 else ["FMA", "DEFAULT"]
        for offer in offers[: count.value]:
            if (
                offer.status
                or offer.algo not in allowed.values()
                or offer.determinism != CONSTANTS["CUDNN_DETERMINISTIC"]
                or offer.mathType not in [CONSTANTS[f"CUDNN_{kind}_MATH"] for kind in kinds]
            ):
                continue
            own.use_math(offer.mathType)
            size, measure = c_size_t(), getattr(LIBRARY.load(), f"{query}WorkspaceSize")
            if not measure(*described, offer.algo, size) and size.value <= _MOST_WORKSPACE:
                self.algorithm, self._workspace = offer.algo, size.value
                break
        else:
            raise LibraryError("it offers no deterministic algorithm that suits")
        real = c_float if problem.dtype.itemsize == 4 else c_double
        self._one, self._zero = byref(real(1)), byref(real(0))

    def __call__(self, a: DeviceArray, b: DeviceArray, result: DeviceArray) -> None:
        """Of the direction's three arrays, which are dense."""
        workspace = _device.current().block(self._workspace) if self._workspace else None
        first, second, third = self._arrays
        with LIBRARY.queueing() as handle:
            LIBRARY.call(
                self._function,
                *(handle, self._one, first, a.pointer, second, b.pointer),
                *(self._descriptors.convolution, self.algorithm, workspace and workspace.pointer),
                *(self._workspace, self._zero, third, result.pointer),
            )
