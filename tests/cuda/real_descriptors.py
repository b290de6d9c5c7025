"""Describes random layers to the real cuDNN, which needs no GPU for that, and reads them back.

A process of its own, since elsewhere the simulator stands in. Prints the counts of layers that
were accepted, and of those refused for their padding.
"""

from ctypes import byref, c_int

import numpy as np

import pytensor_ops as po
from pytensor_ops.cuda import _cudnn
from pytensor_ops.cuda._libraries import LibraryError
from pytensor_ops.cuda._lower.convolution import problem_of


def random_layer(rng):
    rank, groups, last = rng.integers(1, 4), rng.integers(1, 4), bool(rng.integers(2))
    kernel, stride, dilation = (tuple(rng.integers(1, 4, rank)) for _ in range(3))
    dtype = rng.choice(["float32", "float64"])
    x, w = (
        np.ones((2, 2 * groups, *rng.integers(7, 12, rank)), dtype),
        np.ones((3 * groups, 2, *kernel), dtype),
    )
    if last:
        x, w = np.moveaxis(x, 1, -1).copy(), np.moveaxis(w, (0, 1), (-1, -2)).copy()
    padding = ["same", "full", 0, 2][rng.integers(4)]
    options = dict(stride=stride, dilation=dilation, padding=padding, groups=groups)
    y = getattr(po, f"conv{rank}d")(x, w, channels_last=last, flip=bool(rng.integers(2)), **options)
    return problem_of(
        y.owner.op.as_convolution(y.owner), x.dtype, [x.shape, w.shape, y.type.shape]
    ), x


def check_read_back(problem, described, x):
    library, rank = _cudnn.LIBRARY.load(), len(problem.x)
    number, sizes, strides = c_int(), (c_int * rank)(), (c_int * rank)()
    outputs = byref(c_int()), byref(number), sizes, strides
    assert library.cudnnGetTensorNdDescriptor(described.x, rank, *outputs) == 0
    x = np.moveaxis(x, -1, 1) if problem.channels_last else x
    kept = [d for d in range(rank) if sizes[d] > 1]
    assert [(sizes[d], strides[d] * x.itemsize) for d in kept] == [
        *zip(x.shape, x.strides, strict=True)
    ]
    assert library.cudnnGetConvolutionMathType(described.convolution, byref(number)) == 0
    assert number.value == _cudnn.CONSTANTS["CUDNN_FMA_MATH"]
    assert library.cudnnGetConvolutionGroupCount(described.convolution, byref(number)) == 0
    assert number.value == problem.groups


def main():
    assert _cudnn.LIBRARY.load().cudnnGetVersion() >= 90000
    rng, accepted, asymmetric = np.random.default_rng(0), 0, 0
    for _ in range(400):
        problem, x = random_layer(rng)
        try:
            check_read_back(problem, _cudnn.Descriptors(problem), x)
            accepted += 1
        except LibraryError as error:
            assert "not symmetric" in str(error), error
            asymmetric += 1
    print(accepted, asymmetric)


if __name__ == "__main__":
    main()
