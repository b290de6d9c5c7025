"""Other packages' Ops on our kernels. The reference is the same graph without the rewrites."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
import scipy.signal
from hypothesis import given
from hypothesis import strategies as st
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.mode import Mode, get_mode
from pytensor.graph.fg import FunctionGraph
from pytensor.tensor.signal import convolve1d, convolve2d
from pytensor.tensor.signal.conv import Convolve1d

import pytensor_ops as po
from pytensor_ops.rewrites.accelerate import signal
from tests.support import strategies as some
from tests.support.backends import (
    QUICK,
    TOLERANCE,
    Backend,
    assert_close,
    first_line,
    native_ops,
    symbols,
)

pytestmark = pytest.mark.usefixtures("plain_inner_graphs")


def replaced(module, outputs, linker="c"):
    """After one module's rewrites, so that a test need compile nothing."""
    fgraph = FunctionGraph(outputs=outputs, copy_inputs=False)
    module.change(fgraph, linker)
    return fgraph.outputs


def operands(*values):
    return [
        pt.tensor(dtype=v.dtype.name, shape=[n if n == 1 else None for n in v.shape])
        for v in values
    ]


def with_gradients(y, inputs):
    return [y, *pytensor.grad(None, inputs, known_grads={y: pt.cos(y)})]


def compare(device, inputs, outputs, *values, tolerance=1e-12):
    expected = pytensor.function(inputs, outputs, mode=QUICK)(*values)
    function = device.function(inputs, replaced(signal, outputs))
    assert not any(map(signal.suits, function.maker.fgraph.apply_nodes))
    for results in device.calls(function, *values):
        for result, value in zip(results, expected, strict=True):
            assert result.dtype == value.dtype
            assert_close(
                result, value, tolerance, max(np.nan_to_num(abs(value), posinf=0).max(), 1)
            )
    return function


