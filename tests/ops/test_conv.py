from dataclasses import replace
from functools import partial

import numpy as np
import pytensor
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import pytensor_ops as po
from tests.ops import test_pad
from tests.support import reference
from tests.support import strategies as some
from tests.support.backends import PERFORM, QUICK, assert_close, first_line, graph_of
from tests.support.family import WINDOW, family

FAMILIES = [
    family(
        "conv",
        po.conv2d,
        reference.conv,
        (2, 4, 5, 4),
        (6, 2, 3, 2),
        (6,),
        groups=2,
        padding="same",
        flip=True,
        **WINDOW,
    ),
    family(
        "conv_transpose",
        po.conv_transpose2d,
        reference.conv_transpose,
        (2, 3, 4, 2),
        (3, 2, 3, 2),
        (3,),
        padding=1,
        output_padding=1,
        channels_last=True,
        **WINDOW,
    ),
]
LARGE = {
    "conv": (partial(po.conv2d, padding=1), (5, 70, 19, 20), (90, 70, 3, 3), (90,)),
    "conv of one sample": (partial(po.conv2d, stride=2), (1, 24, 61, 50), (40, 24, 3, 3)),
    "blur": (po.conv2d, (1, 1, 300, 200), (1, 1, 9, 9), (1,)),
    "depthwise": (partial(po.conv2d, groups=20), (3, 20, 40, 40), (20, 1, 3, 3)),
}


def other_graphs(dtype):
    def layer(x, w, bias, **options):
        def build(*inputs):
            y = getattr(po, f"conv{len(x) - 2}d")(*inputs, **options)
            return [y, *pytensor.grad(None, inputs, known_grads={y: y})]

        return graph_of(build, *(np.ones(shape, dtype) for shape in (x, w, bias)))

    yield layer((1, 1, 300), (1, 1, 300), 1, stride=2)  # Depthwise.
    yield layer((1, 300, 2), (5, 300, 1), 5)  # A split sum with a bias.
    if dtype == "float32":
        yield from (layer((1, 1, 540), (16, 1, taps), 16) for taps in (30, 60))  # Stems.
        for width, size in [(3, 5), (4, 5), (4, 4)]:  # Strips, and tiles.
            yield layer((1, 1, 3, width), (1, 1, size, size), 1, padding=2)
        for stride in (1, 2):
            strips = partial(layer, bias=4, groups=4, stride=stride, padding=1)
            yield from (strips((1, 4, 3, width), (4, 1, 3, 3)) for width in (3, 4))
            yield strips((1, 3, 3, 4), (3, 3, 1, 4), channels_last=True)


def check(backend, name, x, w, bias=None, force=None, **options):
    ours, theirs = getattr(po, f"{name}{x.ndim - 2}d"), getattr(reference, name)
    values = (x, w) if bias is None else (x, w, bias)

    def build(*inputs):
        node = ours(*inputs, **options).owner
        return replace(node.op, algorithm=force or node.op.algorithm)(*node.inputs)

    transform = backend.device == "cpu" and not force
    backend.check(build, partial(theirs, **options), *values, least_scale=1, transform=transform)


def normal(rng, dtype, *shapes):
    return [rng.standard_normal(shape, dtype=dtype) for shape in shapes]


