"""What NVRTC makes of every kernel. This needs no GPU."""

import re

import pytest

from pytensor_ops._native.library import INCLUDE
from pytensor_ops.cuda import _kernels

# It says nothing about a card, whose minutes are better spent on other tests.
pytestmark = [pytest.mark.cuda, pytest.mark.simulator]
KERNELS = sorted(_kernels.all_kernels())
THREADS = int(re.search(r"kThreads = (\d+)", (INCLUDE / "cuda_src/device/kernel.h").read_text())[1])


def number_before(words, log):
    return int(re.search(rf"(\d+) {words}", log)[1])


@pytest.mark.parametrize("architecture", [pytest.param(80, marks=pytest.mark.long), 90])
@pytest.mark.parametrize("kernel", KERNELS, ids=lambda k: k.expression.replace("po::cuda::", ""))
@pytest.mark.slow
def test_fits_a_block_without_spilling(kernel, architecture):
    log = _kernels.cubin(kernel, architecture).log
    assert f"sm_{architecture}" in log and "warning" not in log
    registers = -(-number_before("registers", log) // 8) * 8
    blocks = 2 if kernel.file == "cuda_src/ops/conv.cu" else 1
    assert blocks * THREADS * registers <= 64 << 10
    assert "smem" not in log or number_before("bytes smem", log) <= 48 << 10
    # A stack frame would be an array that missed the registers. CUDA's own sincos has one.
    kinds = "spill" if "sine_and_cosine" in kernel.expression else "stack frame|spill"
    assert set(re.findall(rf"(\d+) bytes (?:{kinds})", log)) == {"0"}


def test_every_source_file_has_kernels():
    assert {INCLUDE / k.file for k in KERNELS} == set(INCLUDE.rglob("*.cu"))


@pytest.mark.parametrize(
    "change", [dict(argument_size=8), dict(argument="po::cuda::SumByChannel<double>")]
)
def test_a_kernel_that_differs_from_its_launcher_is_refused(change):
    [kernel] = [k for k in KERNELS if k.expression.endswith("sum_by_channel<float>")]
    with pytest.raises(RuntimeError, match="does not match its launcher"):
        _kernels.cubin(kernel._replace(**change), 80)
