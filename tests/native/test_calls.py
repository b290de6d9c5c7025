"""Replaying: plans, memory, updates, errors, and the rest of what a PyTensor function offers."""

import copy
import io
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.ops import wrap_py
from pytensor.raise_op import Assert
from threadpoolctl import threadpool_limits

import pytensor_ops as po
from pytensor_ops.native import _call, _recording
from tests.support.backends import first_line
from tests.support.modes import NATIVE_MODE, assert_same, plans_of, with_gradients
from tests.support.processes import script

compiled = NATIVE_MODE.compiled


def steps_of(function):
    [plan] = plans_of(function)
    return sum(len(stretch.nodes) for stretch in plan._stretches)


def batch_norm(x, w):
    centred = x - x.mean((0, 2), keepdims=True)
    y = centred / pt.sqrt((centred**2).mean((0, 2), keepdims=True) + 1e-5) * w[:, None]
    return y * pt.sigmoid(y)


@pytest.mark.parametrize("shape", [(4, 3, 5), (3, 2, 20000), (900, 40, 3), (2, 3000, 9)])
def test_the_same_bits_when_replayed_and_on_any_number_of_threads(shape, rng):
    values = rng.standard_normal(shape), rng.standard_normal(shape[1])
    function = NATIVE_MODE.compare(with_gradients(batch_norm), *values, tolerance=1e-10)
    seen = []
    for threads in (1, 2, 5):
        function.vm.layouts.clear()
        with threadpool_limits(threads, user_api="openmp"):
            seen += [[y.tobytes() for y in function(*values)] for _ in range(2)]
    assert seen[1:] == seen[:-1]


def test_a_fused_graph_is_one_step_and_needs_no_arena():
    x, y = pt.matrices("xy")
    z = pt.tanh(x * y + 1)
    function = compiled([x, y], [z * z - x, (z * y).sum(), z.max()])
    for _ in range(2):
        function(*np.ones((2, 30, 40)))
    assert steps_of(function) == 1 and function.vm.arena.size == 0


def test_a_sum_beside_a_result_that_takes_its_operands_memory(rng):
    def build(x):
        y = x @ x
        return [(y * 2) @ x, y.sum()]

    NATIVE_MODE.compare(build, rng.random((64, 64)), mode=NATIVE_MODE.as_is)


def test_a_result_is_laid_out_as_its_operands_are(rng):
    def build(x, y):
        turned = pt.tanh(x.transpose(2, 0, 1) * 2)
        return [turned, pt.concatenate([turned, turned], 1) + 1, turned.sum(1), y * turned[::-1]]

    values = rng.standard_normal((3, 4, 5)), rng.standard_normal((5, 3, 4))
    function = NATIVE_MODE.compare(build, *values, mode=NATIVE_MODE.as_is)
    turned, joined, *others = function(*values)
    assert all(y.transpose(1, 2, 0).flags.c_contiguous for y in (turned, joined))
    assert all(y.flags.c_contiguous for y in others)


@pytest.mark.parametrize("shape", [(1536, 1024), (1531, 1033)])
def test_results_too_large_for_the_caches(shape, rng):
    def build(x, y):
        z = x * y + 1
        return [z, z > 1, z * z - x, (z * z - x).sum(1), x.reshape(shape[::-1]).T + y]

    NATIVE_MODE.compare(build, *rng.standard_normal((2, *shape)))


def test_an_update_stays_in_cs_order():
    square = pytensor.shared(start := np.arange(9.0).reshape(3, 3))
    step = compiled([], [], updates={square: square.T + 1})
    for _ in range(3):
        step()
    np.testing.assert_array_equal(square.get_value(), start.T + 3)
    assert square.get_value(borrow=True).flags.c_contiguous


def test_a_wide_operand_that_the_loop_does_not_read(rng):
    x, wide = pt.fvector(), pt.dvector()
    total = (wide**0).astype(x.dtype) * x + x * x
    values = rng.random(1001, "float32"), rng.random(1001)
    result = compiled([x, wide], total, NATIVE_MODE.as_is)(*values)
    assert_same([result], [values[0] + values[0] ** 2])


