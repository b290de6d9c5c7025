"""The paths that generated kernels take only on large arrays. Each new kernel costs a second."""

from contextlib import contextmanager

import numpy as np
import pytensor.tensor as pt
import pytest

from pytensor_ops.cuda import _generated, _walks
from pytensor_ops.cuda._lower import cumulative, reductions
from tests.cuda.mode.checks import compare, compiled
from tests.support import gpu

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("no_c_compiler")]


@contextmanager
def sources():
    """Afterwards, the generated code of all the kernels that ran. None of them may spill."""
    with gpu.watching(_generated.GeneratedKernel, "launch") as launch:
        yield (found := set())
    for (kernel, _, argument), _ in launch.call_args_list:
        if kernel.code:  # Those that move a replayed step's arrays have none.
            found.add(kernel.code)
        assert "0 bytes stack frame, 0 bytes spill stores" in kernel.cubin(len(argument), 90).log


def whole_numbers(rng, shape, dtype="float32"):
    """Their sums are exact in any order, so one lost element shows."""
    return rng.integers(-50, 50, shape).astype(dtype)


@pytest.mark.parametrize(
    ("shape", "dtype", "layouts"),
    [
        ((6, 50, 56), "float32", "kDense kRows kRepeated kScalar"),
        ((7, 49, 49), "float32", "kDense kApart kScalar"),
        ((7, 49, 49), "float64", "kDense kApart kScalar"),
    ],
)
def test_broadcasts_move_in_packs(rng, shape, dtype, layouts):
    def build(x, row, channel, scalar):
        y = x * channel[:, None] + row - scalar[0]
        return [y, y > 0]

    values = [whole_numbers(rng, own, dtype) for own in (shape, shape[2], shape[1], 1)]
    with sources() as first:
        function = compare(build, *values)
    with sources() as found:
        # Each remainder of a pack, where rows are not whole packs.
        for batch in (8, 9, 10):
            x, row, channel, scalar = whole_numbers(rng, (batch, *shape[1:]), dtype), *values[1:]
            expected = x * channel[:, None] + row - scalar
            np.testing.assert_equal(function(x, row, channel, scalar), [expected, expected > 0])
    # The later batches needed no kernel of their own.
    assert found == first and all(layout in "".join(found) for layout in layouts.split())


def test_a_transposed_array_is_read_in_strips(rng):
    function = compiled([x := pt.ftensor3()], x.transpose(0, 2, 1) * 2)
    for shape in [(3, 48, 121), (3, 20, 300)]:
        with sources() as found:
            result = function(value := whole_numbers(rng, shape))
        np.testing.assert_array_equal(result, value.transpose(0, 2, 1) * 2)
        assert "kStrided" in found.pop()


def test_writing_to_aligned_and_shifted_slices(rng):
    def build(x, y):
        return [x[:, 4:132].inc(y), x[:, 1:129].inc(y)]

    with sources() as found:
        compare(build, whole_numbers(rng, (130, 136)), whole_numbers(rng, (130, 128)))
    assert sorted("kRows" in code for code in found if "a0 + a1" in code) == [False, True]


@pytest.mark.parametrize(
    ("axis", "shapes", "loads"),
    [
        # Teams of part of a warp, a warp and a block; split lines; and ends within a pack.
        (1, [(2100, 8), (300, 100), (40, 500), (5, 4000), (2, 40004)], "kAlong = 4"),
        (None, [(1, 16385), (3, 30001), (2, 35003)], "kAlong = 4"),
        (0, [(3, 8000), (70, 260), (3000, 8), (1030, 68)], "kAcross = 4"),
        ((0, 2), [(9, 40, 49), (50, 2, 169)], "kAlong = 1, kAcross = 1"),
    ],
)
def test_reductions(rng, axis, shapes, loads):
    x = pt.tensor(shape=(None,) * len(shapes[0]), dtype="float32")
    searched = axis if x.ndim == 2 else None  # NumPy's argmax takes one axis or all.
    function = compiled([x], [x.sum(axis), x.argmax(searched)])
    for shape in shapes:
        value = whole_numbers(rng, shape)
        value.flat[-1] = 50
        with sources() as found:
            total, first = function(value)
        assert any(loads in code for code in found)
        np.testing.assert_array_equal(total, value.sum(axis))
        np.testing.assert_array_equal(first, value.argmax(searched))


