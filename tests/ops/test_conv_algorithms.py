"""Each CPU algorithm, forced in turn. test_conv.py has what "auto" chooses."""

import gc
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np
import pytensor.tensor as pt
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from threadpoolctl import threadpool_limits

import pytensor_ops as po
from pytensor_ops._native import library
from pytensor_ops.ops.conv import chosen_algorithms
from tests.support import reference
from tests.support import strategies as some
from tests.support.backends import PERFORM, QUICK, TOLERANCE, assert_close, forcing, using_isa
from tests.support.modes import NATIVE_MODE

TRANSFORMS = "polyphase", "winograd", "fft"
ALGORITHMS = "implicit_gemm", "pointwise", "planar", "depthwise", *TRANSFORMS


def using(algorithm, function="conv", **options):
    def build(x, *others):
        node = getattr(po, f"{function}{x.ndim - 2}d")(x, *others, **options).owner
        return replace(node.op, algorithm=algorithm)(*node.inputs)

    return build


def applies(algorithm, x, w, **options):
    inputs = [pt.tensor(dtype=v.dtype.name, shape=v.shape) for v in (x, w)]
    names = chosen_algorithms(using(algorithm, **options)(*inputs).owner).values()
    return all(name.startswith(algorithm.replace("implicit_gemm", "direct")) for name in names)


def operands(x, w, dtype, channels_last=False):
    rng = np.random.default_rng(0)
    x, w, bias = (rng.standard_normal(shape, dtype=dtype) for shape in (x, w, w[0]))
    if channels_last:
        x, w = np.moveaxis(x, 1, -1).copy(), np.moveaxis(w, (0, 1), (-1, -2)).copy()
    return x, w, bias


def check(algorithm, values, **options):
    assert applies(algorithm, *values[:2], **options)
    PERFORM.check(
        using(algorithm, **options),
        partial(reference.conv, **options),
        *values,
        least_scale=1,
        transform=algorithm in TRANSFORMS,
    )


