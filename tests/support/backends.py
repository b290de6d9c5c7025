"""The ways in which a graph can be run, and checks against the references."""

import sys
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.mode import Mode, get_mode

import pytensor_ops as po
from pytensor_ops._native import library
from pytensor_ops.ops._base import NativeOp
from tests.support import gpu

# Compiles in milliseconds, which property tests need, and still calls the native kernels.
QUICK = Mode(linker="py", optimizer=None)
MODES = {
    "numba": get_mode("NUMBA"),
    "c": get_mode("CVM"),
    "perform": QUICK,
    "cuda": QUICK.including("cuda_ops"),
    "cuda-numba": get_mode("NUMBA").including("cuda_ops"),
    "cuda-c": get_mode("CVM").including("cuda_ops"),
    "cuda-mode": po.cuda.mode(strict=True),
    "native-mode": po.native.mode(strict=True),
    "jax": get_mode("JAX"),
    "pytorch": get_mode("PYTORCH"),
}
# To save time each Python gives one framework every test. tests/backends has the rest.
FRAMEWORK = "pytorch" if sys.version_info < (3, 12) else "jax"
# With the rewrites, and nothing to compile.
REWRITTEN = Mode(linker="py", optimizer="fast_run").excluding("cxx_only", "fusion")
TOLERANCE = {"float32": 2e-5, "float64": 1e-12}


def named(*names):
    """Parameters for these backends, with their marks."""
    marks = [[getattr(pytest.mark, m) for m in ("cuda", "pytorch") if m in n] for n in names]
    return [pytest.param(name, marks=own) for name, own in zip(names, marks, strict=True)]


@contextmanager
def using_isa(name):
    before = library.isa
    library.use_isa(name)
    try:
        yield
    finally:
        library.use_isa(before)


@contextmanager
def forcing(cache=0, size=0, shared=False):
    """The fields of Forced in cpu_src/runtime/processor.h."""
    library.core.po_force(cache, size, shared)
    try:
        yield
    finally:
        library.core.po_force(0, 0, False)


def native_ops(function):
    return [node.op for node in function.maker.fgraph.toposort() if isinstance(node.op, NativeOp)]


def symbols(values):
    """Inputs whose shapes are not known until the call."""
    return [pt.tensor(dtype=v.dtype.name, shape=(None,) * v.ndim) for v in values]


def graph_of(build, *values):
    inputs = symbols(values)
    return inputs, build(*inputs), list(values)


def first_line(kind, function, *arguments):
    with pytest.raises(kind) as raised:
        function(*arguments)
    assert raised.type is kind
    return str(raised.value).splitlines()[0]


def assert_close(actual, expected, tolerance, scale=None):
    """Each element within `tolerance` of the largest expected one; non-finite ones must match."""
    expected = np.asarray(expected, float)
    assert actual.shape == expected.shape
    if scale is None:
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)


@dataclass(frozen=True)
class Backend:
    name: str
    variants: tuple = gpu.VARIANTS

    def once(self):
        """For arrays so large that the simulator is slow."""
        return Backend(self.name, self.variants[:1])

    @property
    def mode(self):
        return MODES[self.name]

    @property
    def device(self):
        return "cuda" if "cuda" in self.name else "cpu"

    def function(self, inputs, outputs, **options):
        function = pytensor.function(
            inputs, outputs, mode=self.mode, on_unused_input="ignore", **options
        )
        assert native_ops(function), "the Op was folded away, so the backend would go untested"
        assert {op.device for op in native_ops(function)} == {self.device}
        return function

    def compile_pass(self, build, values):
        """(*values, upstream) -> the output and the gradient of each float input."""
        inputs = symbols(values)
        output = build(*inputs)
        [upstream] = symbols([np.empty((0,) * output.ndim, output.dtype)])
        wrt = [v for v in inputs if v.dtype.startswith("float")]
        gradients = pytensor.grad(None, wrt, known_grads={output: upstream})
        return self.function([*inputs, upstream], [output, *gradients])

    def calls(self, function, *values):
        """The function's results with each instruction set, or each way of running on a GPU."""
        if self.device == "cuda":
            yield from gpu.calls(function, *values, variants=self.variants)
            return
        if self.name in ("jax", "pytorch"):
            # PyTorch takes no negative strides.
            results = function(*(v.copy() if min(v.strides, default=0) < 0 else v for v in values))
            yield (
                list(map(np.asarray, results)) if isinstance(results, list) else np.asarray(results)
            )
            return
        for isa in library.available_isas():
            with using_isa(isa):
                yield function(*values)
        if self.name == "native-mode":  # With one instruction set, nothing has been replayed yet.
            yield function(*values)

    def run(self, build, *values):
        """The results of `build` from each of `calls`."""
        inputs = symbols(values)
        return list(self.calls(self.function(inputs, build(*inputs)), *values))

    def run_pass(self, build, *values, upstream):
        return list(self.calls(self.compile_pass(build, values), *values, upstream))

    def check_error(self, build, good, bad, message):
        """Bad values give the message while building and at the call, and do no harm."""
        inputs = symbols(good)
        function = self.function(inputs, build(*inputs))
        before = function(*good)
        assert first_line(ValueError, build, *bad) == message
        assert first_line(ValueError, function, *bad) == message
        np.testing.assert_array_equal(function(*good), before)

    def check(self, build, reference, *values, least_scale=0.0, transform=False):
        """The output and every gradient agree with the reference, in value and in type.

        A `transform`'s errors gather in a few elements of each tile, so its bound is on their norm.
        """
        dtype = values[0].dtype.name
        expected, pullback = reference(*values)
        upstream = np.random.default_rng(7).standard_normal(expected.shape).astype(dtype)
        wanted = [expected, *pullback(upstream)]
        for results in self.run_pass(build, *values, upstream=upstream):
            for actual, value in zip(results, wanted, strict=True):
                assert actual.dtype == dtype
                scale = max(np.abs(value[np.isfinite(value)]).max(initial=0), least_scale)
                assert_close(actual, value, TOLERANCE[dtype] * (4 if transform else 1), scale)
                if transform:
                    error, size = (
                        np.nan_to_num(v, posinf=0, neginf=0) for v in (actual - value, value)
                    )
                    norm = max(np.linalg.norm(size), least_scale * value.size**0.5)
                    assert np.linalg.norm(error) <= TOLERANCE[dtype] * norm


PERFORM, CUDA = Backend("perform"), Backend("cuda")
