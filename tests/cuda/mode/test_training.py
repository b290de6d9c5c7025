"""Whole training steps, in the strict mode."""

import gc
import sys

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.raise_op import Assert

import pytensor_ops as po
from pytensor_ops.cuda import _device, _nvrtc
from tests.cuda.mode.checks import STRICT, compiled
from tests.support import gpu
from tests.support.backends import REWRITTEN, assert_close, first_line
from tests.support.processes import ROOT

sys.path.append(str(ROOT / "examples"))
import attention_network

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("plain_inner_graphs", "no_c_compiler")]
OWN = po.cuda.mode(strict=True, cudnn=False, cublas=False)


def weights(rng, *shapes):
    return [po.shared(rng.normal(0, 0.2, shape).astype("float32")) for shape in shapes]


def lenet(rng, dropout=False):
    """Each network gives its input and that one's shape, logits, parameters and other updates."""
    x, updates = pt.ftensor4(), {}
    parameters = w1, b1, w2, w3, b3, w4 = weights(
        rng, (4, 1, 3, 3), 4, (6, 4, 3, 3), (24, 16), 16, (16, 10)
    )
    h = po.max_pool2d(po.relu(po.conv2d(x, w1, b1)), 2)
    h = po.relu(po.max_pool2d(po.relu(po.conv2d(h, w2)), 2).flatten(2) @ w3 + b3)
    if dropout:
        state = pt.random.shared_rng(seed=0)
        updates[state], mask = state.bernoulli(0.8, size=h.shape)
        h = h * mask.astype("float32") / np.float32(0.8)
    return x, (1, 14, 14), h @ w4, parameters, updates


def attention(rng):
    network = attention_network.Network(rng, attend=True)
    return network.images, network.images.type.shape[1:], network.logits, network.parameters, {}


def recurrent(rng):
    x = pt.ftensor3()
    parameters = wx, wh, b, wy = weights(rng, (3, 8), (8, 8), 8, (8, 10))
    states = pytensor.scan(
        lambda row, h: pt.tanh(row @ wx + h @ wh + b),
        x.swapaxes(0, 1),
        pt.zeros((x.shape[0], 8), "float32"),
        return_updates=False,
    )
    return x, (5, 3), states[-1] @ wy, parameters, {}


NETWORKS = {"lenet": lenet, "attention": attention, "recurrent": recurrent}
WITH_DROPOUT = NETWORKS | {"lenet": lambda rng: lenet(rng, dropout=True)}


def trainer(network, mode, optimiser=po.optim.adam, rate=0.01):
    rng = np.random.default_rng(0)
    (x, shape, logits, parameters, others), labels = network(rng), pt.lvector()
    loss = po.sparse_softmax_cross_entropy(logits, labels).mean()
    updates = optimiser(loss, parameters, rate)
    batch = rng.random((3, *shape), "float32"), np.array([1, 7, 4])
    return compiled([x, labels], loss, mode, updates=updates | others), batch, list(updates)


@pytest.mark.parametrize("mode", [STRICT, OWN], ids=["libraries", "own kernels"])
@pytest.mark.parametrize("name", NETWORKS)
def test_losses_and_parameters_match_the_cpus(name, mode):
    def momentum(*arguments):
        return po.optim.sgd(*arguments, momentum=0.9)

    step, batch, variables = trainer(NETWORKS[name], mode, momentum)
    on_cpu, _, expected = trainer(NETWORKS[name], REWRITTEN, momentum)
    losses = [[float(function(*batch)) for _ in range(4)] for function in (step, on_cpu)]
    np.testing.assert_allclose(*losses, rtol=1e-5)
    assert losses[0][-1] < losses[0][0]
    for ours, theirs in zip(variables, expected, strict=True):
        value = theirs.get_value()
        # A bias before a softmax has no gradient but rounding, so it has no scale of its own.
        assert_close(ours.get_value(), value, 1e-4, max(abs(value).max(), 1e-2))


def test_lenet_learns_with_dropout():
    step, batch, _ = trainer(WITH_DROPOUT["lenet"], STRICT, rate=0.03)
    losses = [float(step(*batch)) for _ in range(25)]
    assert np.mean(losses[-5:]) < 0.6 * losses[0]
    frozen, batch, _ = trainer(WITH_DROPOUT["lenet"], STRICT, rate=0)
    assert frozen(*batch) != frozen(*batch)


