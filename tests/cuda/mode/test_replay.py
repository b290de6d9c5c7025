"""Steady calls as CUDA graphs, against the same functions run step by step."""

import gc
import threading

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor import ifelse
from pytensor.raise_op import Assert

import pytensor_ops as po
from pytensor_ops.cuda import _arrays, _device, _driver
from tests.cuda.mode.checks import STRICT, compiled
from tests.cuda.mode.test_training import WITH_DROPOUT, lenet, trainer
from tests.support import gpu
from tests.support.backends import first_line
from tests.support.user_ops import Take

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("plain_inner_graphs", "no_c_compiler")]
simulated = pytest.mark.simulator
STEPPED = po.cuda.mode(strict=True, replay=False)
why_not = po.cuda.why_not_replayed
X = np.arange(12.0).reshape(3, 4)


def warmed(function, *values):
    for _ in range(3):
        function(*values)
    assert why_not(function) is None
    return function


@pytest.mark.parametrize("name", WITH_DROPOUT)
def test_training_has_the_same_bits_as_step_by_step(name):
    def run(mode):
        step, (x, labels), variables = trainer(WITH_DROPOUT[name], mode)
        losses = [step(x * np.float32(1 + k / 8), np.roll(labels, k)) for k in range(5)]
        return why_not(step), losses, [variable.get_value() for variable in variables]

    (replayed, *ours), (stepped, *expected) = run(STRICT), run(STEPPED)
    assert (replayed, stepped) == (None, "the mode has replay=False")
    np.testing.assert_equal(ours, expected)


@simulated
@pytest.mark.parametrize("name", WITH_DROPOUT)
def test_a_steady_step_is_one_upload_launch_download_and_wait(name):
    step, (x, labels), _ = trainer(WITH_DROPOUT[name], STRICT)
    warmed(step, x, labels)
    launches = gpu.launch_count()
    with gpu.driver_log() as log:
        step(1 - x, labels[::-1])
    (up, down), graphs = log.pop("transfers"), log.pop("graphs")
    assert x.nbytes < up < x.nbytes + 2048 and -512 < down < 0
    assert len(graphs) == 1 and gpu.launch_count() == launches
    assert log == {"allocations": 0, "modules": 0, "waits": [_driver.LEGACY_STREAM]}


@simulated
def test_one_launch_updates_all_of_an_optimisers_arrays(rng):
    shapes = [(), (0, 3), (5,), (4099,), (3, 2731)]
    starts, gradients = ([rng.standard_normal(shape) for shape in shapes] for _ in range(2))

    def train(mode):
        parameters, inputs = (
            list(map(po.shared, starts)),
            [pt.as_tensor(g).type() for g in gradients],
        )
        step = compiled(inputs, [], mode, updates=po.optim.adamw(inputs, parameters, 0.1))
        for _ in range(4):
            step(*gradients)
        return [parameter.get_value() for parameter in parameters]

    with gpu.driver_log() as log:
        results = train(STRICT)
    assert log["graphs"] == [2, 2]  # The second node stores the counts of steps.
    for result, expected in zip(results, train("NATIVE"), strict=True):
        np.testing.assert_allclose(result, expected, rtol=0, atol=1e-14)


@pytest.mark.parametrize("make", [po.shared, pytensor.shared, None])
def test_a_changed_rate_takes_effect_in_the_same_graph(make):
    w, x, rate = po.shared(np.zeros(2)), pt.vector(), make(1.0) if make else pt.scalar()
    checked = Assert("a rate is positive")(rate, rate > 0)
    updates = po.optim.sgd([x * pt.sqrt(rate)], [w], checked / 2)
    step = compiled([x] if make else [x, rate], rate + 1, updates=updates)

    def call(value):
        return (rate.set_value(value), step([1, 2]))[1] if make else step([1, 2], value)

    rates = [1.0, 1.0, 4.0, 16.0, 0.25]
    for k, value in enumerate(rates):
        assert call(value) == value + 1 and (why_not(step) is None) == (k >= 2)
    assert first_line(AssertionError, call, -1.0) == "a rate is positive"
    np.testing.assert_array_equal(w.get_value(), -sum(r**1.5 / 2 for r in rates) * np.array([1, 2]))


