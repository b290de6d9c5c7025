"""Every family through each linker, in one function for each, since compiling takes the time."""

import pickle
from itertools import chain

import numpy as np
import pytest

from tests.every_op.test_graphs import expected_with_gradients, with_gradients
from tests.support.backends import FRAMEWORK, Backend, assert_close, named, symbols
from tests.support.families import FAMILIES


def values_of_all(**options):
    return [value for family in FAMILIES for value in family.values(**options)]


def compile_all(backend):
    inputs = [symbols(family.values()) for family in FAMILIES]
    outputs = map(with_gradients, FAMILIES, inputs)
    return backend.function([*chain(*inputs)], [*chain(*outputs)])


def check_all(results, **options):
    expected = [
        (family.name, value)
        for family in FAMILIES
        for value in expected_with_gradients(family, family.values(**options))
    ]
    for result, (name, value) in zip(results, expected, strict=True):
        try:
            assert_close(np.asarray(result), value, 1e-12)
        except AssertionError as error:
            error.add_note(f"in the family {name}")
            raise


def check_any_strides_and_batch(function):
    for batch, arrange in [
        (2, np.asarray),
        (5, np.asfortranarray),
        (0, np.asarray),
        (2, lambda v: np.flip(np.flip(v).copy())),
        (1, lambda v: np.broadcast_to(v, v.shape)),
    ]:
        values = values_of_all(batch=batch)
        check_all(function(*map(arrange, values)), batch=batch)
        np.testing.assert_equal(values, values_of_all(batch=batch))


def check_results_outlive_the_next_call(function):
    first = function(*values_of_all(batch=900))
    function(*values_of_all(batch=900, seed=1))
    check_all(first, batch=900)


@pytest.mark.parametrize(
    "name", named("numba", "c", "native-mode", "cuda", "cuda-mode", "cuda-numba", "cuda-c")
)
def test_our_kernels(name):
    function = compile_all(Backend(name))
    check_any_strides_and_batch(function)
    check_results_outlive_the_next_call(function)
    check_all(pickle.loads(pickle.dumps(function))(*values_of_all()))


@pytest.mark.parametrize("name", named(FRAMEWORK))
def test_a_framework(name):
    check_results_outlive_the_next_call(compile_all(Backend(name)))
