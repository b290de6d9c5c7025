import pickle
from functools import partial

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytensor.graph.traversal import ancestors
from threadpoolctl import threadpool_limits

import pytensor_ops as po
from tests.fixtures import torch_optim
from tests.fixtures.torch_optim import CASES, STEPS, pull, start
from tests.support import strategies as some
from tests.support.backends import (
    PERFORM,
    QUICK,
    REWRITTEN,
    assert_close,
    first_line,
    native_ops,
    symbols,
)

LARGE = {"clipping": (lambda g: po.optim.clip_by_global_norm([g], 1.0)[0][0], (3, 70001))}


def other_graphs(dtype):
    [gradient] = symbols([value := pull(0).astype(dtype)])
    for function, options in CASES.values():
        parameter = pytensor.shared(start().astype(dtype), "w")
        updates = getattr(po.optim, function)([gradient], [parameter], **options)
        yield [gradient], list(updates.values()), [value]
        gradient = gradient.type()
    yield [gradient], po.optim.clip_by_global_norm([gradient, 2 * gradient], 1.0)[0], [value]


def trainer(backend, name, dtype, value=None):
    """A function of the step's pull, and its updates, whose first key is the parameter."""
    function, options = CASES[name]
    parameter = pytensor.shared((start() if value is None else value).astype(dtype), "w")
    pulled = parameter.type()
    updates = getattr(po.optim, function)([pulled + parameter / 10], [parameter], **options)
    return backend.function([pulled], [], updates=updates), list(updates)


def train(step, dtype, steps, arrange=np.asarray):
    for i in steps:
        step(arrange(pull(i).astype(dtype)))


def bits(variables):
    return [variable.get_value().tobytes() for variable in variables]


def check_against_torch(backend, name, dtype, arrange=np.asarray):
    """Each element has a run of its own, so `arrange` may put them in any array."""
    step, variables = trainer(backend, name, dtype, arrange(start()))
    first = [variable.get_value() for variable in variables]

    def run():
        for variable, value in zip(variables, first, strict=True):
            variable.set_value(value)
        train(step, dtype, range(STEPS), arrange)
        return variables[0].get_value()

    with np.load(torch_optim.PATH) as recorded:
        for result in backend.once().calls(run):
            assert result.dtype == dtype
            assert_close(
                result, arrange(recorded[name]), {"float32": 5e-6, "float64": 1e-13}[dtype], 1
            )


@pytest.mark.parametrize("name", CASES)
def test_follows_torch(device, dtype, name):
    check_against_torch(device, name, dtype)


