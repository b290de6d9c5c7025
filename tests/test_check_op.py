"""`check_op` finds each kind of planted fault, and names the check that found it."""

import numpy as np
import pytensor.tensor as pt
import pytest
from pytensor.gradient import disconnected_grad
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op

import pytensor_ops as po
from tests.support.backends import CUDA, QUICK
from tests.support.user_ops import Decay, defined

X = np.random.default_rng(0).standard_normal((3, 4))
SQUARE = "x(n) -> y(n)", "for (int64_t i = 0; i < n; ++i) y(i) = x(i) * x(i);"


def with_gradient(gradient):
    return defined(*SQUARE, gradients=lambda self, inputs, dy: [gradient(inputs[0], dy)])()


class Python(Op):
    """The identity, but for what is passed in."""

    def __init__(self, compute=np.copy, shape=lambda shape: shape):
        self.compute, self.shape = compute, shape

    def make_node(self, x):
        return Apply(self, [x], [x.type()])

    def perform(self, node, inputs, outputs):
        outputs[0][0] = self.compute(inputs[0])

    def infer_shape(self, *args):
        return [self.shape(args[-1][0])]


class Unpicklable(po.KernelOp):
    tag: object = object()  # Its copy is another object.
    signature, body = "x() -> y()", "y() = x();"


def changes_its_input(x):
    x += 1
    return x.copy()


FAULTS = {
    "overrun": (
        defined("x(n) -> y()", "y() = x(n);")(),
        "'checked build' failed. IndexError: Mine: the checked build found index 4",
    ),
    "unwritten": (
        defined("x(n) -> y(n)", "for (int64_t i = 1; i < n; ++i) y(i) = 0;")(),
        "'checked build' failed.*element 0 of y was never written",
    ),
    "summed into": (defined("x() -> y()", "y() += x();")(), "'checked build' failed.*never writ"),
    "destroys": (Python(changes_its_input), "'checked build' failed. The call changed input 0"),
    "shape": (Python(shape=lambda s: s[::-1]), r"'inferred shapes' failed.*infers \(4, 3\)"),
    "gradient": (with_gradient(lambda x, dy: 2.01 * x * dy), "'first derivatives' failed"),
    "reversed": (with_gradient(lambda x, dy: 2 * x * dy[::-1]), "'first derivatives' failed"),
    "not finite": (with_gradient(lambda x, dy: x * dy * np.nan), "'first.*not all finite"),
    "second in x": (
        with_gradient(lambda x, dy: 2 * disconnected_grad(x) * dy),
        "'second derivatives' failed",
    ),
    "second in dy": (
        with_gradient(lambda x, dy: 2 * x * disconnected_grad(dy)),
        "'second derivatives' failed",
    ),
    "strides": (
        Python(lambda x: x.ravel("K").reshape(x.shape).copy()),
        "'strided inputs' failed. With Fortran's order",
    ),
    "empty": (
        defined("x(n) -> y()", "y() = x(0);")(),
        r"'empty inputs' failed. With shapes \[\(3, 0\)\].*found index 0",
    ),
    "pickle": (Unpicklable(), "'pickling' failed.*does not equal its copy"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_planted_fault(name):
    op, complaint = FAULTS[name]
    with pytest.raises(AssertionError, match=f"(?s)^check_op: {complaint}"):
        po.check_op(op, X, modes=[QUICK])


def test_a_wrong_reference():
    with pytest.raises(AssertionError, match=r"(?s)'reference' failed.*Output 0 differs"):
        po.check_op(pt.exp, X, modes=[], reference=lambda x: np.exp(x) + 1e-6)


def test_a_small_gradient_is_not_hidden_by_a_large_one():
    class Wrong(Decay):
        def gradients(self, inputs, upstream):
            dx, rate = super().gradients(inputs, upstream)
            return [dx, 1.1 * rate]

    with pytest.raises(AssertionError, match=r"'first derivatives' failed. With .* input 1"):
        po.check_op(Wrong(), 1e-6 * X, np.full(3, 0.5), modes=[])


@pytest.mark.cuda
def test_a_mode_that_differs():
    kernel = "__global__ void kernel(Operands all) { all[blockIdx.x].y() = 1; }"
    op = defined("x() -> y()", "y() = x();", cuda_kernel=kernel, cuda_block=1)()
    with pytest.raises(AssertionError, match=r"(?s)'mode 0 \(PerformLinker\)' failed.*Output 0"):
        po.check_op(op, X, modes=[CUDA.mode])


def test_what_cannot_be_checked_is_reported():
    report = po.check_op(lambda x: [x.argmax(-1), x.sum() > 0], X, modes=["FAST_COMPILE"])
    assert report == {
        "checked build": "passed",
        "inferred shapes": "passed",
        "first derivatives": "skipped: no output is a float",
        "second derivatives": "skipped: no output is a float",
        "mode FAST_COMPILE": "passed",
        "strided inputs": "passed",
        "empty inputs": "passed",
        "pickling": "passed",
    }


@pytest.mark.parametrize(
    ("arguments", "complaint"), [((Decay, X), "such as MyOp"), ((pt.exp, "a"), "real numbers")]
)
def test_bad_arguments(arguments, complaint):
    with pytest.raises(TypeError, match=complaint):
        po.check_op(*arguments)