@pytest.mark.simulator
@pytest.mark.parametrize("name", NETWORKS)
def test_without_a_graph_a_step_moves_only_the_batch_a_table_the_loss_and_a_word(name, monkeypatch):
    monkeypatch.setattr(_device.gpu(), "pooled", True)
    step, (x, labels), variables = trainer(WITH_DROPOUT[name], po.cuda.mode(replay=False))
    step(x, labels), step(x, labels)
    variables = [v for v in variables if v.dtype != "int64"]  # Not Adam's counts.
    addresses = [v.container.storage.on_device().pointer for v in variables]
    monkeypatch.delattr(_nvrtc, "compile_kernel")
    with gpu.driver_log() as log:
        step(1 - x, labels[::-1])
    # So few labels travel as a kernel's argument.
    batch, word, table, loss = log.pop("transfers")
    assert labels.nbytes <= 64 and (batch, word, loss) == (x.nbytes, -8, -4)
    assert table == 104 * len(variables) // 3
    assert log == {"allocations": 0, "graphs": [], "modules": 0, "waits": []}
    assert addresses == [v.container.storage.on_device().pointer for v in variables]


@pytest.mark.parametrize("in_place", [True, False])
def test_a_bad_label_changes_nothing(in_place):
    def by_hand(loss, parameters, rate):
        return {p: p - np.float32(rate) * pytensor.grad(loss, p) for p in parameters}

    step, (x, labels), variables = trainer(lenet, STRICT, po.optim.adam if in_place else by_hand)
    first = step(x, labels)
    before = [variable.get_value() for variable in variables]
    on_cpu = trainer(lenet, REWRITTEN)[0]
    for bad in (10, -1):
        message = first_line(ValueError, step, x, [1, bad, 2])
        assert message == first_line(ValueError, on_cpu, x, [1, bad, 2]) and str(bad) in message
    np.testing.assert_equal([variable.get_value() for variable in variables], before)
    assert step(x, labels) < first


CHECKS = {
    "of the update": lambda new, loss: (Assert("NaN")(new, ~pt.isnan(new).any()), loss),
    "of the loss": lambda new, loss: (new, Assert("NaN")(loss, ~pt.isnan(loss))),
    "of both": lambda new, loss: (new, Assert("NaN")(loss, ~pt.isnan(new).any())),
}


@pytest.mark.parametrize("mode", [STRICT, "NUMBA", REWRITTEN], ids=["CUDA", "NUMBA", "Python"])
@pytest.mark.parametrize("name", CHECKS)
def test_a_failed_assertion_changes_nothing(rng, name, mode):
    x, parameters = pt.fvector(), weights(rng, 2, 2)
    loss = ((x * parameters[0] + parameters[1]) ** 2).sum()
    updates = po.optim.adam(loss, parameters)
    updates[parameters[0]], loss = CHECKS[name](updates[parameters[0]], loss)
    step = compiled([x], loss, mode, updates=updates)
    first = step([1, 2])
    before = [variable.get_value() for variable in updates]
    assert first_line(AssertionError, step, np.float32([1, np.nan])) == "NaN"
    np.testing.assert_equal([variable.get_value() for variable in updates], before)
    assert step([1, 2]) < first


def test_a_bad_index_into_an_update_changes_nothing(rng):
    i, [w] = pt.lvector(), weights(rng, 2)
    updates = po.optim.adam((w**2).sum(), [w])
    step = compiled([i], updates[w][i], updates=updates)
    before = [variable.get_value() for variable in updates]
    assert "out of bounds" in first_line(IndexError, step, [2])
    np.testing.assert_equal([variable.get_value() for variable in updates], before)


@pytest.mark.simulator
def test_memory_is_freed_after_its_last_use(monkeypatch):
    y = x = pt.matrix()
    for _ in range(20):
        y = po.softmax(y)
    function, value = compiled([x], y), np.ones((100, 100))
    gc.collect(), po.release_memory()
    before = gpu.simulator.sim_bytes_in_use()
    monkeypatch.setenv("CUDA_SIM_MEMORY", str(before + 2 * value.nbytes))
    np.testing.assert_allclose(function(value), 0.01)
    with pytest.raises(MemoryError, match="on the GPU"):
        function(np.ones((101, 100)))
    assert function(value).shape == value.shape
    po.release_memory()
    assert gpu.simulator.sim_bytes_in_use() == before
