"""A contributor who leaves out a declaration or an option gets an error, never a wrong default."""

import pytensor.tensor as pt
import pytest

from pytensor_ops.ops._base import NativeOp
from pytensor_ops.ops._declarations import Batching
from tests.support.backends import QUICK, first_line


def declared(**attributes):
    # A name that ends so is taken for a base class, which needs no stored fixture.
    return type("IncompleteOp", (NativeOp,), attributes)


def rectifier(options):
    cls = declared(operation="relu", batching=Batching.ANY_RANK, options=lambda self: options)
    return cls(function="mine")


def test_batching_must_be_declared():
    with pytest.raises(TypeError, match="IncompleteOp must declare its `batching`"):
        declared(operation="relu")


def test_an_integer_input_must_be_declared():
    message = first_line(TypeError, rectifier({"capped": False}), pt.vector(), pt.lvector())
    assert message.endswith("declared in IncompleteOp.integer_inputs")


def test_an_operation_must_exist():
    op = declared(operation="absent", batching=Batching.LOOP)(function="mine")
    assert "has no operation 'absent'" in first_line(RuntimeError, op, pt.vector())


@pytest.mark.parametrize(
    ("options", "kind", "complaint"),
    [
        ({"caped": True}, RuntimeError, "needs an option 'capped'"),
        ({"capped": "yes"}, RuntimeError, "the option 'capped' has the wrong type"),
        ({"capped": ()}, RuntimeError, "the option 'capped' has too few values"),
        ({"capped": ((1, 2),)}, TypeError, "a flat tuple"),
    ],
)
def test_an_option_is_read_by_its_name_and_type(options, kind, complaint):
    x = pt.vector()
    assert complaint in first_line(kind, lambda: rectifier(options)(x).eval({x: [1]}, mode=QUICK))


def test_the_order_of_options_does_not_matter():
    y = rectifier({"unread": (1.5, "text"), "capped": True})([7.0])
    assert y.eval(mode=QUICK).tolist() == [6]
