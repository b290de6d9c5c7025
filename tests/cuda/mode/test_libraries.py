"""cuBLAS and cuDNN: the real ones with --gpu, else the simulator's stand-ins."""

import logging
from copy import copy
from functools import partial

import numpy as np
import pytensor.tensor as pt
import pytest

import pytensor_ops as po
from pytensor_ops.cuda import _cublas, _cudnn, _libraries
from pytensor_ops.cuda._lower import convolution, products
from tests.cuda.mode.checks import compare, compiled
from tests.support import gpu, reference
from tests.support.backends import TOLERANCE, assert_close, first_line, symbols

pytestmark = pytest.mark.cuda
simulated = pytest.mark.simulator
# A capture would call the libraries too, and these tests count the calls.
FORCED = po.cuda.mode(strict=True, cudnn=True, cublas=True, replay=False)
X, W = np.ones((1, 2, 6, 6)), np.ones((3, 2, 2, 2))


@pytest.fixture
def first_use():
    caches = (
        products._check_cublas,
        convolution._check_cudnn,
        _libraries.note,
        _libraries._warn_once,
    )
    [cache.cache_clear() for cache in caches]
    yield
    [cache.cache_clear() for cache in caches]


@pytest.mark.parametrize("cublas", [True, False])
def test_products(rng, cublas, dtype):
    def build(a, b, batch):
        return [
            *(a @ b, b.T @ a.T, a[::2, ::3] @ b[::3, ::-1], a[:1] @ b[:, :1], a[:, :1] @ b[:1]),
            *(a[0] @ b, a @ b[:, 0], a[0] @ a[1], a[:, :0] @ b[:0], a[:0] @ b),
            *(batch @ b, a @ batch.mT, batch[::-1].mT @ batch, batch[:, None] @ batch[None].mT),
            pt.broadcast_to(a[0], a.shape) @ b,
        ]

    values = [
        rng.standard_normal(shape).astype(dtype) for shape in [(70, 37), (37, 66), (3, 5, 37)]
    ]
    with gpu.library_calls() as (handed, _):
        compare(build, *values, mode=po.cuda.mode(strict=True, cublas=cublas))
    assert handed.call_count >= 20 if cublas else not handed.called


def test_products_of_integers_and_mixed_types(rng):
    a = rng.integers(-(2**20), 2**20, (3, 4))
    compare(lambda a, b: [a @ a.T, a @ b], a, rng.random((4, 2), "float32"), mode=FORCED)


LAYERS = [
    ("conv", (2, 4, 11), (6, 2, 3), dict(groups=2, stride=2, padding=2)),
    ("conv", (2, 16, 9, 8), (16, 16, 3, 3), dict(padding="same", flip=True)),
    ("conv", (2, 16, 9, 8), (8, 16, 5, 5), dict(padding="full")),
    ("conv", (1, 3, 9, 8), (3, 1, 3, 2), dict(groups=3, dilation=(1, 2), stride=(2, 1))),
    ("conv", (2, 2, 5, 4, 6), (3, 2, 2, 3, 1), dict(padding=(1, 0, 2))),
    ("conv_transpose", (2, 4, 4, 3), (4, 3, 3, 2), dict(stride=2, padding=1, output_padding=1)),
]


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(("name", "x", "w", "options"), LAYERS)
def test_convolutions(rng, dtype, channels_last, name, x, w, options):
    x, w, bias = (rng.standard_normal(s).astype(dtype) for s in (x, w, w[name != "conv"]))
    if channels_last:
        x, w = np.moveaxis(x, 1, -1), np.moveaxis(w, (0, 1), (-1, -2))
    options = options | {"channels_last": channels_last}
    y, pullback = getattr(reference, name)(x, w, bias, **options)
    *inputs, upstream = symbols([x, w, bias, dy := rng.standard_normal(y.shape).astype(dtype)])
    output = getattr(po, f"{name}{x.ndim - 2}d")(*inputs, **options)
    gradients = pt.grad(None, inputs, known_grads={output: upstream})
    # The real cuDNN has no deterministic algorithm for some of the rarer layers.
    usual = x.ndim < 5 and not channels_last and "dilation" not in options
    mode = FORCED if gpu.simulator or usual else po.cuda.mode(strict=True)
    function = compiled([*inputs, upstream], [output, *gradients], mode)
    first = function(x, w, bias, dy)
    with gpu.library_calls() as (_, handed):
        np.testing.assert_equal(function(x, w, bias, dy), first)
    assert handed.call_count == 3 or mode is not FORCED
    for result, value in zip(first, [y, *pullback(dy)], strict=True):
        assert_close(result, value, 4 * TOLERANCE[dtype])


