"""Arithmetic on scalar inputs stays on the host, and must give what a kernel would."""

from itertools import product

import numpy as np
import pytensor.tensor as pt
import pytest
from pytensor.compile.mode import Mode

from tests.cuda.mode.checks import STRICT, compiled
from tests.program.test_ops import BINARY, UNARY, elemwise
from tests.support.modes import assert_same

pytestmark = pytest.mark.cuda


def test_known_answers():
    t, a, u, many = pt.lscalar(), pt.dscalar(), pt.scalar(dtype="uint8"), pt.dscalars(40)
    outputs = [t % (t - t * t), a // (a - a * a) + 1, (u + u) // u, pt.add(*(x * x for x in many))]
    results = compiled([t, a, u, *many], outputs)(1, 1.0, 200, *range(40))
    assert results == [0, np.inf, 0, 20540]


@pytest.mark.once
@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        ("float32", [0, -0.0, 1, -1, 2.5, -40, 3e38, np.inf, np.nan]),
        ("int8", [0, 1, -1, 2, -3, 127, -128]),
        ("uint8", [0, 1, 3, 200]),
        ("int64", [0, 1, -1, 5, 2**62, -(2**63)]),
    ],
)
@pytest.mark.slow
def test_scalars_give_what_arrays_do(dtype, values):
    unary = UNARY.split() if dtype == "float32" else ["abs", "invert", "neg", "sign", "sqr"]

    def function(shape):
        x, y = inputs = [pt.tensor(dtype=dtype, shape=shape) for _ in range(2)]
        outputs = [elemwise(name, x, y) for name in [*BINARY.split(), "pow", "true_div"]]
        outputs += [pt.clip(x, y, 2), pt.switch(x, y, x), *(elemwise(name, x) for name in unary)]
        return compiled(inputs, outputs, Mode(STRICT.linker, None))

    pairs = np.array(list(product(values, values)), dtype)
    on_host, on_device = function(()), function((None,))
    for pair, *expected in zip(pairs, *on_device(*pairs.T), strict=True):
        assert_same(on_host(*pair), expected)
