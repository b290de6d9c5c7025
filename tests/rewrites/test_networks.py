"""The rewrites that see several layers at once, each against the graph without it."""

from functools import partial

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

import pytensor_ops as po
from pytensor_ops.ops.conv import ConvOp
from pytensor_ops.ops.norm import NormOp
from tests.support.backends import REWRITTEN, assert_close, first_line, native_ops, symbols
from tests.support.modes import NATIVE_MODE, with_gradients


def separable_network(x, stem, depthwise, pointwise, scale):
    """With every kind of Op that has a channel axis."""
    rank = x.ndim - 2
    conv, back, largest, mean = (
        getattr(po, f"{name}{rank}d") for name in ("conv", "conv_transpose", "max_pool", "avg_pool")
    )
    x = po.silu(po.batch_norm(conv(po.pad(x, 1, "reflect"), stem, scale), scale, scale))
    y = po.relu(po.group_norm(conv(x, depthwise, padding=1, groups=16), 4, scale))
    y = conv(y * pt.sigmoid(y.mean(tuple(range(2, y.ndim)), keepdims=True)), pointwise)
    y = largest(po.gelu(po.lrn(x + y, 3, alpha=1)), 2)
    y = back(conv(y, depthwise, padding=1, groups=16, flip=True), pointwise, scale)
    return po.layer_norm(mean(pt.concatenate([po.resize(y, x.shape[2:]), x], 1), 2, stride=1))


def separable_values(rank, rng, channels=3):
    taps = (3,) * rank
    shapes = (2, 3, *(6, 4, 5)[:rank]), (16, channels, *taps), (16, 1, *taps)
    return [rng.standard_normal(s) / 2 for s in (*shapes, (16, 16) + (1,) * rank, 16)]


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_a_separable_network_runs_with_its_channels_last(rank, rng):
    without = NATIVE_MODE.strict.excluding("po_channels_last")
    function = NATIVE_MODE.compare(
        with_gradients(separable_network),
        *separable_values(rank, rng),
        reference=without,
        tolerance=1e-9,
    )
    assert {op.channels_last for op in native_ops(function) if hasattr(op, "channels_last")} == {
        True
    }


def test_constant_filters_are_turned_once_and_errors_stay(rng):
    x, *others = separable_values(2, rng)
    function = NATIVE_MODE.compare(lambda x: [separable_network(x, *others)], x, tolerance=1e-9)
    layers = [n for n in function.maker.fgraph.apply_nodes if isinstance(n.op, ConvOp)]
    assert all(n.op.channels_last and n.inputs[1].data.flags.c_contiguous for n in layers)
    assert "x must have 3 channels" in first_line(ValueError, function, x[:, :2])


def test_dense_layers_keep_their_layout():
    x, w = pt.tensor4s("xw")
    y = x
    for _ in range(5):
        y = po.conv2d(y, w)
    assert not any(op.channels_last for op in native_ops(NATIVE_MODE.compiled([x, w], y)))


def frozen_layer(x, w, bias, statistics, channels_last=False, epsilon=1e-3, **options):
    y = po.conv2d(x, w, bias, padding=1, channels_last=channels_last, **options)
    norm = partial(po.batch_norm, epsilon=epsilon, channels_last=channels_last)
    return y, po.relu(norm(y, *statistics[:2], statistics=statistics[2:]))


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_constant_norm_is_folded_into_its_convolution(channels_last, has_bias, dtype, rng):
    shapes = [(2, 5, 5, 4), (3, 3, 2, 6)] if channels_last else [(2, 4, 5, 5), (6, 2, 3, 3)]
    x, w, bias = (rng.standard_normal(shape, dtype) for shape in (*shapes, 6))
    statistics = list(rng.uniform(0.5, 2, (4, 6)).astype(dtype))
    [given] = symbols([x])
    _, y = frozen_layer(given, w, bias if has_bias else None, statistics, channels_last, groups=2)
    modes = REWRITTEN, REWRITTEN.excluding("po_fold_norm")
    folded, plain = (pytensor.function([given], y, mode=mode) for mode in modes)
    assert_close(folded(x), plain(x), 20 * np.finfo(dtype).eps)
    assert [op.activation for op in native_ops(folded)] == ["relu"]


@pytest.mark.parametrize("reason", ["used twice", "shared", "no variance"])
def test_a_norm_that_cannot_be_folded(reason):
    x, w, statistics = pt.tensor4(), np.ones((2, 1, 3, 3)), [np.ones(2)] * 3
    statistics.append(np.zeros(2) if reason == "no variance" else np.ones(2))
    w = pytensor.shared(w) if reason == "shared" else w
    outputs = frozen_layer(x, w, None, statistics, epsilon=0)[reason != "used twice" :]
    function = pytensor.function([x], outputs, mode=REWRITTEN)
    assert any(isinstance(op, NormOp) for op in native_ops(function))


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("channels", "groups", "taps"), [(40, 1, 1), (80, 2, 1), (40, 40, 3), (40, 40, 2), (3, 1, 3)]
)
def test_a_convolution_takes_a_residual_and_an_activation(
    channels, groups, taps, channels_last, rng
):
    def build(x, w, bias):
        conv = partial(po.conv2d, w=w, padding="same", groups=groups, channels_last=channels_last)
        return [po.gelu(po.relu(conv(po.silu(conv(x, bias=bias))) + x) + conv(x * x, bias=bias))]

    x, w = (2, channels, 19, 21), (channels, channels // groups, taps, taps)
    shapes = [(2, 19, 21, channels), w[::-1]] if channels_last else [x, w]
    values = [rng.standard_normal(shape) for shape in (*shapes, channels)]
    function = NATIVE_MODE.compare(build, *values)
    assert sorted(op.then for op in native_ops(function)) == ["gelu", "relu", "silu"]


def test_a_residual_stream_is_summed_once(rng):
    w, statistics = rng.standard_normal((3, 3, 1, 1)), rng.uniform(1, 2, (2, 3))

    def build(x):
        for _ in range(3):
            x = x + po.batch_norm(po.conv2d(x, w), statistics=list(statistics))
        return [po.relu(x + 1)]

    function = NATIVE_MODE.compare(build, rng.standard_normal((2, 3, 4, 5)))
    assert [op.operation for op in native_ops(function)] == ["fused_conv"] * 3


def test_a_residual_of_another_shape_is_an_error():
    x, added = pt.tensor4s("xa")
    function = NATIVE_MODE.compiled([x, added], po.conv2d(x, np.ones((2, 2, 1, 1))) + added)
    message = first_line(ValueError, function, np.ones((2, 2, 3, 3)), np.ones((2, 2, 3, 1)))
    assert "what is added to it must have shape (2, 2, 3, 3)" in message
