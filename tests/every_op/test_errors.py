"""Bad arguments and shapes."""

import re
from functools import partial

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor import xtensor

import pytensor_ops as po
from tests.support.backends import FRAMEWORK, MODES, Backend, first_line, named, symbols

X, W, GEOMETRY = np.ones((2, 4, 6, 6)), np.ones((4, 4, 3, 3)), np.ones((2, 2))
GOOD = {
    "conv2d": dict(x=X, w=W),
    "conv_transpose2d": dict(x=X, w=W),
    "max_pool2d": dict(x=X, kernel_size=2),
    "avg_pool2d": dict(x=X, kernel_size=2),
    "lrn": dict(x=X),
    "attention_crop": dict(x=X, location=GEOMETRY, scale=GEOMETRY, patch_shape=3),
    "crop_window": dict(image_shape=(6, 6), location=GEOMETRY, scale=GEOMETRY, patch_shape=3),
}
CONVS, POOLS = ["conv2d", "conv_transpose2d"], ["max_pool2d", "avg_pool2d"]
CROPS = ["attention_crop", "crop_window"]
INDICES = np.ones((2, 2), int)

BAD_ARGUMENTS = [
    ([*CONVS, *POOLS], "stride", 0, ValueError, "be at least 1, got 0"),
    (
        [*CONVS, *POOLS],
        "stride",
        (1, 1, 1),
        ValueError,
        "have one entry per spatial axis (2), got (1, 1, 1)",
    ),
    ([*CONVS, *POOLS], "stride", 1.0, TypeError, "be a constant integer, got 1.0"),
    ([*CONVS, *POOLS], "stride", True, TypeError, "be a constant integer, got True"),
    (
        [*CONVS, *POOLS],
        "stride",
        pt.lscalar("s"),
        TypeError,
        "be a constant integer, got the symbolic s",
    ),
    ([*CONVS, *POOLS], "dilation", (1, -1), ValueError, "be at least 1, got -1"),
    ([*CONVS, *POOLS], "dilation", 2**64, ValueError, "be at most 2**50"),
    ([*CONVS, *POOLS], "padding", -1, ValueError, "be at least 0, got -1"),
    (
        ["conv_transpose2d", *POOLS],
        "padding",
        "half",
        ValueError,
        "be 'valid', 'same', 'full' or sizes, got 'half'",
    ),
    (
        ["conv2d"],
        "padding",
        "half",
        ValueError,
        "be 'valid', 'same', 'full', 'causal' or sizes, got 'half'",
    ),
    (
        [*CONVS, *POOLS],
        "padding",
        [(1, 1, 1), 0],
        ValueError,
        "be an int or (before, after) per axis",
    ),
    ([*CONVS, *POOLS], "padding", None, TypeError, "be a constant integer, got None"),
    (
        [*CONVS, *POOLS],
        "padding",
        pt.lvector("p"),
        TypeError,
        "be a constant integer, got the symbolic p",
    ),
    (
        [*CONVS, *POOLS],
        "x",
        X[0],
        TypeError,
        "have 4 dimensions, (batch, channels, height, width), got 3",
    ),
    ([*CONVS, *POOLS, "lrn"], "channels_last", "no", TypeError, "be True or False, got 'no'"),
    ([*CONVS, *POOLS, "lrn", CROPS[0]], "x", X * 1j, TypeError, "be real, got 'complex128'"),
    ([*CONVS, *POOLS, "lrn", CROPS[0]], "x", None, TypeError, "be a tensor or a numeric array"),
    ([*CONVS, *POOLS, "lrn", CROPS[0]], "x", "image", TypeError, "be a tensor or a numeric array"),
    (CONVS, "w", W[0], TypeError, "have 4 dimensions"),
    (CONVS, "bias", 1.0, TypeError, "have 1 dimensions"),
    (CONVS, "groups", 0, ValueError, "be at least 1, got 0"),
    (CONVS, "algorithm", "fast", ValueError, "be one of ('auto', 'direct'), got 'fast'"),
    (CONVS[1:], "output_padding", 1, ValueError, "be below the stride or the dilation, got 1"),
    (POOLS, "padding", 2, ValueError, "be below the window's span (2 on spatial axis 0), got 2"),
    (POOLS, "kernel_size", 0, ValueError, "be at least 1, got 0"),
    (POOLS, "ceil_mode", None, TypeError, "be True or False, got None"),
    (["lrn"], "x", np.ones(3), TypeError, "have 2 to 64 dimensions"),
    (["lrn"], "size", 0, ValueError, "be at least 1, got 0"),
    (["lrn"], "alpha", -1, ValueError, "be at least 0, got -1.0"),
    (["lrn"], "k", 0, ValueError, "be greater than 0, got 0.0"),
    (["lrn"], "beta", np.nan, ValueError, "be finite, got nan"),
    (["lrn"], "beta", pt.scalar("b"), TypeError, "be a constant real number, got the symbolic b"),
    (CROPS, "patch_shape", (3, 0), ValueError, "be at least 1, got 0"),
    (
        CROPS,
        "patch_shape",
        (3, pt.lscalar("p")),
        TypeError,
        "be a constant integer, got the symbolic p",
    ),
    (CROPS, "location", [1.0, 1.0], TypeError, "have 2 dimensions, (batch, spatial axes), got 1"),
    (CROPS, "scale", 1.0, TypeError, "have 2 dimensions"),
    (CROPS[:1], "patch_shape", (3,), ValueError, "have one entry per spatial axis (2), got (3,)"),
    (CROPS[:1], "x", X[0, 0], TypeError, "have 3 to 5 dimensions"),
    (CROPS[:1], "window", (INDICES,), TypeError, "be a pair (start, stop)"),
    (CROPS[1:], "cutoff", -1, ValueError, "be at least 0, got -1.0"),
    (CROPS[1:], "image_shape", (6.0, 6.0), TypeError, "hold integers"),
]


