import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

import pytensor_ops as po

MODES = [po.native.mode(), pytest.param(po.cuda.mode(), marks=pytest.mark.cuda)]


def operands(function):
    nodes = function.maker.fgraph.apply_nodes
    return max(len(node.inputs) for node in nodes)


@pytest.mark.parametrize("mode", MODES, ids=["native", "cuda"])
def test_a_residual_chain_is_added_up_once(mode, rng):
    h, bias = inputs = pt.matrix(), pt.vector()
    for _ in range(6):
        h = h + (po.softmax(h) + bias)
    values = [rng.standard_normal(shape) for shape in [(2, 3), (3,)]]
    modes = mode, mode.excluding("po_repeated_sums")
    ours, plain = (pytensor.function(inputs, h, mode=mode) for mode in modes)
    assert operands(ours) == 3 and operands(plain) > 6
    np.testing.assert_allclose(ours(*values), plain(*values), rtol=1e-12)


def test_sums_of_any_terms_keep_their_values(rng):
    terms = [pt.tensor(dtype=dtype, shape=(None,)) for dtype in ["int8"] * 3 + ["int64"] * 3]
    values = [rng.integers(60, 120, 4).astype(term.dtype) for term in terms]
    pool = list(terms)
    for _ in range(60):
        pool.append(pt.add(*(pool[i] for i in rng.integers(min(len(pool), 9), size=4))))
    modes = MODES[0], MODES[0].excluding("po_repeated_sums")
    ours, plain = (pytensor.function(terms, pool, mode=mode) for mode in modes)
    reads = [sum(len(n.inputs) for n in f.maker.fgraph.apply_nodes) for f in (ours, plain)]
    assert reads[0] < reads[1]
    np.testing.assert_equal(ours(*values), plain(*values))
