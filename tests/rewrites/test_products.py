"""Matrix products on our threads: the kernel, and which products the rewrite gives it."""

from functools import partial

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.mode import get_mode
from pytensor.graph.fg import FunctionGraph
from pytensor.tensor import blas
from pytensor.tensor.signal import convolve1d
from threadpoolctl import threadpool_limits

import pytensor_ops as po
from pytensor_ops.ops.matmul import FusedMatMul, MatMul, product
from pytensor_ops.rewrites._inner import all_nodes
from pytensor_ops.rewrites.accelerate import matmul
from tests.rewrites.test_accelerate import operands, replaced
from tests.support import strategies as some
from tests.support.backends import (
    PERFORM,
    QUICK,
    TOLERANCE,
    assert_close,
    first_line,
    forcing,
    native_ops,
    symbols,
)
from tests.support.modes import NATIVE_MODE, with_gradients

SIZES = st.integers(0, 14) | st.integers(1, 300) | st.just(128)


def check(a, b):
    inputs, expected = operands(a, b), a.astype(float) @ b.astype(float)
    results = list(PERFORM.calls(PERFORM.function(inputs, product(*inputs)), a, b))
    for result in results:
        assert result.dtype == a.dtype
        assert_close(result, expected, TOLERANCE[a.dtype.name], abs(expected).max(initial=1))
    return results


@given(st.data(), some.per_axis(SIZES, 3), some.dtypes, st.sampled_from([0, 1 << 14]))
def test_random_matrices(data, sizes, dtype, cache):
    whole = [max(size, 1) for size in sizes]
    a, b = (
        data.draw(some.arrays(whole[i : i + 2], dtype))[: sizes[i], : sizes[i + 1]] for i in (0, 1)
    )
    with forcing(cache):
        check(a, b)


@given(
    st.data(),
    st.lists(st.sampled_from([(2, 2), (3, 3), (2, 1), (1, 3), (1, 1)]), min_size=1, max_size=4),
    some.per_axis(st.integers(1, 3) | st.integers(1, 40), 3),
    some.dtypes,
)
def test_random_stacks(data, stack, sizes, dtype):
    shapes = [[*(pair[i] for pair in stack), *sizes[i : i + 2]] for i in (0, 1)]
    check(*(data.draw(some.arrays(shape, dtype)) for shape in shapes))


@pytest.mark.parametrize("order", ["NN", "NT", "TN", "TT"])
@pytest.mark.parametrize(
    "sizes",
    [
        *((130, 700, 290), (9, 30001, 7), (1, 70001, 1), (40, 9000, 33)),
        *((1, 600, 2100), (5, 600, 2100), (2100, 600, 3), (9001, 3, 3), (9001, 14, 10)),
    ],
)
def test_each_form_gives_the_same_bits_on_any_number_of_threads(rng, dtype, sizes, order):
    a, b = (
        np.asarray(rng.standard_normal(sizes[i : i + 2], dtype), order="CF"[flag == "T"])
        for i, flag in enumerate(order)
    )
    seen = []
    for threads in (1, 2, 7):
        with threadpool_limits(threads, user_api="openmp"):
            seen.append([result.tobytes() for result in check(a, b)])
    assert seen[1:] == seen[:-1]


@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")
@pytest.mark.parametrize("sizes", [(50, 3, 3), (50, 70, 2), (20, 30, 21)])
def test_a_nan_stays_in_its_row_and_column(rng, sizes):
    a, b = rng.random(sizes[:2]), rng.random(sizes[1:])
    a[7, -1], b[0, -1] = np.nan, np.inf
    inputs = symbols([a, b])
    for result in PERFORM.calls(PERFORM.function(inputs, product(*inputs)), a, b):
        assert_close(result, a @ b, 1e-12)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("scale", "odd"), [(1, 1), (1, np.inf), (1, np.nan), (1, 3.4e38), (1e-36, 0), (1e15, 0)]
)
def test_large_float32_products_keep_their_digits_and_their_range(rng, scale, odd):
    """On Intel's matrix unit, if there is one, floats are multiplied in parts."""
    a, b = rng.random((2, 160, 160), "float32")
    a, b = a * np.float32(scale), b / np.float32(scale)
    a[7, 9] = odd * scale
    inputs, expected = symbols([a, b]), a.astype(float) @ b.astype(float)
    for result in PERFORM.calls(PERFORM.function(inputs, product(*inputs)), a, b):
        np.testing.assert_allclose(result, expected, 1.5e-6)