@pytest.mark.parametrize(
    ("function", "argument", "value", "kind", "rule"),
    [(function, *case) for functions, *case in BAD_ARGUMENTS for function in functions],
)
def test_bad_argument(function, argument, value, kind, rule):
    with pytest.raises(kind, match="^" + re.escape(f"{function}: {argument} must {rule}")):
        getattr(po, function)(**GOOD[function] | {argument: value})


def test_bad_combinations():
    with pytest.raises(ValueError, match="output_padding must be 0 with padding='same'"):
        po.conv_transpose2d(X, W, stride=2, padding="same", output_padding=1)
    with pytest.raises(TypeError, match="window's stop must hold integers, got 'float64'"):
        po.attention_crop(X, GEOMETRY, GEOMETRY, 3, window=(INDICES, GEOMETRY))
    with pytest.raises(ValueError, match="patch_shape must have one entry per spatial axis"):
        po.crop_window(pt.lvector(), pt.matrix(), pt.matrix(), 3)


def windowed(x, location, scale, start, stop):
    return po.attention_crop(x, location, scale, 3, window=(start, stop))


def crop_window(*inputs):
    return list(po.crop_window(*inputs, (3, 3)))


# A function, its good inputs, and for each fault {index: bad value or shape} and the message.
BAD_SHAPES = {
    "conv2d": (
        partial(po.conv2d, groups=2),
        [X, W[:, :2], np.ones(4)],
        [
            (
                {0: (2, 6, 6, 6)},
                "x must have 4 channels to match w of shape (4, 2, 3, 3) with groups=2, got 6 in "
                "shape (2, 6, 6, 6)",
            ),
            (
                {0: (2, 3, 6, 6)},
                "groups=2 must divide the 3 channels of x, whose shape is (2, 3, 6, 6)",
            ),
            (
                {1: (5, 2, 3, 3)},
                "groups=2 must divide the 5 output channels of w, whose shape is (5, 2, 3, 3)",
            ),
            ({2: (1,)}, "bias must have shape (4,), got (1,)"),
            (
                {0: (2, 4, 6, 2)},
                "the kernel must fit in x, but on spatial axis 1 it spans 3 and x has size 2 (2 "
                "with padding)",
            ),
            ({0: (0, 4, 0, 6)}, "x must have no empty spatial axis, got shape (0, 4, 0, 6)"),
            ({1: (4, 2, 0, 3)}, "w must have no empty kernel axis, got a kernel of (0, 3)"),
        ],
    ),
    "conv_transpose2d": (
        partial(po.conv_transpose2d, padding=2),
        [X, W, np.ones(4)],
        [
            (
                {1: (3, 4, 3, 3)},
                "x must have 3 channels to match w of shape (3, 4, 3, 3) with groups=1, got 4 in "
                "shape (2, 4, 6, 6)",
            ),
            ({2: (5,)}, "bias must have shape (4,), got (5,)"),
            (
                {0: (2, 4, 2, 6)},
                "padding must leave an output, but on spatial axis 0 it leaves a size of 0 for x "
                "of shape (2, 4, 2, 6)",
            ),
        ],
    ),
    "max_pool1d": (
        partial(po.max_pool1d, kernel_size=2, padding=1, dilation=3),
        [X[0]],
        [
            (
                {0: (1, 1, 2)},
                "every window must hold an element of x, but with dilation 3 window 0 on spatial "
                "axis 0 (size 2) holds only padding",
            ),
            (
                {0: (1, 1, 1)},
                "the kernel must fit in x, but on spatial axis 0 it spans 4 and x has size 1 (3 "
                "with padding)",
            ),
        ],
    ),
    "avg_pool2d": (
        partial(po.avg_pool2d, kernel_size=2, padding="same"),
        [X],
        [({0: (2, 4, 6, 0)}, "x must have no empty spatial axis, got shape (2, 4, 6, 0)")],
    ),
    "attention_crop": (
        windowed,
        [X, GEOMETRY, GEOMETRY, INDICES, 6 * INDICES],
        [
            ({1: (1, 2)}, "location must have shape (2, 2), got (1, 2)"),
            ({2: (2, 3)}, "scale must have shape (2, 2), got (2, 3)"),
            ({3: INDICES[:1]}, "window's start must have shape (2, 2), got (1, 2)"),
            *(
                (
                    {3: start * INDICES, 4: stop * INDICES},
                    f"window must satisfy 0 <= start <= stop <= size, got start {start} and stop "
                    f"{stop} for sample 0 on spatial axis 0 of x with shape (2, 4, 6, 6)",
                )
                for start, stop in [(-1, 3), (4, 3), (0, 7)]
            ),
        ],
    ),
    "crop_window": (
        crop_window,
        [np.array([6, 6]), GEOMETRY, GEOMETRY],
        [
            ({0: np.array([6, 0])}, "image_shape must be positive, got 0 on spatial axis 1"),
            ({0: np.array([6])}, "image_shape must have shape (2,), got (1,)"),
            ({2: (3, 2)}, "scale must have shape (2, 2), got (3, 2)"),
        ],
    ),
}