def test_a_replay_allocates_only_what_it_returns():
    x, w = pt.matrix(), pytensor.shared(np.ones((300, 300)))
    loss = pt.tanh(pt.tanh(x @ w) @ w).sum()
    step = compiled([x], loss, updates={w: w - 1e-6 * pytensor.grad(loss, w)})
    data = np.full((300, 300), 1e-3)
    step(data), step(data)
    tracemalloc.start()
    step(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10_000
    assert po.release_memory() >= 2 * data.nbytes and step.vm.arena.size == 0
    assert step(data) > 0


def test_results_are_never_overwritten_or_shared():
    x, w = pt.vector(), pytensor.shared(np.zeros(2))
    new = w + x
    function = compiled([x], [new, new, x, w, x[::-1], pt.ones(2)], updates={w: new})
    given = np.array([1.0, 2.0])
    kept = [function(given) for _ in range(4)]
    arrays = [given, w.get_value(borrow=True), *(y for results in kept for y in results)]
    assert sum(np.shares_memory(a, b) for a in arrays for b in arrays) == len(arrays)
    for k, results in enumerate(kept):
        assert_same(results, [given * (k + 1)] * 2 + [given, given * k, given[::-1], np.ones(2)])


def test_updates_read_the_old_values():
    start = np.arange(4.0).reshape(2, 2)
    a, b, c, d, grows = (pytensor.shared(start + k) for k in range(5))
    updates = {a: b, b: a + b, c: c.T + a, d: d[::-1] - d.sum(0), grows: pt.join(0, grows, a)}
    step = compiled([], [], updates=updates)
    p, q, r, s, t = (start + k for k in range(5))
    for _ in range(4):
        step()
        p, q, r, s, t = q, p + q, r.T + p, s[::-1] - s.sum(0), np.vstack([t, p])
        assert_same([v.get_value() for v in updates], [p, q, r, s, t])


def test_an_array_that_cannot_be_written_is_replaced():
    w = pytensor.shared(np.zeros(3))
    step = compiled([], [], updates={w: w + 1})
    frozen = np.zeros(3)
    frozen.flags.writeable = False
    for value in [frozen, np.zeros(6)[::2]] * 2:
        w.set_value(value, borrow=True)
        step()
        assert w.get_value().tolist() == [1, 1, 1] and not value.any()


@pytest.mark.parametrize("fault", ["index", "label", "assertion", "shape"])
def test_a_failure_changes_nothing_and_names_its_node(fault):
    x, rows, labels = pt.matrix(), pt.lvector(), pt.lvector()
    w, count = pytensor.shared(np.ones((4, 3))), pytensor.shared(0)
    loss = po.sparse_softmax_cross_entropy(x * w[rows], labels).sum()
    updates = po.optim.adam(loss, [w], 0.1) | {count: count + 1}
    step = compiled([x, rows, labels], Assert("too large")(loss, x.max() < 9), updates=updates)
    good = [np.arange(6.0).reshape(2, 3), np.array([0, 3]), np.array([1, 2])]
    position, value, kind, node = {
        "index": (1, good[1] + 1, IndexError, "AdvancedSubtensor"),
        "label": (2, good[2] + 1, ValueError, "CrossEntropy"),
        "assertion": (0, good[0] + 9, AssertionError, "Assert"),
        "shape": (0, np.ones((2, 2)), ValueError, "Mul"),
    }[fault]
    for done in range(4):
        before = [variable.get_value() for variable in updates]
        with pytest.raises(kind, match=f"caused the error: .*{node}"):
            step(*good[:position], value, *good[position + 1 :])
        assert_same([variable.get_value() for variable in updates], before, 1e-30)
        step(*good)
        assert count.get_value() == done + 1


def test_plans_are_bounded():
    function = compiled([x := pt.vector()], (x * x).sum())
    for size in [*range(40)] * 2:
        assert [function(np.ones(size)) for _ in range(2)] == [size] * 2
    assert len(plans_of(function)) == _call._MOST_LAYOUTS


def test_sizes_that_depend_on_the_data():
    x, n = pt.vector(), pt.lscalar()
    function = compiled([x, n], [pt.zeros(n) + x[:n].sum(), pt.arange(x.max())])
    for size in [2, 2, 3, 2, 3, *range(20), 2, 2]:
        assert_same(
            function(np.full(5, size), size),
            [np.full(size, 1.0 * size * min(size, 5)), np.arange(size * 1.0)],
        )
    assert not plans_of(function)


def test_a_branch_is_replayed_for_any_true_condition():
    x, condition = pt.vector(), pt.dscalar()
    function = compiled([x, condition], pytensor.ifelse(condition, x + 1, -x))
    assert [function([1], k).item() for k in range(20)] == [-1] + [2] * 19
    assert plans_of(function)


def test_a_fill_whose_rows_end_in_a_tile_of_one_element():
    x, width = pt.matrix(), 48 * 512 + 1
    result = compiled([x], x[:, :width].set(7))(np.zeros((40, width + 1)))
    assert (result[:, :width] == 7).all() and not result[:, width].any()


def test_one_plan_serves_every_minibatch():
    data, i, x = pytensor.shared(np.arange(100.0)), pt.lscalar(), pt.vector()
    function = compiled([i], x.sum(), givens={x: data[i * 2 : (i + 1) * 2]})
    assert [function(k) for k in range(30)] == [4 * k + 1 for k in range(30)]
    assert len(plans_of(function)) == 1


def test_a_call_too_long_to_record(monkeypatch):
    monkeypatch.setattr(_recording, "MOST_ENTRIES", 2)
    function = compiled([x := pt.matrix()], pt.tanh(pt.tanh(x @ x) @ x))
    assert len({function(np.ones((1, 1))).item() for _ in range(3)}) == 1
    assert not plans_of(function)


def test_a_performed_op_may_keep_its_input():
    seen = []

    @wrap_py(itypes=[pt.dvector], otypes=[pt.dvector])
    def watch(x):
        seen.append(x)
        return x

    with pytest.warns(UserWarning, match="runs these Ops in Python: .*watch"):
        function = compiled([x := pt.vector()], watch(x + 1) * 2, "NATIVE")
    assert [function([k]).item() for k in range(3)] == [2, 4, 6]
    assert np.ravel(seen).tolist() == [1, 2, 3] and plans_of(function)


def test_trusted_inputs_are_checked():
    x = pt.tensor(shape=(1, None))
    function = compiled([x, y := pt.matrix()], x + y, trust_input=True)
    assert "float32" in first_line(TypeError, function, np.ones((1, 2), "float32"), np.ones((1, 2)))
    assert "static" in first_line(ValueError, function, np.ones((2, 2)), np.ones((2, 2)))


def test_copies_pickles_and_threads():
    x, total = pt.vector(), pytensor.shared(np.zeros(50_000))
    function = compiled([x], total.sum(), updates={total: total + x})
    ones = np.ones(50_000)
    function(ones), function(ones)
    other = pytensor.shared(2 * ones)
    copies = [function.copy(swap={total: other}), pickle.loads(pickle.dumps(function))]
    copies += [copy.deepcopy(function), function]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda f: [f(ones) / 50_000 for _ in range(30)], copies))
    assert results == [list(range(2, 32))] * 4


