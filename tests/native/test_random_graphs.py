"""Seeded random graphs of mixed Ops and types, against the Python linker, as shapes change."""

import warnings
from unittest.mock import patch

import numpy as np
import pytensor
import pytensor.tensor as pt
from hypothesis import given, settings
from hypothesis import strategies as st

from pytensor_ops.rewrites import plain_arithmetic
from tests.support.backends import QUICK
from tests.support.modes import NATIVE_MODE, assert_same

DTYPES = ["float32", "float64", "float64", "int64", "int32", "int8", "uint8", "bool"]
SIZES = [0, 1, 2, 3, 5, 8, 17, 40, 70, 600]


def number(x):
    return x.astype("int16") if x.dtype == "bool" else x


def small(x):
    """So that sums and products stay exact."""
    return pt.clip(number(x), 0 if x.dtype[0] == "u" else -9, 9)


def shifted(x, axis):
    moved = x.take((pt.arange(x.shape[axis]) * 2 + 1) % pt.maximum(x.shape[axis], 1), axis)
    return pt.specify_shape(moved, x.type.shape)  # Indexing forgets which axes broadcast.


def at(axis, entry):
    return (slice(None),) * axis + (entry,)


# Each takes two arrays and an axis. All have three axes, which are the graph's own or of size 1.
# These round nothing, so comparisons and casts of their results must agree exactly.
EXACT = [
    lambda x, y, d: small(x) + y,
    lambda x, y, d: small(x) - small(y),
    lambda x, y, d: small(x) * small(y),
    lambda x, y, d: pt.maximum(x, y),
    lambda x, y, d: pt.minimum(abs(number(x)), y),
    lambda x, y, d: (x > y) | pt.eq(x, 1),
    lambda x, y, d: ~(x <= y) ^ (y > 0),
    lambda x, y, d: pt.switch(x > 0, y, x),
    lambda x, y, d: small(x) // (abs(small(y)) + 1),
    lambda x, y, d: small(x) % (abs(small(y)) + 1),
    lambda x, y, d: small(x).astype(["int8", "float32", "int64"][d]),
    lambda x, y, d: pt.floor(number(x)) + pt.sign(number(y)),
    lambda x, y, d: pt.second(x, y),
    lambda x, y, d: small(x).sum(d, keepdims=True),
    lambda x, y, d: (small(x) * y.shape[d]).sum([a for a in range(3) if a != d], keepdims=True),
    lambda x, y, d: pt.concatenate([x, pt.ones_like(x.sum(d, keepdims=True))], d).max(
        d, keepdims=True
    ),
    lambda x, y, d: (x > 0).any(d, keepdims=True) & (y < 3).all(keepdims=True),
    lambda x, y, d: pt.cumsum(small(x).astype(["int64", "float32", "float64"][d]), d),
    lambda x, y, d: x[at(d, slice(None, None, -1))],
    lambda x, y, d: (x.transpose(2, 0, 1) + y.transpose(2, 0, 1)).transpose(1, 2, 0),
    lambda x, y, d: (part := small(x)[at(d, slice(None, None, 2))]).inc(part),
    lambda x, y, d: shifted(x, d),
    lambda x, y, d: small(x)[at(d, pt.arange(x.shape[d]) // 2)].inc(small(x)),
    lambda x, y, d: pytensor.ifelse(small(y).sum() > 0, x, pt.zeros_like(x)),
]
SMOOTH = [
    lambda x, y, d: pt.tanh(x) * y,
    lambda x, y, d: pt.sigmoid(x - y) + x,
    lambda x, y, d: pt.log1p(x * x) - pt.erf(y),
    lambda x, y, d: x / pt.sqrt(1 + (y * y).sum(d, keepdims=True)),
    lambda x, y, d: pt.sin(x) - (pt.softplus(y) / (y.shape[d] + 1)).sum(d, keepdims=True),
    lambda x, y, d: pt.exp(-(x**2)) * pt.cos(y),
    lambda x, y, d: pt.tanh(x @ (x.mT @ pt.tanh(x)) / (x.size + 1)),
]


def random_graph(rng):
    patterns = [(False,) * 3, *(rng.random(3) < 0.35 for _ in range(2))]
    inputs = [
        pt.tensor(dtype=str(rng.choice(DTYPES)), shape=[1 if one else None for one in pattern])
        for pattern in patterns
    ]

    def grown(made, steps, count):
        for step in rng.integers(len(steps), size=count):
            x, y = (made[-1 - min(int(rng.exponential(2)), len(made) - 1)] for _ in range(2))
            new = steps[step](x, y, int(rng.integers(3)))
            made.append(new)
        return made

    exact = grown(list(inputs), EXACT, rng.integers(1, 9))
    starts = [small(x).astype("float64") / 4 for x in (exact[-1], exact[rng.integers(len(exact))])]
    smooth = grown(list(starts), SMOOTH, rng.integers(1, 5))
    loss = pt.sin(smooth[-1]).sum()
    gradients = pytensor.grad(loss, starts, disconnected_inputs="ignore")
    return inputs, [exact[-1], exact[len(exact) // 2]], [smooth[-1], loss, *gradients]


def random_values(rng, inputs, sizes):
    values = []
    for x in inputs:
        shape = [1 if one else size for one, size in zip(x.type.broadcastable, sizes, strict=True)]
        value = rng.integers(0 if x.dtype[0] in "bu" else -4, 5, shape)
        values.append((value / 2 if x.dtype[0] == "f" else value).astype(x.dtype))
    return values


LAYOUTS = [
    np.asarray,
    np.asfortranarray,
    lambda x: np.flip(np.flip(x).copy()),
    lambda x: np.stack([x, x], -1)[..., 0],
]


@settings(max_examples=settings().max_examples // 2)
@given(st.integers(0, 2**32))
def test_random(seed):
    rng = np.random.default_rng(seed)
    inputs, exact, smooth = random_graph(rng)
    outputs = [*exact, *smooth]
    mode = [NATIVE_MODE.as_is, None, None][seed % 3]
    # Also with the arithmetic hidden, as in a large graph.
    with patch.object(plain_arithmetic, "LEAST_NODES", 0 if seed % 3 == 1 else 10**6):
        function = NATIVE_MODE.compiled(inputs, outputs, mode)
    with pytensor.config.change_flags(cxx=""):
        reference = NATIVE_MODE.compiled(inputs, outputs, QUICK)
    cases = []
    while len(cases) < 2:
        if np.prod(np.maximum(sizes := rng.choice(SIZES, 3), 1)) * max(sizes[2], 1) < 2e6:
            cases.append((sizes, LAYOUTS[rng.integers(len(LAYOUTS))]))
    for sizes, layout in cases * 2:
        values = list(map(layout, random_values(rng, inputs, sizes)))
        with warnings.catch_warnings(action="ignore"):
            expected = reference(*values)
        results = function(*values)
        assert_same(results[:2], expected[:2], 1e-30)
        for result, value in zip(results[2:], expected[2:], strict=True):
            np.testing.assert_allclose(result, value, 1e-9, 1e-9, strict=True)
