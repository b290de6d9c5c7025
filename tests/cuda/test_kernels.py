"""What only the CUDA kernels have: tiles, splits and index widths. tests/ops has the rest."""

from functools import partial

import numpy as np
import pytensor
import pytest

import pytensor_ops as po
from pytensor_ops.cuda import _kernels
from tests.support import gpu, reference
from tests.support.backends import CUDA, TOLERANCE, assert_close, symbols
from tests.support.families import FAMILIES, other_graphs

pytestmark = pytest.mark.cuda
TILES = range(5)


def check_tile(tile, dtype, channels_last, x, w, **options):
    rng = np.random.default_rng(tile)
    x, w, bias = (rng.standard_normal(shape, dtype=dtype) for shape in (x, w, w[0]))
    if channels_last:
        x, w = np.moveaxis(x, 1, -1).copy(), np.moveaxis(w, (0, 1), (-1, -2)).copy()
    y, pullback = reference.conv(x, w, bias, channels_last=channels_last, **options)
    dy = rng.standard_normal(y.shape, dtype=dtype)
    build = partial(po.conv2d, channels_last=channels_last, **options)
    variants = [dict(tile=tile), dict(tile=tile, reverse=True)]
    function = CUDA.compile_pass(build, [x, w, bias])
    first, second = gpu.calls(function, x, w, bias, dy, variants=variants)
    for result, again, expected in zip(first, second, [y, *pullback(dy)], strict=True):
        assert_close(result, expected, TOLERANCE[dtype])
        assert result.tobytes() == again.tobytes()


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("tile", TILES)
def test_each_tile_with_ragged_edges(tile, dtype, channels_last):
    # More than one tile each way, more than one table of steps, phases and groups.
    shapes = (3, 62, 13, 15), (262, 31, 3, 3)
    check_tile(tile, dtype, channels_last, *shapes, groups=2, stride=(1, 2), padding=1, flip=True)


def test_a_split_of_several_tables(dtype):
    check_tile(2, dtype, False, (2, 2, 270, 260), (5, 2, 1, 2))


@pytest.mark.parametrize("channels_last", [False, True])
def test_depthwise_with_a_multiplier_and_many_taps(dtype, channels_last):
    options = dict(groups=13, padding=(2, 5), dilation=(1, 2), stride=(2, 1), flip=True)
    check_tile(0, dtype, channels_last, (6, 13, 29, 23), (39, 1, 4, 5), **options)


@pytest.mark.usefixtures("plain_inner_graphs")
def test_every_kernel_can_be_reached():
    before = _kernels.all_kernels()
    first_logged = gpu.launch_count()
    for dtype in ("float32", "float64"):
        for family in FAMILIES:
            inputs = symbols(values := family.values(dtype))
            first = pytensor.grad((family.build(*inputs) ** 2).sum(), inputs)
            second = pytensor.grad((first[0] ** 2).sum(), inputs[0])
            function = CUDA.function(inputs, [*first, second])
            variants = [
                {"wide": True},
                *({"tile": t} for t in (TILES if "conv" in family.name else [0])),
            ]
            list(gpu.calls(function, *values, variants=variants))
        for inputs, outputs, values in other_graphs(dtype):
            CUDA.function(inputs, outputs)(*values)

    after = _kernels.all_kernels()
    assert [a.expression for a, b in zip(after, before, strict=True) if a == b] == []
    if gpu.simulator:
        logged = map(gpu.simulator.sim_launch_name, range(first_logged, gpu.launch_count()))
        assert len({name for name in logged if b"po_user" not in name}) == len(after)
