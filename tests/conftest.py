import os

# Parallel test processes would otherwise spin on each other's cores.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import numpy as np
import pytensor
import pytest
from hypothesis import HealthCheck, settings

from tests.backends import Backend

# Seeded. For a longer search: pytest --hypothesis-profile=thorough
QUIET = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=200, derandomize=True, **QUIET)
settings.register_profile("thorough", max_examples=5000, derandomize=True, **QUIET)
settings.load_profile("quick")

pytensor.config.on_opt_error = "raise"
pytensor.config.on_shape_error = "raise"


def pytest_addoption(parser):
    parser.addoption("--huge", action="store_true", help="also run the tests that need 11 GB")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--huge"):
        config.hook.pytest_deselected(items=[i for i in items if "huge" in i.keywords])
        items[:] = [item for item in items if "huge" not in item.keywords]


@pytest.fixture(params=["numba", "c"])
def backend(request):
    return Backend(request.param)


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)
