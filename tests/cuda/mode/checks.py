"""Compares the "CUDA" mode with PyTensor's own Ops."""

import numpy as np
import pytensor

import pytensor_ops as po
from tests.support import gpu
from tests.support.backends import QUICK, assert_close, symbols

STRICT = po.cuda.mode(strict=True)


def compiled(inputs, outputs, mode=STRICT, **options):
    return pytensor.function(inputs, outputs, mode=mode, on_unused_input="ignore", **options)


def assert_same(results, expected, tolerance=None):
    for result, value in zip(results, expected, strict=True):
        value = np.asarray(value)
        assert (result.dtype, result.shape) == (value.dtype, value.shape)
        if value.dtype.kind == "f":
            assert_close(result, value, tolerance or 200 * np.finfo(value.dtype).eps)
        else:
            np.testing.assert_array_equal(result, value)


def compare(build, *values, mode=STRICT, reference=QUICK, tolerance=None):
    """`build` gives a list of outputs. They are computed with threads in both orders."""
    outputs = build(*(inputs := symbols(values)))
    with np.errstate(all="ignore"):
        expected = compiled(inputs, outputs, reference)(*values)
    function = compiled(inputs, outputs, mode)
    for reverse in (False, True):
        with gpu.variant(reverse):
            assert_same(function(*values), expected, tolerance)
    return function


def with_gradients(build):
    def both(*inputs):
        y = build(*inputs)
        floats = [v for v in inputs if v.dtype.startswith("float")]
        return [y, *pytensor.grad((y * y).sum(), floats, disconnected_inputs="ignore")]

    return both