@pytest.mark.parametrize(
    ("name", "shapes", "options"),
    [
        ("conv", [(3, 4, 31), (6, 2, 4), 6], dict(stride=2, padding="same", groups=2)),
        ("conv", [(2, 5, 9, 11), (19, 5, 3, 2), 19], dict(padding=((1, 2), 0), flip=True)),
        ("conv", [(2, 6, 7, 8, 3), (2, 3, 2, 3, 4)], dict(dilation=(1, 2, 3), channels_last=True)),
        ("conv_transpose", [(2, 9, 4), (3, 5, 4), 5], dict(padding="same", channels_last=True)),
        ("conv_transpose", [(2, 4, 5, 6), (4, 3, 3, 2), 6], dict(stride=2, groups=2, padding=1)),
        ("conv_transpose", [(1, 2, 3, 4, 3), (2, 3, 2, 2, 2)], dict(dilation=2, output_padding=1)),
    ],
)
def test_linkers(backend, dtype, rng, name, shapes, options):
    check(backend, name, *normal(rng, dtype, *shapes), **options)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("x", "w", "options"),
    [
        pytest.param((5, 70, 13, 13), (150, 70, 3, 3), dict(padding=1), id="skipped padding"),
        pytest.param((9, 300, 4, 4), (70, 300, 3, 3), dict(padding=1), id="channel blocks"),
        pytest.param((3, 40, 30, 31), (290, 40, 1, 1), {}, id="pointwise"),
        pytest.param((2, 80, 29, 30), (40, 80, 1, 1), dict(stride=2), id="strided pointwise"),
        pytest.param((2, 66, 41, 38), (66, 66, 3, 3), dict(stride=2, padding=1), id="phases"),
        pytest.param((19, 3, 67, 70), (40, 3, 11, 11), dict(stride=4), id="lanes of samples"),
        pytest.param((2, 37, 70, 61), (37, 1, 3, 3), dict(groups=37, padding=1), id="depthwise"),
        pytest.param((2, 76, 19, 20), (95, 4, 3, 3), dict(groups=19), id="lanes of groups"),
        pytest.param((1, 1, 203, 310), (1, 1, 7, 9), dict(padding="same"), id="bands"),
        pytest.param((1, 2, 150, 97), (3, 2, 5, 4), dict(stride=3, padding=7), id="strided bands"),
        pytest.param((1, 1, 50001), (2, 1, 33), dict(padding="full"), id="bands of a signal"),
        pytest.param((1, 20, 9, 30, 33), (21, 20, 3, 3, 3), dict(padding=1), id="video"),
        pytest.param((2, 3, 9, 8), (4, 3, 3, 3), dict(padding=90, dilation=88), id="far taps"),
    ],
)
def test_large_enough_for_each_plan(device, dtype, rng, x, w, options, channels_last):
    x, w, bias = normal(rng, dtype, x, w, w[0])
    if channels_last:
        x, w = np.moveaxis(x, 1, -1).copy(), np.moveaxis(w, (0, 1), (-1, -2)).copy()
    check(
        device.once(), "conv", x, w, bias, "implicit_gemm", channels_last=channels_last, **options
    )


