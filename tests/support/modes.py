"""Compares our two modes, "CUDA" and "NATIVE", with PyTensor's own Ops."""

from dataclasses import dataclass

import numpy as np
import pytensor
from pytensor.compile.mode import Mode

import pytensor_ops as po
from pytensor_ops.native._plan import Plan
from tests.support import gpu
from tests.support.backends import QUICK, assert_close, symbols


def assert_same(results, expected, tolerance=None):
    for result, value in zip(results, expected, strict=True):
        value = np.asarray(value)
        assert (result.dtype, result.shape) == (value.dtype, value.shape)
        if value.dtype.kind == "f":
            assert_close(result, value, tolerance or 200 * np.finfo(value.dtype).eps)
        else:
            np.testing.assert_array_equal(result, value)


def with_gradients(build):
    def both(*inputs):
        y = build(*inputs)
        floats = [v for v in inputs if v.dtype.startswith("float")]
        return [y, *pytensor.grad((y * y).sum(), floats, disconnected_inputs="ignore")]

    return both


def plans_of(function):
    """Those that a NATIVE function has replayed."""
    layouts = function.vm.layouts.values()
    return [plan for paths in layouts for plan in paths.plans if isinstance(plan, Plan)]


@dataclass(frozen=True)
class OurMode:
    name: str
    strict: Mode

    @property
    def as_is(self):
        """Without rewrites."""
        return Mode(self.strict.linker, None)

    def compiled(self, inputs, outputs, mode=None, **options):
        mode = mode or self.strict
        return pytensor.function(inputs, outputs, mode=mode, on_unused_input="ignore", **options)

    def compare(self, build, *values, mode=None, reference=QUICK, tolerance=None):
        """`build` gives a list of outputs."""
        outputs = build(*(inputs := symbols(values)))
        with np.errstate(all="ignore"):
            expected = self.compiled(inputs, outputs, reference)(*values)
        function = self.compiled(inputs, outputs, mode)
        for results in self._calls(function, values):
            assert_same(results, expected, tolerance)
        return function

    def _calls(self, function, values):
        yield function(*values)
        # Recorded on other values, so that a plan or a graph which has kept any of them shows.
        others = [np.asarray(v * v.dtype.type(0.9)) if v.dtype.kind == "f" else v for v in values]
        if self.name == "CUDA":
            function(*others)
            with gpu.variant(reverse=True):
                yield function(*values)
            return
        function.vm.layouts.clear()
        function(*others)
        yield from (function(*values) for _ in range(3))
        assert plans_of(function)


CUDA_MODE = OurMode("CUDA", po.cuda.mode(strict=True))
NATIVE_MODE = OurMode("NATIVE", po.native.mode(strict=True))