@settings(max_examples=settings().max_examples // 10)
@given(
    st.sampled_from("CF"),
    st.sampled_from(list(CASES)),
    st.lists(st.integers(1, 12), max_size=3),
    some.dtypes,
)
def test_random(order, name, shape, dtype):
    picks = np.random.default_rng(len(shape)).integers(start().size, size=shape)
    check_against_torch(PERFORM, name, dtype, lambda v: np.asarray(v.flat[picks], order=order))


@pytest.mark.parametrize("name", ["sgd", "adam"])
def test_linkers(linker, name):
    check_against_torch(linker, name, "float32")


@pytest.mark.parametrize("name", ["adam", "centred with momentum"])
def test_resuming_gives_the_same_bits(native, name, tmp_path):
    step, variables = trainer(native, name, "float32")
    train(step, "float32", range(7))
    np.savez(tmp_path / "state.npz", **{v.name: v.get_value() for v in variables})
    copied, copies = pickle.loads(pickle.dumps((step, variables)))
    resumed, restored = trainer(native, name, "float32")
    with np.load(tmp_path / "state.npz") as saved:
        for variable in restored:
            variable.set_value(saved[variable.name])
    for function in (step, copied, resumed):
        train(function, "float32", range(7, 20))
    assert bits(variables) == bits(restored) == bits(copies)


def test_the_update_is_in_place(linker):
    step, variables = trainer(linker, "adam", "float32")
    before = [v.get_value(borrow=True, return_internal_type=True) for v in variables]
    train(step, "float32", range(3))
    for variable, array in zip(variables, before, strict=True):
        assert np.shares_memory(variable.get_value(borrow=True), array)
    assert variables[-1].get_value() == 3


def test_old_values_stay_available(linker):
    w, other = pytensor.shared(np.array([1.0, 2.0])), pytensor.shared(np.array([5.0, 7.0]))
    # Each is a gradient too, and the first is also an output.
    step = linker.function([], w, updates=po.optim.sgd([other, w], [w, other], 1.0, momentum=0.5))
    first = step()
    assert (w.get_value().tolist(), other.get_value().tolist()) == ([-4, -5], [4, 5])
    assert (step().tolist(), first.tolist()) == ([-4, -5], [1, 2])


@pytest.mark.parametrize("shape", [(), (0, 3), (3, 1, 5)])
def test_any_shape_and_layout(device, rng, shape):
    value, given = (np.array(rng.standard_normal(shape), order="F") for _ in range(2))
    parameter, [gradient] = pytensor.shared(value), symbols([given])
    device.function([gradient], [], updates=po.optim.adam([gradient], [parameter], 0.5))(given)
    assert_close(parameter.get_value(), value - 0.5 * np.sign(given), 1e-5)


def test_same_bits_on_any_number_of_threads(rng):
    value, seen = rng.standard_normal(100_003), []
    for threads in (1, 3):
        step, variables = trainer(PERFORM, "adam", "float32", value)
        with threadpool_limits(threads, user_api="openmp"):
            step(np.sin(value, dtype="float32"))
        seen.append(bits(variables))
    assert seen[0] == seen[1]


def test_symbolic_settings_and_mixed_types(backend):
    def run(rate, beta1, inputs, values):
        a, b = pytensor.shared(np.ones(3, "float32")), pytensor.shared(np.ones((2, 2)))
        updates = po.optim.adam((a**2).sum() * pt.exp(b).sum(), [a, b], rate, beta1=beta1)
        step = backend.function(inputs, [], updates=updates)
        for _ in range(3):
            step(*values)
        return bits([a, b])

    rate = pt.fscalar()
    assert run(rate, pytensor.shared(0.7), [rate], [0.25]) == run(0.25, 0.7, [], [])


def test_state_decays_to_zero_and_is_never_subnormal(backend, dtype):
    gradient, least = pt.vector(dtype=dtype), np.finfo(dtype).tiny
    updates = {}
    for rule in (
        partial(po.optim.adam, beta2=0.9),
        partial(po.optim.sgd, learning_rate=0.1, momentum=0.9),
        partial(po.optim.rmsprop, rho=0.9, momentum=0.9, centered=True),
        po.optim.adadelta,
    ):
        updates |= rule([gradient], [pytensor.shared(np.ones(2, dtype), "w")])
    state = [v for v in updates if v.name != "w" and v.dtype == dtype]
    for variable in state:
        variable.set_value(
            np.array([2, 1 if "sq" in variable.name or "acc" in variable.name else -3], dtype)
            * least
        )
    step = backend.function([gradient], [], updates=updates)
    for _ in range(12):
        step(np.zeros(2, dtype))
        values = abs(np.array([np.asarray(variable.get_value()) for variable in state]))
        assert not values[values < least].any()
    assert not values[:2].any()


def test_the_state_is_named_and_ordered():
    params = [pytensor.shared(np.ones(2), "w"), pytensor.shared(np.ones(3, "float32"))]
    updates = po.optim.rmsprop(params, params, momentum=0.1, centered=True)
    slots = ["square_avg", "grad_avg", "momentum_buffer"]
    expected = ["w", *(f"w/{s}" for s in slots), None, *(f"param1/{s}" for s in slots)]
    assert [variable.name for variable in updates] == expected
    assert [variable.dtype for variable in updates] == ["float64"] * 4 + ["float32"] * 4
    with pytest.raises(TypeError, match="shape"):
        list(updates)[1].set_value(np.ones(3))


def test_a_wrong_gradient_changes_nothing(linker):
    params = [pytensor.shared(np.ones(2)) for _ in range(10)]
    good, last = pt.vectors(2)
    updates = po.optim.adam([good] * 9 + [last], params)
    step, before = linker.function([good, last], [], updates=updates), bits(updates)
    message = first_line(ValueError, step, np.ones(2), np.ones(1))
    assert message == "adam: the gradient of params[9] must have shape (2,), got (1,)"
    assert bits(updates) == before
    step(np.ones(2), np.ones(2))
    assert all(new != old for new, old in zip(bits(updates), before, strict=True))


@pytest.mark.slow
def test_many_parameters_are_compiled_in_parts():
    def run(mode):
        params = [pytensor.shared(np.full((2,) * (i % 2), i + 1.0)) for i in range(12)]
        x = pt.vector()
        inner = po.lrn(pt.stack([pt.broadcast_to(p, [2]) for p in params[:2]]) * x, alpha=1)
        gradients = [*pytensor.grad(po.relu(inner).sum(), params[:2]), *params[2:]]
        updates = po.optim.adam(gradients, params, 0.1)
        updates[params[3]] = updates[params[3]].clip(0, 3.85)
        step = pytensor.function([x], [params[1], gradients[1] * 2], updates=updates, mode=mode)
        results = [step([1.0, i]) for i in range(3)]
        return step, [results, *(variable.get_value() for variable in updates)]

    (step, results), (_, expected) = run("NUMBA"), run(QUICK)
    assert not hasattr(step.vm.jit_fn, "py_func")
    for result, value in zip(results, expected, strict=True):
        assert_close(np.array(result), value, 1e-13)


def test_a_bad_label_changes_nothing():
    w, apart, labels = pytensor.shared(np.ones((2, 3))), pytensor.shared(np.ones(2)), pt.lvector()
    loss = (apart**2).sum() + po.sparse_softmax_cross_entropy(w, labels).sum()
    updates = po.optim.adam(loss, [apart, w])
    step, before = pytensor.function([labels], loss, updates=updates, mode=REWRITTEN), bits(updates)
    assert any(op.destroy_map for op in native_ops(step))
    assert "got 3 in row 1" in first_line(ValueError, step, [0, 3])
    assert bits(updates) == before


def run_alone(backend, function, options, gradient_of):
    """The parameter after some steps. gradient_of(pulled, parameter) gives their gradient."""
    parameter, pulled = pytensor.shared(start()), pt.vector()
    updates = getattr(po.optim, function)([gradient_of(pulled, parameter)], [parameter], **options)
    train(backend.function([pulled], [], updates=updates), "float64", range(10))
    return parameter.get_value()


@pytest.mark.parametrize("name", ["nesterov", "adagrad", "adadelta", "centred", "adam"])
def test_weight_decay_joins_the_gradient(device, name):
    function, options = CASES[name]
    ours = run_alone(device, function, options | {"weight_decay": 0.3}, lambda g, w: g)
    assert_close(ours, run_alone(PERFORM, *CASES[name], lambda g, w: g + 0.3 * w), 1e-13)


def test_clipped_adamw(backend):
    halves = [pytensor.shared(half) for half in np.split(start(), [20])]
    pulled = pt.vector()
    clipped, norm = po.optim.clip_by_global_norm([pulled[:20], pulled[20:]], 4.0)
    updates = po.optim.adamw(clipped, halves, 0.1, weight_decay=0.2)
    assert not set(clipped) & set(ancestors(updates.values()))
    step = backend.function([pulled], norm, updates=updates)
    expected, mean, square = start(), 0, 0
    for i, size in enumerate([1, 0.1, 3, 0.5], start=1):
        g = size * pull(i)
        assert_close(np.asarray(step(g)), np.linalg.norm(g), 1e-14)
        g = g * min(1, 4 / np.linalg.norm(g))
        mean, square = 0.9 * mean + 0.1 * g, 0.999 * square + 0.001 * g**2
        spread = np.sqrt(square / (1 - 0.999**i)) + 1e-8
        expected = expected * (1 - 0.1 * 0.2) - 0.1 * mean / (1 - 0.9**i) / spread
    assert_close(np.concatenate([half.get_value() for half in halves]), expected, 1e-13)


def clipped_and_norm(*gradients, limit=1.0):
    clipped, norm = po.optim.clip_by_global_norm(gradients, limit)
    return [*clipped, norm]


@pytest.mark.parametrize(
    ("dtype", "unit"),
    [("float32", 1e20), ("float32", 1e-30), ("float64", 1e200), ("float64", 1e-200)],
)
def test_clipping_where_squares_are_out_of_range(device, dtype, unit):
    limit = min(unit, 1)
    gradient = np.array([3 * unit, 4 * unit], dtype)
    for clipped, norm in device.run(partial(clipped_and_norm, limit=limit), gradient):
        np.testing.assert_allclose(
            clipped, np.array([0.6 * limit, 0.8 * limit], dtype), 1e-6, strict=True
        )
        np.testing.assert_allclose(norm, np.array(5 * unit, dtype), 1e-6, strict=True)


@pytest.mark.parametrize("limit", [0, 1])
def test_clipping_zeros(device, limit):
    for clipped, norm in device.run(partial(clipped_and_norm, limit=limit), np.zeros(2, "float32")):
        assert (clipped.tolist(), norm) == ([0, 0], 0)


def test_the_norm_shows_a_value_that_is_not_finite(device):
    for values in ([1, np.inf], [np.nan, 1], [np.nan, np.inf]):
        for *_, norm in device.run(clipped_and_norm, *np.array(values)[:, None]):
            np.testing.assert_equal(norm, sum(values))


def test_clipping_many_arrays_of_both_types(device, rng):
    shapes = [(), (0, 2), (3, 11_001), *[(i, 3) for i in range(1, 9)]]
    values = [rng.standard_normal(shape, "float32").T for shape in shapes] + [np.ones(5)]
    expected = np.linalg.norm(np.concatenate([value.ravel() for value in values]))
    for *clipped, norm in device.once().run(clipped_and_norm, *values):
        assert_close(norm, expected, 1e-6)
        for result, value in zip(clipped, values, strict=True):
            assert result.dtype == value.dtype
            assert_close(result, value / expected, 1e-6)


def test_clipping_is_differentiable(rng):
    def build(a, b):
        return pt.concatenate([value.ravel() for value in clipped_and_norm(a, b)])

    report = po.check_op(build, *rng.standard_normal((2, 2, 3)), modes=[QUICK])
    assert set(report.values()) == {"passed"}, report


def test_bad_clipping():
    clip = po.optim.clip_by_global_norm
    assert "grads must be a list of gradients" in first_line(TypeError, clip, pt.vector(), 1)
    assert "grads must hold at least one" in first_line(ValueError, clip, [], 1)
    assert "grads[1] must be a tensor" in first_line(TypeError, clip, [1.0, None], 1)
    assert "limit must be at least 0, got -1.0" in first_line(ValueError, clip, [1.0], -1)


W = pytensor.shared(np.ones(2), "w")


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        (dict(params=[pt.vector("v")]), TypeError, r"params\[0\] must be a shared variable.* v$"),
        (dict(params=[W, np.ones(2)]), TypeError, r"params\[1\] must be a shared variable"),
        (dict(params=W), TypeError, "params must be a list of shared variables"),
        (dict(params=[]), ValueError, "params must hold at least one"),
        (dict(params=[W, W]), ValueError, r"params\[1\] must be listed only once"),
        (dict(params=[pytensor.shared(1)]), TypeError, "must be float32 or float64, got 'int64'"),
        (dict(loss_or_grads=W * 2), TypeError, "loss_or_grads must have 0 dimensions"),
        (
            dict(loss_or_grads=[W, W]),
            ValueError,
            "one gradient for each of the 1 parameters, got 2",
        ),
        (dict(loss_or_grads=[np.ones(1)]), ValueError, r"must have shape \(2,\), got \(1,\)"),
        (dict(loss_or_grads=[pt.matrix()]), TypeError, r"params\[0\] must have 1 dimensions"),
        (dict(loss_or_grads=[None]), TypeError, r"gradient of params\[0\] must be a tensor"),
        (dict(learning_rate=-1), ValueError, "learning_rate must be at least 0, got -1.0"),
        (dict(learning_rate=np.nan), ValueError, "learning_rate must be finite"),
        (dict(learning_rate=pt.vector()), TypeError, "learning_rate must have 0 dimensions"),
        (dict(beta1=1), ValueError, "beta1 must be below 1, got 1.0"),
        (dict(epsilon=-1), ValueError, "epsilon must be at least 0"),
        (dict(weight_decay=-1), ValueError, "weight_decay must be at least 0"),
    ],
)
def test_bad_argument(change, kind, message):
    with pytest.raises(kind, match=f"^adam: .*{message}"):
        po.optim.adam(**dict(loss_or_grads=W.sum(), params=[W]) | change)


def test_a_parameter_that_the_loss_does_not_use_is_named():
    unused = [pytensor.shared(1.0, "spare"), pytensor.shared(np.ones(2))]
    with pytest.raises(
        ValueError, match=r"adam: .* depend on params\[1\] \(spare\), params\[2\]\."
    ):
        po.optim.adam(W.sum() * unused[1].shape[0], [W, *unused])


def test_bad_combinations():
    with pytest.raises(ValueError, match="sgd: momentum must be above 0 with nesterov=True"):
        po.optim.sgd(W.sum(), [W], 0.1, nesterov=True)
    with pytest.raises(ValueError, match="rmsprop: rho must be at most 1"):
        po.optim.rmsprop(W.sum(), [W], rho=1.5)
    with pytest.raises(pytensor.gradient.NullTypeGradError, match="sgd is not differentiable"):
        pytensor.grad(po.optim.sgd([W], [W], 0.1)[W].sum(), W).eval(mode=QUICK)