@pytest.mark.parametrize(("tiny", "other"), [(1e-28, 1), (1e-33, 1), (1e-37, 1), (1e-36, 1e12)])
def test_a_row_of_tiny_numbers_keeps_its_digits(rng, tiny, other):
    a, b = 1 + rng.random((2, 160, 160), "float32")
    a[77] *= tiny
    b *= other
    inputs, expected = symbols([a, b]), a.astype(float) @ b.astype(float)
    for result in PERFORM.calls(PERFORM.function(inputs, product(*inputs)), a, b):
        np.testing.assert_allclose(result, expected, 1.5e-6)


def test_a_product_with_the_identity_is_exact(rng):
    a = rng.standard_normal((200, 192), "float32")
    np.testing.assert_array_equal(check(a, np.eye(192, dtype="float32"))[-1], a)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shape", [(70, 45), (2100, 150)])
def test_constant_weights_serve_any_number_of_rows(rng, dtype, shape, order):
    w, x = np.asarray(rng.standard_normal(shape, dtype), order=order), pt.matrix(dtype=dtype)
    function = NATIVE_MODE.compiled([x], x @ w)
    for rows in (100, 1, 20, 100, 100):
        value = rng.standard_normal((rows, shape[0]), dtype)
        assert_close(function(value), value.astype(float) @ w, TOLERANCE[dtype])


def test_a_mismatch():
    a = np.ones((2, 3, 4))
    message = "dot: shapes (3, 4) and (3, 4) are not aligned"
    PERFORM.check_error(MatMul(function="dot"), [a[0], a[0].T], [a[0], a[0]], message)
    message = "dot: shapes (2, 3, 4) and (1, 4, 3) are not aligned"
    stacks = MatMul(function="dot", stacked=((True, True),))
    PERFORM.check_error(stacks, [a, a.mT], [a, a.mT[:1]], message)


@pytest.mark.parametrize("keep", [0.0, 0.5])
def test_each_of_pytensors_blas_ops(rng, keep):
    values = [*rng.standard_normal((3, 4, 4)), np.array(keep)]
    a, b, old, symbolic = inputs = symbols(values)
    outputs = [blas.Dot22Scalar()(a, b, symbolic + 2), blas.BatchedDot()(a[None], b[None])]
    for factor in (pt.constant(keep, dtype="float64"), symbolic):
        outputs.append(blas.Gemm(False)(old, symbolic + 2, a, b, factor))
        outputs.append(blas.Gemv(False)(old[0], symbolic + 2, a, b[0], factor))
    ours = PERFORM.function(inputs, replaced(matmul, outputs))
    assert not any(map(matmul.suits, ours.maker.fgraph.apply_nodes))
    expected = pytensor.function(inputs, outputs, mode=QUICK)(*values)
    values[2][...] = values[2] if keep else np.nan  # As uninitialised memory may be.
    for result, value in zip(ours(*values), expected, strict=True):
        assert_close(result, value, 1e-12)


def in_op_from_graph(a, b):
    inner = [a.type(), b.type()]
    return OpFromGraph(inner, [pt.dot(*inner)], inline=False)(a, b)


FORMS = {
    "plain": pt.dot,
    "with a vector": lambda a, b: a @ b[0],
    "scaled and added": lambda a, b: a - 0.5 * (a @ b),
    "batched": lambda a, b: pt.stack([a, b]) @ pt.stack([b, a]),
    "in an OpFromGraph": in_op_from_graph,
    "in scan": lambda a, b: pytensor.scan(
        lambda h, w: pt.tanh(h @ w), None, a, b, n_steps=3, return_updates=False
    ),
}


@pytest.mark.parametrize("name", ["NUMBA", "CVM"])
def test_every_form_of_product_is_taken_over(rng, name):
    values = rng.standard_normal((2, 3, 3))
    inputs = symbols(values)
    # Each has operands of its own, so that none are merged.
    outputs = [form(inputs[0] + i, inputs[1]) for i, form in enumerate(FORMS.values())]
    outputs.append(po.softmax(inputs[0]))
    with pytensor.config.change_flags(mode=name):
        function = pytensor.function(inputs, outputs)
        results = function(*values)
    ops = [node.op for node in all_nodes(function.maker.fgraph)]
    assert sum(isinstance(op, MatMul) for op in ops) == len(FORMS)
    with pytensor.config.change_flags(mode=QUICK):
        for result, value in zip(results, pytensor.function(inputs, outputs)(*values), strict=True):
            assert_close(result, value, 1e-12)


