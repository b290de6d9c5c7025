"""PyMC in the "CUDA" mode. It runs in other processes, as importing it changes the rewrites."""

import os

import pytest

from tests.support.processes import python

pytestmark = pytest.mark.cuda


def run(check):
    # Or else PyMC would compile small graphs of its own, which takes long.
    flags = f"{os.environ['PYTENSOR_FLAGS']},linker=py,cxx="
    return python("-m", "tests.support.everyday_models", check, PYTENSOR_FLAGS=flags).split()


def test_everyday_models_compile_strictly_and_match_the_cpu():
    assert len(run("densities")) == 12


def test_sampling_and_fitting():
    assert run("inference")[-1] == "recovered"
