"""`function`, `clone` and `scan`."""

import pickle

import numpy as np
import pytest


def test_updates_and_givens_may_be_iterators(theano, T):
    total, x = theano.shared(0.0), T.scalar()
    updates, givens = (zip([a], [b], strict=True) for a, b in [(total, total + x), (x, total + 2)])
    theano.function([], updates=updates, givens=givens)()
    assert total.get_value() == 2


def test_defaults_and_a_dict_of_outputs(theano, T):
    a, b, c = T.scalars("abc")
    inputs = [a, theano.In(b, value=2), theano.Param(c, default=3, name="rate")]
    f = theano.function(inputs, {"sum": a + b, "c": c})
    assert f(1, 5, 7) == {"sum": 6, "c": 7} and f(1, rate=4) == {"sum": 3, "c": 4}
    assert pickle.loads(pickle.dumps(f))(a=1) == {"sum": 3, "c": 3} and f.maker.fgraph
    with pytest.raises(TypeError, match="Missing required input: a"):
        f(b=1)


def test_inputs_and_shared_variables_are_true(theano, T):
    made = [T.matrix(), T.fmatrix("x"), *T.lscalars(2), T.TensorType("int8", [0])()]
    assert all(pickle.loads(pickle.dumps([*made, theano.shared(0.0), theano.shared(np.zeros(2))])))
    assert made[1].type == T.fmatrix and made[1].name == "x"
    with pytest.raises(TypeError, match="boolean"):
        bool(made[0] > 0)


def test_a_default_update_may_know_more_sizes(theano):
    state = theano.shared(np.zeros(2))
    state.default_update = state + np.array([1, 2])
    theano.function([], 2 * state, mode="NATIVE")()
    assert state.get_value().tolist() == [1, 2]


def test_a_copy_of_a_shared_variable_updates_the_original_only_where_it_is_used(theano):
    original = theano.shared(np.ones(3))
    copy = theano.clone(original, share_inputs=False)
    copy.default_update = copy + 1
    read = theano.function([], 2 * original)
    both = theano.function([], 2 * original + 0 * copy, mode="NATIVE")
    assert [f()[0] for f in (read, both, both, read, read)] == [2, 2, 4, 6, 6]
    # Two inputs with one array would let the update overwrite what is still to be read.
    assert len(both.maker.fgraph.inputs) == 1
    theano.function([], copy, no_default_updates=True)()
    assert original.get_value()[0] == 3


def test_inputs_come_in_theanos_order(theano, T):
    a, b, c = T.scalars("abc")
    assert theano.gof.graph.inputs([a, b * c + b]) == [b, c, a]
    assert theano.gof.graph.is_same_graph(a + b, a + c, givens={c: b})
    assert not theano.gof.graph.is_same_graph(a + b, a + c)


def test_loops_return_outputs_and_updates(theano, T):
    count, xs = theano.shared(0.0), T.arange(1.0, 5.0, dtype="float64")

    def step(x):
        return [x, -x], {count: count + x}, theano.scan_module.until(x > 2)

    (_, negated), updates = theano.scan(step, xs)
    other = theano.shared(0)
    assert theano.function([], negated, updates=[(other, other + 1)] + updates)().size == 3  # noqa: RUF005
    assert (count.get_value(), other.get_value()) == (6, 1)
    total, updates = theano.reduce(T.add, xs, xs[0])
    assert total.eval() == 11 and not updates


@pytest.mark.parametrize("place", ["inside", "outside", "nested"])
@pytest.mark.parametrize("passes_updates", [False, True])
def test_a_loop_draws_anew_at_each_step_and_call(theano, T, place, passes_updates):
    stream = T.shared_randomstreams.RandomStreams(1)
    outside = stream.uniform((2,))
    step = {
        "inside": lambda: stream.uniform((2,)),
        "outside": lambda: 2 * outside,
        "nested": lambda: theano.scan(lambda: stream.uniform(()), n_steps=2)[0],
    }[place]
    draws, updates = theano.scan(step, n_steps=3)
    f = theano.function([], draws, updates=updates if passes_updates else None)
    first, second = f(), f()
    assert np.unique(first).size == 6 and (first != second).all()
    if passes_updates or place != "outside":
        assert np.intersect1d(first, second).size == 0


def test_a_draw_that_is_passed_to_a_loop_stays_the_same(theano, T):
    mask = T.shared_randomstreams.RandomStreams(1).uniform(())
    draws, updates = theano.scan(lambda m: 2 * m, non_sequences=mask, n_steps=3)
    assert not updates and np.unique(draws.eval()).size == 1