@given(st.data(), st.integers(1, 2), st.sampled_from(["full", "valid", "symbolic"]), some.dtypes)
def test_random(device, data, rank, mode, dtype):
    roles = data.draw(st.lists(st.sampled_from(["ab", "ab", "a", "b", ""]), max_size=4))
    leading = [data.draw(st.integers(2, 3)) for _ in roles]
    length = st.integers(1, 5) | st.integers(1, 150 // rank**3)
    core = np.array([data.draw(some.per_axis(length, rank)) for _ in "ab"])
    if mode != "full":
        core = np.sort(core, 0)[:: data.draw(st.sampled_from([1, -1]))]
    values = [
        data.draw(
            some.arrays(
                [*(n if own in r else 1 for r, n in zip(roles, leading, strict=True)), *sizes],
                dtype,
            )
        )
        for own, sizes in zip("ab", core, strict=True)
    ]
    inputs = operands(*values)
    y = (convolve1d, convolve2d)[rank - 1](*inputs, mode="valid" if mode == "valid" else "full")
    if mode == "symbolic":
        y = y.owner.op(*inputs, inputs[0].sum() > 0)
    y = y.sum([d for d in range(y.ndim) if data.draw(st.integers(0, 2)) == 0])
    compare(device.once(), inputs, [y], *values, tolerance=5 * TOLERANCE[dtype])


@pytest.mark.parametrize("mode", ["full", "valid", "same"])
@pytest.mark.parametrize(
    "shapes", [[(2, 90), (2, 7)], [(4,), (3, 50)], [(30, 41), (5, 4)], [(3, 2), (12, 11)]]
)
def test_gradients_in_each_mode(device, rng, mode, shapes):
    values = [rng.standard_normal(shape) for shape in shapes]
    convolve = convolve1d if max(shapes[0][-1], shapes[1][-1]) >= 50 else convolve2d
    inputs = operands(*values)
    compare(device.once(), inputs, with_gradients(convolve(*inputs, mode=mode), inputs), *values)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("index", [0, 1])
@pytest.mark.parametrize("mode", ["full", "valid"])
@pytest.mark.parametrize("shapes", [[(200,), (9,)], [(4000,), (9,)], [(20, 30), (3, 4)]])
@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")
def test_a_nan_reaches_the_same_outputs(device, rng, shapes, mode, index, bad):
    values = [rng.random(shape) for shape in shapes]
    values[index].flat[5] = bad
    inputs = operands(*values)
    y = (
        convolve1d(*inputs, mode)
        if len(shapes[0]) == 1
        else convolve2d(*inputs, mode, method="direct")
    )
    compare(device.once(), inputs, [y], *values)


@pytest.mark.parametrize(
    ("convolve", "shapes"),
    [
        (convolve1d, [(9000,), (900,)]),
        (lambda *v: convolve2d(*v, method="direct"), [(150, 150), (31, 31)]),
    ],
)
def test_no_transform_where_the_original_has_none(rng, convolve, shapes):
    x, w = np.zeros(shapes[0]), rng.random(shapes[1])
    x.flat[0] = 1e30
    inputs = operands(x, w)
    y = Backend("perform").function(inputs, replaced(signal, [convolve(*inputs)]))(x, w)[0]
    assert y.min() == 0 and np.count_nonzero(y) == w.size


@pytest.mark.parametrize("mode", ["full", "valid"])
def test_a_layer_gets_a_transform_only_at_the_sizes_where_scipy_does(rng, mode):
    inputs = [pt.tensor4(), pt.tensor4()]
    y = convolve2d(inputs[0][:, None], inputs[1][None], mode).sum(2)
    function, seen = Backend("perform").function(inputs, replaced(signal, [y])), set()
    for size in range(16, 60, 2):
        x, w = np.zeros((2, 32, size, size)), rng.random((32, 32, 3, 3))
        x[0, 0, 9, 9] = 1
        method = scipy.signal.choose_conv_method(x[0, 0], w[0, 0], mode)
        seen.add((method, np.count_nonzero(function(x, w)[0]) == 32 * 9))
    assert seen == {("direct", True), ("fft", False)}


@pytest.mark.parametrize("mode", ["full", "valid"])
@pytest.mark.parametrize(
    "shapes", [[(3000,), (40,)], [(2, 900), (2, 880)], [(2, 1, 1301), (1, 3, 2200)]]
)
def test_signals_long_enough_for_a_layers_kernels(rng, shapes, mode):
    inputs = operands(*(values := [rng.standard_normal(shape) for shape in shapes]))
    compare(Backend("perform"), inputs, with_gradients(convolve1d(*inputs, mode), inputs), *values)


@pytest.mark.parametrize("sizes", [(530, 520), (400, 330)])
def test_a_huge_filter_gets_a_transform(rng, sizes):
    inputs = operands(*(values := [rng.standard_normal((n, n)) for n in sizes]))
    shapes = [(1, 1, *value.shape) for value in values]
    assert po.conv_algorithm(*shapes, "float64", padding="full")["forward"] == "fft"
    compare(Backend("perform"), inputs, [convolve2d(*inputs)], *values)


def test_a_transform_does_not_spread_a_nan(rng):
    x, w = rng.random((150, 150)), rng.random((31, 31))
    x[0, 0] = np.nan
    inputs = operands(x, w)
    y = Backend("perform").function(inputs, replaced(signal, [convolve2d(*inputs)]))(x, w)[0]
    assert np.isnan(y).sum() == w.size


def test_integers_are_left_alone_and_mixed_types_promote(device, rng):
    x, w = np.arange(40), rng.random(3, "float32")
    integers, floats = operands(x, w)
    assert signal.suits(convolve1d(integers, integers).owner) is False
    compare(device, [integers, floats], [convolve1d(integers, floats)], x, w)


@pytest.mark.parametrize("taps", [None, 5])
@pytest.mark.slow
def test_numba_inlines_short_signals_and_agrees_on_either_side_of_that(rng, taps):
    a, b, full = pt.vector(), pt.vector(shape=(taps,)), pt.scalar(dtype="bool")
    function = pytensor.function([a, b, full], Convolve1d()(a, b, full), mode="NUMBA")
    assert len(native_ops(function)) == 1
    for length in (1, 3, 5, 8, 76, 300, 4000):
        x, w = (rng.standard_normal(2 * n)[::-2] for n in (length, 5))
        for mode in ("full", "valid"):
            assert_close(function(x, w, mode == "full"), np.convolve(x, w, mode), 1e-12)
    assert "empty" in first_line(ValueError, function, np.ones(0), np.ones(5), True)


def test_bad_shapes():
    inputs = [pt.tensor3(), pt.tensor3()]
    function = Backend("perform").function(inputs, replaced(signal, [convolve2d(*inputs, "valid")]))
    for shape, words in [
        ((2, 1, 4), "at least as large"),
        ((1, 2, 2), "agree on axis 0"),
        ((2, 0, 1), "empty"),
    ]:
        assert words in first_line(ValueError, function, np.ones((2, 3, 3)), np.ones(shape))
    assert function(np.ones((0, 3, 3)), np.ones((0, 2, 2)))[0].shape == (0, 2, 2)


def layer(x, w):
    return convolve2d(x[:, None], w[None], mode="valid").sum(2)


def test_a_layer_never_holds_each_pair_of_channels(linker, rng):
    values = [rng.standard_normal((2, 3, 9, 8)), rng.standard_normal((4, 3, 3, 2))]
    inputs = symbols(values)
    outputs = with_gradients(layer(*inputs), inputs)
    function = linker.function(inputs, outputs)
    assert [op.roles.count("summed") for op in native_ops(function)] == [1, 1, 1]
    expected = pytensor.function(inputs, outputs, mode=QUICK)(*values)
    for result, value in zip(function(*values), expected, strict=True):
        assert_close(result, value, 1e-12)


@pytest.mark.parametrize(
    "mode",
    [
        "JAX",
        "PYTORCH",
        Mode("py", "fast_run"),
        *(get_mode(m).excluding("po_accelerate") for m in ("NUMBA", "CVM")),
    ],
    ids=["jax", "pytorch", "python", "numba excluding", "c excluding"],
)
def test_where_the_rewrites_do_not_apply(mode):
    x, mode = pt.vector(), get_mode(mode)
    fgraph = FunctionGraph([x], [convolve1d(x, x)])
    with pytensor.config.change_flags(mode=mode):
        mode.excluding("inplace").optimizer.rewrite(fgraph)
    assert any(map(signal.suits, fgraph.apply_nodes))


def test_jaxs_optimiser_called_directly_as_pymc_does():
    x = pt.vector()
    fgraph = FunctionGraph([x], [convolve1d(x, x)])
    with pytensor.config.change_flags(mode="NUMBA"):
        get_mode("JAX").optimizer.rewrite(fgraph)
    assert any(map(signal.suits, fgraph.apply_nodes))


def in_scan(x, w):
    return pytensor.scan(convolve1d, x, non_sequences=w, return_updates=False)


def in_op_from_graph(x, w):
    inner = [x.type(), w.type()]
    return OpFromGraph(inner, [convolve1d(*inner)], inline=False)(x, w)


@pytest.mark.parametrize("nest", [in_scan, in_op_from_graph])
@pytest.mark.parametrize("name", ["NUMBA", "CVM"])
def test_the_tag_reaches_inner_graphs(name, nest):
    x, w = pt.matrix(), pt.vector()
    y, ones = nest(x, w), np.ones((2, 3))
    with pytensor.config.change_flags(mode="NUMBA"):
        for mode, ours in [
            (get_mode(name), True),
            (get_mode(name).excluding("po_accelerate"), False),
        ]:
            function = pytensor.function([x, w], y, mode=mode)
            assert function(ones, [1, 2]).tolist() == [[1, 3, 3, 2]] * 2
            ran = pytensor.dprint(function, file="str")
            assert ("Convolve{convolve1d" in ran, "Convolve1d" in ran) == (ours, not ours)


@pytest.mark.parametrize(
    ("linker", "shape", "is_replaced"),
    [
        ("numba", (4, 163), False),
        ("numba", (4, None), True),
        ("numba", (400, 163), True),
        ("cuda", (4, 163), True),
    ],
)
def test_numba_keeps_signals_that_are_known_to_be_short(linker, shape, is_replaced):
    y = convolve1d(pt.tensor(shape=shape), pt.tensor(shape=(shape[0], 8)), mode="valid")
    [new] = replaced(signal, [y], linker)
    assert signal.suits(new.owner) != is_replaced