def test_a_sum_has_the_same_bits_wherever_its_array_starts(rng):
    x, start, value = pt.dvector(), pt.lscalar(), rng.standard_normal(20001)
    function = compiled([x, start], x[start:].sum())
    with sources() as found:
        assert function(value, 0) == function(np.append(7, value), 1)
    assert sorted("kAligned = 1" in code for code in found if "kAlong = 2" in code) == [False, True]


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        *(((3, length), 1) for length in (0, 1, 13, 70, 600, 2049, 20003)),
        *(((length, lines), 0) for length, lines in [(13, 5), (70, 40), (700, 33), (9000, 3)]),
        ((2, 50, 3), 1),
    ],
)
def test_running_sums(rng, shape, axis):
    def build(x):
        return [x.cumsum(axis), pt.flip(x, axis).cumsum(axis)]

    compare(build, whole_numbers(rng, shape, "float64"), tolerance=1e-300)


def test_running_sums_and_products_of_other_types(rng):
    x, n = pt.fvector(), pt.bvector()
    function = compiled([x, n], [x.cumsum(), n.cumprod()])
    x, n = rng.random(20001, "float32"), rng.integers(-50, 50, 700, "int8") | 1
    x[0] = -0.0
    with sources():
        sums, products = function(x, n)
    # Float32 is added in float64 and rounded once. Integers wrap.
    np.testing.assert_allclose(sums, x.cumsum(dtype=float), 2.0**-24 * 1.001)
    np.testing.assert_array_equal(products, n.cumprod(dtype="int8"), strict=True)
    assert np.signbit(sums[0])


def test_much_repeated_indices(rng):
    def build(x, y, i):
        return [x[i].inc(y)]

    # Runs that start and end at every level of the tree of sums, or just miss one.
    repeats = [16, 240, 1, 15, 17, 8500, 0, 255, 256, 257, 31, 2]
    i = rng.permutation(np.repeat(np.arange(12), repeats))
    x, y = (whole_numbers(rng, (rows, 1), "float64") for rows in (12, i.size))
    with sources() as found:
        compare(build, x[:, 0], y[:, 0], i, tolerance=1e-300)
    assert any("sum_run" in code for code in found)


@pytest.mark.parametrize(("first", "packs"), [(4, True), (1, False)])
def test_rows_are_gathered_and_scattered_in_packs(rng, first, packs):
    def build(x, y, i):
        rows = x[i, first : first + 8]
        return [rows, rows.inc(y)]

    # Enough for two passes that merge sorted runs, of which the last is short.
    i = np.minimum(rng.zipf(1.2, 17000 if packs else 2100), 2999)
    with sources() as found:
        values = whole_numbers(rng, (3000, 12)), whole_numbers(rng, (i.size, 8)), i
        compare(build, *values, tolerance=1e-300)
    assert sum("several" in code for code in found) >= 3 if packs else "several" not in str(found)


def test_the_last_of_a_repeated_index_is_set(rng):
    # Rows of 9 put every other one out of line for packs.
    x, i = whole_numbers(rng, (50, 9)), rng.integers(50, size=4500)
    y, expected = whole_numbers(rng, (i.size, 4)), x.copy()
    for row, values in zip(i, y, strict=True):
        expected[row, :4] = values
    inputs = pt.fmatrix(), pt.fmatrix(), pt.lvector()
    result = compiled(inputs, inputs[0][inputs[2], :4].set(inputs[1]))(x, y, i)
    np.testing.assert_array_equal(result, expected)


def test_argmax_among_ties_infinities_and_nans():
    x, value = pt.fmatrix(), np.full((4, 40004), -np.inf, "float32")
    value[1, [77, 30001]], value[2, [5, 20000, 39000]] = 3, [np.inf, np.nan, np.nan]
    value[3, -1] = np.finfo("float32").min
    np.testing.assert_array_equal(compiled([x], x.argmax(1))(value), [0, 77, 20000, 40003])


def test_indices_of_64_bits(rng, monkeypatch, request):
    def build(x):
        return [x.T[::-1] + x[0, :, None], x.sum(0), x.cumsum(1)]

    monkeypatch.setattr(_walks, "_MOST_IN_32_BITS", 0)
    for plans in (_generated._geometry, reductions._plan, cumulative._plan):
        plans.cache_clear()
        request.addfinalizer(plans.cache_clear)
    with sources() as found:
        compare(build, whole_numbers(rng, (130, 132)))
    assert found and all("Index = i64" in code for code in found)


def test_32_bits_are_used_only_where_every_offset_fits():
    assert _walks.index_type([(2**28, (4, 0))]) == "int"
    for axes in ([(2**29, (0, 4))], [(3, (-(2**30),))], [(2**16, (0,)), (2**15, (1,))]):
        assert _walks.index_type(axes) == "i64"