def test_a_profile_has_each_op():
    x = pt.matrix()
    function = compiled(
        [x], pt.exp(po.lrn(x) @ x).sum(), profile=pytensor.compile.ProfileStats(False)
    )
    for _ in range(3):
        function(np.ones((200, 200)) / 200)
    profile = function.profile
    names = {type(node.op).__name__ for (_, node), t in profile.apply_time.items() if t > 0}
    assert names >= {"LRN", "Dot", "Elemwise", "Sum"} and set(profile.apply_callcount.values()) == {
        3
    }
    assert sum(profile.apply_time.values()) <= profile.vm_call_time
    profile.summary(text := io.StringIO())
    assert "Dot" in text.getvalue() and "Dot" in pytensor.dprint(function, file="str")


@pytest.mark.slow
def test_fork_and_ctrl_c():
    source = """
        import os, signal
        import numpy as np, pytensor, pytensor.tensor as pt, pytensor_ops as po
        y = x = pt.matrix()
        for _ in range(100):
            y = pt.tanh(y @ x)
        count = pytensor.shared(0)
        step = pytensor.function([x], y.sum(), updates={count: count + 1}, mode="NATIVE")
        data = np.full((600, 600), 0.01)
        first = step(data)
        if not os.fork():
            os._exit(int(step(data) != first))
        print(os.wait()[1])
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        try:
            step(data)
        except KeyboardInterrupt:
            print(count.get_value(), step(data) == first)
    """
    assert script(source).split() == ["0", "1", "True"]


def test_uniform_draws_are_numpys_philox():
    state = pt.random.shared_rng(seed=1)
    after, value = state.uniform(-1, 3, size=(3, 3001))
    function, keys = compiled([], value, updates={state: after}), np.random.default_rng(1)
    for _ in range(3):
        bits = np.random.Philox(key=keys.integers(2**64, size=2, dtype="uint64"))
        assert_same([function()], [np.random.Generator(bits).uniform(-1, 3, (3, 3001))])
