"""The convolution kernels for particular shapes: strips, stems and packed channel sums."""

from contextlib import contextmanager
from functools import partial

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

import pytensor_ops as po
from pytensor_ops.cuda import _kernels
from pytensor_ops.ops.conv import ChannelSum
from tests.support import gpu, reference
from tests.support.backends import CUDA, TOLERANCE, assert_close, symbols

pytestmark = pytest.mark.cuda
OURS = po.cuda.mode(strict=True, cudnn=False)
each_layout = pytest.mark.parametrize("last", [False, True])


@contextmanager
def launching(*functions):
    before = _kernels.all_kernels()
    yield
    ran = [k.expression for k in set(_kernels.all_kernels()) - set(before)]
    assert set(functions) <= {name.split("<")[0].removeprefix("po::cuda::") for name in ran}, ran


def operands(rng, last, x, w):
    x, w, bias = (rng.standard_normal(shape, "float32") for shape in (x, w, w[0]))
    if last:
        x, w = np.moveaxis(x, 1, -1).copy(), np.moveaxis(w, (0, 1), (-1, -2)).copy()
    return x, w, bias


def check(rng, last, x, w, **options):
    values, options = operands(rng, last, x, w), options | {"channels_last": last}
    y, pullback = reference.conv(*values, **options)
    dy = rng.standard_normal(y.shape, "float32")
    function = CUDA.compile_pass(partial(getattr(po, f"conv{len(x) - 2}d"), **options), values)
    first, second = gpu.calls(function, *values, dy, variants=[{}, {"reverse": True}])
    for result, again, expected in zip(first, second, [y, *pullback(dy)], strict=True):
        assert_close(result, expected, TOLERANCE["float32"])
        assert result.tobytes() == again.tobytes()


@each_layout
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(
    ("x", "padding", "flip"),
    [
        ((3, 4, 41, 24), 1, False),  # Rows of packs, and a weight gradient in parts.
        ((2, 44, 9, 7), 1, True),
        ((2, 8, 10, 8), "same", False),
        ((1, 4, 8, 5), ((2, 0), (0, 3)), True),
    ],
)
def test_strips(rng, last, stride, x, padding, flip):
    with launching("depthwise_strips", "depthwise_strips_weight"):
        check(rng, last, x, (x[1], 1, 3, 3), groups=x[1], stride=stride, padding=padding, flip=flip)


@pytest.mark.parametrize(("width", "padding"), [(7, 2), (6, (0, 4)), (4, 2), (44, (1, 2))])
def test_strips_of_5x5(rng, width, padding):
    with launching("depthwise_strips", "depthwise_strips_weight"):
        check(rng, False, (2, 3, 9, width), (3, 1, 5, 5), groups=3, padding=padding)


@pytest.mark.parametrize(
    ("x", "size", "options"),
    [
        pytest.param((37, 3, 7, 7), (7, 7), dict(padding=3), id="many samples in a block"),
        pytest.param((2, 2, 45, 72), (7, 7), dict(padding=3, flip=True), id="tiles of packs"),
        pytest.param((1, 1, 50, 77), (2, 10), dict(padding=((4, 0), (1, 13))), id="ragged tiles"),
        pytest.param((1, 2, 30, 33), (27, 24), dict(padding=(0, 4)), id="teams of several warps"),
        pytest.param((2, 1, 1100), (41,), {}, id="one row"),
    ],
)
def test_tiles(rng, x, size, options):
    with launching("depthwise_tiled", "depthwise_tiled_weight"):
        check(rng, False, x, (x[1], 1, *size), groups=x[1], **options)


@pytest.mark.parametrize(("inputs", "outputs"), [(1, 3), (3, 2), (4, 4)])
def test_tiles_with_several_channels_in_a_group(rng, inputs, outputs):
    x, w = (3, 2 * inputs, 30, 37), (2 * outputs, inputs, 3, 5)
    with launching("depthwise_tiled", "depthwise_tiled_weight"):
        check(rng, False, x, w, groups=2, padding=1, flip=inputs == 3)


@pytest.mark.parametrize(("size", "kernel"), [(3, "strips"), (6, "tiled")])
def test_an_infinity_reaches_only_the_sums_that_read_it(size, kernel):
    x, w = inputs = symbols(values := np.ones((2, 1, 1, 7, 7), "float32"))
    y = po.conv2d(x, w[:, :, :size, :size])
    function = CUDA.function(inputs, [y, pytensor.grad(y.sum(), w)])
    values[0, 0, 0, 6, 6] = np.inf
    with launching(f"depthwise_{kernel}", f"depthwise_{kernel}_weight"):
        spoilt = [np.argwhere(~np.isfinite(v[0, 0])).tolist() for v in function(*values)]
    assert spoilt == [[[7 - size] * 2], [[size - 1] * 2]]


