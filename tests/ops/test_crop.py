from functools import partial

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pytensor_ops as po
from tests.support import reference
from tests.support import strategies as some
from tests.support.backends import (
    FRAMEWORK,
    PERFORM,
    TOLERANCE,
    Backend,
    assert_close,
    graph_of,
    named,
    symbols,
)
from tests.support.family import family


def over_the_image(values, rng):
    x, location, scale = values
    # One axis on each side of the kink at 1.
    return x, location + 3, rng.uniform([0.4, 1.2], [0.8, 1.8], scale.shape)


FAMILIES = [
    family(
        "crop",
        po.attention_crop,
        reference.attention_crop,
        (2, 2, 7, 6),
        (2, 2),
        (2, 2),
        per_sample=3,
        adjust=over_the_image,
        patch_shape=(3, 4),
    ),
    family(
        "paste",
        po.attention_paste,
        reference.attention_paste,
        (2, 2, 3, 2, 2),
        (2, 2, 2),
        (2, 2, 2),
        per_sample=3,
        adjust=over_the_image,
        image_shape=(5, 4),
        normalize=True,
        channels_last=True,
    ),
]
LARGE = {
    "crop": (partial(po.attention_crop, patch_shape=30), (3, 12, 50, 50), (3, 2), (3, 2)),
    "paste": (
        lambda patch, at, zoom: po.attention_paste(
            patch, at + 20, abs(zoom), (50, 50), normalize=True
        ),
        (3, 4, 12, 20, 20),
        (3, 4, 2),
        (3, 4, 2),
    ),
}


def other_graphs(dtype):
    yield graph_of(lambda v: list(po.crop_window([9], v, v, [2])), np.ones((3, 1), dtype))

    def slope_in_a_volume(x, at):
        return [pytensor.grad(po.attention_crop(x, at, at, (2, 5, 2)).sum(), at)]

    yield graph_of(slope_in_a_volume, np.ones((1, 2, 8, 3, 3), dtype), np.ones((1, 3), dtype))


def check(backend, patch_shape, *values, **options):
    def with_window(crop):
        return lambda x, at, zoom, *window: crop(
            x, at, zoom, patch_shape, window=window or None, **options
        )

    crops = map(with_window, (po.attention_crop, reference.attention_crop))
    backend.check(*crops, *values, least_scale=1)


def sample(rng, dtype, shape, scales=(0.2, 1.6)):
    per_axis = (shape[0], len(shape) - 2)
    location = rng.uniform(-0.1, 1.1, per_axis) * shape[2:]
    values = rng.standard_normal(shape), location, rng.uniform(*scales, per_axis)
    return [value.astype(dtype) for value in values]


def some_window(rng, shape):
    return np.sort(rng.integers(0, np.add(shape[2:], 1), (2, shape[0], len(shape) - 2)), axis=0)


@pytest.mark.parametrize(
    ("shape", "patch", "windowed"),
    [((3, 2, 50), 7, True), ((3, 2, 30, 90), (5, 19), False), ((2, 2, 9, 12, 11), (3, 4, 5), True)],
)
def test_linkers(backend, dtype, rng, shape, patch, windowed):
    check(
        backend, patch, *sample(rng, dtype, shape), *(some_window(rng, shape) if windowed else ())
    )


def test_channels_divided_among_tasks(device, dtype, rng):
    check(device.once(), (24, 20), *sample(rng, dtype, (2, 45, 70, 130), scales=(0.15, 0.4)))


