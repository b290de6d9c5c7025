"""Every family through each linker, several to a function, since compiling takes the time."""

import pickle
from itertools import chain

import numpy as np
import pytest

from tests.every_op.test_graphs import expected_with_gradients, with_gradients
from tests.support.backends import FRAMEWORK, Backend, assert_close, named, symbols
from tests.support.families import FAMILIES

# Numba's time grows with the square of a function's inputs and outputs.
GROUPS = [FAMILIES[first::6] for first in range(6)]


def values_of(families, **options):
    return [value for family in families for value in family.values(**options)]


def compile_all(name, families):
    inputs = [symbols(family.values()) for family in families]
    outputs = map(with_gradients, families, inputs)
    return Backend(name).function([*chain(*inputs)], [*chain(*outputs)])


def check_all(results, families, **options):
    expected = [
        (family.name, value)
        for family in families
        for value in expected_with_gradients(family, family.values(**options))
    ]
    for result, (name, value) in zip(results, expected, strict=True):
        try:
            assert_close(np.asarray(result), value, 1e-12)
        except AssertionError as error:
            error.add_note(f"in the family {name}")
            raise


def check_any_strides_and_batch(function, families):
    for batch, arrange in [
        (2, np.asarray),
        (5, np.asfortranarray),
        (0, np.asarray),
        (2, lambda v: np.flip(np.flip(v).copy())),
        (1, lambda v: np.broadcast_to(v, v.shape)),
    ]:
        values = values_of(families, batch=batch)
        check_all(function(*map(arrange, values)), families, batch=batch)
        np.testing.assert_equal(values, values_of(families, batch=batch))


def check_results_outlive_the_next_call(function, families):
    first = function(*values_of(families, batch=900))
    function(*values_of(families, batch=900, seed=1))
    check_all(first, families, batch=900)


def check_linker(name, families):
    function = compile_all(name, families)
    check_any_strides_and_batch(function, families)
    check_results_outlive_the_next_call(function, families)
    check_all(pickle.loads(pickle.dumps(function))(*values_of(families)), families)


# The bridges name no Op, so under the second PyTensor one group shows whether they work.
@pytest.mark.parametrize(
    "families", [GROUPS[0], *(pytest.param(g, marks=pytest.mark.once) for g in GROUPS[1:])]
)
@pytest.mark.parametrize("name", named("numba", "c", "native-mode", "cuda", "cuda-mode", "cuda-c"))
def test_our_kernels(name, families):
    check_linker(name, families)


@pytest.mark.parametrize("name", named("cuda-numba"))
def test_cuda_kernels_under_numba(name):
    """The bridge names no Op, and the test above takes each through both of its halves."""
    check_linker(name, GROUPS[0])


@pytest.mark.parametrize("name", named(FRAMEWORK))
def test_a_framework(name):
    check_results_outlive_the_next_call(compile_all(name, FAMILIES), FAMILIES)
