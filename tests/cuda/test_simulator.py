"""The simulator finds planted faults, and the real kernels pass under the sanitizers."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from pytensor_ops.cuda import _device, _kernels
from tests import gpu_check
from tests.cuda_sim import build
from tests.processes import ROOT, python

pytestmark = [pytest.mark.cuda, pytest.mark.simulator]

CHECK = """
from functools import partial
import numpy as np, pytensor_ops as po
from tests import gpu, reference
from tests.backends import CUDA
gpu.start(simulated=True)
x = np.random.default_rng(0).standard_normal((2, 60, 33))
CUDA.check(partial(po.lrn, alpha=1), partial(reference.lrn, alpha=1), x)
"""
LOADED = "[corner + row * lrn.inner];\n    }\n    __syncthreads();"


@pytest.mark.parametrize(
    ("old", "new", "sanitized", "complaint"),
    [
        ("lrn.rows - top,", "lrn.rows + 1 - top,", False, "touched memory outside.*restarts"),
        ("lrn.result[corner +", "lrn.result[corner - 1 +", False, "wrote outside its arrays"),
        (LOADED, LOADED.replace("__syncthreads();", ""), False, "Not equal to tolerance"),
        (LOADED, LOADED.replace("__sync", "if (own_row) __sync"), False, "the same barrier"),
        ("[kSize];", "[kSize - 64];", True, "insufficient space|global-buffer-overflow"),
    ],
    ids=["read overrun", "write overrun", "no barrier", "divergent barrier", "shared overrun"],
)
def test_planted_fault(old, new, sanitized, complaint):
    def plant(text):
        assert text.count(old) == 1
        return text.replace(old, new)

    environment = build.environment(sanitized)
    environment["CUDA_SIM_KERNELS"] = str(build.kernels("lrn.cu", sanitized, plant, "tiled<double"))
    with pytest.raises(AssertionError, match=f"(?s){complaint}"):
        python("-c", CHECK, **environment)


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


def test_under_asan_and_ubsan():
    tests = ["tests/ops", "tests/cuda/test_kernels.py", "tests/cuda/mode"]
    subset = (
        "linkers or huge_ or empty or far_or_tiny or large_window or ragged and float32 or reached"
        " or test_reductions and float32 or apart or test_products and False and float32"
    )
    done = subprocess.run(
        [
            Path(build.HERE, "run"),
            sys.executable,
            "-m",
            "pytest",
            "-qs",
            "-p",
            "no:cacheprovider",
            "-m",
            "cuda",
            "-k",
            subset,
            *tests,
        ],
        cwd=ROOT,
        env=os.environ | {"PYTHON": sys.executable, "CUDA_SIM_SANITIZE": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]


def test_rehearsal_of_the_gpu_check(tmp_path):
    # It stands in for the tool: it passes memcheck's command on, and racecheck finds a fault.
    tool = tmp_path / "compute-sanitizer"
    tool.write_text("""#!/bin/sh
        [ "$1" = --tool=racecheck ] && echo 1 hazard && exit 9
        while [ "${1#--}" != "$1" ]; do shift; done
        exec "$@"
    """)
    tool.chmod(0o755)
    report, path = tmp_path / "report.md", f"{tmp_path}:{os.environ['PATH']}"
    python("-m", "tests.gpu_check", "--report", report, status=1, PATH=path)
    text = report.read_text()
    assert "no evidence about hardware" in text and "| crop_digits |" in text
    assert "| lenet |" in text and "cudnn:" in text
    assert re.findall(r"^- (.*): (passed|FAILED|results agree)", text, re.MULTILINE) == [
        ("Tests", "passed"),
        ("compute-sanitizer memcheck", "passed"),
        ("compute-sanitizer racecheck", "FAILED"),
        ("Benchmark", "results agree"),
    ]


def test_the_gpu_check_reports_a_sanitizer_that_cannot_run_as_skipped(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert list(gpu_check.sanitize("")) == [
        (None, "- compute-sanitizer: skipped (it is not on PATH).")
    ]
    (tmp_path / "compute-sanitizer").write_text("#!/bin/sh\necho Device not supported; exit 1")
    (tmp_path / "compute-sanitizer").chmod(0o755)
    [(passed, line)] = gpu_check.sanitize("")
    assert passed is None and "skipped (it cannot run here: 'Device not supported')" in line
