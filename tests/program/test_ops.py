"""Each kind of Op that the "CUDA" and "NATIVE" modes run, against PyTensor's own."""

import re
import warnings
from functools import partial

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
import scipy.sparse
from pytensor import sparse
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.mode import Mode
from pytensor.raise_op import CheckAndRaise
from pytensor.scan import until
from pytensor.tensor.signal import convolve2d
from scipy.special import gammainc, hyp2f1

import pytensor_ops as po
from tests.every_op.test_graphs import assert_all_close, vectorized
from tests.support.backends import first_line, symbols
from tests.support.families import BY_NAME, each_family
from tests.support.modes import CUDA_MODE, NATIVE_MODE, with_gradients

pytestmark = pytest.mark.usefixtures("plain_inner_graphs", "no_c_compiler")
scan = partial(pytensor.scan, return_updates=False)
REALS = [0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, -2.5, 0.1, 7, -7, 40, -40, np.inf, -np.inf, np.nan]
UNARY = """abs arccos arccosh arcsin arcsinh arctan arctanh ceil cos cosh erf erfc exp exp2 expm1
floor gammaln isinf isnan log log10 log1mexp log1p log2 neg reciprocal round_half_away_from_zero
round_half_to_even sigmoid sign sin sinh softplus sqr sqrt tan tanh trunc"""
BINARY = "add eq ge gt int_div le lt maximum minimum mod mul neq sub"


@pytest.fixture(
    params=[pytest.param(CUDA_MODE, marks=pytest.mark.cuda), NATIVE_MODE], ids=["cuda", "native"]
)
def ours(request):
    return request.param


def check_formulas(ours, build, *values):
    """In one kernel, and with each element's own relative error."""
    inputs = symbols(values)
    scalars = [pytensor.scalar.get_scalar_type(v.dtype)() for v in inputs]
    plain = build(*inputs)
    ops = [y.owner.op.scalar_op(*(scalars[inputs.index(v)] for v in y.owner.inputs)) for y in plain]
    fused = pt.elemwise.Elemwise(pytensor.scalar.Composite(scalars, ops))(*inputs)
    results = ours.compiled(inputs, fused, ours.as_is)(*values)
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        expected = ours.compiled(inputs, plain, Mode("py", None))(*values)
    for y, result, value in zip(plain, results, expected, strict=True):
        assert result.dtype == value.dtype
        tolerance = 50 * np.finfo(value.dtype).eps if value.dtype.kind == "f" else 0
        np.testing.assert_allclose(result * 1, value * 1, tolerance, 1e-36, err_msg=str(y))
        # Neither zero is the greater, and PyTensor's Python code rounds 0.0 away to -0.0.
        if value.dtype.kind == "f" and not re.search("imum|away", str(y.owner.op).lower()):
            zeros = (result == 0) & (value == 0)
            assert (np.signbit(result) == np.signbit(value))[zeros].all(), y


def elemwise(name, *inputs):
    module = pytensor.scalar if hasattr(pytensor.scalar, name) else pytensor.scalar.math
    return pt.elemwise.Elemwise(getattr(module, name))(*inputs)


def test_functions_of_floats(ours, dtype):
    x, y = (v.ravel().astype(dtype) for v in np.meshgrid(REALS, REALS))
    check_formulas(ours, lambda x: [elemwise(name, x) for name in UNARY.split()], x[np.isfinite(x)])
    names = f"{BINARY} arctan2 pow true_div".split()
    check_formulas(
        ours,
        lambda x, y: [
            *(elemwise(name, x, y) for name in names),
            *(elemwise(name, x) for name in ("isinf", "isnan", "sign", "softplus", "sigmoid")),
            elemwise("switch", x, y, x),
        ],
        x,
        y,
    )


@pytest.mark.parametrize(
    ("left", "right"), [("int64",) * 2, ("uint8", "int16"), ("int8", "float32")]
)
def test_functions_of_integers(ours, left, right):
    x, y = (v.ravel() for v in np.meshgrid(*[np.arange(-9, 10)] * 2))
    names = BINARY.split() + ["true_div"] + ["and_", "or_", "xor"] * ("int" in right)
    check_formulas(
        ours,
        lambda x, y: [
            *(elemwise(name, x, y) for name in names),
            *(elemwise(name, x) for name in ("abs", "invert", "neg", "sign", "sqr")),
        ],
        x.astype(left),
        y.astype(right),
    )