@pytest.mark.parametrize(
    "build", [po.conv2d, lambda x, w: x.reshape((8, -1)) @ w.reshape((16, -1)).T]
)
def test_tensor_cores_only_when_asked_for(rng, build):
    values = [rng.standard_normal(shape) for shape in [(8, 16, 3, 3), (16, 16, 3, 3)]]

    def error(dtype, precision):
        inputs = symbols(given := [value.astype(dtype) for value in values])
        mode = po.cuda.mode(strict=True, cudnn=True, cublas=True, precision=precision)
        result = compiled(inputs, build(*inputs), mode)(*given).reshape(8, 16)
        exact = np.einsum("nchw,kchw->nk", *values)
        return np.linalg.norm(result - exact) / np.linalg.norm(exact)

    # A real library may still choose plain arithmetic for so small a case.
    assert (1e-5 if gpu.simulator else 0) < error("float32", "tf32") < 3e-3
    assert error("float32", "full") < 1e-6 and error("float64", "tf32") < 1e-14
    assert "precision" in first_line(ValueError, lambda: po.cuda.mode(precision="half"))


def layer(mode=FORCED, **options):
    x, w = inputs = symbols([X, W])
    return compiled(inputs, po.conv2d(x[:, 1:], w[:, 1:], **options), mode)


def test_direct_keeps_a_nan_in_its_window():
    x = X.copy()
    x[0, 1, 0, 0] = np.nan
    assert np.isnan(layer(algorithm="direct")(x, W)).sum() == 3
    assert layer()(X[:0], W).shape == (0, 3, 5, 5)


@simulated
@pytest.mark.parametrize(
    ("algorithm", "chosen"), [("auto", "FFT"), ("direct", "IMPLICIT_PRECOMP_GEMM")]
)
def test_the_first_algorithm_that_keeps_our_promises_is_taken(algorithm, chosen):
    # One sample's second channel is dense, but with 25 doubles before it is not aligned.
    assert (layer(algorithm=algorithm)(np.ones((1, 2, 5, 5)), W) == 4).all()
    assert (
        gpu.simulator.sim_cudnn_algorithm()
        == (_cudnn.FORWARD.plain | _cudnn.FORWARD.transforms)[chosen]
    )


@simulated
@pytest.mark.parametrize(
    ("refuses", "options", "reason"),
    [
        ("1", dict(padding="same"), "not symmetric"),
        ("1", dict(stride=2), "no deterministic"),
        ("2", {}, "refuses the case that we check it on"),
    ],
)
def test_what_cudnn_refuses(first_use, monkeypatch, caplog, refuses, options, reason):
    monkeypatch.setenv("CUDA_SIM_CUDNN_REFUSES", refuses)
    function, expected = layer("CUDA", **options), layer(po.cuda.mode(cudnn=False), **options)(X, W)
    with caplog.at_level(logging.WARNING):
        np.testing.assert_array_equal([function(X, W), function(X, W)], [expected] * 2)
    assert caplog.text.count(reason) == 1
    assert reason in first_line(RuntimeError, layer(**options), X, W)


def both(mode):
    x, w = inputs = symbols([X, W])
    return partial(compiled(inputs, [po.conv2d(x, w), x[0, 0] @ x[0, 1]], mode), X, W)


@simulated
def test_a_library_that_is_wrong_is_not_used(first_use, monkeypatch):
    monkeypatch.setenv("CUDA_SIM_WRONG_LIBRARIES", "1")
    function = both("CUDA")
    with pytest.warns(UserWarning, match="differs from our own") as caught:
        results = [*function(), *function()]
    assert sorted(str(warning.message)[:5] for warning in caught) == ["cuBLA", "cuDNN"]
    assert [set(result.flat) for result in results] == [{8}, {6}] * 2
    for name, other in [("cudnn", "cublas"), ("cublas", "cudnn")]:
        forced = both(po.cuda.mode(**{name: True, other: False}))
        assert f"differs from our own kernel's. With {name}=" in first_line(RuntimeError, forced)


def test_a_library_that_is_missing(first_use, monkeypatch, caplog):
    for module in (_cublas, _cudnn):
        fresh = copy(module.LIBRARY)
        fresh._loaded, fresh._handles = None, {}
        monkeypatch.setattr(module, "LIBRARY", fresh)
        monkeypatch.setenv(f"PYTENSOR_OPS_{fresh.name.upper()}", "/nonexistent.so")
    assert [set(result.flat) for _ in range(2) for result in both("CUDA")()] == [{8}, {6}] * 2
    assert caplog.text.count("cannot be used") == 2
    assert "cuda13-libraries" in first_line(RuntimeError, both(FORCED))
