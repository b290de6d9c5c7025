"""PyMC itself. Its releases for PyTensor 3 need Python 3.12, and conftest.py knows that."""

import pytest

from tests.support.processes import python


@pytest.mark.parametrize(
    "method", ["fork and predictive", "spawn", "nutpie", "numpyro", "advi", "find_MAP", "native"]
)
def test_known_parameters_are_recovered(method):
    assert python("-m", "tests.support.pymc_models", method).split()[-1] == "recovered"
