from functools import partial
from itertools import product

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pytensor_ops as po
from tests.support import strategies as some
from tests.support.backends import PERFORM, assert_close, first_line, graph_of, symbols
from tests.support.family import family
from tests.support.reference import first, last

METHODS, PADDINGS = ["nearest", "linear", "cubic"], ["zeros", "border", "reflection"]


def kernel(method, distance):
    """Of a distance that may be complex, for derivatives by complex steps."""
    d = distance * np.where(distance.real < 0, -1, 1)
    if method == "cubic":
        return np.where(d.real < 1, (1.25 * d - 2.25) * d * d + 1, -0.75 * (d - 1) * (d - 2) ** 2)
    return 1 - d if method == "linear" else 1 + 0 * d


def taps(coordinate, size, method, padding_mode, align_corners):
    """Each tap's pixel and weight, from the kernel on an image that is padded without end."""
    at = ((coordinate + 1) * (size - align_corners) - 1 + align_corners) / 2
    offsets = {"nearest": [0], "linear": [0, 1], "cubic": [-1, 0, 1, 2]}[method]
    for offset in offsets:
        pixel = (np.round if method == "nearest" else np.floor)(at.real).astype(int) + offset
        weight = kernel(method, at - pixel)
        if padding_mode == "zeros":
            weight = weight * ((pixel >= 0) & (pixel < size))
        if padding_mode == "reflection":
            period = max(2 * (size - align_corners), 1)
            pixel = np.minimum(pixel % period, period - 1 + align_corners - pixel % period)
        yield pixel.clip(0, size - 1), weight


def grid_sample(
    x, grid, method="linear", padding_mode="zeros", align_corners=False, channels_last=False
):
    x, grid = np.moveaxis(first(x, channels_last), 1, -1).astype(float), grid.astype(float)
    rank = grid.shape[-1]
    samples = np.arange(len(x)).reshape(-1, *[1] * rank)

    def corners(grid):
        options = method, padding_mode, align_corners
        axes = [taps(grid[..., -1 - d], x.shape[1 + d], *options) for d in range(rank)]
        for corner in product(*axes):
            pixels, weights = zip(*corner, strict=True)
            yield (samples, *pixels), np.prod(weights, axis=0)[..., None]

    def sample(grid):
        return sum(x[where] * weight for where, weight in corners(grid))

    def pullback(dy):
        dx, dy = np.zeros_like(x), np.moveaxis(first(dy, channels_last), 1, -1)
        for where, weight in corners(grid):
            np.add.at(dx, where, weight * dy)
        slopes = [(sample(grid + step).imag * dy).sum(-1) for step in np.eye(rank) * 1e-100j]
        return [last(np.moveaxis(dx, -1, 1), channels_last), np.stack(slopes, -1) * 1e100]

    return last(np.moveaxis(sample(grid), -1, 1), channels_last), pullback


def affine_grid(theta, size, align_corners=False):
    ends = [0 if n == 1 else 1 if align_corners else 1 - 1 / n for n in size]
    lines = [np.linspace(-end, end, n) for end, n in zip(ends, size, strict=True)]
    points = np.stack([*np.meshgrid(*lines, indexing="ij")[::-1], np.ones(size)], -1)
    rows = points.reshape(-1, len(size) + 1)

    def pullback(upstream):
        return [upstream.reshape(len(theta), len(rows), len(size)).mT @ rows]

    return np.einsum("...k,ndk->n...d", points, theta), pullback


def transformer(x, theta, **options):
    return po.grid_sample(x, po.affine_grid(theta, (2, 3)), **options)


def transformer_reference(x, theta, **options):
    grid, to_theta = affine_grid(theta, (2, 3))
    y, pullback = grid_sample(x, grid, **options)
    return y, lambda dy: [(both := pullback(dy))[0], *to_theta(both[1])]


