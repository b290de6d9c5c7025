import tracemalloc
from functools import partial

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pytensor_ops as po
from tests.support import strategies as some
from tests.support.backends import MODES, PERFORM, TOLERANCE, assert_close, first_line, symbols
from tests.support.family import family

attend = po.scaled_dot_product_attention
NAME = "scaled_dot_product_attention"


def summed_like(gradient, x):
    gradient = gradient.sum(tuple(range(gradient.ndim - x.ndim)))
    return gradient.sum(tuple(d for d, size in enumerate(x.shape) if size == 1), keepdims=True)


def attention(q, k, v, mask=None, causal=False, scale=None):
    q, k, v = (x.astype(float) for x in (q, k, v))
    scale = max(q.shape[-1], 1) ** -0.5 if scale is None else scale
    scores, is_added = scale * q @ k.mT, mask is not None and mask.dtype != bool
    if mask is not None:
        scores = scores + (mask if is_added else np.where(mask, 0, -np.inf))
    if causal:
        scores = np.where(np.tri(*scores.shape[-2:]), scores, -np.inf)
    w = np.exp(scores - scores.max(-1, keepdims=True, initial=-1e300))
    w /= np.maximum(w.sum(-1, keepdims=True), 1)

    def pullback(dy):
        dw = dy @ v.mT
        ds = w * (dw - (w * dw).sum(-1, keepdims=True))
        gradients = [scale * ds @ k, scale * ds.mT @ q, w.mT @ dy, ds][: 3 + is_added]
        return list(map(summed_like, gradients, (q, k, v, mask)))

    return w @ v, pullback


def with_static_ones(shapes, **options):
    """Attention on inputs whose types say that they have size 1 wherever these shapes do."""

    def build(*inputs):
        ones = [[1 if size == 1 else None for size in shape] for shape in shapes]
        return attend(*map(pt.specify_shape, inputs, ones), **options)

    return build


FAMILIES = [
    family("attention", attend, attention, (2, 2, 3, 2), (2, 4, 2), (4, 3), (3, 4), causal=True)
]
LARGE = {
    "attention": (partial(attend, causal=True), (1, 700, 24), (1, 700, 24), (1, 700, 16)),
    "attention_mask": (attend, (3, 150, 16), (3, 130, 16), (3, 130, 16), (150, 130)),
}


def check(device, shapes, dtype, rng, mask_kind="float", **options):
    values = [rng.standard_normal(shape).astype(dtype) for shape in shapes]
    if len(shapes) > 3:
        allowed = rng.random(shapes[3]) < rng.choice([0.1, 0.7, 1])
        allowed[..., : rng.choice([0, 0, 100])] = False
        values[3] = allowed if mask_kind == "bool" else np.where(allowed, values[3], -np.inf)
    values = [np.asfortranarray(x) if rng.random() < 0.3 else x for x in values]
    build = with_static_ones(shapes, **options)
    device.once().check(build, partial(attention, **options), *values, least_scale=1)


@given(st.data(), some.dtypes, st.booleans(), st.sampled_from([None, "bool", "float"]))
def test_random(data, dtype, causal, mask_kind):
    def broadcast(sizes):
        return [data.draw(st.sampled_from([size, 1])) for size in sizes]

    def leading():
        return broadcast(heads[data.draw(st.integers(0, len(heads))) :])

    heads = data.draw(st.lists(st.integers(1, 3), max_size=2))
    queries, keys = (data.draw(st.integers(1, 210)) for _ in range(2))
    depth, width = (data.draw(st.sampled_from([1, 3, 16, 20, 32])) for _ in range(2))
    matrices = [(queries, depth), (keys, depth), (keys, width)]
    matrices += [broadcast([queries, keys])] * bool(mask_kind)
    shapes = [(*leading(), *matrix) for matrix in matrices]
    rng, scale = np.random.default_rng(queries), data.draw(st.sampled_from([None, -0.3]))
    check(PERFORM, shapes, dtype, rng, mask_kind, causal=causal, scale=scale)


@pytest.mark.parametrize("mask", [(70, 101), (1, 101), (70, 1)])
def test_several_tiles(device, mask, rng):
    check(device, [(70, 18), (101, 18), (101, 66), mask], "float32", rng, causal=mask[0] > 1)


@pytest.mark.parametrize(
    ("mask", "kind"), [((2, 1, 1, 5), "float"), ((3, 1, 1), "float"), ((2, 1, 4, 5), "bool")]
)
def test_broadcasting(device, mask, kind, rng):
    check(device, [(3, 4, 2), (2, 1, 5, 2), (1, 3, 5, 3), mask], "float64", rng, kind, scale=0.3)


@pytest.mark.parametrize("queries", [1, 3])
def test_few_queries(queries, dtype, rng):
    check(PERFORM, [(2, queries, 37), (2, 200, 37), (2, 200, 70), (queries, 200)], dtype, rng)


def test_one_long_head_is_summed_in_shares(rng):
    shapes = [(900, 16), (800, 16), (800, 5)]
    values = [rng.standard_normal(shape) for shape in shapes]
    PERFORM.check(partial(attend, causal=True), partial(attention, causal=True), *values)