@pytest.mark.parametrize(("taps", "stride"), [(3, 1), (3, 2), (5, 1), (5, 2), (7, 1)])
@pytest.mark.parametrize("width", [7, 24, 45])
def test_depthwise_rows_that_share_their_loads(taps, stride, width, dtype):
    values = operands((2, 37, 5, width), (37, 1, 2, taps), dtype, channels_last=True)
    options = dict(stride=stride, padding=((1, 0), (taps // 2, 1)), groups=37)
    check("depthwise", values, channels_last=True, **options)


@pytest.mark.parametrize("function", ["conv", "conv_transpose"])
@pytest.mark.parametrize("algorithm", ["implicit_gemm", "polyphase", "winograd"])
def test_constant_weights_are_prepared_for_each_shape_and_array(algorithm, function, rng):
    options = dict(padding=1, groups=2, stride=1 + (algorithm == "polyphase"))
    build, x = using(algorithm, function, **options), pt.dtensor4()
    # The second array is likely to get the first one's address.
    for _ in range(2):
        w = rng.standard_normal((140, 70, 3, 3))
        constant = NATIVE_MODE.compiled([x], build(x, pt.constant(w)))
        plain = using("implicit_gemm", function, **options)(x, w)
        for size in (3, 9, 20, 4, 5, 9, 3):
            value = rng.standard_normal((1, 140, size, size + 1))
            for threads in (1, 3):
                with threadpool_limits(threads, user_api="openmp"):
                    assert_close(constant(value), plain.eval({x: value}, mode=QUICK), 1e-11)
        del constant, plain, w
        gc.collect()


@st.composite
def layers(draw, algorithm):
    """Ragged shapes, and options within what the algorithm takes."""
    rank = draw(st.integers(1, 2 if algorithm == "planar" else 3))
    kernels = {"pointwise": 1, "winograd": [9, 5, 3][rank - 1], "fft": [40, 9, 4][rank - 1]}
    kernel = draw(some.per_axis(st.integers(1, kernels.get(algorithm, 6 - rank // 2)), rank))
    steps = some.per_axis(st.integers(1, 3), rank)
    pairs = some.per_axis(some.per_axis(st.integers(0, 4), 2), rank)
    options = dict(
        stride=draw(steps) if algorithm in ("implicit_gemm", "depthwise", "polyphase") else 1,
        dilation=draw(steps) if algorithm in ("implicit_gemm", "depthwise") else 1,
        padding=0 if algorithm == "pointwise" else draw(some.named_or(pairs)),
        groups=draw(
            st.integers(1, 90) if algorithm == "depthwise" else st.sampled_from([1, 1, 2, 3])
        ),
        channels_last={"planar": False, "depthwise": True}.get(algorithm, draw(st.booleans())),
    )
    most = {"depthwise": 1, "planar": 5, "fft": 3, "pointwise": 150}.get(algorithm, 80 // rank)
    each_in, each_out = (
        draw(st.integers(1, min(most, 4)) | st.integers(1, most)) for _ in range(2)
    )
    span = reference.spans(kernel, reference.per_axis(options["dilation"], rank))
    sizes = [size + k - 1 for size, k in zip(draw(some.spatial_sizes(rank)), span, strict=True)]
    x = (draw(st.integers(1, 4)), options["groups"] * each_in, *sizes)
    w = (options["groups"] * each_out, each_in, *kernel)
    assume(np.prod(x) / x[1] * np.prod(w) < 2e7)
    return operands(x, w, draw(some.dtypes), options["channels_last"]), options


LIMITS = st.fixed_dictionaries(
    dict(
        cache=st.sampled_from([0, 4096, 65536]),
        size=st.sampled_from([0, 3, 4, 5, 6, 7]),
        shared=st.booleans(),
    )
)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@given(data=st.data(), limits=LIMITS, flip=st.booleans())
def test_random(algorithm, data, limits, flip):
    values, options = data.draw(layers(algorithm))
    with forcing(**limits):
        assume(applies(algorithm, *values[:2], **options))
        check(algorithm, values, flip=flip, **options)


@pytest.mark.parametrize(
    ("algorithm", "x", "w", "options"),
    [
        ("winograd", (2, 38, 9, 11), (38, 17, 3, 2), dict(groups=2, padding=1)),
        ("fft", (2, 4, 19, 30), (4, 2, 5, 6), dict(groups=2, padding=(2, 0))),
        ("planar", (2, 4, 19, 30), (4, 2, 5, 4), dict(groups=2, padding=(2, 0))),
        ("pointwise", (3, 38, 9, 11), (38, 17, 1, 1), dict(groups=2)),
        ("polyphase", (3, 6, 9, 11), (6, 5, 5, 2), dict(groups=2, stride=3, output_padding=2)),
        ("depthwise", (2, 19, 9, 11), (19, 1, 3, 2), dict(groups=19, stride=2, output_padding=1)),
    ],
)
def test_transposed_with_a_bias(algorithm, x, w, options, dtype):
    for last in {"planar": [False], "depthwise": [True]}.get(algorithm, [False, True]):
        bias = np.arange(w[1] * options["groups"], dtype=dtype)
        values = *operands(x, w, dtype, last)[:2], bias
        build = using(algorithm, "conv_transpose", channels_last=last, **options)
        PERFORM.check(
            build,
            partial(reference.conv_transpose, channels_last=last, **options),
            *values,
            transform=algorithm in TRANSFORMS,
        )


@pytest.mark.parametrize("points", range(3, 13))
def test_every_winograd_transform(points, dtype):
    for taps in range(2, points):
        with forcing(size=points):
            check("winograd", operands((1, 3, 25), (2, 3, taps), dtype))


@pytest.mark.parametrize("length", [320, 384])
def test_fft_tiles_of_5_and_3_times_a_power_of_two(length, dtype):
    with forcing(size=length):
        check("fft", operands((2, 1, 700), (2, 1, 260), dtype))


@pytest.mark.parametrize("odd", [3, 5, 9, 15, 25, 27])
def test_fft_of_whole_planes_at_every_odd_factor(odd, dtype):
    # Each is that many vectors long, or a power of two times it, on any instruction set.
    for size in [(32 * odd - 1, 5), (5, 16 * odd - 1)]:
        with forcing(shared=True):
            check("fft", operands((2, 2, *size), (2, 2, 3, 4), dtype))


# Large enough to be shared out. "auto" chooses each of these, on every instruction set.
CHOSEN = {
    "winograd": ("winograd", (5, 70, 19, 20), (90, 70, 3, 3), dict(padding=1)),
    "winograd, 5x5": ("winograd", (9, 96, 20, 20), (96, 48, 5, 5), dict(padding=2, groups=2)),
    "winograd, deep": ("winograd", (16, 200, 7, 7), (210, 200, 3, 3), dict(padding=1)),
    "winograd, 1-D": ("winograd", (3, 64, 900), (64, 64, 9), dict(padding=4)),
    "winograd, 3-D": ("winograd", (1, 32, 12, 14, 16), (48, 32, 3, 3, 3), dict(padding=1)),
    "polyphase": ("polyphase", (4, 3, 127, 127), (96, 3, 11, 11), dict(stride=4)),
    "fft": ("fft", (1, 1, 300, 200), (1, 1, 31, 31), dict(padding="same")),
    "fft, 1-D": ("fft", (3, 1, 20000), (1, 1, 600), {}),
    "fft, whole planes": ("fft", (1, 1, 140, 130), (1, 1, 70, 60), {}),
}
FORCED = {
    "planar": ("planar", (3, 20, 70, 40), (20, 1, 3, 3), dict(groups=20)),
    "depthwise": ("depthwise", (3, 40, 30, 40), (40, 1, 3, 3), dict(groups=40, channels_last=True)),
    "pointwise": ("pointwise", (7, 150, 19, 20), (90, 150, 1, 1), {}),
}


@pytest.mark.parametrize("name", CHOSEN)
@pytest.mark.slow
def test_auto_stays_within_its_error_bound(name, dtype):
    algorithm, *shapes, options = CHOSEN[name]
    for isa in library.available_isas():
        with using_isa(isa):
            assert po.conv_algorithm(*shapes, dtype, **options)["grad_input"].startswith(algorithm)
    x, w, _ = operands(*shapes, dtype)
    # Then with a large mean, which the filter's sum of zero cancels.
    offset = x + 1000, w - w.mean(tuple(range(1, w.ndim)), keepdims=True)
    for values, of_absolutes in [((x, w), False), (offset, True)]:
        y, pullback = reference.conv(*values, **options)
        dy = np.random.default_rng(1).standard_normal(y.shape, dtype=dtype)
        expected = scales = [y, *pullback(dy)]
        if of_absolutes:
            y, pullback = reference.conv(*map(np.abs, values), **options)
            scales = [y, *pullback(np.abs(dy))]
        for results in PERFORM.run_pass(using("auto", **options), *values, upstream=dy):
            for result, value, scale in zip(results, expected, scales, strict=True):
                assert np.linalg.norm(result - value) <= TOLERANCE[dtype] * np.linalg.norm(scale)


@pytest.mark.parametrize("name", CHOSEN | FORCED)
@pytest.mark.parametrize("shared", [False, True])
def test_same_bits_on_any_number_of_threads(name, shared):
    algorithm, *shapes, options = (CHOSEN | FORCED)[name]
    values = operands(*shapes, "float32", options.get("channels_last", False))
    build, seen = using(algorithm, **options), set()
    dy = np.random.default_rng(1).standard_normal(build(*values).type.shape, dtype="float32")
    function = PERFORM.compile_pass(build, values)
    for threads in (1, 2, 3, 64):
        with threadpool_limits(threads, user_api="openmp"), forcing(shared=shared):
            seen.add(b"".join(result.tobytes() for result in function(*values, dy)))
    assert len(seen) == 1


@pytest.mark.parametrize("name", ["winograd", "polyphase", "fft", "fft, 1-D", "fft, whole planes"])
def test_a_nan_stays_in_its_sample(name):
    algorithm, x, w, options = CHOSEN[name]
    x, w, _ = operands((3, *x[1:]), w, "float32")
    x[1] = np.nan
    for y in PERFORM.run(using(algorithm, **options), x, w):
        assert np.isnan(y[1]).all() and np.isfinite(y[::2]).all()


def test_an_input_that_no_window_holds_has_no_effect():
    x, w, _ = operands((2, 3, 42, 42), (32, 3, 7, 7), "float32")
    x[..., -1, :] = x[..., -1] = np.nan
    check("polyphase", [x, w], stride=2)


@pytest.mark.parametrize("name", ["winograd", "fft", "polyphase", "planar"])
def test_direct_is_plain_sums(name):
    _, x, w, options = (CHOSEN | FORCED)[name]
    names = po.conv_algorithm(x, w, "float32", algorithm="direct", **options).values()
    assert set(names) <= {"direct", "planar"}
    x, w = (np.abs(value) for value in operands(x, w, "float32")[:2])
    x[..., : x.shape[-1] // 2] = 0
    x[0, 0, -1, -1] = np.nan
    y, pullback = reference.conv(x, w, **options)
    dy = np.ones(y.shape, "float32")
    for results in PERFORM.run_pass(using("direct", **options), x, w, upstream=dy):
        assert not (results[0] < 0).any()
        for result, value in zip(results, [y, *pullback(dy)], strict=True):
            assert_close(result, value, 2e-5)


@pytest.mark.parametrize("name", ["winograd, deep", "polyphase", "fft", "pointwise"])
def test_workspace_does_not_grow_with_the_batch(name):
    algorithm, x, w, options = (CHOSEN | FORCED)[name]
    build, peaks = using(algorithm, **options), []
    for batch in (4 * x[0], 12 * x[0]):
        values = operands((batch, *x[1:]), w, "float32")
        run = PERFORM.compile_pass(build, values)
        # The outputs are NumPy's, so the pool holds only workspace. A small cache lowers its bound.
        with forcing(cache=1 << 16), threadpool_limits(1, user_api="openmp"):
            po.release_memory()
            run(*values, np.ones(build(*values).type.shape, "float32"))
            peaks.append(po.release_memory())
    assert peaks[1] < max(1.5 * peaks[0], 4 << 20)


def test_conv_algorithm():
    assert po.conv_algorithm((2, 3, 5), (4, 3, 2), np.float64) == dict.fromkeys(
        ["forward", "grad_input", "grad_weight"], "direct"
    )
    assert po.conv_algorithm((0, 64, 56, 56), (64, 64, 3, 3), "float32")["forward"] == "direct"
    huge = po.conv_algorithm((10**5, 64, 500, 500), (64, 64, 3, 3), np.dtype("float32"))
    assert huge["forward"] == "winograd"
    with pytest.raises(ValueError, match="x must have 4 channels"):
        po.conv_algorithm((2, 3, 5), (4, 4, 2), "float32")
    for shapes, dtype, name in [
        ([(2, 3), (4, 3)], "float32", "x_shape"),
        ([(2, 3, 5), 3], "float32", "w_shape"),
        ([(2, 3, 5), (4, 3, 2)], "int8", "dtype"),
    ]:
        with pytest.raises(TypeError, match=f"^conv_algorithm: {name} must"):
            po.conv_algorithm(*shapes, dtype)


@pytest.mark.parametrize(
    ("algorithm", "x", "w"),
    [("winograd", (4, 64, 28, 28), (64, 64, 3, 3)), ("fft", (1, 1, 200, 200), (1, 1, 25, 25))],
)
@pytest.mark.parametrize(
    "powers", [(-1, 0, 0), (0, -1, 0), (-0.5, -0.5, 0), (1, -0.1, -0.1), (-1, 1, -0.1)]
)
def test_operands_near_the_ends_of_the_range(rng, dtype, algorithm, x, w, powers):
    """The powers are those of the largest safe scale, for x, w and the upstream gradient."""
    scales = {"float32": 1e34, "float64": 1e303}[dtype] ** np.array(powers)
    y = (x[0], w[0], *(n - k + 1 for n, k in zip(x[2:], w[2:], strict=True)))
    *values, upstream = (
        (rng.uniform(0.5, 1, shape) * scale).astype(dtype)
        for shape, scale in zip((x, w, y), scales, strict=True)
    )
    assert applies(algorithm, *values)
    chosen, plain = (
        PERFORM.run_pass(using(name), *values, upstream=upstream) for name in (algorithm, "direct")
    )
    for result, expected in zip(chain(*chosen), chain(*plain), strict=True):
        assert np.isfinite(expected).all()
        assert_close(result, expected, 4 * TOLERANCE[dtype])