@given(st.data(), st.integers(1, 3), some.dtypes, st.booleans())
def test_random(device, data, rank, dtype, windowed):
    rng = np.random.default_rng(data.draw(st.integers(0, 999)))
    batch, channels = data.draw(st.integers(1, 4)), data.draw(st.sampled_from([1, 2, 3, 18]))
    shape = (batch, channels, *data.draw(some.spatial_sizes(rank)))
    scales = data.draw(st.sampled_from([(0.02, 0.2), (0.2, 2), (1, 1), (1, 9)]))
    values = [data.draw(some.arrays(shape, dtype)), *sample(rng, dtype, shape, scales)[1:]]
    patch = data.draw(some.per_axis(st.integers(1, 40 // rank), rank))
    check(device, patch, *values, *(some_window(rng, shape) if windowed else ()))


def in_glimpses(values, count):
    """Arrays for `count` times the batch, as that many glimpses of each image."""
    return [v.reshape(len(v) // count, count, v.shape[1]) for v in values]


@given(st.data(), st.integers(1, 3), some.dtypes, st.booleans(), st.booleans())
def test_random_options(device, data, rank, dtype, windowed, channels_last):
    rng = np.random.default_rng(data.draw(st.integers(0, 999)))
    batch, glimpses, channels = (data.draw(st.sampled_from([1, 2, 3])) for _ in range(3))
    sizes, patch = (data.draw(some.per_axis(st.integers(1, n // rank), rank)) for n in (40, 18))
    shape = (batch * glimpses, channels, *sizes)
    scales = data.draw(st.sampled_from([(0.05, 0.3), (0.3, 2), (1, 1)]))
    geometry = [
        *sample(rng, dtype, shape, scales)[1:],
        *(some_window(rng, shape) if windowed else ()),
    ]
    x = data.draw(some.arrays(some.data_shape(batch, channels, sizes, channels_last), dtype))
    options = dict(normalize=data.draw(st.booleans()), channels_last=channels_last)
    check(device.once(), patch, x, *in_glimpses(geometry, glimpses), **options)


@pytest.mark.parametrize("mode", named("cuda-mode", "native-mode", FRAMEWORK))
def test_glimpses_in_their_own_windows(mode, rng):
    x, *geometry = sample(rng, "float64", (6, 2, 12, 9))
    values = [x[:2], *in_glimpses(geometry, 3), np.array([[12, 9], [7, 5]])]

    def ours(x, at, zoom, sizes):
        window = po.crop_window(sizes, at, zoom, (4, 3), cutoff=0)
        return po.attention_crop(x, at, zoom, (4, 3), window=window, normalize=True)

    bounds = po.crop_window(values[3].repeat(3, 0), *geometry, (4, 3), cutoff=0)
    window = in_glimpses([bound.eval(mode=PERFORM.mode) for bound in bounds], 3)
    Backend(mode).check(
        ours,
        lambda *v: reference.attention_crop(*v[:3], (4, 3), window=window, normalize=True),
        *values,
    )


def test_normalized_second_derivatives_in_a_window(device, rng):
    window = np.ones((2, 1), int), np.full((2, 1), 4)
    values = rng.standard_normal((2, 2, 5)), np.array([[0.7], [3.2]]), np.array([[0.6], [1.7]])
    build = partial(po.attention_crop, patch_shape=3, window=window, normalize=True)
    report = po.check_op(build, *values, modes=[device.mode])
    assert set(report.values()) == {"passed"}, report


@pytest.mark.parametrize("scale", [1e-44, 0.1, 1, 3])
def test_a_constant_image_gives_a_constant_patch_where_it_is_reached(device, dtype, scale):
    x, location = np.full((2, 1, 9, 9), 5, dtype), np.array([[0, 8.2], [4, 1e3]], dtype)
    scales = np.array([[scale, scale], [1, 1]], dtype)
    build = partial(po.attention_crop, patch_shape=3, normalize=True)
    for y, dx, *slopes in device.run_pass(build, x, location, scales, upstream=x[..., :3, :3]):
        np.testing.assert_allclose(y[0], 5, rtol=1e-6)
        np.testing.assert_allclose(np.array(slopes)[:, 0], 0, atol=1e-3)
        assert not y[1].any() and not dx[1].any() and not np.array(slopes)[:, 1].any()


def test_an_unusable_glimpse_spoils_its_patch_and_its_image(device, rng):
    x, *geometry = sample(rng, "float64", (6, 2, 9))
    location, scale = in_glimpses(geometry, 3)
    scale[1, 1] = -1
    build, upstream = partial(po.attention_crop, patch_shape=4), np.ones((2, 3, 2, 4))
    for y, dx, *slopes in device.run_pass(build, x[:2], location, scale, upstream=upstream):
        for result in (y, *slopes):
            assert (np.isnan(result.reshape(2, 3, -1)) == (scale < 0)).all()
        assert np.isfinite(dx[0]).all() and np.isnan(dx[1]).all()


def test_no_glimpses_paste_a_blank_image(device):
    values = np.ones((2, 0, 3, 4)), np.ones((2, 0, 1)), np.ones((2, 0, 1))
    for image in device.run(partial(po.attention_paste, image_shape=5), *values):
        np.testing.assert_array_equal(image, np.zeros((2, 3, 5)), strict=True)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_pasting_is_the_adjoint_of_cropping(device, rng, rank):
    x, *geometry = sample(rng, "float64", shape := (2, 3, 9, 8, 7)[: 2 + rank])
    patch = rng.standard_normal(shape[:2] + (4,) * rank)
    window = np.full((2, rank), 1), np.full((2, rank), 6)

    def both(x, patch, *geometry):
        pasted = po.attention_paste(patch, *geometry, x.shape[2:], window=window)
        return [
            (pasted * x).sum(),
            (po.attention_crop(x, *geometry, 4, window=window) * patch).sum(),
        ]

    for one, other in device.run(both, x, patch, *geometry):
        assert one != 0 and one == pytest.approx(other, rel=1e-12)


def test_bad_paste(device):
    def paste(patch, location, size):
        return po.attention_paste(patch, location, location, size)

    good = [np.ones((2, 1, 3)), np.ones((2, 1)), np.array(5)]
    for index, bad, message in [
        (0, np.ones((2, 1, 0)), "patch must have no empty spatial axis, got shape (2, 1, 0)"),
        (1, np.ones((3, 1)), "location must have shape (2, 1), got (3, 1)"),
    ]:
        values = [*good[:index], bad, *good[index + 1 :]]
        device.check_error(paste, good, values, f"attention_paste: {message}")
    function = device.function(inputs := symbols(good), paste(*inputs))
    with pytest.raises(ValueError, match="image_shape must be at least 1, but is not on spatial"):
        function(*good[:2], -1)
    with pytest.raises(TypeError, match=r"patch must have 4 to 6 dimensions, \(batch, glimpses, c"):
        paste(good[0], np.ones((2, 4, 1)), 5)


@pytest.mark.parametrize("index", [1, 2])
def test_one_geometry_gradient_alone(linker, rng, index):
    values = sample(rng, "float64", (3, 2, 20, 21))
    inputs = symbols(values)
    gradient = pytensor.grad(po.attention_crop(*inputs, 4).sum(), inputs[index])
    function = linker.function(inputs, gradient)
    outputs = [n.outputs for n in function.maker.fgraph.apply_nodes if "Geometry" in str(n.op)]
    assert list(map(len, outputs)) == [1]
    expected = reference.attention_crop(*values, 4)[1](np.ones((3, 2, 4, 4)))[index]
    for result in linker.calls(function, *values):
        assert_close(result, expected, TOLERANCE["float64"])


def run_pass(backend, dtype, x, location, scale, patch=4):
    values = [np.array(v, dtype) for v in (x, location, scale)]
    upstream = np.ones(x.shape[:2] + (patch,) * (x.ndim - 2), dtype)
    return backend.run_pass(
        partial(po.attention_crop, patch_shape=patch), *values, upstream=upstream
    )


@pytest.mark.parametrize(
    ("location", "scale"), [(1e9, 1), (-3e38, 0.5), (4, 1e-30), (4, 1e-44), (1e30, 1e-30)]
)
def test_far_or_tiny_is_finite_and_near_zero(backend, dtype, location, scale):
    x = np.ones((1, 1, 9, 9))
    for y, *gradients in run_pass(backend, dtype, x, [[location, 4]], [[scale, 1]]):
        assert np.abs(y).max() < 1e-20
        assert all(np.isfinite(gradient).all() for gradient in gradients)


def test_gradient_at_a_tiny_scale_is_the_limit(backend):
    # Each weight is then scale * 2 * normal_density(2 * offset).
    limit = 9 * 2 * np.exp(-2 * (np.arange(4) - 1.5) ** 2).sum() / np.sqrt(2 * np.pi)
    for *_, dscale in run_pass(backend, "float32", np.ones((1, 1, 9)), [[4]], [[1e-30]]):
        np.testing.assert_allclose(dscale, [[limit]], rtol=1e-5)


@pytest.mark.parametrize("scale", [0.13, 0.5, 1, 2.7, 1e30])
def test_symmetric_image_gives_a_symmetric_patch(backend, rng, scale):
    half = rng.standard_normal((1, 1, 10, 10))
    x = np.pad(half, [(0, 0), (0, 0), (0, 10), (0, 10)], "symmetric")
    for y, *_ in run_pass(backend, "float64", x, [[9.5, 9.5]], [[scale, scale]]):
        assert y.any()
        np.testing.assert_allclose(y, y[..., ::-1, ::-1], atol=1e-14)


@pytest.mark.parametrize(
    ("index", "bad"), [(2, 0), (2, -1), (2, np.nan), (2, np.inf), (1, np.nan), (1, -np.inf)]
)
def test_unusable_geometry_spoils_only_its_sample(backend, rng, index, bad):
    values = sample(rng, "float64", (3, 2, 9, 9))
    good = run_pass(backend, "float64", *values)
    values[index][1, 1] = bad
    for results, before in zip(run_pass(backend, "float64", *values), good, strict=True):
        for result, expected in zip(results, before, strict=True):
            assert np.isnan(result[1]).all()
            np.testing.assert_array_equal(result[::2], expected[::2])


def test_unreached_nan_has_no_effect(backend, dtype, rng):
    x = rng.standard_normal((1, 2, 60, 60))
    geometry = [[30, 30]], [[1, 0.5]]
    clean = run_pass(backend, dtype, x, *geometry)
    reached = np.full(x.shape, np.nan)
    reached[..., 24:37, 18:43] = x[..., 24:37, 18:43]
    for results, expected in zip(run_pass(backend, dtype, reached, *geometry), clean, strict=True):
        for result, value in zip(results, expected, strict=True):
            np.testing.assert_array_equal(result, value)


def test_nan_reaches_only_nearby_patch_pixels(device):
    x = np.ones((1, 1, 40, 40))
    x[0, 0, 5, 5] = np.nan
    for y, *_ in run_pass(device, "float32", x, [[19.5, 19.5]], [[1, 1]], patch=40):
        assert (
            np.argwhere(np.isnan(y[0, 0])).tolist() == (np.argwhere(np.ones((7, 7))) + 2).tolist()
        )


def test_geometry_keeps_its_precision_far_into_a_signal(device, rng):
    x = rng.standard_normal((1, 1, 3_000_000), dtype="float32")
    location, scale = np.array([[2_999_000.25]], "float32"), np.array([[0.37]], "float32")
    expected = reference.attention_crop(x[..., -2000:], location - 2_998_000, scale, 16)[0]
    for y in device.run(partial(po.attention_crop, patch_shape=16), x, location, scale):
        assert_close(y, expected, 1e-6)


def test_an_image_too_large_to_read_is_not_read(native):
    x = np.broadcast_to(np.float32(2), (1, 1, 2**28, 2**28))
    geometry = np.full((1, 2), 1e6, "float32"), np.full((1, 2), 0.5, "float32")
    for y in native.run(partial(po.attention_crop, patch_shape=4), x, *geometry):
        np.testing.assert_allclose(y, 2, rtol=1e-5)


def test_empty_image_gives_zeros(backend):
    for y, dx, *others in run_pass(backend, "float64", np.ones((1, 2, 0, 5)), [[0, 2]], [[1, 1]]):
        assert (y.shape, dx.shape) == ((1, 2, 4, 4), (1, 2, 0, 5))
        assert not y.any() and not np.any(others)


def test_a_third_geometry_derivative_says_so():
    location = pt.matrix()
    value = po.attention_crop(pt.tensor3(), location, pt.matrix(), 3)
    for _ in range(2):
        value = pytensor.grad(value.sum(), location)
    with pytest.raises(pytensor.gradient.NullTypeGradError, match="two derivatives"):
        pytensor.grad(value.sum(), location)


@pytest.mark.parametrize("per_sample", [False, True])
def test_window(backend, dtype, rng, per_sample):
    _, location, scale = sample(rng, dtype, (50, 1, 40, 70))
    sizes = rng.integers(1, 80, (50, 2)) if per_sample else np.array([40, 70])
    half = np.array([6, 9]) / 2 / scale + 2.5 * 0.5 / np.minimum(scale.astype(float), 1)
    start = np.clip(np.floor(location - half), 0, sizes - 1).astype("int64")
    stop = np.clip(np.ceil(location + half), start + 1, sizes).astype("int64")
    build = partial(po.crop_window, patch_shape=(6, 9), cutoff=2.5)
    for results in backend.run(lambda *v: list(build(*v)), sizes, location, scale):
        np.testing.assert_array_equal(results, [start, stop], strict=True)


def test_window_is_never_empty_or_outside(backend):
    awkward = [np.nan, np.inf, -np.inf, 0, -1, 1e-320, 1e300, -1e300, 3]
    location, scale = (grid.reshape(-1, 1) for grid in np.meshgrid(awkward, awkward))
    for start, stop in backend.run(lambda *v: list(po.crop_window([7], *v, [4])), location, scale):
        assert np.all((start >= 0) & (start < stop) & (stop <= 7))


def test_gradients_pass_a_computed_window(backend, rng):
    values = sample(rng, "float64", (3, 2, 30, 30))

    def ours(x, at, zoom):
        window = po.crop_window(x.shape[2:], at, zoom, (4, 4), cutoff=0)
        return po.attention_crop(x, at, zoom, (4, 4), window=window)

    window = [v.eval(mode=PERFORM.mode) for v in po.crop_window((30, 30), *values[1:], 4, cutoff=0)]
    backend.check(ours, partial(reference.attention_crop, patch_shape=4, window=window), *values)
