"""Each mistake in a user's Op gets an error that points at their own text."""

import inspect
import re

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.gradient import NullTypeGradError

import pytensor_ops as po
from tests.support.backends import PERFORM, QUICK, first_line, symbols
from tests.support.user_ops import Decay, Largest, Polynomials, Take, defined


def place_of(text):
    """The first line of the calling test that holds this text, as an error gives it."""
    lines, first = inspect.getsourcelines(inspect.currentframe().f_back)
    return f"{__file__}:{first + next(i for i, line in enumerate(lines) if text in line)}"


@pytest.mark.parametrize(
    ("signature", "complaint"),
    [
        ("x(n)", "there must be one '->'"),
        ("(n) -> (n)", r"'\(n\)' is not an operand: write a name"),
        ("x(n), -> y(n)", "an operand is missing"),
        ("x(n -> y(n)", r"'x\(n' is not an operand"),
        ("x(n) -> y(m)", "the size 'm' of y must be an axis of an input"),
        ("x(n) -> x(n)", "'x' names two things"),
        ("n(n) -> y()", "'n' names two things"),
        ("x(new) -> y()", "'new' is reserved"),
        ("float16 x(n) -> y()", "the type of x must be one of T, bool"),
        ("x(n) -> y(n / 2)", "'n / 2' is not a size"),
        ("x(n) -> y(n +)", "cannot read the sizes"),
    ],
)
def test_a_wrong_signature(signature, complaint):
    with pytest.raises(ValueError, match=f"(?s)^Mine: {complaint}.*{re.escape(signature)}"):
        defined(signature, ";")()


def test_a_wrong_signature_is_located():
    class Mine(po.KernelOp):
        body = ";"
        signature = "x(n) => y(n)"

    with pytest.raises(ValueError, match=re.escape(place_of("=>"))):
        Mine()


@pytest.mark.parametrize(
    ("make", "kind", "complaint"),
    [
        (lambda: defined("x() -> y()", "")(), TypeError, "Mine must set `body`"),
        (lambda: defined(3, ";")(), TypeError, "signature must be a text"),
        (lambda: defined("x() -> y()", ";", __props__=("graph",)), TypeError, "uses the name"),
        (Largest, TypeError, "the prop 'k' needs a value"),
        (lambda: Largest(2, 3), TypeError, "too many positional arguments"),
        (lambda: Largest(2.5), TypeError, "k must be a constant integer"),
        (lambda: Decay()(1.0), TypeError, "Decay takes 2 inputs, got 1"),
        (lambda: Decay()(1.0, 2.0), TypeError, "x must have at least 1 dimensions, got 0"),
        (lambda: Decay()([1j], 2.0), TypeError, "x must be real"),
        (lambda: Take()([1.0], [0.0]), TypeError, "at must hold integers"),
        (lambda: Take()([1.0], pt.vector(dtype="uint64")), TypeError, "at must fit its type"),
        (
            lambda: defined("x() -> y()", ";", cuda_kernel=";", cuda_block="m")(),
            ValueError,
            "'m' is not a size",
        ),
    ],
)
def test_a_wrong_class_or_call(make, kind, complaint):
    assert complaint in first_line(kind, make)


@pytest.mark.parametrize(
    ("signature", "good", "bad", "message"),
    [
        (
            "a(n), b(n) -> c()",
            [(3,), (3,)],
            [(3,), (4,)],
            "b must have size n = 3 on axis 0, got shape (4,)",
        ),
        ("a(2) -> c()", [(4, 2)], [(4, 3)], "a must have size 2 on axis 1, got shape (4, 3)"),
        (
            "a(), b() -> c()",
            [(3,), (3,)],
            [(3,), (4,)],
            "the leading axes of a and b must broadcast, got shapes (3,) and (4,)",
        ),
        (
            "a(n) -> c(n - 3)",
            [(3,)],
            [(2,)],
            "the size n - 3 must not be negative, but these inputs make it -1",
        ),
    ],
)
def test_operands_that_do_not_fit(device, signature, good, bad, message):
    op = defined(signature, "c() = 1;" if "c()" in signature else ";")()
    text = f'Mine: {message}. The signature is "{signature}".'
    device.check_error(op, list(map(np.ones, good)), list(map(np.ones, bad)), text)


def test_only_a_static_size_of_one_broadcasts():
    function = PERFORM.function(inputs := [pt.matrix(), pt.vector()], Decay()(*inputs))
    assert "pt.specify_broadcastable" in first_line(ValueError, function, np.ones((3, 2)), [1.0])


def test_a_body_that_does_not_compile(device):
    class Mine(po.KernelOp):
        signature = "x(n) -> y()"
        body = """
            y() = 0;
            y() += undeclared;
        """

    with pytest.raises(RuntimeError) as raised:
        device.run(Mine(), np.ones(2))
    first, place, line = str(raised.value).splitlines()[:3]
    target = {"cpu": "CPU", "cuda": "GPU"}[device.device]
    assert first == f"Mine: its C++ does not compile for the {target}."
    assert place.startswith(f"{place_of('+= undeclared')}: error") and "undeclared" in place
    assert line.strip() == "y() += undeclared;"


@pytest.mark.parametrize(
    ("line", "complaint"),
    [("y() = x(0, 0);", "one index for each axis"), ("x(0) = 1;", "read-only|const")],
)
def test_a_misused_operand(line, complaint):
    with pytest.raises(RuntimeError) as raised:
        PERFORM.run(defined("x(n) -> y()", f"\n{line}")(), np.ones(2))
    _, place, quoted = str(raised.value).splitlines()[:3]
    assert re.match(f"line 2 of Mine.body: .*({complaint})", place) and quoted.strip() == line


@pytest.mark.parametrize("index", ["n", "-1", "n << 40"])
def test_the_checked_build_finds_an_index_out_of_range(index):
    op = defined("x(n) -> y()", f"y() = 0;\ny() += x({index});")()
    [x], mode = symbols([np.ones(2)]), QUICK.including("po_checked")
    assert first_line(IndexError, pytensor.function([x], op(x), mode=mode), np.ones(2)) == (
        f"Mine: the checked build found index {eval(index, {'n': 2})} on axis 0 of x, whose size "
        f"is 2, at line 2 of Mine.body: y() += x({index});"
    )


@pytest.mark.parametrize("mode", ["NUMBA", "CVM"])
def test_the_checked_build_under_a_linker(mode):
    x, checked = pt.vector(), pytensor.compile.get_mode(mode).including("po_checked")
    function = pytensor.function([x], defined("x(n) -> y()", "y() = x(1);")()(x), mode=checked)
    assert "found index 1" in first_line(IndexError, function, [1.0])
    assert function([1.0, 2.0]) == 2


@pytest.mark.parametrize(
    ("gradients", "complaint"),
    [
        (lambda self, inputs, dy: [dy], "must return one for each of x, w, got 1"),
        (lambda self, inputs, dy: [dy, dy], "that of x must have 1 core axes"),
    ],
)
def test_wrong_gradients(gradients, complaint):
    x, op = pt.vector(), defined("x(n), w() -> y()", ";", gradients=gradients)()
    with pytest.raises(ValueError, match=complaint):
        pytensor.grad(op(x, 1.0), x)


def test_a_missing_gradient():
    x = pt.vector()
    with pytest.raises(NullTypeGradError, match=r"Polynomials\.gradients gives none for a"):
        pytensor.grad(Polynomials()(x, [1.0]).sum(), x)