@pytest.mark.parametrize(
    ("build", "taken"),
    [
        (lambda c: po.softmax(c), True),
        (lambda c: pytensor.scan(po.softmax, c, return_updates=False), True),
        (lambda c: c, False),
        (lambda c: po.softmax(pt.specify_shape(c[:3, :3], (3, 3))), False),
        (lambda c: convolve1d(c[0], c[1]), False),
        (lambda c: pt.linalg.cholesky(po.softmax(c)), False),
    ],
    ids=["our Op", "our Op in scan", "alone", "a tiny Op", "a signal", "a factorisation"],
)
def test_when_products_are_taken_over(build, taken):
    a, b = pt.matrices(2)
    for mode, expected in [
        (get_mode("NUMBA"), taken),
        (get_mode("NUMBA").excluding("po_accelerate"), False),
    ]:
        fgraph = FunctionGraph([a, b], [build(a @ b), a @ b])
        with pytensor.config.change_flags(mode=mode):
            mode.excluding("inplace").optimizer.rewrite(fgraph)
        assert any(isinstance(node.op, MatMul) for node in fgraph.apply_nodes) == expected


@pytest.mark.parametrize("shape", [(5, 3, 4), (2, 3, 1, 4), (0, 2, 4)])
def test_a_weight_gradient_is_one_product_in_the_native_mode(shape, rng):
    build = with_gradients(lambda x, w: pt.tanh(x @ w))
    function = NATIVE_MODE.compare(build, rng.random(shape), rng.random((4, 6)))
    sums = [n for n in function.maker.fgraph.apply_nodes if isinstance(n.op, pt.math.Sum)]
    assert not [node for node in sums if node.inputs[0].ndim > 2]


def residual_block(activation):
    def build(x, first, bias, second, last_bias):
        return x + (activation(x @ first + bias) @ second + last_bias)

    return build


def fusions(function):
    ops = [op for op in native_ops(function) if isinstance(op, FusedMatMul)]
    return sorted((op.operands, op.activation != "none", op.keeps_total) for op in ops)


@pytest.mark.parametrize(
    ("activation", "shape", "wide"),
    [
        (po.gelu, (3, 50, 70), 200),
        (partial(po.gelu, approximate="tanh"), (40, 20), 3000),
        (partial(po.leaky_relu, slope=0.3), (90, 70), 2),
        (po.silu, (1, 33), 50),
        (po.elu, (0, 4), 5),
        (po.gelu, (5, 4), 0),
    ],
)
def test_a_block_is_fused_in_both_directions(rng, dtype, activation, shape, wide):
    narrow = shape[-1]
    shapes = [shape, (narrow, wide), wide, (wide, narrow), narrow]
    values = [rng.standard_normal(own, dtype) / 4 for own in shapes]
    function = NATIVE_MODE.compare(with_gradients(residual_block(activation)), *values)
    assert fusions(function) == [
        (("added",), False, False),
        (("bias",), True, True),
        (("bias", "added"), False, False),
        (("slope_at",), True, False),
    ]


@pytest.mark.parametrize("activation", [po.relu, po.relu6])
def test_a_rectifier_does_not_keep_its_input(rng, activation):
    values = [3 * rng.standard_normal(own) for own in [(9, 4), (4, 20), 20, (20, 4), 4]]
    function = NATIVE_MODE.compare(with_gradients(residual_block(activation)), *values)
    assert (("bias",), True, False) in fusions(function)


def test_stacks_and_a_strided_residual_are_fused(rng):
    a, b, c = rng.standard_normal((3, 2, 3, 2, 7, 7))
    function = NATIVE_MODE.compare(lambda a, b, c: [a @ b + c.mT], a.swapaxes(0, 2), b, c)
    assert fusions(function) == [(("added",), False, False)]


@pytest.mark.parametrize(
    "build",
    [
        lambda a, b: [a @ b + a[:, 0, None]],
        lambda a, b: [a @ b + a.astype("float64")],
        lambda a, b: [y := a @ b, y + a],
        lambda a, b: [(a @ b + a)[0]],
        lambda a, b: [a @ b[0] + a[0]],
    ],
    ids=["a column", "another type", "two uses", "one row", "a vector"],
)
def test_what_is_not_fused(rng, build):
    assert not fusions(NATIVE_MODE.compare(build, *rng.random((2, 5, 5), "float32")))


def test_a_fused_product_checks_its_terms():
    a, bias, added = pt.matrix(), pt.vector(), pt.matrix()
    function, square = NATIVE_MODE.compiled([a, bias, added], a @ a + bias + added), np.eye(3)
    assert "the bias must" in first_line(ValueError, function, square, np.ones(2), square)
    assert "added to it must" in first_line(ValueError, function, square, np.ones(3), square[:2])
