"""A large graph in the "NATIVE" mode is as stable as a small one."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

import pytensor_ops as po
from pytensor_ops.rewrites import plain_arithmetic
from tests.support.modes import NATIVE_MODE

FORMULAS = {
    "log of a sigmoid": lambda x: pt.log(pt.sigmoid(x)),
    "log of its complement": lambda x: pt.log(1 - pt.sigmoid(x)),
    "a sigmoid by hand": lambda x: pt.log(1 / (1 + pt.exp(-x))),
    "softplus by hand": lambda x: pt.log(1 + pt.exp(x)),
    "log1p": lambda x: pt.log(1 + x * x),
    "expm1": lambda x: pt.exp(-x * x) - 1,
    "log of a sum of exponentials": lambda x: pt.log(pt.exp(x).sum()),
    "log of a softmax": lambda x: pt.log(pt.special.softmax(x, axis=-1)),
    "log of our softmax": lambda x: pt.log(po.softmax(x))[::-1],
    "log of erfc": lambda x: pt.log(pt.erfc(x)),
    "the complement of erf": lambda x: 1 - pt.erf(x / 100),
    "cross-entropy": lambda x: -(0.3 * pt.log(pt.sigmoid(x)) + 0.7 * pt.log(1 - pt.sigmoid(x))),
    "a guarded root": lambda x: pt.switch(x > 0, pt.sqrt(x), 0),
}


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize("only_gradient", [False, True])
def test_hiding_keeps_a_formula_stable(name, only_gradient, monkeypatch):
    x = pt.vector()
    inside = x
    for _ in range(6):
        inside = pt.maximum(inside, -1e4)  # So that there is something to hide.
    y = FORMULAS[name](inside)
    outputs = [pytensor.grad(y.mean(), x), y][: 1 if only_gradient else 2]
    results = []
    for least in (10**6, 0):
        monkeypatch.setattr(plain_arithmetic, "LEAST_NODES", least)
        results.append(NATIVE_MODE.compiled([x], outputs)([-800, -1e-12, 1e-12, 50, 800]))
    for whole, hidden in zip(*results, strict=True):
        np.testing.assert_allclose(hidden[np.isfinite(whole)], whole[np.isfinite(whole)], 1e-9)


def test_a_term_that_is_added_and_taken_away_cancels(monkeypatch):
    monkeypatch.setattr(plain_arithmetic, "LEAST_NODES", 0)
    w, g = pt.vector(), pt.vector()
    function = NATIVE_MODE.compiled([w, g], [(w + g * g) - w, (w - g) - w])
    np.testing.assert_array_equal(function([1], [2.0**-70]), [[2.0**-140], [-(2.0**-70)]])


def test_plain_arithmetic_is_left_as_it_was(monkeypatch):
    x = pt.vector()
    sizes = []
    for least in (10**6, 0):
        monkeypatch.setattr(plain_arithmetic, "LEAST_NODES", least)
        nodes = NATIVE_MODE.compiled([x], (x + x) - x * 1).maker.fgraph.apply_nodes
        assert not any(isinstance(node.op, plain_arithmetic.Hidden) for node in nodes)
        sizes.append(len(nodes))
    assert sizes[0] < sizes[1] == 3
