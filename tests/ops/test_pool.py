from functools import partial

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from threadpoolctl import threadpool_limits

import pytensor_ops as po
from tests.support import reference
from tests.support import strategies as some
from tests.support.backends import PERFORM, REWRITTEN, graph_of, symbols
from tests.support.family import WINDOW, family

FAMILIES = [
    family(
        "max_pool",
        po.max_pool2d,
        reference.max_pool,
        (2, 2, 6, 5),
        kernel_size=(3, 2),
        padding=1,
        ceil_mode=True,
        **WINDOW,
    ),
    family(
        "avg_pool",
        po.avg_pool2d,
        reference.avg_pool,
        (2, 6, 5, 2),
        kernel_size=(3, 2),
        padding=1,
        ceil_mode=True,
        channels_last=True,
        **WINDOW,
    ),
]
LARGE = {
    "max_pool": (partial(po.max_pool2d, kernel_size=3, stride=1), (2, 9, 150, 150)),
    "avg_pool": (partial(po.avg_pool2d, kernel_size=3, stride=2), (2, 9, 150, 150)),
}


def other_graphs(dtype):
    x = np.ones((1, 1, 300), dtype)
    yield graph_of(lambda x: [po.max_pool1d(x, 300), po.avg_pool1d(x, 300), po.max_pool1d(x, 4)], x)
    yield graph_of(lambda x: [pytensor.grad((po.max_pool1d(x, 3) ** 2).sum(), x)], x)
    for integers in (f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)):
        yield graph_of(lambda x: [po.max_pool1d(x, 2)], np.ones((1, 1, 2), integers))

    def square_windows(x):
        ys = [
            po.max_pool2d(x, size, stride=stride, padding=(size - 1) // 2, channels_last=last)
            for size, stride in [(2, 2), (3, 2), (3, 1), (5, 1)]
            for last in (False, True)
        ]
        return [*ys, *(pytensor.grad(None, x, known_grads={y: y}) for y in ys)]

    for shape in [(1, 3, 3, 4), (1, 3, 3, 3)]:
        yield graph_of(square_windows, np.ones(shape, dtype))


def check(backend, name, x, **options):
    ours = getattr(po, f"{name}{x.ndim - 2}d")
    backend.check(partial(ours, **options), partial(getattr(reference, name), **options), x)


def check_indices(backend, x, **options):
    pool = partial(getattr(po, f"max_pool{x.ndim - 2}d"), return_indices=True, **options)
    values, indices = reference.max_pool(x, **options)[0], reference.max_pool_indices(x, **options)
    for results in backend.run(lambda x: list(pool(x)), x):
        np.testing.assert_array_equal(results[0], values, strict=True)
        np.testing.assert_array_equal(results[1], indices, strict=True)


CASES = [
    ((2, 19, 33), dict(kernel_size=3, stride=2, padding="same")),
    ((2, 11, 12, 5), dict(kernel_size=(3, 2), padding=1, ceil_mode=True, channels_last=True)),
    ((2, 3, 6, 7, 8), dict(kernel_size=2, stride=1, dilation=(1, 2, 3))),
]


@pytest.mark.parametrize("name", ["max_pool", "avg_pool"])
@pytest.mark.parametrize(("shape", "options"), CASES)
def test_linkers(backend, dtype, rng, name, shape, options):
    check(backend, name, rng.standard_normal(shape, dtype=dtype), **options)


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_indices(backend, rng, dtype):
    shape, options = CASES[1]
    check_indices(backend, rng.integers(0, 9, shape).astype(dtype), **options)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 9, 90, 70), dict(kernel_size=3, stride=2, padding=1)),
        ((1, 1, 150, 130), dict(kernel_size=3, stride=2, padding=1, ceil_mode=True)),
        ((1, 2, 131, 60), dict(kernel_size=4, stride=1, padding="same")),
        ((1, 3, 5000), dict(kernel_size=2, stride=5)),
        ((1, 1, 40, 21, 20), dict(kernel_size=2, dilation=2, stride=3)),
        ((2, 3, 23, 21), dict(kernel_size=17, stride=5, padding=16)),
        ((1, 2, 1100, 1000), dict(kernel_size=(1100, 1000))),
    ],
)
def test_several_tiles(device, rng, dtype, shape, options, channels_last):
    x = reference.last(rng.standard_normal(shape, dtype=dtype) + 1, channels_last).copy()
    options, device = options | dict(channels_last=channels_last), device.once()
    check(device, "max_pool", x, **options)
    check(device, "avg_pool", x, count_include_pad=False, **options)
    check_indices(device, x, **options)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("shape", "kernel", "stride", "padding"),
    [
        pytest.param((1, 1, 3001), 700, 650, 300, id="lanes of taps"),
        pytest.param((1, 2, 900), 101, 1, 50, id="long and overlapping"),
        pytest.param((1, 1, 70, 45), (33, 40), (9, 2), 3, id="lanes of taps, then a second step"),
        pytest.param((1, 1, 300, 3), 2, 1, 1, id="lanes of rows"),
        pytest.param((2, 1, 40, 37), (5, 37), (2, 1), (2, 0), id="whole rows"),
        pytest.param((3, 300, 3, 4), 3, 1, 1, id="many small planes"),
        pytest.param((1, 19, 6, 7, 8), (4, 3, 5), (1, 2, 1), 1, id="a step for each axis"),
        pytest.param((1, 3, 4, 40000), (1, 2), (3, 35000), 0, id="tiles that no window holds"),
    ],
)
def test_each_way_of_filling_vectors(rng, dtype, shape, kernel, stride, padding, channels_last):
    x = reference.last(rng.standard_normal(shape, dtype=dtype), channels_last).copy()
    options = dict(kernel_size=kernel, stride=stride, padding=padding, channels_last=channels_last)
    check(PERFORM, "avg_pool", x, count_include_pad=False, **options)
    # Ties in every window, and two NaNs.
    x = x.round().clip(max=1)
    x.flat[[x.size // 3, x.size // 3 + 2]] = np.nan
    check(PERFORM, "max_pool", x, **options)
    check_indices(PERFORM, x, **options)


@pytest.mark.parametrize("pool", [po.max_pool2d, po.avg_pool2d])
@pytest.mark.parametrize(("kernel", "stride"), [(2048, 1), ((1, 2000), 1), (64, 64), (5, 1)])
def test_workspace_is_far_below_the_input(pool, kernel, stride):
    x = np.ones((1, 1, 2048, 2048), "float32")
    build = partial(pool, kernel_size=kernel, stride=stride)
    run, upstream = PERFORM.compile_pass(build, [x]), np.ones(build(x).type.shape, "float32")
    po.release_memory()
    with threadpool_limits(1, user_api="openmp"):
        run(x, upstream)
    # The pool keeps what the call used. Its outputs are NumPy's.
    assert po.release_memory() < x.nbytes / 4


def test_sizes_beyond_int16_under_the_python_linker(rng):
    x = pt.tensor(shape=(1, 1, None))
    gradient = pytensor.grad(po.max_pool1d(x, 2500).sum(), x)
    value = rng.standard_normal((1, 1, 50000))
    windows = value.reshape(20, 2500)
    result = pytensor.function([x], gradient, mode=REWRITTEN)(value)
    np.testing.assert_array_equal(result.reshape(20, 2500), windows == windows.max(1)[:, None])


@st.composite
def poolings(draw):
    rank, last = draw(st.integers(1, 3)), draw(st.booleans())
    sizes = draw(some.spatial_sizes(rank))
    kernel = draw(some.per_axis(st.integers(1, 7 - rank), rank))
    dilation = draw(some.per_axis(st.sampled_from([1, 1, 2, 3]), rank))
    sides = [st.integers(0, span - 1) for span in reference.spans(kernel, dilation)]
    options = dict(
        kernel_size=kernel,
        stride=draw(st.none() | some.per_axis(st.integers(1, 4), rank)),
        padding=draw(some.named_or(st.tuples(*(st.tuples(side, side) for side in sides)))),
        dilation=dilation,
        ceil_mode=draw(st.booleans()),
    )
    batch, channels = draw(st.integers(1, 3)), draw(st.sampled_from([1, 1, 2, 5, 16, 21]))
    x = draw(some.arrays(some.data_shape(batch, channels, sizes, last), draw(some.dtypes)))
    _, windows = reference.pool_windows(sizes, **options)
    valid = bool(windows) and all(len(taps) for taps, _ in windows)
    return x, options | dict(channels_last=last), valid


@given(poolings(), st.booleans())
def test_random_averages(device, pooling, count_include_pad):
    x, options, valid = pooling
    assume(valid)
    check(device, "avg_pool", x, count_include_pad=count_include_pad, **options)


@given(poolings(), st.booleans())
def test_random_maxima(device, pooling, awkward):
    x, options, valid = pooling
    if not valid:
        with pytest.raises(ValueError, match=r"must fit in x|holds only padding"):
            getattr(po, f"max_pool{x.ndim - 2}d")(x, **options)
        return
    if awkward:
        x = np.select([x > 1.5, x < 0], [np.nan, -np.inf], x.round()).astype(x.dtype)
    check(device, "max_pool", x, **options)
    check_indices(device, x, **options)


@pytest.mark.parametrize(
    "dtype", ["bool", *(f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64))]
)
def test_integers_keep_their_type_and_range(device, rng, dtype):
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    x = rng.choice(np.array([low, low + 1, high - 1, high], dtype), (2, 3, 7, 6))
    check_indices(device, x, kernel_size=2, padding=1)


def test_integer_input_has_a_zero_gradient():
    [x] = symbols([value := np.arange(4).reshape(1, 1, 4)])
    gradient = pytensor.grad((po.max_pool1d(x, 2) * 1.5).sum(), x)
    assert gradient.eval({x: value}, mode=PERFORM.mode).tolist() == [[[0, 0, 0, 0]]]


def window_of_two(x):
    return po.max_pool2d(x, 2)


@pytest.mark.parametrize("place", range(4))
def test_nan_wins(backend, place):
    x = np.array([1.0, 4, 3, 2])
    x[place] = np.nan
    ones = np.ones((1, 1, 1, 1))
    for y, dx in backend.run_pass(window_of_two, x.reshape(1, 1, 2, 2), upstream=ones):
        assert np.isnan(y.item())
        assert dx.ravel().tolist() == np.eye(4)[place].tolist()


def test_ties_and_nan_in_a_large_window(device, rng, dtype):
    x = rng.integers(0, 40, (2, 3, 900)).astype(dtype)
    x[0, 0, [401, 333, 700]], x[1, 1] = np.nan, -np.inf
    check_indices(device, x, kernel_size=500, stride=99, padding=490)


def test_padding_never_beats_minus_infinity(backend):
    def build(x):
        y, indices = po.max_pool1d(x, 3, stride=2, padding=1, return_indices=True)
        return [y, indices, pytensor.grad(y.sum(), x)]

    for y, indices, dx in backend.run(build, np.full((1, 1, 4), -np.inf)):
        assert y.tolist() == [[[-np.inf, -np.inf]]]
        assert indices.tolist() == [[[0, 1]]]
        assert dx.tolist() == [[[1, 1, 0, 0]]]


def test_first_tie_wins_and_nothing_is_left_from_an_earlier_call(backend):
    function = backend.compile_pass(window_of_two, [ones := np.ones((1, 1, 1, 1))])
    for x, expected in [
        ([[1, 2], [2, 2]], [[0, 1], [0, 0]]),
        ([[1, 2], [3, 4]], [[0, 0], [0, 1]]),
        ([[4, 3], [2, 1]], [[1, 0], [0, 0]]),
    ]:
        for _, dx in backend.calls(function, np.array([[x]], float), ones):
            assert dx[0, 0].tolist() == expected


def test_no_window_starts_in_the_trailing_padding(backend):
    pool = partial(po.max_pool1d, kernel_size=2, stride=2, padding=1, ceil_mode=True)
    for y in backend.run(pool, np.arange(1.0, 6).reshape(1, 1, 5)):
        assert y.tolist() == [[[1, 3, 5]]]


def test_the_overhang_is_not_averaged(backend):
    pool = partial(po.avg_pool1d, kernel_size=3, stride=2, padding=1, ceil_mode=True)
    for y in backend.run(pool, np.full((1, 1, 4), 6.0)):
        assert y.tolist() == [[[4, 6, 3]]]


def test_more_samples_than_a_grid_axis(backend, rng):
    check(backend, "max_pool", rng.standard_normal((65536, 1, 2, 2)), kernel_size=2)


def test_huge_window_with_a_small_result(device, rng):
    x = rng.standard_normal((1, 2, 3, 4))
    pool = partial(po.max_pool2d, kernel_size=2**40, padding=2**39 - 1, stride=2**40)
    for y, dx in device.run_pass(pool, x, upstream=np.ones((1, 2, 1, 1))):
        np.testing.assert_array_equal(y, x.max((2, 3), keepdims=True))
        np.testing.assert_array_equal(dx, x == y)


@pytest.mark.huge
def test_past_two_billion_elements(backend, rng, monkeypatch):
    monkeypatch.setenv("CUDA_SIM_MEMORY", str(2**34))
    x = np.zeros((2049, 1, 1024, 1024), "float32")
    x[-1] = rng.standard_normal(x.shape[1:])
    inputs = symbols([x])
    function = backend.function(inputs, window_of_two(*inputs))
    expected = x[-1, 0].reshape(512, 2, 512, 2).max((1, 3))
    np.testing.assert_array_equal(function(x)[-1, 0], expected)
    np.testing.assert_array_equal(function(x[-1:])[0, 0], expected)