@each_layout
@pytest.mark.parametrize(
    ("x", "w", "options"),
    [
        ((2, 3, 23, 39), (28, 3, 3, 3), dict(padding=1)),
        ((1, 2, 45, 44), (44, 2, 5, 3), dict(stride=(2, 3), padding=((3, 1), 2), flip=True)),
        ((1, 4, 22, 26), (16, 4, 2, 3), dict(dilation=(3, 2), padding=(1, 0))),
        ((2, 1, 2000), (16, 1, 20), dict(stride=4)),
    ],
)
def test_stems(rng, last, x, w, options):
    with launching("conv_stem", "conv_stem_weight"):
        check(rng, last, x, w, **options)


def test_a_stem_with_more_taps_than_a_block_has_lanes(rng):
    with launching("conv_stem_weight"):
        check(rng, False, (1, 3, 22, 26), (16, 3, 13, 14), padding=3)


def test_a_stems_weight_gradient_with_several_tiles_in_a_block(rng):
    x, w, _ = operands(rng, False, (515, 1, 130), (16, 1, 30))
    y, pullback = reference.conv(x, w, None)
    dy = rng.standard_normal(y.shape, "float32")
    inputs = symbols([x, w, dy])
    gradient = pytensor.grad(None, inputs[1], known_grads={po.conv1d(*inputs[:2]): inputs[2]})
    with launching("conv_stem_weight"):
        result = pytensor.function(inputs, gradient, mode=OURS)(x, w, dy)
    assert_close(result, pullback(dy)[1], TOLERANCE["float32"])


def fused_layer(last, groups):
    """A layer's output with its whole epilogue, and its weight gradient.

    Each input is sliced on the GPU from `start` on, and so can lie at any address.
    """
    start, flat = pt.lscalar(), [pt.fvector() for _ in range(4)]
    shapes = [pt.tensor(dtype="int64", shape=(rank,)) for rank in (4, 4, 1, 4)]
    x, w, bias, added = (v[start:].reshape(s) for v, s in zip(flat, shapes, strict=True))
    y = po.conv2d(x, w, bias, padding=1, groups=groups, channels_last=last)
    outputs = [po.elu(y + added), *pytensor.grad(None, [w, bias], known_grads={y: added})]
    function = pytensor.function([start, *flat, *shapes], outputs, mode=OURS)
    return lambda start, values: function(
        start, *(np.pad(v.ravel(), (start, 0)) for v in values), *(v.shape for v in values)
    )


@each_layout
@pytest.mark.parametrize(
    ("x", "w", "kernel"),
    [
        ((2, 4, 9, 8), (4, 1, 3, 3), "depthwise_strips"),
        ((2, 4, 9, 7), (4, 1, 3, 3), "depthwise_strips"),
        ((2, 1, 9, 9), (1, 1, 4, 4), "depthwise_tiled"),
        ((1, 3, 16, 16), (28, 3, 3, 3), "conv_stem"),
        ((1, 40, 2, 2), (8, 40, 3, 3), "finish_conv"),
    ],
)
def test_the_epilogue_gives_the_same_bits_at_any_address(rng, last, x, w, kernel):
    groups, values = x[1] // w[1], operands(rng, last, x, w)
    y, _ = reference.conv(*values, padding=1, groups=groups, channels_last=last)
    added = rng.standard_normal(y.shape, "float32")
    with launching(kernel):
        first, second = (fused_layer(last, groups)(start, [*values, added]) for start in (0, 1))
    total = y + added
    assert_close(first[0], np.where(total > 0, total, np.expm1(total)), TOLERANCE["float32"])
    assert [v.tobytes() for v in first] == [v.tobytes() for v in second]


@each_layout
@pytest.mark.parametrize(
    "shape",
    [
        (70, 3, 12),
        (70, 5, 7),
        (30, 2, 1100),
        (3, 9, 4),
        (2, 2, 1300),
        (2100, 2, 40),
        (0, 4, 4),
        (3, 5, 2),
        (5, 3, 3),
        (3, 3, 12001),
        (7, 1, 9),
        (9, 301, 6),
        (2, 3, 0),
    ],
)
def test_channel_sums(rng, dtype, last, shape):
    # Whole numbers have exact sums, so a single wrong term shows.
    x = rng.integers(-9, 9, shape).astype(dtype)
    inputs = symbols([x])
    function = CUDA.function(inputs, ChannelSum(function="conv", channels_last=last)(*inputs))
    for result in gpu.calls(function, x, variants=[{}, {"wide": True}]):
        np.testing.assert_array_equal(result, x.sum((0, 1 if last else 2)))
