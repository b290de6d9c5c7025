from functools import partial

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytensor.gradient import hessian_vector_product, verify_grad
from scipy import ndimage, sparse

import pytensor_ops as po
from tests.support import strategies as some
from tests.support.backends import PERFORM, QUICK, REWRITTEN, assert_close, native_ops, symbols
from tests.support.family import family, mixed


def correlation(shape, weights):
    """The matrix of a 2-D correlation with replicated edges, on flattened frames."""
    index = np.arange(np.prod(shape)).reshape(shape)
    margins = [(0, 0)] * (len(shape) - 2) + [(k // 2, k // 2) for k in weights.shape]
    padded, (height, width) = np.pad(index, margins, "edge"), shape[-2:]
    return sum(
        sparse.csr_array(
            (
                np.full(index.size, w),
                (index.ravel(), padded[..., i : i + height, j : j + width].ravel()),
            ),
            shape=(index.size,) * 2,
        )
        for (i, j), w in np.ndenumerate(weights)
    )


def horn_schunck(frame0, frame1, *initial, alpha=15.0, iterations=100):
    shape, taps = frame0.shape, np.array([[1, -8, 0, 8, -1]]) / 12
    mean = correlation(shape, np.array([[1, 2, 1], [2, 0, 2], [1, 2, 1]]) / 12)
    derivatives = [correlation(shape, taps), correlation(shape, taps.T)]
    frame0, frame1 = frame0.ravel().astype(float), frame1.ravel().astype(float)
    slopes = np.stack([derivative @ frame1 for derivative in derivatives], axis=1)
    denom = (slopes**2).sum(1, keepdims=True) + alpha**2
    flow, tape = np.stack(initial, -1).reshape(-1, 2) if initial else np.zeros_like(slopes), []
    for _ in range(iterations):
        bar = mean @ flow
        t = ((slopes * bar).sum(1) + frame1 - frame0)[:, None] / denom
        flow = bar - slopes * t
        tape.append((bar, t))

    def pullback(upstream):
        d_flow, d_slopes, d_time = upstream.reshape(-1, 2), 0 * slopes, 0 * frame0
        for bar, t in reversed(tape):
            d_top = -(d_flow * slopes).sum(1, keepdims=True) / denom
            d_slopes += d_top * (bar - 2 * t * slopes) - d_flow * t
            d_time += d_top[:, 0]
            d_flow = mean.T @ (d_flow + d_top * slopes)
        d_frame1 = d_time + sum(d.T @ g for d, g in zip(derivatives, d_slopes.T, strict=True))
        return [d.reshape(shape) for d in [-d_time, d_frame1, *d_flow.T][: 2 + len(initial)]]

    return flow.reshape(*shape, 2), pullback


def ours(frame0, frame1, *initial, **options):
    return po.horn_schunck(frame0, frame1, initial=initial or None, **options)


def stacked(*inputs, **options):
    return pt.stack(ours(*inputs, **options), axis=-1)


# With more iterations, the higher derivatives hold a scan, which takes long to build.
FLOW = mixed(ours, horn_schunck)
FAMILIES = [family("flow", *FLOW, *[(2, 3, 4)] * 2, per_sample=2, alpha=0.8, iterations=1)]
LARGE = {"flow": (partial(stacked, alpha=0.3, iterations=11), (200, 230), (200, 230))}


def check(backend, frames, **options):
    builds = partial(stacked, **options), partial(horn_schunck, **options)
    backend.check(*builds, *frames, least_scale=0.1)


@given(st.data(), st.lists(st.integers(1, 2), max_size=2), some.dtypes)
def test_random(device, data, leading, dtype):
    shape = [*leading, *data.draw(some.per_axis(st.integers(1, 6) | st.integers(1, 35), 2))]
    frames = [
        data.draw(some.arrays(shape, dtype)) for _ in range(data.draw(st.sampled_from([2, 4])))
    ]
    iterations = data.draw(st.integers(0, 10) | st.integers(0, 45))
    check(device.once(), frames, alpha=data.draw(st.floats(0.5, 3)), iterations=iterations)


@pytest.mark.parametrize("shape", [(2, 2, 190, 215), (4, 3, 9000), (4, 7000, 2)])
def test_several_tiles(dtype, rng, shape):
    check(PERFORM, rng.standard_normal(shape, dtype=dtype), alpha=4, iterations=19)


@pytest.mark.parametrize("shape", [(4, 2, 3, 172), (2, 7, 4), (2, 1, 8)])
def test_rows_of_whole_packs(device, rng, shape):
    check(device, rng.standard_normal(shape, dtype="float32"), alpha=2, iterations=3)


@pytest.mark.parametrize("iterations", [64, 65, 100, 131])
def test_each_way_of_storing_flows(device, rng, iterations):
    check(device, rng.standard_normal((2, 7, 9)), alpha=4, iterations=iterations)


@pytest.mark.parametrize("iterations", [0, 20])
def test_the_first_frame_s_gradient_alone(device, rng, iterations):
    inputs = symbols(values := list(rng.standard_normal((2, 9, 20))))
    y = stacked(*inputs, alpha=2, iterations=iterations)
    gradient = pytensor.grad(None, inputs[0], known_grads={y: y})
    mode = REWRITTEN.including(*["cuda_ops"] * (device.device == "cuda"))
    function = pytensor.function(inputs, gradient, mode=mode)
    assert not native_ops(function)[-1].both
    flow, pullback = horn_schunck(*values, alpha=2, iterations=iterations)
    assert_close(function(*values), pullback(flow)[0], 1e-12)


@pytest.mark.usefixtures("plain_inner_graphs")
@pytest.mark.parametrize(("iterations", "count"), [(0, 2), (1, 2), (2, 2), (0, 4), (2, 4)])
def test_the_plain_graph_agrees(rng, iterations, count):
    inputs = symbols(values := list(rng.standard_normal((count, 1, 5))))
    flow = ours(*inputs, alpha=2, iterations=iterations)[0].owner.op.graph(inputs)
    results = pytensor.function(inputs, flow, mode=QUICK)(*values)
    assert_close(
        np.stack(results, -1), horn_schunck(*values, alpha=2, iterations=iterations)[0], 1e-12
    )


@pytest.mark.parametrize("iterations", [0, 11])
@pytest.mark.parametrize("wanted", [[2, 3], [1, 3], [0, 2]])
def test_some_gradients_with_a_starting_flow(device, rng, iterations, wanted):
    inputs = symbols(values := list(rng.standard_normal((4, 5, 20))))
    y = stacked(*inputs, alpha=2, iterations=iterations)
    gradients = pytensor.grad(None, [inputs[i] for i in wanted], known_grads={y: y})
    mode = REWRITTEN.including(*["cuda_ops"] * (device.device == "cuda"))
    function = pytensor.function(inputs, gradients, mode=mode)
    assert native_ops(function)[-1].wanted == wanted
    flow, pullback = horn_schunck(*values, alpha=2, iterations=iterations)
    assert_close(np.array(function(*values)), np.array(pullback(flow))[wanted], 1e-12)


def test_a_starting_flow_resumes_the_iterations(device, rng):
    def both_ways(*frames):
        resumed = stacked(*frames, *ours(*frames, iterations=9), iterations=4)
        return [resumed, stacked(*frames, iterations=13)]

    for results in device.run(both_ways, *rng.standard_normal((2, 6, 7))):
        np.testing.assert_array_equal(*results)


@pytest.mark.usefixtures("plain_inner_graphs")
def test_second_derivatives_with_a_starting_flow(rng):
    build = partial(FLOW[0], alpha=0.8, iterations=1)
    report = po.check_op(build, *rng.standard_normal((4, 2, 3)), modes=[QUICK])
    assert report["second derivatives"] == "passed", report


@pytest.mark.usefixtures("plain_inner_graphs")
@pytest.mark.once
@pytest.mark.slow
def test_derivatives_of_several_iterations(rng):
    values, directions = rng.standard_normal((2, 2, 3, 4))
    inputs, tangents = symbols(values), symbols(values)
    build = partial(FLOW[0], alpha=0.8, iterations=4)
    verify_grad(build, list(values), rng=rng, mode=QUICK)
    loss = pt.sin(build(*inputs)).sum()
    product = PERFORM.function(inputs + tangents, hessian_vector_product(loss, inputs, tangents))
    gradient = PERFORM.function(inputs, pytensor.grad(loss, inputs))
    ahead, behind = (np.array(gradient(*(values + h * directions))) for h in (1e-6, -1e-6))
    assert_close(np.array(product(*values, *directions)), (ahead - behind) / 2e-6, 1e-6)


@pytest.mark.parametrize("shift", [(0.3, -0.2), (-0.4, 0.5)])
def test_recovers_the_shift_of_a_texture(shift):
    from skimage.data import gravel  # A card's machine need not have it.

    frame0 = ndimage.gaussian_filter(gravel().astype("float32"), 1)
    frame1 = ndimage.shift(frame0, shift[::-1], mode="nearest")
    for flow in PERFORM.run(lambda *frames: list(po.horn_schunck(*frames)), frame0, frame1):
        for motion, expected in zip(flow, shift, strict=True):
            assert np.abs(motion[20:-20, 20:-20] - expected).mean() < 0.1 * np.hypot(*shift)


def test_the_gradient_s_memory_grows_with_the_root_of_the_iterations():
    inputs, peaks = symbols(frames := list(np.ones((2, 200, 300), "float32"))), []
    for iterations in (128, 2048):
        loss = po.horn_schunck(*inputs, iterations=iterations)[0].sum()
        function = PERFORM.function(inputs, pytensor.grad(loss, inputs))
        po.release_memory()
        function(*frames)
        peaks.append(po.release_memory())
    assert peaks[0] < peaks[1] < 4 * peaks[0]


def test_frames_of_different_shapes(linker):
    frame = np.ones((4, 5))
    message = "horn_schunck: frame1 must have shape (4, 5), got (1, 5)"
    linker.check_error(
        lambda *f: list(po.horn_schunck(*f)), [frame] * 2, [frame, frame[:1]], message
    )


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        (dict(alpha=0), ValueError, "alpha must be greater than 0, got 0.0"),
        (dict(alpha=pt.scalar("a")), TypeError, "alpha must be a constant real number"),
        (dict(iterations=-1), ValueError, "iterations must be at least 0, got -1"),
        (dict(iterations=pt.lscalar("n")), TypeError, "iterations must be a constant integer"),
        (dict(initial=pt.matrix("u")), TypeError, "initial must be a pair"),
        (dict(initial=(0.0, 0.0)), TypeError, "initial u must have 2 dimensions"),
        (dict(initial=[np.ones((3, 3)), np.ones((3, 1))]), ValueError, "initial v must have shape"),
        (dict(frame0=np.ones(3)), TypeError, "frame0 must have 2 to 64 dimensions"),
        (dict(frame1=np.ones((1, 3, 3))), TypeError, "frame1 must have 2 dimensions"),
    ],
)
def test_bad_argument(change, kind, message):
    with pytest.raises(kind, match=f"^horn_schunck: {message}"):
        po.horn_schunck(**dict(frame0=np.ones((3, 3)), frame1=np.ones((3, 3))) | change)