@pytest.mark.parametrize("name", BAD_SHAPES)
@pytest.mark.parametrize("mode", named(*(m for m in MODES if m != "pytorch" or m == FRAMEWORK)))
def test_bad_shape(name, mode):
    build, good, faults = BAD_SHAPES[name]
    inputs = symbols(good)
    function = Backend(mode).function(inputs, build(*inputs))
    before = function(*good)
    for changes, message in faults:
        bad = [changes.get(i, value) for i, value in enumerate(good)]
        bad = [np.ones(value) if isinstance(value, tuple) else value for value in bad]
        assert first_line(ValueError, build, *bad) == f"{name}: {message}"
        if mode == "jax" and message.startswith(("window must", "image_shape must be positive")):
            continue  # It cannot see values: test_frameworks.py has what comes out.
        assert first_line(ValueError, function, *bad) == f"{name}: {message}"
        np.testing.assert_array_equal(function(*good), before)


@pytest.mark.parametrize("name", ["conv2d", "max_pool1d", "avg_pool2d", "attention_crop", "lrn"])
def test_gradients_check_their_inputs_too(device, name):
    build, good, faults = BAD_SHAPES.get(name, (po.lrn, [X], []))
    inputs = symbols(good)
    y = build(*inputs)
    [upstream] = symbols(
        [value := y.eval(dict(zip(inputs, good, strict=True)), mode=MODES["perform"])]
    )
    for wrt in inputs[:2]:
        function = device.function(
            [*inputs, upstream], pytensor.grad(None, wrt, known_grads={y: upstream})
        )
        message = first_line(ValueError, function, *good, value[..., 1:])
        assert message.startswith(f"{name}: the output's gradient must have shape {value.shape}")
        for changes, message in faults[:1]:
            bad = [np.ones(changes[i]) if i in changes else v for i, v in enumerate(good)]
            assert first_line(ValueError, function, *bad, value) == f"{name}: {message}"