FAMILIES = [
    family(
        "spatial_transformer",
        transformer,
        transformer_reference,
        (2, 4, 3, 2),
        (2, 2, 3),
        per_sample=2,
        method="cubic",
        padding_mode="reflection",
        channels_last=True,
    )
]
LARGE = {
    "grid_sample": (po.grid_sample, (1, 40, 30, 30), (1, 50, 50, 2)),
    "grid_sample_few_channels": (po.grid_sample, (1, 3, 60, 60), (1, 90, 90, 2)),
    "affine_grid": (partial(po.affine_grid, size=(300, 200)), (2, 2, 3)),
}


def other_graphs(dtype):
    def sample_and_gradients(x, grid):
        return [y := po.grid_sample(x, grid), *pytensor.grad(y.sum(), [x, grid])]

    # More points than one block sorts.
    grid = np.linspace(-1, 1, 4200, dtype=dtype).reshape(1, 30, 70, 2)
    yield graph_of(sample_and_gradients, np.ones((1, 1, 3, 2), dtype), grid)


def check(backend, x, grid, **options):
    # A slope is a difference of pixels, times half of an axis's size.
    scale = max(x.shape[1:]) / 2
    backend.check(
        partial(po.grid_sample, **options),
        partial(grid_sample, **options),
        x,
        grid,
        least_scale=scale,
    )


def some_grid(rng, batch, size, dtype, reach=1.3):
    """Odd multiples of 2**-12, which are exact in float32 and never on a kink or a tie."""
    steps = np.floor(rng.uniform(-reach, reach, (batch, *size, len(size))) * 2**11)
    return ((2 * steps + 1) / 2**12).astype(dtype)


@given(st.data(), st.integers(1, 3), some.dtypes, st.booleans(), st.booleans())
def test_random(device, data, rank, dtype, align_corners, channels_last):
    rng = np.random.default_rng(data.draw(st.integers(0, 999)))
    batch, channels = data.draw(st.integers(1, 3)), data.draw(st.sampled_from([1, 2, 3, 4, 7, 18]))
    lengths = st.integers(1, 4) | st.integers(1, {1: 400, 2: 20, 3: 6}[rank])
    sizes, points = (data.draw(some.per_axis(lengths, rank)) for _ in range(2))
    x = data.draw(some.arrays(some.data_shape(batch, channels, sizes, channels_last), dtype))
    check(
        device.once(),
        x,
        some_grid(rng, batch, points, dtype, data.draw(st.sampled_from([1, 1.5, 6]))),
        method=data.draw(st.sampled_from(METHODS)),
        padding_mode=data.draw(st.sampled_from(PADDINGS)),
        align_corners=align_corners,
        channels_last=channels_last,
    )


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("batch", "channels", "sizes", "points"),
    [
        (1, 83, (9, 8), (20, 17)),
        (8, 70, (5,), (9,)),
        (1, 13, (140, 130), (40, 30)),
        (1, 2, (7,), (2500,)),
    ],
)
def test_each_division_of_the_work(device, rng, batch, channels, sizes, points, channels_last):
    x = rng.standard_normal(some.data_shape(batch, channels, sizes, channels_last), "float32")
    check(device.once(), x, some_grid(rng, batch, points, "float32"), channels_last=channels_last)


def test_linkers(backend, rng):
    def build(x, theta):
        grid = po.affine_grid(theta, x.shape[2:], align_corners=True)
        return po.grid_sample(x, grid, padding_mode="border", align_corners=True)

    def reference(x, theta):
        grid, to_theta = affine_grid(theta, x.shape[2:], True)
        y, pullback = grid_sample(x, grid, "linear", "border", True)
        return y, lambda dy: [(both := pullback(dy))[0], *to_theta(both[1])]

    backend.check(
        build, reference, *(rng.standard_normal(s, "float32") for s in [(2, 3, 4, 5, 6), (2, 3, 4)])
    )


@pytest.mark.parametrize("rank", [1, 3])
def test_second_derivatives(rng, rank):
    values = rng.standard_normal((1, 2) + (3,) * rank), some_grid(rng, 1, (2,) * rank, "float64")
    report = po.check_op(
        po.grid_sample, *values, modes=[PERFORM.mode], reference=lambda *v: grid_sample(*v)[0]
    )
    assert set(report.values()) == {"passed"}, report