def test_powers_booleans_and_casts(ours):
    def build(x, flags):
        return [x ** abs(x), ~flags & (x > 0) | (x < -2), pt.clip(x * 0.7, -1, 2).astype("int8")]

    ours.compare(build, np.arange(-4, 5), np.arange(9) % 2 == 0)


def test_more_operands_than_a_kernel_takes(ours):
    scalars = [pytensor.scalar.float64() for _ in range(130)]
    fused = pytensor.scalar.Composite(scalars, [pytensor.scalar.add(*scalars) * 2.5, -scalars[1]])
    inputs = [pt.vector() for _ in scalars]
    function = ours.compiled(inputs, pt.elemwise.Elemwise(fused)(*inputs), ours.as_is)
    np.testing.assert_equal(function(*np.ones((130, 2))), [[325, 325], [-1, -1]])


def test_broadcasting_and_strides(ours, rng):
    def build(x, row, scale):
        many = x.dimshuffle(4, 2, 0, 3, 1, 5)[::-1, :, ::2]
        return [pt.tanh(x[0, 0, 0] * row + scale) - x.shape[1], many * many + scale]

    ours.compare(build, rng.random((3, 2, 4, 2, 3, 35)), rng.random(35), np.array(0.3))
    add = ours.compiled(inputs := [pt.matrix(), pt.matrix()], inputs[0] + inputs[1])
    assert "Runtime broadcasting" in first_line(ValueError, add, np.ones((1, 2)), np.ones((2, 2)))
    assert "broadcast" in first_line(ValueError, add, np.ones((3, 2)), np.ones((2, 2)))
    assert add(np.ones((0, 2)), np.ones((0, 2))).shape == (0, 2)


@pytest.mark.parametrize("shape", [(3, 1, 5), (70, 40, 9), (2, 20000, 2), (5, 0, 2)])
def test_reductions(ours, rng, shape, dtype):
    x = rng.integers(-50, 50, shape).astype(dtype)  # With ties.
    x.flat[7:9] = np.nan

    def build(x):
        axes = [None, 0, 1, (0, 2), (1, 2)]
        sums = [pt.switch(pt.isnan(x), 0, x).sum(axis) for axis in axes]
        extremes = [f(x, axis) for f in (pt.max, pt.argmax) for axis in axes] if shape[1] else []
        return [*sums, *extremes, x.T.sum(0), (x > 48).any(1), (x > -49).all(1), (x > 0).sum(1)]

    ours.compare(build, x)


def test_other_reductions(ours, rng):
    def build(x, n):
        product = x.prod(1)
        return [product, pytensor.grad(product.sum(), x), x.var(0), n.min(0), n.argmin(1), n.max()]

    ours.compare(build, rng.integers(0, 4, (5, 3)) / 2, rng.integers(-9, 0, (4, 6), "int8"))
    largest = ours.compiled([x := pt.vector()], [x.max(), x.argmax()])
    assert re.search("zero-size|empty", first_line(ValueError, largest, np.ones(0)))


@pytest.mark.parametrize("axis", [-1, 0, None])
@pytest.mark.parametrize("rewritten", [True, False])
def test_pytensors_softmax(ours, rng, axis, rewritten):
    def build(x):
        return pt.special.softmax(x, axis=axis) * pt.special.log_softmax(2 * x, axis=axis)

    ours.compare(
        with_gradients(build) if rewritten else lambda x: [build(x)],
        rng.random((4, 7)),
        mode=None if rewritten else ours.as_is,
    )


