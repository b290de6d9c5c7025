"""The simulator finds planted faults, and the real kernels pass its stricter checks."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from pytensor_ops.cuda import _device, _kernels
from tests.cuda_sim import build
from tests.support.processes import ROOT, python

pytestmark = [pytest.mark.cuda, pytest.mark.simulator]

CHECK = """
from functools import partial
import numpy as np, pytensor_ops as po
from tests.support import gpu, reference
from tests.support.backends import CUDA
gpu.start(simulated=True)
x = np.random.default_rng(0).standard_normal((2, 60, 33))
CUDA.check(partial(po.lrn, alpha=1), partial(reference.lrn, alpha=1), x)
"""
LOADED = "[corner + row * lrn.inner];\n    }\n    __syncthreads();"
NO_BARRIER = LOADED, LOADED.replace("__syncthreads();", "")
# Every block computes every tile. They all write the same values, so the result stays right.
EVERY_TILE = (
    "tile = blockIdx.x; tile < a.tiles; tile += gridDim.x",
    "tile = 0; tile < a.tiles; ++tile",
)
FAULTS = {
    "read overrun": (
        "lrn.rows - top,",
        "lrn.rows + 1 - top,",
        None,
        "touched memory outside.*restarts",
    ),
    "write overrun": (
        "lrn.result[corner +",
        "lrn.result[corner - 1 +",
        None,
        "wrote outside its arrays",
    ),
    "wrong without a barrier": (*NO_BARRIER, None, "Not equal to tolerance"),
    "divergent barrier": (
        LOADED,
        LOADED.replace("__sync", "if (own_row) __sync"),
        None,
        "the same barrier",
    ),
    "shared overrun": (
        "[kSize];",
        "[kSize - 64];",
        "memory",
        "insufficient space|global-buffer-overflow",
    ),
    "race without a barrier": (*NO_BARRIER, "races", "lrn_tiled.*between threads in shared memory"),
    "race between blocks": (*EVERY_TILE, "races", "lrn_tiled.*between blocks in global memory"),
}


def run_with_fault(old, new, check):
    def plant(text):
        assert text.count(old) == 1
        return text.replace(old, new)

    environment = build.environment(check)
    faulty = build.kernels("cuda_src/ops/lrn.cu", check, plant, "tiled<double")
    environment["CUDA_SIM_KERNELS"] = f"{faulty}:{environment['CUDA_SIM_KERNELS']}"
    return python("-c", CHECK, **environment)


def unless_sanitized(name, check):
    """Building every kernel with ASan takes minutes."""
    return pytest.param(name, marks=[pytest.mark.long] if check == "memory" else [])


@pytest.mark.parametrize("name", [unless_sanitized(name, FAULTS[name][2]) for name in FAULTS])
@pytest.mark.slow
def test_planted_fault(name):
    *fault, complaint = FAULTS[name]
    with pytest.raises(AssertionError, match=f"(?s){complaint}"):
        run_with_fault(*fault)


def test_only_the_race_detector_finds_a_race_that_leaves_the_values_right():
    assert run_with_fault(*EVERY_TILE, None) == ""


@pytest.mark.parametrize(
    ("grid", "block"), [((1, 65536), 256), ((0, 1), 256), ((2**31, 1), 256), ((1, 1), 512)]
)
def test_a_launch_that_a_card_refuses_is_refused(grid, block):
    [kernel] = [k for k in _kernels.all_kernels() if k.expression.endswith("crop_clear<float>")]
    with _device.gpu() as device:
        cubin, driver = _kernels.cubin(kernel, device.architecture), device.driver
        function = driver.module_from_buffer(cubin.image).get_function(cubin.symbol)
        with pytest.raises(driver.Error, match="invalid argument"):
            function._launch_kernel(
                grid, (block, 1, 1), np.zeros(kernel.argument_size, "u1").tobytes(), 0, None
            )
        del function


def test_a_call_without_a_context_is_refused():
    driver = _device.gpu().driver
    with pytest.raises(driver.Error, match="invalid device context"):
        driver.mem_get_info()


SUBSETS = {
    "memory": "linkers or huge_ or empty or far_or_tiny or large_window or ragged and float32",
    "races": "large_window and float32 or ragged and float32 and False or test_errors",
}
# The first of these launches every kernel of ours, and the others the generated ones' templates.
EVERY_KERNEL = (
    "reached or test_reductions and float32 or apart or test_products and False and float32"
)


@pytest.mark.parametrize("check", [unless_sanitized(check, check) for check in SUBSETS])
@pytest.mark.slow
def test_every_kernel_passes(check):
    tests = ["tests/ops", "tests/cuda/test_kernels.py", "tests/cuda/mode"]
    options = ["-qs", "-p", "no:cacheprovider", "-m", "cuda"]
    options += ["-k", f"{SUBSETS[check]} or {EVERY_KERNEL}"]
    done = subprocess.run(
        [Path(build.HERE, "run"), sys.executable, "-m", "pytest", *options, *tests],
        cwd=ROOT,
        env=os.environ | {"PYTHON": sys.executable, "CUDA_SIM_CHECK": check},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
