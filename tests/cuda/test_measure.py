"""tests/cuda_measure, on small kernels whose measures are known, and as a command."""

import subprocess
import sys

import numpy as np
import pytest

from pytensor_ops.cuda import _kernels
from tests.cuda_measure import measures
from tests.cuda_measure.machine import Launch
from tests.cuda_measure.sass import NotMeasured
from tests.support.processes import ROOT

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.simulator,
    pytest.mark.skipif(sys.version_info < (3, 12), reason="one Python has nvdisasm"),
]
BLOCKS, THREADS = 400, 256
COUNT = BLOCKS * THREADS
X, Y = 1 << 40, 2 << 40
VALUES = np.random.default_rng(0).standard_normal(4 * COUNT, "float32")


def planted(body, n=0):
    """The verdict, counts and traffic of a kernel in which thread i reads x and writes y."""
    header = "cuda_src/device/common.cuh"
    source = f"""#include "{header}"
        using namespace po::cuda;
        __global__ void planted(const float* x, float* y, long n) {{
            const int i = blockIdx.x * blockDim.x + threadIdx.x;
            {body}
        }}"""
    cubin = _kernels.compiled(source, [header], "planted", 90)
    launch = Launch((BLOCKS, 1, 1), (THREADS, 1, 1), np.array([X, Y, n]).tobytes())

    def fetch(address):
        return address >> 40 << 40, VALUES.view(np.uint8).copy()

    counts, traffic = measures.measure(cubin, launch, fetch, dict.fromkeys([X, Y], VALUES.nbytes))
    return measures.verdict(cubin, counts), counts, traffic


@pytest.mark.parametrize(
    "body, verdict, moved, wide, sectors",
    [
        ("store_pack(y + 4 * i, load_pack<4>(x + 4 * i));", "met", 32, 1, 1),
        ("y[i] = x[i];", "MISSED: narrow loads", 8, 0, 1),
        ("y[i] = x[4 * i];", "MISSED: narrow loads, scattered", 8, 0, 2.5),
        # Every element of x is read by two blocks, but need be moved only once.
        (
            f"auto p = load_pack<4>(x + 4 * i), q = load_pack<4>(x + 4 * ({COUNT - 1} - i));"
            "for (int k = 0; k < 4; ++k) p.at[k] += q.at[k]; store_pack(y + 4 * i, p);",
            *("met", 32, 1, 1),
        ),
    ],
    ids=["packed", "scalar", "strided", "twice"],
)
def test_finds_how_memory_is_used(body, verdict, moved, wide, sectors):
    found, counts, _ = planted(body)
    assert (found, counts.bytes_to_move) == (verdict, moved * COUNT)
    assert (counts.wide_share, counts.sector_ratio) == (wide, sectors)


def test_counts_each_turn_of_a_loop_and_the_lanes_that_idle_in_it():
    loop = """float v = x[i];
        _Pragma("unroll 1") for (int k = 0; k < (%s); ++k) v = v * v + 0.25f;
        y[i] = v;"""
    issued = [planted(loop % "int(n)", n)[1].instructions / COUNT for n in (10, 20, 30)]
    # A turn is a multiply-add, an addition, a comparison and a branch.
    assert np.diff(issued).tolist() == [40, 40]
    verdict, counts, _ = planted(loop % "i % 32 == 7 ? int(n) : 1", 30)
    assert "instructions" in verdict
    assert issued[-1] <= counts.instructions / COUNT <= issued[-1] + 10


def test_only_products_of_data_make_a_launch_bound_by_arithmetic():
    loop = """const float v = x[i], w = i %% 4 < n ? v * 0.01f : 0;
        float sum = v;
        _Pragma("unroll") for (int k = 0; k < 50; ++k) sum = sum * %s + v;
        y[i] = sum;"""
    for factor, n, expected in [("w", 4, 50), ("w", 3, 37.5), ("0.3f", 4, 0)]:
        verdict, counts, _ = planted(loop % factor, n)
        assert counts.multiply_adds / COUNT == pytest.approx(expected, abs=1)
        # A thread moves 8 bytes, for which the aim allows 40 instructions.
        assert (verdict == "exempt: arithmetic") == (expected > 40)


def test_computes_what_the_source_says():
    _, _, traffic = planted(
        """__shared__ float scratch[kThreads];
        const float v = x[(i * 7919L) % n];
        const float sum = column_sum(v > 0 ? expf(v) : float(1 / (1.0 - v)), 1, scratch);
        if (threadIdx.x == 0) y[blockIdx.x] = sum;""",
        n=100_003,
    )
    blocks = measures.sample(BLOCKS, measures.SAMPLED_BLOCKS)
    v = VALUES[np.arange(COUNT) * 7919 % 100_003].reshape(BLOCKS, THREADS)
    expected = np.where(v > 0, np.exp(v), 1 / (1 + abs(v))).sum(1)
    np.testing.assert_allclose(traffic.arrays[Y].view("float32")[blocks], expected[blocks], 1e-5)
    assert traffic.agrees_with(Y, expected_bytes := np.resize(expected, 4 * COUNT).view(np.uint8))
    assert not traffic.agrees_with(Y, np.roll(expected_bytes, 4))


def test_an_unknown_instruction_is_not_guessed_at():
    with pytest.raises(NotMeasured, match="unknown instruction RED"):
        planted("atomicAdd(y + i, x[i]);")


@pytest.mark.slow
def test_the_command_finds_the_bytes_that_the_arrays_have():
    command = [sys.executable, "-m", "tests.cuda_measure", "silu", "softmax:16384x128"]
    tables = subprocess.check_output(command, cwd=ROOT, text=True).split("\n\n")[1:]
    rows, families = ([r.strip("| ").split(" | ") for r in t.splitlines()[2:]] for t in tables)
    expected = [4e-6 * size * arrays for size in (32 * 64 * 768, 16384 * 128) for arrays in (2, 3)]
    assert sorted(float(row[3]) for row in rows) == pytest.approx(sorted(expected), rel=0.05)
    for family, own in zip(families, [rows[:2], rows[2:]], strict=True):
        least, most = sorted((row[4] for row in own), key=float)
        met = sum(row[-1] == "met" for row in own)
        assert [*family[1:3], family[4]] == ["2", str(met), f"{least} to {most}"]