def test_making_and_rearranging(ours, rng):
    def build(x, v, n):
        joined = pt.concatenate([x, v[None, :], pt.zeros((n, 6)), pt.ones_like(x)[:0]])
        return [
            joined,
            *pt.split(joined, [1, 0, 5], n_splits=3, axis=-1),
            x.T.reshape((-1, 2, n)),
            x[::2, None].reshape((2, 6)),
            pt.tile(v, (2, n)),
            pt.repeat(x, 2, axis=0),
            pt.stack([x.sum(), v[1], n]),
            pt.arange(n, 40, 7) + pt.arange(0.5, n + 2.1, 0.3).sum(),
            pt.arange(n, 0) * 2,
            pt.eye(n, 4, 1) * pt.diagonal(x, -1).sum() + pt.diagonal(x, 2)[None],
            pt.specify_shape(x, (4, n * 2)) + 1,
            pt.pad(x, 1),
        ]

    ours.compare(build, rng.random((4, 6)), rng.random(6), np.array(3))


@pytest.mark.parametrize(
    ("build", "kind", "words"),
    [
        (lambda x: x.reshape((4, -1)), ValueError, "cannot reshape"),
        (lambda x: x[2], IndexError, "index 2 is out of bounds"),
        (
            lambda x: x[[0, 1], x[0, :2].astype(int) + 2],
            IndexError,
            "3 is out of bounds for axis 1",
        ),
        (lambda x: x[:0][x[0].astype(int)], IndexError, "with size 0"),
        (lambda x: x[x[0].astype(int) - 4].inc(1), IndexError, "index -3 is out"),
        (lambda x: x[0].set(x[:, 0]), ValueError, "could not broadcast"),
        (lambda x: pt.concatenate([x, x.T]), ValueError, "must match"),
        (lambda x: x @ x, ValueError, "not aligned"),
        (lambda x: pt.specify_shape(x, (2, 2)), AssertionError, "SpecifyShape"),
        (lambda x: CheckAndRaise(KeyError, "too big")(x, x.sum() < 5), KeyError, "too big"),
    ],
)
def test_errors(ours, build, kind, words):
    function = ours.compiled([x := pt.matrix()], build(x))
    for _ in range(2):
        assert words in first_line(kind, function, np.ones((2, 3)))


INDEXINGS = {
    "slices": lambda x, i, j: x[1:, ::-2, -1],
    "a position from the device": lambda x, i, j: x[i[0], : j.max()],
    "rows": lambda x, i, j: x[i],
    "a matrix of indices": lambda x, i, j: x[1:3, j],
    "neighbours": lambda x, i, j: x[:, i, j],
    "apart": lambda x, i, j: x[i, ::2, j],
    "an integer among them": lambda x, i, j: x[1, :, j],
    "none": lambda x, i, j: x[i[:0]],
}


@pytest.mark.parametrize("name", INDEXINGS)
def test_indexing(ours, rng, name):
    def build(x, i, j):
        part = INDEXINGS[name](x, i, j)
        return [part, pytensor.grad((part * part).sum(), x), part.set(part * 2), part.inc(1)]

    i, j = np.array([2, -1, 2], "int8"), np.array([[0, 3, 0], [3, 3, 1]], "uint32")
    ours.compare(build, rng.random((4, 5, 4)), i, j)


def test_a_long_scatter(ours, rng):
    x, y = np.zeros((50, 2), "float32"), rng.standard_normal((4500, 2), "float32")
    # The CPU adds in NumPy's order. The GPU has its own, so it gets values whose sums are exact.
    y = np.round(y * 1024) if ours.name == "CUDA" else y
    values = x, y, rng.integers(-50, 50, 4500)
    x, y, i = inputs = symbols(values)
    outputs = [x[i].inc(y), x[i].set(y), x[i].inc(y, ignore_duplicates=True)]
    expected = ours.compiled(inputs, outputs, Mode("py", None))(*values)
    np.testing.assert_array_equal(ours.compiled(inputs, outputs)(*values), expected)


def recurrence(xs, h, w):
    return scan(lambda x, h, w: pt.tanh(h @ w + x), xs, h[0], w)


