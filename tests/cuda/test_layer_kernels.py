"""The ways in which the CUDA kernels of the layers divide their work. tests/ops has the rest."""

from functools import partial

import numpy as np
import pytensor.tensor as pt
import pytest
from pytensor.graph.replace import vectorize_graph

import pytensor_ops as po
from pytensor_ops.ops import fused_norm
from tests.ops import (
    test_adaptive_pool,
    test_attention,
    test_grid_sample,
    test_norm,
    test_pad,
    test_resize,
)
from tests.support.backends import CUDA, Backend, assert_close, symbols

pytestmark = pytest.mark.cuda
IN_BOTH_ORDERS = Backend("cuda", ({}, {"reverse": True}))


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, "float32")


@pytest.mark.parametrize(
    ("kind", "shape", "options"),
    [
        ("batch", (37, 3, 24), {}),  # Two strips to a cell, and rows that the threads share.
        ("batch", (300, 12, 9), {}),  # Packs that straddle channels, in several parts.
        ("batch", (1100, 8), {}),
        ("batch", (3, 2, 4500), {}),  # Folded, with a short last row.
        ("group", (3, 6, 132), {"groups": 2}),
        ("group", (3, 40, 12), {"groups": 2, "channels_last": True}),  # Packs straddle sets.
        ("group", (70, 24), {"groups": 3}),  # Several sets in a row.
        ("group", (3, 2056), {"groups": 2}),  # A team of several warps.
    ],
)
def test_norms_in_packs_beside_a_large_mean(kind, shape, options):
    channels = shape[-1 if "channels_last" in options else 1]
    values = test_norm.values_for(shape, channels, "float32", offset=1e4)
    ours, theirs = (partial(function, **options) for function in test_norm.IMAGE_NORMS[kind])
    IN_BOTH_ORDERS.check(ours, theirs, *values, least_scale=1)


@pytest.mark.parametrize("name", ["batch_norm", "layer_norm"])
def test_stacked_norms_with_a_residual_and_an_activation(name):
    x, residual, dy = (normal(2, 19, 8, seed=seed) for seed in range(3))
    values = x, normal(2, 8, seed=3), normal(2, 8, seed=4), residual, dy

    def build(x, weight, bias, residual, dy):
        single = [pt.tensor(dtype="float32", shape=(None,) * rank) for rank in (2, 1, 1)]
        stacks = dict(zip(single, (x, weight, bias), strict=True))
        norm = vectorize_graph(getattr(po, name)(*single), stacks).owner
        fused = partial(norm.op.relative, activation="leaky_relu", parameter=0.25)
        y, *statistics = fused(fused_norm.MeasureAndNormalize)(*norm.inputs[:3], residual)
        backward = fused(fused_norm.FusedNormalizeGrad)
        return [y, *backward(*norm.inputs[:3], *statistics, dy, residual)]

    [results] = CUDA.once().run(build, *values)
    for k in range(2):
        z, pullback = getattr(test_norm, name)(*(value[k] for value in values[:3]))
        slope = np.where(z + residual[k] > 0, 1, 0.25)
        dx, dweight, dbias = pullback(dz := dy[k] * slope)
        expected = (z + residual[k]) * slope, dweight, dbias, dx, dz
        for result, value in zip(results, expected, strict=True):
            assert_close(result[k], value, 2e-5)


PADDING, CUBIC = dict(padding=((2, 1), (0, 6))), dict(size=(5, 6), method="cubic")
POOLS = [
    (po.adaptive_avg_pool2d, test_adaptive_pool.average),
    (po.adaptive_max_pool2d, test_adaptive_pool.maximum),
]


@pytest.mark.parametrize(
    ("ours", "theirs", "plane", "options"),
    [
        *((po.pad, test_pad.pad, (9, 5), PADDING | {"mode": mode}) for mode in test_pad.MODES),
        (po.resize, test_resize.resize, (6, 4), {"size": (12, 8)}),
        (po.resize, test_resize.resize, (11, 13), CUBIC),
        *((*pair, (13, 11), {"output_size": (6, 4)}) for pair in POOLS),
        *((*pair, (9, 15), {"output_size": (1, 1)}) for pair in POOLS),
    ],
)
def test_small_planes_in_several_blocks(ours, theirs, plane, options):
    # The last block has fewer planes, and most blocks start inside a pack.
    x = normal(1, 101, *plane)
    IN_BOTH_ORDERS.check(partial(ours, **options), partial(theirs, **options), x, least_scale=1)


@pytest.mark.parametrize("size", [(4, 4), (1, 1)])
def test_ties_and_nan_in_small_planes(size, rng):
    x = rng.choice([-np.inf, 0, 1, np.nan], (1, 40, 7, 9), p=[0.9, 0.05, 0.03, 0.02])
    x[:, 0] = -np.inf
    pool = partial(po.adaptive_max_pool2d, output_size=size, return_indices=True)
    for results in IN_BOTH_ORDERS.run(lambda x: list(pool(x)), x.astype("float32")):
        np.testing.assert_equal(results, list(test_adaptive_pool.maxima_and_indices(x, size)))


def test_bilinear_sampling_of_more_points_than_a_block_sorts(rng):
    x, grid = normal(2, 5, 19, 17), test_grid_sample.some_grid(rng, 2, (47, 45), "float32")
    test_grid_sample.check(CUDA.once(), x, grid)


@pytest.mark.parametrize("causal", [False, True])
def test_attention_in_packs_with_whole_and_ragged_tiles(causal):
    values = [normal(*shape, seed=k) for k, shape in enumerate([(140, 36), (135, 36), (135, 68)])]
    pair = test_attention.attend, test_attention.attention
    IN_BOTH_ORDERS.check(*(partial(function, causal=causal) for function in pair), *values)


@pytest.mark.parametrize(
    "layer",
    [
        po.batch_norm,
        po.layer_norm,
        partial(po.resize, size=(4, 4)),
        lambda x: po.grid_sample(x, x.reshape((6, 12, 8, 2))),
        lambda x: po.scaled_dot_product_attention(x, x, x),
        partial(po.adaptive_avg_pool2d, output_size=1),
    ],
)
def test_a_misaligned_array_gives_the_same_bits(layer):
    x, start = normal(6, 3, 8, 8), pt.lscalar()
    [flat] = symbols([x.ravel()])
    view = flat[start : start + x.size].reshape(x.shape)
    y = layer(view)
    function = Backend("cuda-mode").function([flat, start], [y, pt.grad((y**3).sum(), view)])
    aligned, shifted = (function(np.append(x.flat[:k], x), k) for k in (0, 1))
    assert [v.tobytes() for v in aligned] == [v.tobytes() for v in shifted]
