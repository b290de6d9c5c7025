"""Each rewrite on seeded random graphs, against the same graph with no rewrites.

For a longer search, pass --hypothesis-profile=thorough. test_pytensor_ml.py has that package's
layers, and tests/cuda/mode/test_random_graphs.py the move to the GPU.
"""

from itertools import chain

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import settings
from pytensor.compile.mode import Mode
from pytensor.graph.fg import FunctionGraph
from pytensor.link.basic import PerformLinker

from tests.support.backends import QUICK, assert_close
from tests.support.random_graphs import GENERATORS, Draw

pytestmark = [
    pytest.mark.usefixtures("plain_inner_graphs", "no_c_compiler"),
    pytest.mark.filterwarnings("ignore:Loop fusion failed"),  # Its limit is low without C.
]


class AsIfCompiled(PerformLinker):
    """Gets the rewrites of a linker that compiles, and takes no time to."""

    po_name = "c"


MODE = Mode(AsIfCompiled(), "fast_run").excluding("cxx_only")
WITHOUT_OURS = MODE.excluding(
    *("po_accelerate", "po_fuse_conv", "po_stable_softmax", *chain(*GENERATORS.values()))
)


def gradients(cost, inputs):
    floats = [v for v in inputs if v.dtype.startswith("float")]
    return pytensor.grad(cost, floats, disconnected_inputs="ignore")


def check(draw, outputs, rewritten, mode):
    inputs, values = list(draw.inputs), list(draw.inputs.values())
    function, plain = (
        pytensor.function(inputs, results, mode=m, on_unused_input="ignore")
        for results, m in [(rewritten, mode), (outputs, QUICK)]
    )
    before = [value.copy() for value in values]
    for result, expected in zip(function(*values), plain(*before), strict=True):
        assert result.dtype == expected.dtype and np.isfinite(expected).all()
        assert_close(result, expected, 1e-9, max(abs(expected).max(initial=0), 1))
    np.testing.assert_equal(values, before)


@pytest.fixture
def reasons(monkeypatch):
    """Gathers why graphs were changed."""
    seen, change = [], FunctionGraph.change_node_input

    def recording(fgraph, node, index, variable, reason=None, *arguments, **options):
        seen.append(str(getattr(reason, "name", None) or reason))
        return change(fgraph, node, index, variable, reason, *arguments, **options)

    monkeypatch.setattr(FunctionGraph, "change_node_input", recording)
    return seen


def check_gradients_taken_afterwards(draw, outputs, mode):
    """Every Op that a rewrite puts in is differentiable."""
    fgraph = FunctionGraph(list(draw.inputs), outputs, copy_inputs=False)
    with pytensor.config.change_flags(mode=mode):
        mode.excluding("inplace", "fusion", "BlasOpt").optimizer.rewrite(fgraph)
    totals = (pt.add(*(y.sum() for y in ys)) for ys in (outputs, fgraph.outputs))
    check(draw, *(gradients(total, draw.inputs) for total in totals), QUICK)


def failure(generator, seed, mode):
    y = generator(draw := Draw(seed))
    printed = pytensor.dprint(y, file="str")
    # Under a plain sum, the gradients do not wait for y.
    outputs = [y, *gradients(draw.among(y, pt.sin(y)).sum(), draw.inputs)]
    try:
        check(draw, outputs, outputs, mode)
        # PyTensor's own rewrites drop a `disconnected_grad`.
        if seed % 3 == 0 and "DisconnectedGrad" not in printed:
            check_gradients_taken_afterwards(draw, outputs, mode)
    except Exception as error:
        error.add_note(f"seed {seed}:\n{printed}")
        return error
    return None


@pytest.mark.parametrize("generator", GENERATORS, ids=lambda generator: generator.__name__)
@pytest.mark.slow
def test_values_and_gradients(generator, reasons):
    seeds, not_ours = range(settings().max_examples // 10), []
    for seed in seeds:
        if error := failure(generator, seed, MODE):
            # A few graphs meet a fault in PyTensor's own rewrites, and fail without ours too.
            if type(failure(generator, seed, WITHOUT_OURS)) is not type(error):
                raise error
            not_ours.append(error)
    assert len(not_ours) <= len(seeds) / 5, not_ours
    assert [name for name in GENERATORS[generator] if name not in " ".join(reasons)] == []