def run_line(device, coordinates, channels=1, **options):
    """A pass over the image [1, 2, 4] in each channel, with dy of ones."""
    x = np.tile(np.float32([1, 2, 4]), (1, channels, 1))
    grid = np.float32(coordinates).reshape(1, -1, 1)
    upstream = np.ones((1, channels, grid.size), "float32")
    for y, dx, dgrid in device.run_pass(
        partial(po.grid_sample, **options), x, grid, upstream=upstream
    ):
        yield y[0, -1], dx[0, -1], dgrid.ravel() / channels


@pytest.mark.parametrize("channels", [1, 8])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("padding_mode", "low", "high"), [("zeros", 0, 0), ("replicate", 1, 4)])
def test_far_coordinates(device, channels, method, padding_mode, low, high):
    far = [-np.inf, -3e38, -1e10, 1e10, 3e38, np.inf]
    for y, dx, dgrid in run_line(device, far, channels, method=method, padding_mode=padding_mode):
        assert y.tolist() == [low] * 3 + [high] * 3
        assert dx.tolist() == [3 * low, 0, 3 * low]
        assert not dgrid.any()


@pytest.mark.parametrize("channels", [1, 8])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("padding_mode", PADDINGS)
def test_a_point_without_a_place_is_nan(device, channels, method, padding_mode):
    bad = [np.nan, *[np.inf, -np.inf] * (padding_mode == "reflection")]
    options = dict(method=method, padding_mode=padding_mode)
    for y, dx, dgrid in run_line(device, [0, *bad], channels, **options):
        assert y[0] == 2 and np.isnan(y[1:]).all()
        assert dx.tolist() == [0, 1, 0]
        assert np.isnan(dgrid).tolist() == [False] + [method != "nearest"] * len(bad)


@pytest.mark.parametrize("method", METHODS)
def test_far_reflections_stay_in_the_image(device, method):
    for results in run_line(
        device, [1e10, -1e10, 3e38, 12345678], method=method, padding_mode="reflection"
    ):
        assert all(np.isfinite(result).all() for result in results)
        assert results[1].sum() == pytest.approx(4)


def test_ties_and_kinks_are_pytorch_s(device):
    for y, *_ in run_line(device, [-0.5, 0.5], method="nearest", align_corners=True):
        assert y.tolist() == [1, 4]
    for padding_mode, slopes in [("zeros", [1, 2, -4]), ("border", [0, 2, 0])]:
        for *_, dgrid in run_line(
            device, [-1, 0, 1], padding_mode=padding_mode, align_corners=True
        ):
            assert dgrid.tolist() == slopes


def test_padding_hides_an_infinite_edge(device):
    x, grid = np.full((1, 1, 2, 2), np.inf), np.array([[[[3.0, 0], [0, -3]]]])
    for y, _, dgrid in device.run_pass(po.grid_sample, x, grid, upstream=np.ones((1, 1, 1, 2))):
        assert not y.any() and not dgrid.any()


def test_the_image_s_gradient_has_the_same_bits_in_any_order_of_threads(device, rng):
    x, grid = rng.standard_normal((1, 2, 3, 3), "float32"), some_grid(rng, 1, (20, 30), "float32")
    upstream = rng.standard_normal((1, 2, 20, 30), "float32")
    function = device.compile_pass(po.grid_sample, [x, grid])
    runs = [list(device.calls(function, x, grid, upstream)) for _ in range(2)]
    np.testing.assert_equal(*runs)
    if device.device == "cuda":  # Its second variant runs the threads backwards.
        np.testing.assert_equal(*runs[0][:2])


@pytest.mark.parametrize(("channels", "points"), [(0, 3), (2, 0)])
def test_no_channels_or_no_points(device, channels, points):
    values = np.ones((2, channels, 4)), np.zeros((2, points, 1))
    for y, *gradients in device.run_pass(
        po.grid_sample, *values, upstream=np.ones((2, channels, points))
    ):
        assert y.shape == (2, channels, points)
        np.testing.assert_equal(gradients, [0 * value for value in values])


