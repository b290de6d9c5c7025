"""`keep_on_device`, on variables that exist already and on the functions that use them."""

import gc
import pickle

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

import pytensor_ops as po
from pytensor_ops._shared import Storage
from pytensor_ops.theano.compile import shared as theano_shared
from tests.cuda.mode.checks import STRICT
from tests.support import gpu
from tests.support.backends import QUICK

pytestmark = pytest.mark.cuda


def adding(w, amount, mode, **options):
    return pytensor.function([], w.sum(), updates={w: w + amount}, mode=mode, **options)


@pytest.mark.simulator
@pytest.mark.parametrize("is_compiled_first", [False, True])
def test_a_variable_stops_travelling(is_compiled_first):
    w = pytensor.shared(np.zeros(1000))
    if is_compiled_first:
        step = adding(w, 1, STRICT)
        assert [step() for _ in range(3)] == [0, 1000, 2000]
        w.set_value(np.zeros(1000))
    po.cuda.keep_on_device([w, w])
    step = step if is_compiled_first else adding(w, 1, STRICT)
    assert [step() for _ in range(3)] == [0, 1000, 2000]
    assert w.get_value()[0] == 3
    po.cuda.keep_on_device(w)
    with gpu.driver_log() as log:
        assert step() == 3000
    assert max(map(abs, log["transfers"])) < 1000 and len(log["graphs"]) == 1
    assert pickle.loads(pickle.dumps(w)).get_value()[0] == 4


@pytest.mark.parametrize(
    "mode", [QUICK, "FAST_COMPILE", "NATIVE", pytest.param("NUMBA", marks=pytest.mark.once)]
)
def test_an_earlier_function_follows(mode):
    w = pytensor.shared(np.zeros(2))
    earlier = adding(w, 10, mode, name="earlier", trust_input=True)
    copied = earlier.copy()
    assert earlier() == 0
    gc.freeze()  # As a server may before it forks.
    po.cuda.keep_on_device([w])
    step = adding(w, 1, STRICT)
    assert [step(), earlier(), step(), np.squeeze(copied()), step()] == [20, 22, 42, 44, 64]
    assert (earlier.name, earlier.trust_input) == ("earlier", True)
    assert pickle.loads(pickle.dumps(earlier))() == 66


@pytest.mark.parametrize("mode", ["CVM"])
@pytest.mark.once
def test_an_earlier_function_in_c_refuses_to_run(mode):
    w, other = pytensor.shared(np.zeros(2)), pytensor.shared(np.ones(2))
    earlier, unrelated = (pytensor.function([], v, mode=mode) for v in (w, other))
    po.cuda.keep_on_device([w])
    adding(w, 1, STRICT)()
    with pytest.raises(RuntimeError, match="Compile it again"):
        earlier()
    assert pytensor.function([], w, mode=mode)().tolist() == unrelated().tolist() == [1, 1]


def test_a_generator_is_passed_over_and_anything_else_refused():
    w, generator = pytensor.shared(np.zeros(2)), pytensor.shared(np.random.default_rng(0))
    storage = w.container.storage
    for bad in (pt.vector(), [w, pt.vector()], [w, np.ones(2)], 3):
        with pytest.raises(TypeError, match="keep_on_device: variables must be shared variables"):
            po.cuda.keep_on_device(bad)
    assert w.container.storage is storage
    po.cuda.keep_on_device([generator])
    assert generator.get_value().random() == np.random.default_rng(0).random()


def test_an_optimisers_state_stays_beside_a_kept_variable_of_any_class():
    po.cuda.keep_on_device(w := theano_shared(np.ones(2)))
    variables = po.optim.adam(w.sum(), [w])
    assert w and len(variables) == 4
    assert all(isinstance(variable.container.storage, Storage) for variable in variables)
