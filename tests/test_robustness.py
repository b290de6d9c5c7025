"""What must not harm the user's process: absurd arguments, many failures, and Ctrl-C."""

import gc
import json
import re
import sys

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.tensor.signal import convolve1d

from tests.rewrites.test_accelerate import in_op_from_graph, in_scan
from tests.support.backends import PERFORM, first_line, symbols
from tests.support.families import each_family
from tests.support.processes import python, script

each_linker = pytest.mark.parametrize("mode", ["NUMBA", "CVM"])


def test_absurd_arguments_get_a_clear_error_at_once():
    outcomes = list(map(json.loads, python("-m", "tests.support.limits").splitlines()))
    clear = r"\w+: .*(must|cannot allocate)"
    assert [o for o in outcomes if not re.match(clear, o[1]) or o[2] > 1] == []
    assert len(outcomes) > 70


@each_family
def test_a_trusted_input_of_the_wrong_shape(family):
    """Its static shape was a promise, but kernels go by the array itself."""
    values = family.values()
    inputs = [
        symbol.type.clone(shape=v.shape)()
        for symbol, v in zip(symbols(values), values, strict=True)
    ]
    function = PERFORM.function(inputs, family.build(*inputs), trust_input=True)
    untrusting = PERFORM.function(loose := symbols(values), family.build(*loose))
    for i, value in enumerate(values):
        for bad in (value[:1], value[..., :1], np.repeat(value, 3, axis=-1), value[..., :0]):
            given = [*values[:i], bad, *values[i + 1 :]]
            try:
                expected = untrusting(*given)
            except ValueError:
                with pytest.raises(ValueError):
                    function(*given)
                continue
            try:
                np.testing.assert_array_equal(function(*given), expected)
            except ValueError as error:
                # These two work out their result's size from the promise, so they must refuse.
                assert re.match(r"(pad: x|attention_paste: patch) must have", str(error))


NETWORK = """
    import os, signal, sys, numpy as np, pytensor, pytensor.tensor as pt, pytensor_ops as po
    x, labels, w = pt.tensor4(), pt.lvector(), po.shared(np.ones((3, 2, 3, 3)))
    features = po.max_pool2d(po.lrn(po.conv2d(x, w)), 2)
    loss = po.sparse_softmax_cross_entropy(pt.tanh(features.sum((2, 3))), labels).sum()
    step = pytensor.function([x, labels], loss, updates=po.optim.sgd(loss, [w], 0.1), mode=MODE)
"""


@pytest.mark.parametrize("mode", ["NUMBA", pytest.param("CVM", marks=pytest.mark.once)])
def test_memory_stays_flat(mode, tmp_path):
    source = """
    def resident():
        return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE")

    def calls(count):
        failures = 0
        for i in range(count):
            # A good call, one that fails at the first Op, and one that fails after several.
            channels, label = [(2, 1), (2, 1), (1, 1), (2, 3)][i % 4]
            try:
                step(np.ones((1, channels, 6, 6)), np.array([label]))
            except ValueError:
                failures += 1
        return failures

    calls(2000)
    before = resident()
    print(calls(100_000), resident() - before)
    """
    # Numba moves releases about when it optimises, so here it does that as it would for a user.
    as_shipped = {"NUMBA_OPT": "3", "PYTENSOR_FLAGS": f"base_compiledir={tmp_path}"}
    output = script(NETWORK.replace("MODE", repr(mode)) + source, **as_shipped)
    failures, growth = map(int, output.split())
    assert failures == 50_000 and growth < 1_000_000  # A leak of 20 bytes a failure would show.


def in_ifelse(x, w):
    return pytensor.ifelse(x.sum() > 0, convolve1d(x, w), x[:, ::-1] * 3)


@pytest.mark.parametrize("nest", [in_scan, in_op_from_graph, in_ifelse])
@pytest.mark.slow
def test_a_failure_in_an_inner_graph_releases_its_arrays(nest):
    x, w = pt.tensor3(), pt.vector()
    function = pytensor.function([x, w], nest(2 * x[0], w), mode="NUMBA")
    values = [np.ones((1, 2, 3)), np.ones(0)]
    before = list(map(sys.getrefcount, values))
    for _ in range(5):
        first_line(ValueError, function, *values)
    assert function(np.ones((1, 2, 3)), np.ones(1)).sum() == 12
    gc.collect()
    assert list(map(sys.getrefcount, values)) == before


@each_linker
def test_ctrl_c_ends_a_training_loop_and_a_long_call(mode):
    source = """
    frame = pt.matrix()
    flow, _ = po.horn_schunck(frame, frame, iterations=2**40)
    endless = pytensor.function([frame], flow, mode=MODE)
    endless(np.ones((0, 4)))
    batch = np.ones((8, 2, 90, 90)), np.zeros(8, int)
    step(*batch)

    def train():
        while True:
            step(*batch)

    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for work in [train, lambda: endless(np.ones((99, 99)))] * 3:
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            work()
        except KeyboardInterrupt:
            print("stopped")
    print(np.isfinite(step(*batch)))
    """
    assert script((NETWORK + source).replace("MODE", repr(mode))).split() == ["stopped"] * 6 + [
        "True"
    ]
