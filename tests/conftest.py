import gc
import os
import sys

from tests.support import c_prelude
from tests.support.processes import ROOT

# Parallel test processes would otherwise spin on each other's cores.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# Many tests mostly compile graphs, which is quicker with less optimisation. Numba's cache does not
# record the level, so that code gets a folder of its own, where no user or benchmark will meet it.
os.environ.setdefault("NUMBA_OPT", "1")
os.environ["PYTENSOR_FLAGS"] = (
    f"base_compiledir='{ROOT}/build/pytensor',gcc__cxxflags='-O0 -g0 {c_prelude.FLAG}',"
    + os.getenv("PYTENSOR_FLAGS", "")
)
os.environ.update(c_prelude.ENVIRONMENT)

import numpy as np
import pytensor
import pytest
from hypothesis import HealthCheck, settings

from pytensor_ops._native import library
from tests.support import gpu
from tests.support.backends import FRAMEWORK, QUICK, Backend, named

# Seeded. `make test` takes the quick profile. For a longer search: --hypothesis-profile=thorough
QUIET = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
for profile, examples in {"quick": 40, "full": 100, "thorough": 5000}.items():
    settings.register_profile(profile, max_examples=examples, derandomize=True, **QUIET)
settings.load_profile("full")

NEED_NEWER_PYTHON = [
    f"integration/test_{name}.py" for name in ("pymc", "pymc_on_gpu", "pytensor_ml")
]
collect_ignore = NEED_NEWER_PYTHON if sys.version_info < (3, 12) else []
OF_NATIVE_CODE = {f"test_{name}" for name in ("conv_algorithms", "install", "kernels", "simulator")}
# Of these, the tests that run CUDA.
OF_KERNELS = {
    f"test_{name}"
    for name in (
        *("declarations", "derivatives", "errors", "generated"),
        *("large_arrays", "libraries", "linkers", "random_graphs", "replay", "runtime"),
    )
}
COMPILING = {"numba", "c", "cvm", "cuda-numba", "cuda-c", "jax", "pytorch"}

pytensor.config.on_opt_error = "raise"
pytensor.config.on_shape_error = "raise"
# Rewriting and compiling a graph make so many objects that frequent collections slow the tests.
gc.set_threshold(100_000, 20)


def pytest_addoption(parser):
    parser.addoption("--huge", action="store_true", help="also run the tests that need 11 GB")
    parser.addoption("--long", action="store_true", help="also run those that CI has no time for")
    parser.addoption("--gpu", action="store_true", help="run CUDA on a card, not the simulator")
    parser.addoption("--package-in", default="", help="fail unless the library is from this folder")


def pytest_sessionstart(session):
    assert str(library.FOLDER).startswith(session.config.getoption("--package-in")), library.FOLDER
    c_prelude.precompile()


def pytest_collection_finish():
    gc.freeze()  # The modules and the tests live to the end, so no collection need visit them.


def parameters_of(item):
    chosen = item.callspec.params.values() if hasattr(item, "callspec") else []
    return {value.lower() for value in chosen if isinstance(value, str)}


def once_is_enough(item):
    """Whether a second version of PyTensor would add little to what the other tests show."""
    of_one_op = item.path.parent.name == "ops"
    if item.path.stem in OF_NATIVE_CODE:
        return True
    if item.get_closest_marker("cuda"):
        of_each_op = "family" in item.fixturenames
        return of_one_op or of_each_op or item.path.stem in OF_KERNELS
    # test_linkers.py takes each Op through the linkers too. Only one Python has PyTorch, and an
    # optimiser's work in place depends on PyTensor's version.
    compiles = parameters_of(item) & {"numba", "c"} and item.path.stem != "test_optim"
    repeats = compiles or item.originalname == "test_linkers" or "[perform" in item.name
    return of_one_op and repeats and not item.get_closest_marker("pytorch")


def is_slow(item):
    """Beside the marked tests: those with other packages, and repeats under a compiling linker."""
    names = parameters_of(item)
    # These two take every Op through such a linker.
    if item.path.stem == "test_linkers" and names & {"numba", "c"}:
        return False
    return item.path.parent.name in ("backends", "integration") or bool(names & COMPILING)


def is_long(item):
    """Beside the marked tests: an Op's float32 repeats under a linker that compiles."""
    names = parameters_of(item)
    is_repeat = item.originalname == "test_linkers" and "float32" in names
    return is_repeat and item.path.parent.name == "ops" and bool(names & {"numba", "c"})


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(config, items):
    for item in items:
        if once_is_enough(item):
            item.add_marker(pytest.mark.once)
        if is_slow(item):
            item.add_marker(pytest.mark.slow)
        if is_long(item):
            item.add_marker(pytest.mark.long)
    left_out = [mark for mark in ("huge", "long") if not config.getoption(f"--{mark}")]
    left_out += ["simulator"] if config.getoption("--gpu") else []
    left_out += (
        [] if config.getoption("--gpu") and "CUDA_SIM_KERNELS" not in os.environ else ["card"]
    )
    dropped = [item for item in items if any(map(item.get_closest_marker, left_out))]
    config.hook.pytest_deselected(items=dropped)
    items[:] = [item for item in items if item not in dropped]


@pytest.fixture(autouse=True)
def cuda_driver(request):
    if request.node.get_closest_marker("cuda"):
        if sys.platform != "linux":
            pytest.skip("CUDA and its simulator need Linux")
        gpu.start(simulated=not request.config.getoption("--gpu"))


@pytest.fixture(autouse=True)
def eager_pytorch(request):
    """Our Ops stay outside torch.compile's graphs, and compiling the rest takes long."""
    if request.node.get_closest_marker("pytorch"):
        import torch

        with torch.compiler.set_stance("force_eager"):
            yield
    else:
        yield


@pytest.fixture(params=named("perform", "cuda"))
def device(request):
    """Each set of kernels, with nothing to compile around them."""
    return Backend(request.param)


@pytest.fixture(params=named("numba", "c", "cuda", "cuda-mode", "native-mode", FRAMEWORK))
def backend(request):
    """Each linker and each set of kernels."""
    return Backend(request.param)


@pytest.fixture(params=named("numba", "c", "cuda"))
def native(request):
    """The same, for what only our own kernels do."""
    return Backend(request.param)


@pytest.fixture(params=named("numba", "c", "cuda-numba", "cuda-c"))
def linker(request):
    """Each linker with each set of kernels, for what depends on both."""
    return Backend(request.param)


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    return request.param


@pytest.fixture
def plain_inner_graphs():
    """They are otherwise compiled in the default mode, which takes long."""
    with pytensor.config.change_flags(mode=QUICK):
        yield


@pytest.fixture
def no_c_compiler():
    """PyTensor 3.4 compiles an inner graph's Ops to C even for the Python linker."""
    with pytensor.config.change_flags(cxx=""):
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)