@st.composite
def layers(draw, transposed):
    rank, dtype, last = draw(st.integers(1, 3)), draw(some.dtypes), draw(st.booleans())
    channels = st.integers(1, 4) | st.integers(1, 70 // rank)
    groups = draw(st.sampled_from([1, 1, 1, 2, 3, 18]))
    inputs, outputs = (draw(channels if groups < 4 else st.integers(1, 3)) for _ in range(2))
    sizes, batch = draw(some.spatial_sizes(rank)), draw(st.sampled_from([1, 1, 2, 3, 17]))
    kernel = draw(some.per_axis(st.integers(1, 7 - rank), rank))
    steps = some.per_axis(st.sampled_from([1, 1, 1, 2, 2, 3, 4, 13][: 9 - rank]), rank)
    pairs = some.per_axis(st.tuples(st.integers(0, 4), st.integers(0, 4)), rank)
    options = dict(stride=draw(steps), dilation=draw(steps), padding=draw(some.named_or(pairs)))
    span = np.array(reference.spans(kernel, options["dilation"]))
    padding = np.sum(
        reference.resolve_padding(options["padding"], sizes, span, options["stride"]), 1
    )
    if not transposed:
        options["flip"] = draw(st.booleans())
        assume(np.all(sizes + padding >= span))
    elif str(options["padding"]).lower() != "same":
        limits = np.maximum(options["stride"], options["dilation"])
        extra = options["output_padding"] = [draw(st.integers(0, limit - 1)) for limit in limits]
        assume(np.all((np.array(sizes) - 1) * options["stride"] + span + extra > padding))
    assume(batch * groups * max(inputs, outputs) * np.prod(sizes + span) < 3e5)
    w = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    shapes = [
        some.data_shape(batch, groups * inputs, sizes, last),
        (*kernel, *w[::-1]) if last else (*w, *kernel),
        *[(groups * outputs,)] * draw(st.booleans()),
    ]
    values = [draw(some.arrays(shape, dtype)) for shape in shapes]
    return values, options | dict(groups=groups, channels_last=last)


@given(layers(transposed=False))
def test_random_convolutions(device, layer):
    check(device, "conv", *layer[0], **layer[1])


@given(layers(transposed=True))
def test_random_transposed_convolutions(device, layer):
    check(device, "conv_transpose", *layer[0], **layer[1])


@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize(
    ("x", "w"), [((3, 4, 9, 40), (6, 2, 9, 3)), ((2, 2, 3, 4, 5), (4, 1, 3, 4, 5))]
)
def test_a_filter_that_spans_an_axis(dtype, rng, x, w, flip):
    check(PERFORM, "conv", *normal(rng, dtype, x, w, w[0]), groups=2, flip=flip)
    y = (x[0], w[0], *np.subtract(x[2:], w[2:]) + 1)
    check(PERFORM, "conv_transpose", *normal(rng, dtype, y, w, x[1]), groups=2)


def test_strided_weights(backend):
    x, w = (
        np.arange(1.0, 10).reshape(1, 1, 3, 3),
        np.arange(16.0).reshape(1, 1, 4, 4)[..., ::2, ::2],
    )
    for y in backend.run(po.conv2d, x, w):
        assert y[0, 0].tolist() == [[86, 106], [146, 166]]


@pytest.mark.parametrize("channels", [23, 24, 25])
def test_strided_depthwise_weight_gradient(backend, channels):
    for results in backend.run_pass(
        partial(po.conv2d, groups=channels, stride=2, padding=1),
        np.ones((1, channels, 6, 6)),
        np.ones((channels, 1, 3, 3)),
        upstream=np.ones((1, channels, 3, 3)),
    ):
        assert results[2][:, 0].tolist() == [[[4, 6, 6], [6, 9, 9], [6, 9, 9]]] * channels


@pytest.mark.parametrize(("padding", "expected"), [("same", 8), (1, 24)])
def test_same_pads_at_the_end(backend, padding, expected):
    x, w = np.ones((1, 1, 2, 2)), np.arange(9.0).reshape(1, 1, 3, 3)
    for y in backend.run(partial(po.conv2d, stride=2, padding=padding), x, w):
        assert y.item() == expected


@pytest.mark.parametrize("function", [po.conv2d, po.conv_transpose2d])
@pytest.mark.parametrize(("batch", "inputs", "outputs"), [(0, 2, 3), (2, 0, 3), (2, 2, 0)])
def test_empty_axes(backend, function, batch, inputs, outputs):
    transposed = function is po.conv_transpose2d
    w = np.ones((inputs, outputs, 2, 2) if transposed else (outputs, inputs, 2, 2))
    x, bias = np.ones((batch, inputs, 4, 4)), np.arange(1.0, outputs + 1)
    upstream = np.ones((batch, outputs) + (5 if transposed else 3,) * 2)
    for y, dx, dw, dbias in backend.run_pass(function, x, w, bias, upstream=upstream):
        np.testing.assert_array_equal(y, upstream * bias[:, None, None], strict=True)
        np.testing.assert_array_equal(dx, np.zeros_like(x), strict=True)
        np.testing.assert_array_equal(dw, np.zeros_like(w), strict=True)
        np.testing.assert_array_equal(dbias, upstream.sum((0, 2, 3)), strict=True)


@pytest.mark.parametrize(
    ("x", "w", "groups"),
    [
        ((2, 20, 9, 9), (24, 20, 3, 3), 1),
        ((1, 1, 67, 41), (1, 1, 3, 3), 1),
        ((17, 2, 9, 9), (2, 2, 3, 3), 1),
        ((1, 18, 9, 9), (18, 1, 3, 3), 18),
    ],
)
@pytest.mark.parametrize("stride", [1, 2])
def test_nan_stays_in_its_windows(device, rng, dtype, x, w, groups, stride):
    x, w = normal(rng, dtype, x, w)
    x[0, 0, -1, -1] = np.nan
    options = dict(stride=stride, groups=groups)
    ours = partial(po.conv2d, algorithm="direct", **options)
    device.check(ours, partial(reference.conv, **options), x, w)
    y = reference.conv(x, w, **options)[0].astype(dtype)
    ours = partial(po.conv_transpose2d, algorithm="direct", **options)
    device.check(ours, partial(reference.conv_transpose, **options), y, w)


def test_long_float32_sums_keep_their_precision(device, rng):
    x, w = rng.uniform(1, 2, (64, 2, 128, 128)), rng.uniform(1, 2, (17, 2, 1, 1))
    x, w, bias = x.astype("float32"), w.astype("float32"), np.zeros(17, "float32")
    upstream = np.full((64, 17, 128, 128), 0.1, "float32")
    _, dw, dbias = reference.conv(x, w, bias)[1](upstream)
    for results in device.once().run_pass(po.conv2d, x, w, bias, upstream=upstream):
        np.testing.assert_allclose(results[2], dw, rtol=5e-6)
        np.testing.assert_allclose(results[3], dbias, rtol=5e-6)


def test_huge_options_with_a_small_result(device, rng):
    x, w = normal(rng, "float64", (2, 3, 5, 5), (4, 3, 3, 3))
    far = partial(po.conv2d, padding=2**40, dilation=2**40)
    centre = partial(reference.conv, w=w[..., 1:2, 1:2])
    for y, dx, _ in device.run_pass(far, x, w, upstream=np.ones((2, 4, 5, 5))):
        np.testing.assert_allclose(y, centre(x)[0])
        np.testing.assert_allclose(dx, centre(x)[1](np.ones_like(y))[0])
    check(device, "conv", x, w, stride=2**40)


def padding_of(padding, size, span, stride):
    total = max((-(-size // stride) - 1) * stride + span - size, 0)
    named = dict(causal=(span - 1, 0), full=(span - 1,) * 2, same=(total // 2, total - total // 2))
    return named.get(padding, (2, 1))


@given(
    st.data(),
    st.integers(1, 3),
    st.sampled_from(["causal", "same", "full", "sizes"]),
    st.sampled_from(list(test_pad.MODES)),
    st.booleans(),
)
def test_causal_padding_and_padding_modes(data, rank, padding, mode, channels_last):
    sizes = data.draw(some.per_axis(st.integers(2, 6), rank))
    kernel, stride, dilation = (
        data.draw(some.per_axis(st.integers(1, most), rank)) for most in (3, 3, 2)
    )
    w_shape = (*kernel, 2, 3) if channels_last else (3, 2, *kernel)
    x_shape = some.data_shape(2, 2, sizes, channels_last)
    values = normal(np.random.default_rng(0), "float64", x_shape, w_shape, (3,))
    spans = np.multiply(dilation, np.subtract(kernel, 1)) + 1
    pairs = list(map(partial(padding_of, padding), sizes, spans, stride))
    options = dict(stride=stride, dilation=dilation, channels_last=channels_last)

    def theirs(x, *others):
        padded, unpad = test_pad.pad(x, pairs, mode, channels_last)
        y, pullback = reference.conv(padded, *others, **options)
        return y, lambda dy: [*unpad(pullback(dy)[0]), *pullback(dy)[1:]]

    given = pairs if padding == "sizes" else padding
    ours = partial(getattr(po, f"conv{rank}d"), padding=given, padding_mode=mode, **options)
    PERFORM.check(ours, theirs, *values, least_scale=1)
    with_static_shapes, expected = ours(*values), theirs(*values)[0]
    assert with_static_shapes.type.shape == expected.shape
    assert_close(with_static_shapes.eval(mode=QUICK), expected, 1e-12)


def test_causal_padding_hides_later_inputs(device):
    x, w = np.array([[[1.0, 2, 3, 4]]]), np.array([[[10.0, 1]]])
    for y in device.run(partial(po.conv1d, padding="causal", dilation=2), x, w):
        assert y.tolist() == [[[1, 2, 13, 24]]]
    assert first_line(ValueError, partial(po.conv1d, padding_mode="edge"), x, w).startswith(
        "conv1d: padding_mode must be one of ('zeros', 'reflect', 'replicate', 'circular')"
    )
    transposed = partial(po.conv_transpose1d, padding="causal")
    assert first_line(ValueError, transposed, x, w).endswith("or sizes, got 'causal'")
