"""The float32 kernels for the usual LRN, pooling and cropping, at the edges of their work."""

from contextlib import contextmanager
from functools import partial

import numpy as np
import pytensor
import pytest

import pytensor_ops as po
from pytensor_ops.cuda import _kernels
from tests.support import gpu, reference
from tests.support.backends import TOLERANCE, Backend, assert_close, symbols

pytestmark = pytest.mark.cuda
# Without the variant for 64-bit indices, which takes the general kernels.
USUAL = Backend("cuda", gpu.VARIANTS[:2])


@contextmanager
def launching(*names):
    """Each name is in one kernel that runs, and no other kernel does."""
    before = _kernels.all_kernels()
    yield
    ran = [a.expression for a, b in zip(_kernels.all_kernels(), before, strict=True) if a != b]
    assert sorted(name for kernel in ran for name in set(names) if name in kernel) == sorted(names)
    assert len(ran) == len(names), ran


@pytest.mark.parametrize(("size", "beta"), [(5, 0.75), (2, 1), (6, 1), (8, 0.6), (9, 0.75)])
@pytest.mark.parametrize(
    ("shape", "kernel"),
    [((2, 36, 19), "lrn_walk<1"), ((2, 36, 20), "lrn_walk<4"), ((70, 20), "lrn_packed")],
)
def test_lrn(rng, shape, kernel, size, beta):
    x = rng.standard_normal(shape, dtype="float32")
    # At the ends of samples, where a window must stop.
    x[0, -1].flat[0], x[1, 0].flat[-1] = np.nan, np.inf
    options = dict(size=size, alpha=2, beta=beta)
    with launching(kernel, kernel), np.errstate(invalid="ignore"):
        USUAL.check(partial(po.lrn, **options), partial(reference.lrn, **options), x)


@pytest.mark.parametrize(
    ("shape", "size", "stride", "padding", "last"),
    [
        ((2, 2, 19, 8), 2, 2, (1, 0), False),
        ((2, 2, 20, 12), 3, 2, ((2, 0), (1, 0)), False),
        ((2, 3, 19, 12), 3, 1, 1, False),
        ((2, 2, 35, 20), 5, 1, 2, False),
        ((2, 19, 5, 8), 2, 2, 0, True),
        ((2, 19, 6, 8), 3, 2, 1, True),
        ((2, 19, 5, 8), 3, 1, 2, True),
        ((2, 2, 67, 7), 2, 2, 1, False),
        ((2, 2, 68, 8), 3, 2, 0, False),
    ],
)
def test_square_pooling(rng, shape, size, stride, padding, last):
    x = rng.standard_normal(shape, dtype="float32")
    # Ties, NaNs, and windows whose best is no larger than the padding.
    awkward = np.select([x > 1.8, x < 0.3], [np.nan, -np.inf], x.round()).astype(x.dtype)
    window = dict(kernel_size=size, stride=stride, padding=padding, channels_last=last)
    for name, values, options in [
        ("max_pool", awkward, {}),
        ("max_pool", x, dict(ceil_mode=True)),
        ("avg_pool", x, dict(count_include_pad=False)),
        ("avg_pool", x, dict(ceil_mode=True)),
    ]:
        pair = getattr(po, f"{name}2d"), getattr(reference, name)
        with launching("pool_square", "pool_square"):
            USUAL.check(*(partial(f, **window, **options) for f in pair), values)


@pytest.mark.parametrize(
    ("shape", "size", "forward"),
    [
        ((2, 3, 20), 3, "pool_forward"),
        ((2, 2, 5, 7, 8), (2, 3, 1), "pool_forward"),
        ((1, 5, 5, 4, 8), 2, "pool_disjoint_forward"),
        ((2, 3, 36), 8, "pool_disjoint_forward"),
        ((2, 3, 7, 12), (3, 4), "pool_disjoint_forward"),
        ((2, 3, 7, 5), (3, 5), "pool_forward"),
        ((2, 2, 9, 152), (4, 70), "pool_by_warp"),
    ],
)
@pytest.mark.parametrize("name", ["max_pool", "avg_pool"])
def test_disjoint_pooling(rng, name, shape, size, forward):
    x = rng.integers(0, 50, shape).astype("float32")
    if name == "max_pool":
        x[x < 30], x[x > 47] = -np.inf, np.nan
    pair = getattr(po, f"{name}{x.ndim - 2}d"), getattr(reference, name)
    with launching(forward, "pool_disjoint_backward"):
        USUAL.check(*(partial(f, kernel_size=size) for f in pair), x)


@pytest.mark.parametrize(
    ("shape", "size", "options", "launches"),
    [
        pytest.param((1, 3, 91, 93), (91, 93), {}, 2, id="planes that start within packs"),
        pytest.param((1, 1, 70, 151), (66, 131), dict(stride=(3, 9), padding=4), 2, id="long rows"),
        pytest.param((1, 2, 95, 61), (90, 50), dict(stride=5, padding=(2, 0)), 2, id="short rows"),
        pytest.param((2, 23, 25, 5), (23, 25), dict(channels_last=True), 2, id="channels last"),
        pytest.param((1, 2, 40, 9), (30, 9), dict(stride=4, padding=(3, 0)), 1, id="joined rows"),
    ],
)
def test_large_windows(rng, dtype, shape, size, options, launches):
    def count():
        return sum(k.launches for k in _kernels.all_kernels() if "pool_by_warp" in k.expression)

    # The first of many tied maxima wins, and so does the first NaN.
    ties = rng.integers(0, 400, shape).astype(dtype)
    awkward = np.where(rng.random(shape) < 3e-4, np.nan, -np.inf).astype(dtype)
    for name, x in [("max_pool", ties), ("max_pool", awkward), ("avg_pool", ties)]:
        pair, before = (getattr(po, f"{name}2d"), getattr(reference, name)), count()
        USUAL.check(*(partial(f, kernel_size=size, **options) for f in pair), x)
        assert count() - before == launches * len(gpu.VARIANTS[:2])