def test_draws_differ_between_calls_and_follow_the_seed():
    def draws(mode):
        state = pt.random.shared_rng(seed=1)
        rows, last = pytensor.scan(
            lambda rng: rng.normal(size=2)[::-1],
            outputs_info=[None, state],
            n_steps=2,
            return_updates=False,
        )
        function = compiled([], rows, mode, updates={state: last})
        first = [function() for _ in range(5)]
        state.set_value(np.random.default_rng(1))
        return np.array([*first, function()]), why_not(function)

    (values, reason), (expected, _) = draws(STRICT), draws(STEPPED)
    assert reason is None and len(np.unique(values)) == 20
    np.testing.assert_array_equal(values, expected)


@pytest.mark.filterwarnings("ignore:RandomGeneratorVariable .* has already been used")
@pytest.mark.parametrize("use", ["chain", "fork", "returned", "earlier", "other's"])
def test_generators_end_as_step_by_step_however_a_graph_uses_them(use):
    def history(mode):
        a, b, scale = pt.random.shared_rng(seed=1), pt.random.shared_rng(seed=2), pt.vector()
        middle, first = a.normal(0, scale)
        last, second = middle.uniform(size=3)
        next_b, third = b.uniform(size=2)
        more = {"fork": [middle.uniform(size=4)[1]], "returned": [middle]}.get(use, [])
        updates = {"earlier": [middle, next_b], "other's": [next_b, last]}.get(use, [last, next_b])
        outputs = [first, second, third, *more]
        function = compiled([scale], outputs, mode, updates=list(zip([a, b], updates, strict=True)))
        a.get_value(borrow=True).random(dtype="float32")  # This keeps half a word for later.
        seen = []
        for k in range(9):
            if k == 4:
                assert "scale" in first_line(ValueError, function, [1, -1])
            if k == 6:
                b.set_value(np.random.Generator(np.random.MT19937(3)))
            seen += [*function([1, 2]), a.get_value(), b.get_value()]
            assert mode is STEPPED or k not in (3, 5) or why_not(function) is None
        return [getattr(getattr(x, "bit_generator", x), "state", x) for x in seen]

    np.testing.assert_equal(history(STRICT), history(STEPPED))


@simulated
def test_new_shapes_get_new_graphs_up_to_a_bound():
    def live():
        with _device.gpu() as device:
            gc.collect(), device.collect()
        return gpu.simulator.sim_live_graphs()

    po.release_memory()
    function, used = compiled([x := pt.vector()], (x + 1).sum()), gpu.simulator.sim_bytes_in_use()
    for size in [*range(20, 0, -1), 5000, 1]:
        assert warmed(function, np.ones(size))(np.arange(size)) == size * (size + 1) / 2
        assert live() <= 16 and (size != 5 or live() == 16)
    po.release_memory()
    assert live() == 0 and gpu.simulator.sim_bytes_in_use() <= used + 8
    assert function([5]) == 6


def test_a_scalar_that_chooses_a_path_is_checked(caplog):
    x, n, flag = pt.matrix(), pt.lscalar(), pt.scalar()
    function = compiled([x, n, flag], ifelse(flag > 0, x[:n].sum(), -x.sum()))
    warmed(function, X, 1, 1.0)
    for rows, value in [(2, 1.0), (1, -1.0), (1, 7.0), (2, 3.0), (1, -2.0)] * 2:
        assert function(X, rows, value) == (X[:rows].sum() if value > 0 else -X.sum())
    assert why_not(function) is None
    assert [function(X, rows, 1.0) for rows in range(3, 20)] == [X.sum()] * 17
    assert "keeps changing" in why_not(function) and "keeps changing" in caplog.text


