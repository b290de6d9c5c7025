"""The error of each maths function, as docs/native.md states it."""

import numpy as np
import pytensor.tensor as pt
import pytest
from scipy import special

from pytensor_ops.program._steps import KERNEL_TYPES
from tests.support.backends import Backend, symbols
from tests.support.modes import NATIVE_MODE, assert_same

NATIVE = Backend("native-mode")
WIDE = np.longdouble


def erfc(x):
    """In more than float64's precision: erfcx is well conditioned, and exp is NumPy's widest."""
    tail = special.erfcx(np.abs(x).astype(float)) * np.exp(-x * x)
    return np.where(x < 0, 2 - tail, tail)


# The reference, and the most error in units of the last place.
VECTORISED = {
    "exp": (np.exp, 1.5),
    "expm1": (np.expm1, 2.5),
    "log": (np.log, 3),
    "log1p": (np.log1p, 3.5),
    "tanh": (np.tanh, 3),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 3),
    "softplus": (lambda x: np.logaddexp(0, x), 4),
    "log1mexp": (lambda x: np.where(x < -1, np.log1p(-np.exp(x)), np.log(-np.expm1(x))), 5),
    "erf": (lambda x: special.erf(x.astype(float)), 4),
    "erfc": (erfc, 10),
    "sin": (np.sin, 2),
    "cos": (np.cos, 2),
    "sqrt": (np.sqrt, 0.501),
}


def arguments(dtype):
    info = np.finfo(dtype)
    edges = np.log([info.max, info.tiny, info.smallest_subnormal], dtype=float)
    spread = [
        np.exp2(np.linspace(np.log2(float(info.smallest_subnormal)), info.maxexp - 0.01, 20000)),
        np.linspace(0, 30, 30001),
        np.linspace(0, 760, 10001),
        1 + np.geomspace(info.eps, 1, 500) * [[-1], [1]],
        np.abs(edges)[:, None] + np.linspace(-1, 1, 500),
        [0, 1, info.max, np.inf, np.nan],
    ]
    x = np.concatenate(list(map(np.ravel, spread))).astype(dtype)
    return np.concatenate([x, -x])


@pytest.mark.parametrize("name", VECTORISED)
def test_error_over_the_whole_range(name, dtype):
    (reference, bound), x = VECTORISED[name], arguments(dtype)
    with np.errstate(all="ignore"):
        exact = reference(x.astype(WIDE))
        rounded = exact.astype(dtype)
        unit = np.spacing(np.minimum(np.abs(rounded), np.finfo(dtype).max * 0.9))
    [symbol], finite = symbols([x]), np.isfinite(rounded)
    function = NATIVE_MODE.compiled([symbol], getattr(pt, name)(symbol), NATIVE_MODE.as_is)
    for y in NATIVE.calls(function, x):
        np.testing.assert_array_equal(y[~finite], rounded[~finite])
        errors = np.abs(y[finite] - exact[finite]) / unit[finite]
        assert errors.max() <= bound, (errors.max(), x[finite][errors.argmax()])
        assert (np.signbit(y) == np.signbit(rounded))[(x == 0) & (rounded == 0)].all()


SPECIAL = {
    1: "erfcinv erfcx erfinv gamma gammaln i0 i1 j0 j1 psi tri_gamma",
    2: "gammainc gammaincc gammainccinv gammaincinv ive jv kve owens_t",
    3: "betainc betaincinv",
    4: "hyp2f1",
}


@pytest.mark.parametrize("count", SPECIAL)
def test_special_functions_are_scipys(count, dtype):
    points = (
        [-2.5, -1, 0, 1e-20, 0.3, 0.9, 1, 4.5, 30, np.inf, np.nan] if count < 3 else [0.2, 0.9, 3]
    )
    values = [x.ravel().astype(dtype) for x in np.meshgrid(*[points] * count)]
    names, inputs = SPECIAL[count].split(), symbols(values)
    function = NATIVE_MODE.compiled(
        inputs, [getattr(pt, name)(*inputs) for name in names], NATIVE_MODE.as_is
    )
    wide = [value.astype(float) for value in values]
    for name, result in zip(names, function(*values), strict=True):
        with np.errstate(all="ignore"):
            own = (
                special.polygamma(1, *wide)
                if name == "tri_gamma"
                else getattr(special, name)(*wide)
            )
            np.testing.assert_allclose(
                result, own.astype(dtype), 8 * np.finfo(dtype).eps, err_msg=name
            )


@pytest.mark.parametrize("to", ["bool", "uint8", "int64", "float32"])
def test_writing_a_slice_converts_from_any_type(to):
    given = [np.array([0, 1, 2, 3]).astype(dtype) for dtype in sorted(KERNEL_TYPES)]
    x, *others = inputs = symbols(values := [np.array([1, 0, 0, 1, 1], to), *given])
    outputs = [write(y) for y in others for write in (x[1:].set, x[1:].inc)]
    results = NATIVE_MODE.compiled(inputs, outputs, NATIVE_MODE.as_is)(*values)
    tails = [tail for y in given for tail in (y, values[0][1:] + y)]
    assert_same(results, [np.append(values[0][:1], tail.astype(to)) for tail in tails])


def test_a_float32_sum_is_taken_in_float64():
    x = np.tile(np.array([1e8, 1, -1e8], "float32"), 50001)
    function = NATIVE_MODE.compiled(inputs := symbols([x]), inputs[0].sum())
    assert function(x) == 50001
    assert function(np.array([3e38, 3e38, -3e38], "float32")) == np.float32(3e38)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint32", "int64", "uint64"])
def test_integers_wrap_and_compare_as_numpys(dtype):
    info = np.iinfo(dtype)
    points = np.array([info.min, info.min + 1, 1, 2, 7, info.max // 2 + 1, info.max], dtype)
    a, b = (x.ravel() for x in np.meshgrid(points, points[points != 0]))

    def formulas(a, b, xp):
        wrapped = [a + b, a - b, a * b, (a * b) // b, a % b, xp.maximum(a + b, b), ~a, (a + b) < b]
        return [*wrapped, a.max(), a.argmax(), a.sum(), a.astype("float32"), abs(a), xp.sign(a)]

    function = NATIVE_MODE.compiled(
        inputs := symbols([a, b]), formulas(*inputs, pt), NATIVE_MODE.as_is
    )
    with np.errstate(all="ignore"):
        assert_same(function(a, b), formulas(a, b, np), 1e-30)