@pytest.mark.parametrize("sizes", [(0, 3, 2, 2), (3, 0, 2, 2), (3, 4, 0, 2), (3, 4, 2, 0)])
def test_empty_axes(device, sizes, rng):
    queries, keys, depth, width = sizes
    shapes = [(2, queries, depth), (2, keys, depth), (2, keys, width), (1, keys)]
    check(device, shapes, "float64", rng)


def test_masked_rows_and_keys_have_no_effect(backend, rng):
    q, k, v, dy = rng.standard_normal((4, 2, 5, 3)).astype("float32")
    mask = np.ones((5, 5), bool)
    mask[1] = mask[:, 2] = False
    y, pullback = attention(q, k, v, mask, causal=True)
    expected = [y, *pullback(dy)]
    q[:, 1], k[:, 2], v[:, 2] = np.nan, np.nan, np.inf
    for results in backend.run_pass(partial(attend, causal=True), q, k, v, mask, upstream=dy):
        assert not results[0][:, 1].any()
        for result, value in zip(results, expected, strict=True):
            assert_close(result, value, TOLERANCE["float32"])


@pytest.mark.parametrize("index", [1, 2])
def test_a_nan_reaches_only_the_queries_that_attend_to_it(device, index, rng):
    values = list(rng.standard_normal((3, 9, 4)))
    y, pullback = attention(*values, causal=True)
    dq = pullback(y)[0]
    values[index][6] = np.nan
    y[6:] = dq[6:] = np.nan
    for results in device.run_pass(
        partial(attend, causal=True), *values, upstream=np.nan_to_num(y)
    ):
        assert_close(results[0], y, 1e-12)
        assert_close(results[1], dq, 1e-12)


@pytest.mark.parametrize("low", [-1e9, np.finfo("float32").min])
def test_a_row_of_huge_finite_masks_is_uniform(device, low):
    q, v = np.zeros((1, 2), "float32"), np.array([[1], [2], [6]], "float32")
    values = q, np.ones((3, 2), "float32"), v, np.full((1, 3), low, "float32")
    for y, _, _, dv, _ in device.run_pass(attend, *values, upstream=3 * v[:1]):
        np.testing.assert_allclose([y.item(), *dv.ravel()], [3, 1, 1, 1], 1e-6)


def test_heads_as_views_of_one_array(rng):
    def heads(x):
        return [part.reshape((2, 70, 3, 16)).swapaxes(1, 2) for part in (x[0], x[1], x[2])]

    [x] = symbols([value := rng.standard_normal((3, 2, 70, 48))])
    y = attend(*heads(x)).swapaxes(1, 2).reshape((2, 70, 48))
    outputs = [y, pytensor.grad(None, x, known_grads={y: y})]
    function = pytensor.function([x], outputs, mode=MODES["native-mode"])
    own, pullback = attention(*heads(value))
    expected = [z.swapaxes(1, 2).reshape(2, 70, 48) for z in (own, *pullback(own))]
    for _ in range(2):
        result, gradient = function(value)
        assert_close(np.array([result, *gradient]), expected, 1e-12)


def test_no_array_is_quadratic():
    x, bias = pt.fmatrix(), pt.fvector()
    gradients = pytensor.grad(attend(x, x, x, bias, causal=True).sum(), [x, bias])
    function = pytensor.function([x, bias], gradients, mode=MODES["native-mode"])
    values = np.ones((3000, 4), "float32"), np.ones(3000, "float32")
    tracemalloc.start()
    function(*values)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3000**2 / 2


@pytest.mark.parametrize(
    ("index", "shape", "message"),
    [
        (1, (2, 4, 6), "q and k must have the same depth, got shapes (2, 3, 5) and (2, 4, 6)"),
        (2, (2, 7, 5), "k and v must have the same length, got shapes (2, 4, 5) and (2, 7, 5)"),
        (2, (3, 4, 5), "v must have size 2 on axis -3, got 3"),
        (3, (3, 2), "mask must have size 4 on axis -1, got 2"),
    ],
)
def test_bad_shapes(device, index, shape, message):
    good = [np.ones(own) for own in [(2, 3, 5), (2, 4, 5), (2, 4, 5), (3, 4)]]
    bad = [np.ones(shape) if i == index else x for i, x in enumerate(good)]
    device.check_error(attend, good, bad, f"{NAME}: {message}")


def test_bad_arguments():
    x = np.ones((2, 2))
    assert "q must have 2 to 18 dimensions" in first_line(TypeError, attend, x[0], x, x)
    assert first_line(TypeError, attend, x, x, x, x.astype(int)) == (
        f"{NAME}: mask must be boolean or float, got 'int64'"
    )
    assert "scale must be finite" in first_line(ValueError, partial(attend, scale=np.inf), x, x, x)
    function = PERFORM.function([mask := pt.matrix()], attend(x, x, x, mask))
    assert "static size is 1 is broadcast" in first_line(ValueError, function, x[:1])