@pytest.mark.parametrize(
    "mode", named(*(m for m in MODES if m not in ("cuda-mode", "jax", "pytorch")))
)
def test_output_too_large(mode):
    x = pt.tensor3()
    function = Backend(mode).function([x], po.conv1d(x, np.ones((1, 1, 1)), padding=2**46))
    assert (
        first_line(MemoryError, function, np.ones((1, 1, 2)))
        == f"conv1d: cannot allocate {8 * (2**47 + 2)} bytes"
    )
    assert (
        first_line(MemoryError, function, np.ones((2**20, 1, 2)))
        == "conv1d: cannot allocate an array of 2**63 bytes or more"
    )
    assert function(np.ones((0, 1, 2))).shape == (0, 1, 2**47 + 2)


@pytest.mark.parametrize(
    "bad", [X[0], X.astype("float32"), X.astype(int)], ids=["rank", "float", "int"]
)
def test_trusted_inputs_are_checked_all_the_same(linker, bad):
    x, w = symbols([X, W])
    function = linker.function([x, w], po.conv2d(x, w), trust_input=True)
    with pytest.raises(TypeError):
        function(bad, W)
    assert function(X, W).min() == 36


def test_nopython_code_can_catch_an_error():
    import numba

    x, w = symbols([X, W])
    compiled = pytensor.function([x, w], po.conv2d(x, w), mode="NUMBA").vm.jit_fn

    @numba.njit
    def works(x, w):
        try:
            compiled(x, w)
        except Exception:
            return False
        return True

    assert works(X, W) and not works(X[:, 1:].copy(), W)


def test_an_option_may_be_any_expression_that_is_constant():
    x, w = pt.tensor(shape=(None, 4, 6, 8)), pt.tensor(shape=(5, 4, 3, 2))
    x = po.relu(x)
    columns = po.im2col(x, w.shape[2:])
    for y, shape in [
        (po.max_pool2d(x, x.shape[2:]), (4, 1, 1)),
        (po.avg_pool2d(x, (x.shape[2] // 2, 2), ceil_mode=x.shape[1] > 2), (4, 2, 4)),
        (po.theano.pool_2d(x, x.shape[-2:], True), (4, 1, 1)),
        (po.theano.conv2d(x, w, border_mode=w.shape[2:] - 1, subsample=w.shape[2:]), (5, 3, 5)),
        (po.conv1d(x[:, :, 0], w[:, :, 0], padding=((w.shape[-1] - 1, 0),)), (5, 8)),
        (po.conv2d(x, w[:4, :1], groups=x.shape[1], padding=[w.shape[2:], 0]), (4, 9, 7)),
        (po.lrn(x, x.shape[1] - 1, alpha=1 / x.shape[1]), (4, 6, 8)),
        (po.softmax(x, axis=pt.constant(2) - 1), (4, 6, 8)),
        (po.col2im(columns, x.shape[2:], w.shape[2:]), (4, 6, 8)),
        (po.attention_crop(x, pt.matrix(), pt.matrix(), x.shape[2:] // 2), (4, 3, 4)),
    ]:
        assert y.type.shape == (None, *shape)
    for unknown in (x.shape[0], x.shape[:2], pytensor.shared(2) + 1):
        assert "a constant integer, got the symbolic" in first_line(
            TypeError, po.max_pool2d, x, unknown
        )


class DataArray:
    """What matters of xarray's, which only one of our Pythons has."""

    dims, shape = ("batch", "channel", "time"), (1, 1, 3)


@pytest.mark.parametrize(
    ("value", "cure"),
    [
        (xtensor.xtensor("x", dims=DataArray.dims), "`.values`"),
        (DataArray(), "`.values`"),
        (np.ma.masked_less(np.full((1, 1, 3), 12345.0), 0), "`.filled(value)`"),
    ],
    ids=["xtensor", "DataArray", "masked"],
)
def test_a_labelled_or_masked_array_gets_its_cure(value, cure):
    with pytest.raises(TypeError, match="max_pool1d: x must be a tensor") as raised:
        po.max_pool1d(value, 2)
    assert cure in str(raised.value) and "12345" not in str(raised.value)


def test_a_pair_of_paddings_for_one_axis_gets_its_cure():
    call = partial(po.conv1d, X[0], W[0], padding=(3, 0))
    assert "write ((3, 0),) for (before, after)" in first_line(ValueError, call)