@pytest.mark.parametrize("layer", [po.lrn, partial(po.avg_pool2d, kernel_size=2)])
def test_a_misaligned_view_gives_the_same_bits(rng, layer):
    x = rng.standard_normal((2, 8, 4, 8), dtype="float32")
    shifted = np.concatenate([x.ravel()[:1], x.ravel()])
    backend = Backend("cuda-mode", gpu.VARIANTS[:1])
    [aligned] = backend.run(layer, x)
    [misaligned] = backend.run(lambda v: layer(v[1:].reshape(x.shape)), shifted)
    assert aligned.tobytes() == misaligned.tobytes()


@pytest.mark.parametrize(
    ("shape", "patch", "scales", "is_split"),
    [
        pytest.param((1, 2, 130, 900), (5, 9), (0.01, 0.02), True, id="several tiles"),
        pytest.param((1, 2, 21, 135), (13, 131), (0.9, 1.1), True, id="a wide patch, no packs"),
        pytest.param((1, 2, 19, 40), (150, 8), (5, 9), True, id="a tall patch, zoomed in"),
        pytest.param((2, 2, 9, 12), (4, 3), (0.4, 2), False, id="one block"),
        pytest.param((1, 3, 2500), (40,), (0.015, 0.03), True, id="a signal"),
        pytest.param((1, 2, 50, 9, 12), (2, 17, 3), (0.4, 2), True, id="planes out of reach"),
    ],
)
@pytest.mark.parametrize("varied", [False, True])
def test_cropping(rng, shape, patch, scales, is_split, varied):
    x, geometry = rng.standard_normal(shape, dtype="float32"), (shape[0], 2, len(patch))
    location = (rng.uniform(0.2, 0.8, geometry) * shape[2:]).astype("float32")
    scale = rng.uniform(*scales, geometry).astype("float32")
    window = np.full(geometry, 3), np.full(geometry, np.subtract(shape[2:], 2))
    options = dict(patch_shape=patch, window=window if varied else None, normalize=varied)
    others = ["crop_slope_sums"] * is_split + ["crop_depth"] * (len(patch) == 3)
    with launching("crop_planar", "crop_planar", "paste_planar", *others):
        pair = (partial(f, **options) for f in (po.attention_crop, reference.attention_crop))
        USUAL.check(*pair, x, location, scale)


def test_a_lone_normalized_pixel_has_no_slope(rng):
    x, geometry = (
        rng.standard_normal((1, 8, 1, 1), dtype="float32"),
        np.float32([[[40, 2], [0.05, 30]]]),
    )
    build = partial(po.attention_crop, patch_shape=9, normalize=True)
    values, dy = (x, geometry[:, 0], geometry[:, 1]), np.ones((1, 8, 9, 9), "float32")
    for y, _, *slopes in USUAL.run_pass(build, *values, upstream=dy):
        assert y.any() and not np.any(slopes)


def test_a_volume_is_not_read_beyond_the_reach(rng):
    x = rng.standard_normal((1, 2, 20, 6, 8), dtype="float32")
    geometry = np.float32([[9.5, 3, 4]]), np.ones((1, 3), "float32")
    y, pullback = reference.attention_crop(x, *geometry, 2)
    x[:, :, :6] = x[:, :, 14:] = np.nan
    build, dy = partial(po.attention_crop, patch_shape=2), np.ones(y.shape, "float32")
    for results in USUAL.run_pass(build, x, *geometry, upstream=dy):
        for result, expected in zip(results, [y, *pullback(dy)], strict=True):
            assert_close(result, expected, TOLERANCE["float32"])


@pytest.mark.parametrize(("index", "bad"), [(2, 0), (2, np.inf), (1, np.nan)])
def test_an_unusable_glimpse_spoils_its_patch_and_its_image(rng, index, bad):
    values = [rng.uniform(1, 2, s).astype("float32") for s in [(2, 2, 6, 8), *[(2, 3, 2)] * 2]]
    values[index][1, 1, 0] = bad
    build, spoilt = partial(po.attention_crop, patch_shape=4), np.arange(6).reshape(2, 3, 1) == 4
    for y, dx, *slopes in USUAL.run_pass(build, *values, upstream=np.ones((2, 3, 2, 4, 4), "f")):
        for result in (y, *slopes):
            assert (np.isnan(result.reshape(2, 3, -1)) == spoilt).all()
        assert np.isfinite(dx[0]).all() and np.isnan(dx[1]).all()


@pytest.mark.parametrize("index", [1, 2])
def test_one_geometry_gradient_alone(rng, index):
    values = [rng.uniform(0.5, 4, s).astype("float32") for s in [(2, 2, 6, 8), (2, 2), (2, 2)]]
    expected = reference.attention_crop(*values, 4)[1](np.ones((2, 2, 4, 4)))[index]
    inputs = symbols(values)
    gradient = pytensor.grad(po.attention_crop(*inputs, 4).sum(), inputs[index])
    function = pytensor.function(inputs, gradient, mode=po.cuda.mode(strict=True))
    assert_close(function(*values), expected, TOLERANCE["float32"])
