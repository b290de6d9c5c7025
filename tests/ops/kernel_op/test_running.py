"""A user's Op gives the right answers in every mode. tests/every_op has the rules for all Ops."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.graph.replace import vectorize_graph

import pytensor_ops as po
from tests.support import gpu
from tests.support.backends import (
    FRAMEWORK,
    PERFORM,
    QUICK,
    assert_close,
    first_line,
    named,
    symbols,
)
from tests.support.user_ops import (
    BlockNorm,
    Decay,
    Largest,
    Norm,
    Polynomials,
    Take,
    decay,
    defined,
    norm,
)

X = np.random.default_rng(0).standard_normal((3, 5))
AT = np.array([[4, 0], [1, 1], [2, 3]])


def largest(x):
    places = np.argsort(-x)[..., :2]
    return np.take_along_axis(x, places, -1), places


CASES = {
    "decay": (Decay(), [X, np.array([0.5, -1, 0.1])], lambda *v: decay(*v)[0]),
    "broadcast": (Decay(), [X[:, None], np.array([0.5, 2])], lambda *v: decay(*v)[0]),
    "prop": (Norm(2), [X], lambda x: norm(x, 2)[0]),
    "whole kernel": (BlockNorm(threads=3), [X], lambda x: norm(x)[0]),
    "indices": (Take(), [X, AT], lambda x, at: np.take_along_axis(x, at, -1)),
    "two outputs": (Largest(2), [X], largest),
    "formula": (Polynomials(), [X, X[0, :2]], lambda a, b: [np.convolve(row, b) for row in a]),
}


@pytest.mark.parametrize("name", CASES)
def test_check_op(device, name):
    op, values, reference = CASES[name]
    report = po.check_op(op, *values, modes=[device.mode], reference=reference)
    skipped = {check for check, outcome in report.items() if outcome != "passed"}
    assert skipped == ({"first derivatives", "second derivatives"} if name == "formula" else set())


def test_all_of_them_in_one_function(backend):
    has_graph = backend.name in ("jax", "pytorch")
    cases = [case for case in CASES.values() if isinstance(case[0], Norm) or not has_graph]
    inputs = [[pt.as_tensor(v).type() for v in values] for _, values, _ in cases]
    outputs = [op(*own, return_list=True)[0] for (op, *_), own in zip(cases, inputs, strict=True)]
    function = backend.function(sum(inputs, []), outputs)  # noqa: RUF017
    for results in backend.calls(function, *(v for _, values, _ in cases for v in values)):
        for result, (op, values, reference) in zip(results, cases, strict=True):
            expected = reference(*values)
            assert_close(result, expected[0] if isinstance(op, Largest) else expected, 1e-12)


@pytest.mark.slow
@pytest.mark.cuda
@pytest.mark.parametrize("name", ["decay", "whole kernel"])
def test_check_op_in_its_default_modes(name):
    op, values, reference = CASES[name]
    report = po.check_op(op, *(v.astype("float32") for v in values), reference=reference)
    passed = {check[5:] for check in report if "mode" in check and report[check] == "passed"}
    frameworks = {"JAX", FRAMEWORK.upper()} if name == "whole kernel" else set()
    assert passed == {"Python", "NUMBA", "CVM", "NATIVE", "cuda_ops", "CUDA"} | frameworks


def test_numba_needs_no_object_mode():
    inputs = symbols([X, X[:, 0]])
    function = pytensor.function(inputs, Decay()(*inputs), mode="NUMBA")  # It would warn.
    assert_close(function(X, X[:, 0]), decay(X, X[:, 0])[0], 1e-12)
    assert function.vm.jit_fn.nopython_signatures


@pytest.mark.slow
def test_a_whole_graph_as_one_c_module():
    x, op = pt.vector(), defined("x() -> y()", "y() = 2 * x();")()
    assert op(op(x)).eval({x: [1.0]}, mode=pytensor.Mode("c")).tolist() == [4]


@pytest.mark.parametrize("name", named(FRAMEWORK))
def test_a_framework_needs_a_graph(name):
    x = pt.vector()
    with pytest.raises(NotImplementedError, match=r"Decay has no `graph`\. JAX and PyTorch need"):
        pytensor.function([x], Decay()(x, 0.5), mode=name.upper())


def test_a_bad_value_raises_and_does_no_harm(linker):
    function = linker.function(inputs := symbols([X, AT]), Take()(*inputs))
    assert first_line(ValueError, function, X, AT + 1) == "Take: an index is outside x"
    assert (function(X, AT) == np.take_along_axis(X, AT, -1)).all()


@pytest.mark.cuda
@pytest.mark.simulator
def test_a_whole_kernel_gets_the_launch_that_it_asks_for():
    kernel = """
        __global__ void kernel(Operands all) {
          if (threadIdx.x + threadIdx.y + blockIdx.y > 0) return;
          const Problem p = all[blockIdx.x];
          if (p.x(0) < 0) all.refuse("x must not be negative");
          p.y(0) = gridDim.x, p.y(1) = gridDim.y, p.y(2) = blockDim.x, p.y(3) = blockDim.y;
        }
    """
    launch = dict(cuda_kernel=kernel, cuda_grid="problems, (n + 1) // 2", cuda_block=(8, 2))
    op = defined("x(n) -> y(4)", ";", **launch)()
    function = pytensor.function([x := pt.matrix()], op(x), mode=QUICK.including("cuda_ops"))
    before = gpu.launch_count()
    assert function(np.ones((2, 5))).tolist() == [[2, 3, 8, 2]] * 2
    assert gpu.launch_count() == before + 1
    assert first_line(ValueError, function, -np.ones((2, 5))) == "Mine: x must not be negative"


def test_the_body_reads_each_kind_of_prop(device):
    class Mine(po.KernelOp):
        taps: tuple = (1, 2.5)
        negated: bool = False
        gamma: float = 2
        label: str = "unread"
        signature = "x() -> y()"
        body = "y() = (negated ? -1 : 1) * (taps[0] + taps[1] * x()) + 1 / gamma;"

    for results in device.run(lambda x: [Mine()(x), Mine([0, 1], True, np.inf)(x)], np.ones(1)):
        assert np.ravel(results).tolist() == [4, -1]


def test_the_maths_functions(device, dtype):
    names = ["exp", "log1p", "tanh", "sqrt", "sin", "std::floor", "abs"]
    calls = [f"{name}(x())" for name in names] + ["pow(x(), 2)", "max(x(), 1)", "atan2(x(), 2)"]
    body = "".join(f"y({i}) = {call};" for i, call in enumerate(calls))
    x = np.array([0.25, 1.5], dtype)
    expected = [getattr(np, name.removeprefix("std::"))(x) for name in names]
    expected += [x**2, np.maximum(x, 1), np.arctan2(x, 2)]
    [y] = device.once().run(defined("x() -> y(10)", body)(), x)[:1]
    assert y.dtype == dtype
    np.testing.assert_allclose(y.T, expected, rtol=4 * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("x", "rate", "expected"),
    [
        (pt.fvector(), 0.1, "float32"),
        (pt.fvector(), pt.dscalar(), "float64"),
        (pt.lvector(), pt.fscalar(), "float32"),
        (pt.lvector(), 2, pytensor.config.floatX),
    ],
)
def test_promotion(x, rate, expected):
    assert Decay()(x, rate).dtype == expected


def test_static_shapes():
    assert Decay()(pt.tensor(shape=(1, None, 5)), pt.tensor(shape=(4, 3))).type.shape == (4, 3, 5)
    product = Polynomials()(pt.tensor(shape=(None, 3)), pt.tensor(shape=(4,)))
    assert product.type.shape == (None, 6)


def test_new_axes_go_before_those_that_broadcast(rng):
    x, rate, rates = pt.matrix(), pt.scalar(), pt.vector()
    y = vectorize_graph(Decay()(x, rate), {rate: rates})
    assert isinstance(y.owner.op, Decay)
    given = rng.uniform(size=4)
    assert_close(PERFORM.function([x, rates], y)(X, given), decay(X, given[:, None])[0], 1e-12)


def test_equality_follows_the_text_and_the_props():
    assert Norm(1) == Norm(1.0) != Norm(2) and hash(Norm(1)) == hash(Norm(1.0))
    assert str(Norm(2)) == "Norm{floor=2.0}"
    cls = defined("x() -> y()", "y() = x() / by;", __props__=("by",))
    assert cls(2) == cls(2) != cls(2.0)


@pytest.mark.parametrize("mode", ["NUMBA", "CVM", QUICK], ids=["numba", "c", "perform"])
def test_redefining_a_class_takes_effect(mode):
    x = pt.vector()
    functions = [
        pytensor.function([x], defined("x() -> y()", f"y() = {k} * x();")()(x), mode=mode)
        for k in (2, 3)
    ]
    assert [function([1.0]).item() for function in functions] == [2, 3]


def test_a_body_in_a_file(tmp_path):
    (path := tmp_path / "twice.cpp").write_text("y() = 2 * x();")
    op = defined("x() -> y()", path)()
    path.unlink()
    assert op(4.0).eval(mode=QUICK) == 8