@given(st.data(), st.integers(1, 3), some.dtypes, st.booleans())
def test_random_affine_grid(device, data, rank, dtype, align_corners):
    size = data.draw(some.per_axis(st.integers(1, 3) | st.integers(1, 60 // rank**2), rank))
    theta = data.draw(some.arrays((data.draw(st.integers(1, 3)), rank, rank + 1), dtype))
    options = dict(size=size, align_corners=align_corners)
    device.once().check(
        partial(po.affine_grid, **options), partial(affine_grid, **options), theta, least_scale=1
    )


def test_an_affine_grid_in_several_parts(device, rng):
    builds = (partial(build, size=(11, 23, 29)) for build in (po.affine_grid, affine_grid))
    device.once().check(*builds, rng.standard_normal((2, 3, 4), "float32"))


def test_an_identity_map_gives_the_image(rng):
    [x], value = symbols([image := rng.standard_normal((1, 2, 5, 4))]), np.eye(2, 3)[None]
    y = po.grid_sample(x, po.affine_grid(value, x.shape[2:]))
    assert_close(PERFORM.function([x], y)(image), image, 1e-14)


def test_a_symbolic_size():
    theta, height, x = pt.tensor3(), pt.iscalar(), pt.tensor(shape=(None, 3, None, 7))
    assert po.affine_grid(theta, x.shape[2:]).type.shape == (None, None, 7, 2)
    function = PERFORM.function([theta, height], po.affine_grid(theta, (height, 3)))
    assert function(np.ones((1, 2, 3)), 4).shape == (1, 4, 3, 2)
    message = first_line(ValueError, function, np.ones((1, 2, 3)), -1)
    assert message == "affine_grid: size must be at least 1, but is not on spatial axis 0"


X, GRID, THETA = np.ones((2, 3, 4, 5)), np.zeros((2, 6, 7, 2)), np.ones((2, 2, 3))


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ([X, GRID[:1]], "grid must have shape (2, 6, 7, 2), got (1, 6, 7, 2)"),
        ([X, GRID[..., :1]], "grid must have shape (2, 6, 7, 2), got (2, 6, 7, 1)"),
        ([X[..., :0], GRID], "x must not have an empty spatial axis, got shape (2, 3, 4, 0)"),
    ],
)
def test_bad_shape(device, bad, message):
    device.check_error(po.grid_sample, [X, GRID], bad, f"grid_sample: {message}")


@pytest.mark.parametrize(
    ("name", "change", "kind", "message"),
    [
        ("grid_sample", dict(method="bilinear"), ValueError, "method must be one of"),
        ("grid_sample", dict(padding_mode="wrap"), ValueError, "padding_mode must be one of"),
        ("grid_sample", dict(align_corners=None), TypeError, "align_corners must be True or False"),
        ("grid_sample", dict(grid=GRID[0]), TypeError, "grid must have 4 dimensions"),
        (
            "grid_sample",
            dict(x=pt.tensor(shape=(2, 1, 2**15, 2**16))),
            ValueError,
            "x must have at most",
        ),
        (
            "affine_grid",
            dict(size=X.shape),
            ValueError,
            "size must have one entry per spatial axis",
        ),
        ("affine_grid", dict(size=(2.0, 3)), TypeError, "size must be a constant integer"),
        ("affine_grid", dict(size=-2), ValueError, "size must be at least 1, got -2"),
        ("affine_grid", dict(theta=pt.tensor3(), size=3), ValueError, "size must have one entry"),
        (
            "affine_grid",
            dict(theta=THETA[..., :2]),
            ValueError,
            r"theta must have shape \(2, 2, 3\)",
        ),
        ("affine_grid", dict(theta=np.ones((1, 4, 5))), ValueError, "theta must be for 1 to 3"),
    ],
)
def test_bad_argument(name, change, kind, message):
    good = dict(x=X, grid=GRID) if name == "grid_sample" else dict(theta=THETA, size=(2, 3))
    with pytest.raises(kind, match=f"^{name}: {message}"):
        getattr(po, name)(**good | change)