OBSTACLES = {
    "used as a size": lambda x: x[: x.argmax() // 4],
    "wait for this Op's kernel": lambda x: Take()(x, [2, 0]),
    "run on the host: Sort": lambda x: pt.sort(x + 1),
}


@pytest.mark.filterwarnings("ignore:the CUDA mode runs these Ops")
@pytest.mark.parametrize("reason", OBSTACLES)
def test_what_cannot_be_captured_runs_step_by_step_and_says_why(reason):
    y = OBSTACLES[reason](x := pt.matrix())
    function = compiled([x], y, "CUDA")
    for value in (X, -X, X[::-1], X):
        np.testing.assert_array_equal(function(value), y.eval({x: value}, mode="FAST_COMPILE"))
    assert reason in why_not(function)
    assert "CUDA" in first_line(TypeError, why_not, compiled([x], y, "FAST_COMPILE"))


@pytest.mark.parametrize("in_place", [True, False])
def test_a_failed_check_changes_no_variable(in_place):
    def by_hand(loss, parameters, rate):
        return {p: p - np.float32(rate) * pytensor.grad(loss, p) for p in parameters}

    network = WITH_DROPOUT["lenet"]
    step, (x, labels), variables = trainer(network, STRICT, po.optim.adam if in_place else by_hand)
    twin = trainer(network, STEPPED, po.optim.adam if in_place else by_hand)[0]
    warmed(step, x, labels), [twin(x, labels) for _ in range(3)]
    before = [variable.get_value() for variable in variables]
    assert "10" in first_line(ValueError, step, x, [1, 10, 2])
    np.testing.assert_equal([variable.get_value() for variable in variables], before)
    assert step(x, labels) == twin(x, labels) and why_not(step) is None  # Nor the generator.


@pytest.mark.parametrize("on_device", [True, False])
def test_outputs_that_the_caller_holds_are_never_overwritten(on_device):
    x, w = pt.matrix(), po.shared(X)
    mode = po.cuda.mode(strict=True, device_outputs=on_device)
    function = compiled([x], [x.T, w, w + x, x.shape], mode, updates={w: w + x})
    leave = compiled([x], x, po.cuda.mode(device_outputs=True)) if on_device else np.array
    results = [function(leave(X * k)) for k in range(5)]
    assert why_not(function) is None
    for k, arrays in enumerate(results):
        old = X * (1 + k * (k - 1) / 2)
        np.testing.assert_equal(list(map(np.array, arrays)), [k * X.T, old, old + k * X, [3, 4]])


@simulated
def test_functions_share_a_variable_without_copying_it():
    a, b = po.shared(X), po.shared(-X)
    swap, grow = compiled([], [], updates={a: b, b: a}), compiled([], a.sum(), updates={a: a + 1})
    warmed(swap), warmed(grow), swap()
    launches = gpu.launch_count()
    assert [swap(), grow(), swap()] == [[], 3 * X.size - X.sum(), []]
    assert gpu.launch_count() == launches
    a.set_value(2 * X)
    assert grow() == 2 * X.sum() and why_not(grow) is None
    a.set_value(X[:1])
    assert [grow() for _ in range(3)] == [6, 10, 14] and why_not(grow) is None
    np.testing.assert_equal([a.get_value(), b.get_value()], [X[:1] + 3, 4 - X])


@simulated
def test_a_planted_missing_wait_gives_a_wrong_result(monkeypatch):
    function = warmed(compiled([x := pt.matrix()], x.sum()), X)
    with monkeypatch.context() as patch:
        patch.setattr(_driver, "wait", lambda stream: None)
        assert function(2 * X) == X.sum()
    assert function(3 * X) == 3 * X.sum()


@simulated
def test_a_planted_wait_inside_a_capture_is_refused(monkeypatch):
    function, empty = compiled([x := pt.matrix()], x.T.ravel()), _arrays.empty
    monkeypatch.setattr(_arrays, "empty", lambda *like: (_driver.wait(), empty(*like))[1])
    for k in range(3):
        np.testing.assert_array_equal(function(k * X), k * X.T.ravel())
    assert "CAPTURE_UNSUPPORTED" in why_not(function)


def test_threads_capture_while_others_run(monkeypatch):
    monkeypatch.setattr(_device.gpu(), "pooled", True)
    (step, batch, _), results = trainer(lenet, STRICT, rate=0), []
    twins = [trainer(lenet, STRICT, rate=0)[0] for _ in range(3)]

    def work(own):
        results.extend(own(*batch) for _ in range(4))
        results.append(why_not(own))

    expected, threads = step(*batch), [threading.Thread(target=work, args=[t]) for t in twins]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert results.count(expected) == 12 and results.count(None) == 3