SCANS = {
    "every step": recurrence,
    "the last step": lambda *inputs: recurrence(*inputs)[-1],
    "taps": lambda xs, h, w: scan(
        lambda x, a, b: a * 0.5 - b * x, xs, dict(initial=h, taps=[-3, -1]), go_backwards=True
    )[-4:],
    "a swap": lambda xs, h, w: pt.add(
        *(ys[-1] for ys in scan(lambda x, a, b: (b, a + x), xs, [h[0], h[1]]))
    ),
    "a counter as an index": lambda xs, h, w: scan(
        lambda t, a: a * xs[t], pt.arange(xs.shape[0]), h[0]
    ),
    "a map in a map": lambda xs, h, w: scan(lambda x: scan(lambda r, s: s * r + x, w, x)[-1], xs),
    "until": lambda xs, h, w: scan(lambda x, a: (a + x, until(a.sum() > 4)), xs, h[0]),
}


@pytest.mark.parametrize("name", SCANS)
def test_scan(ours, rng, name):
    values = rng.random((7, 3)), rng.random((3, 3)), rng.random((3, 3))
    ours.compare(with_gradients(SCANS[name]), *values)
    ours.compare(lambda *inputs: [SCANS[name](*inputs)], *values)


def test_inner_graphs_and_branches(ours, rng):
    def build(x, w):
        inner = [x.type(), w.type()]
        layer = OpFromGraph(inner, [po.relu(inner[0] @ inner[1]), inner[0].shape[1]], inline=False)
        y, width = layer(x, w)
        return pytensor.ifelse(x.sum() > 0, y / width, -y)

    for sign in (1, -1):
        ours.compare(with_gradients(build), sign * rng.random((2, 3)), rng.standard_normal((3, 4)))


def test_ifelse_computes_one_branch(ours):
    x, i = pt.vector(), pt.lscalar()
    inner = pytensor.ifelse(i > 0, x[i] * 2, x.sum())
    function = ours.compiled([x, i], pytensor.ifelse(i < x.size, inner, -x.max()))
    assert [function([1, 5], at) for at in (1, 9, 0, 1, 9, 0, 1)] == [10, -5, 6] * 2 + [10]


def test_an_error_names_its_node(ours):
    function = ours.compiled([x := pt.matrix()], pt.exp(x).reshape((4, -1)) + 1)
    with pytest.raises(ValueError) as raised:
        function(np.ones((2, 3)))
    assert "Apply node that caused the error: Reshape" in str(raised.value)


@each_family
@pytest.mark.filterwarnings("ignore:Loop fusion failed")  # Its limit is low without a C compiler.
def test_our_ops_with_two_derivatives(ours, family):
    def build(*inputs):
        first = pytensor.grad((family.build(*inputs) ** 2).sum(), inputs)
        return [*first, pytensor.grad((first[0] ** 2).sum(), inputs[0])]

    own = po.cuda.mode(strict=True, cudnn=False) if ours.name == "CUDA" else None
    # Reversed on the device, so that the launchers get strided arrays.
    ours.compare(
        lambda *v: build(*(x[::-1] for x in v)), *family.values(), mode=own, tolerance=1e-11
    )


@pytest.mark.parametrize(("name", "index"), [("conv", 1), ("crop", 1)])
def test_vectorized_ops_are_looped_over(ours, name, index):
    inputs, outputs, values, expected = vectorized(BY_NAME[name], index, (2, 3))
    assert_all_close(ours.compiled(inputs, outputs)(*values), expected)


CORES = {
    "an element": (lambda a, j: a[j], "()"),
    "a slice": (lambda a, j: a[j:].sum(), "()"),
    "a written element": (lambda a, j: a[j].set(a[0]) * a[j - 1].inc(2), "(n)"),
    "several elements": (lambda a, j: a[pt.stack([j, 0, j])], "(k)"),
}


@pytest.mark.parametrize("name", CORES)
def test_vectorized_indexing(ours, rng, name):
    core, result = CORES[name]
    build = with_gradients(pt.vectorize(core, signature=f"(n),()->{result}"))
    # Slices of different lengths cannot be stacked.
    positions = [1, 1, 1] if name == "a slice" else [1, -1, 3]
    ours.compare(build, rng.random((3, 4)), np.array(positions))


def test_other_packages_convolutions(ours, rng):
    build = with_gradients(lambda x, w: convolve2d(x[:, None], w[None], "valid").sum(2))
    ours.compare(build, rng.random((2, 3, 6, 5)), rng.random((4, 3, 2, 2)))


