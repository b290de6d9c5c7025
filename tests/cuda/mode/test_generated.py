"""The kernels that are generated for PyTensor's Ops. tests/program checks their results."""

import numpy as np
import pytensor.tensor as pt
import pytest
from scipy import special

import pytensor_ops as po
from pytensor_ops.cuda import _generated
from tests.cuda.mode.checks import compare, compiled
from tests.program.test_ops import draws
from tests.support import gpu
from tests.support.modes import CUDA_MODE, assert_same

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("no_c_compiler")]


def test_uniform_draws_are_numpys_philox():
    function = draws(CUDA_MODE, 1, lambda rng: rng.uniform(-1, 3, size=(2, 300)))
    keys = np.random.default_rng(1)
    for _ in range(2):
        bits = np.random.Philox(key=keys.integers(2**64, size=2, dtype="uint64"))
        expected = np.random.Generator(bits).uniform(-1, 3, (2, 300, 4))[..., 0]
        assert_same([function()], [expected])


def test_no_template_spills(rng):
    def build(x, i):
        return [x.astype("float32") @ x.T.astype("float32"), x @ x.T, x.argmax(), x[i].inc(1).sum()]

    with gpu.watching(_generated.GeneratedKernel, "launch") as launch:
        compare(build, rng.random((3, 4)), np.array([1]), mode=po.cuda.mode(cublas=False))
    kernels = {kernel: len(argument) for (kernel, _, argument), _ in launch.call_args_list}
    assert len(kernels) > 6
    for kernel, size in kernels.items():
        assert "0 bytes stack frame, 0 bytes spill stores" in kernel.cubin(size, 90).log


def test_special_functions_over_their_whole_range(dtype):
    info = np.finfo(dtype)
    spread = [
        np.exp2(np.linspace(np.log2(float(info.smallest_subnormal)), info.maxexp - 0.01, 2000)),
        np.linspace(0, 30, 3001),
        [1 - info.eps, 1 + info.eps, 1.4616321449683623, 26.62, 26.64, info.max, np.inf, np.nan],
    ]
    x = np.concatenate(spread).astype(dtype)
    x, symbol = np.concatenate([x, -x]), pt.vector(dtype=dtype)
    function = compiled([symbol], [pt.psi(symbol), pt.tri_gamma(symbol), pt.erfcx(symbol)])
    wide, fraction = x.astype(float), np.abs(x - np.rint(np.nan_to_num(x)), dtype=float)
    with np.errstate(all="ignore"):
        # SciPy is slow or loses digits below zero, so the reflections are done here.
        turns, is_pole = np.pi * (wide - np.rint(wide)), (x < 0) & (fraction == 0)
        psi = np.where(x < 0, special.psi(1 - wide) - np.pi / np.tan(turns), special.psi(wide))
        psi[is_pole] = np.nan
        tri_gamma = special.polygamma(1, np.where(x < 0, 1 - wide, wide))
        tri_gamma = np.where(x < 0, (np.pi / np.sin(turns)) ** 2 - tri_gamma, tri_gamma)
        tri_gamma[is_pole | (x == -np.inf)] = np.inf
        mirrored = 2 * np.exp(x.astype(np.longdouble) ** 2) - special.erfcx(-wide)
        erfcx = np.where(x < 0, mirrored, special.erfcx(wide))
        expected = [value.astype(dtype) for value in (psi, tri_gamma, erfcx)]
        # Near its roots psi is a difference, whose error goes with the size of its terms.
        floors = [np.log(np.maximum(-wide, np.e)), info.tiny, info.tiny]
    for result, value, floor in zip(function(x), expected, floors, strict=True):
        finite = np.isfinite(value)
        np.testing.assert_array_equal(result[~finite], value[~finite])
        errors = np.abs(result[finite] - value[finite]) / np.maximum(np.abs(value), floor)[finite]
        assert errors.max() <= (10 if dtype == "float64" else 1) * info.eps
