"""Matrix products on our threads: the kernel, and which products the rewrite gives it."""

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
from pytensor_ops.ops.matmul import MatMul, product
from pytensor_ops.rewrites._inner import all_nodes
from pytensor_ops.rewrites.accelerate import matmul
from tests.rewrites.test_accelerate import operands, replaced
from tests.support import strategies as some
from tests.support.backends import PERFORM, QUICK, TOLERANCE, assert_close, forcing, symbols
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
