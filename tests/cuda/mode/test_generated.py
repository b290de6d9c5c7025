"""The kernels that are generated for PyTensor's Ops. tests/program checks their results."""

import numpy as np
import pytest

import pytensor_ops as po
from pytensor_ops.cuda import _generated
from tests.cuda.mode.checks import compare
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