def test_any_other_op_runs_on_the_host_with_one_warning(ours, rng):
    def build(x):
        others = x[x > 0.5], x[0] * 1j
        inside = scan(lambda row, total: pt.sort(row + total), x, x[0])
        return [pt.argsort(x * 2) + pt.argsort(x), inside, pt.polygamma(3, x.T), *others]

    with pytest.warns(UserWarning) as caught:
        function = ours.compare(build, rng.random((3, 4)), mode=ours.name)
    [message] = [str(warning.message) for warning in caught]
    assert [message.count(name) for name in ("ArgSortOp", "SortOp")] == [1, 2]
    assert "polygamma" in message.lower() and function(np.ones((1, 1)))[0] == 0
    with pytest.raises(
        NotImplementedError, match=rf"strict {ours.name} mode has no kernel for: .*Sort"
    ):
        ours.compiled([x := pt.matrix()], build(x))


def test_a_join_of_types_without_kernels(ours):
    with pytest.warns(UserWarning, match="Join"):
        ours.compare(lambda *xs: [pt.join(0, *xs)], np.ones(2), np.array([1j]), mode=ours.name)


def test_gradients_that_are_scalar_loops(ours):
    """That of hyp2f1 has more operands than its own `perform` takes."""
    a, z = inputs = pt.vectors("az")
    total = (pt.gammainc(a, z) + pt.hyp2f1(a, 2 * a, a + 3, z)).sum()
    with pytest.warns(UserWarning):
        gradient = ours.compiled(inputs, pytensor.grad(total, a), ours.name)
    a, z = np.array([0.5, 2, 7]), np.array([0.1, 0.6, -0.0])
    ahead, behind = (gammainc(v, z) + hyp2f1(v, 2 * v, v + 3, z) for v in (a + 1e-6, a - 1e-6))
    np.testing.assert_allclose(gradient(a, z), (ahead - behind) / 2e-6, 1e-5, 1e-9)


def test_sparse_values_stay_on_the_host(ours):
    matrix, x = sparse.csr_matrix(), pt.matrix()
    with pytest.warns(UserWarning, match="on the host|in Python"):
        function = ours.compiled(
            [matrix, x], [sparse.structured_dot(matrix, x + 1) * 2, matrix.T], ours.name
        )
    product, turned = function(scipy.sparse.csr_matrix([[0.0, 1], [0, 0]]), np.eye(2))
    np.testing.assert_equal([product, turned.toarray()], [[[2, 4], [0, 0]], [[0, 0], [1, 0]]])


def draws(ours, seed, build, *inputs):
    after, value = build(state := pt.random.shared_rng(seed=seed))
    return ours.compiled(list(inputs), value, updates={state: after})


def test_normal_and_bernoulli_draws(ours):
    from scipy.stats import kstest

    scale, p = pt.vector(), pt.scalar()
    normal = draws(ours, 0, lambda rng: rng.normal(2, scale, size=(4000, 2)), scale)
    values = (normal([0.5, 3]) - 2) / [0.5, 3]
    assert kstest(values.ravel(), "norm").pvalue > 0.01 and abs(np.corrcoef(values.T)[0, 1]) < 0.05
    assert first_line(ValueError, normal, [1, -1]) == "normal: the scale must be at least 0"
    for draw in (lambda r: r.bernoulli(p, size=8000), lambda r: r.binomial(1, p, size=8000)):
        mask = draws(ours, 0, draw, p)
        assert "p must be" in first_line(ValueError, mask, 1.5)
        assert [mask(0.0).sum(), mask(1.0).sum()] == [0, 8000] and abs(
            mask(0.3).mean() - 0.3
        ) < 0.02


def test_draws_in_a_scan(ours):
    def step(rng):
        return rng.normal(size=(2,))[::-1]

    state = pt.random.shared_rng(seed=0)
    values, after = scan(step, outputs_info=[None, state], n_steps=3)
    function = ours.compiled([], values, updates={state: after})
    assert len(np.unique([function(), function()])) == 12
