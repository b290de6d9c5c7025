"""A norm that has taken the passes around it, against the graph without that rewrite."""

from functools import partial

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

import pytensor_ops as po
from tests.support.backends import PERFORM, QUICK, TOLERANCE, assert_close, native_ops, symbols

# The least that the rewrite needs, which is quick. test_each_linker has the whole modes.
FUSING = QUICK.including("merge", "canonicalize", "po_fuse_norm", "po_in_place")
ACTIVATIONS = {
    "relu": po.relu,
    "relu6": po.relu6,
    "maximum_of_x": lambda z: pt.maximum(z, 0),
    "maximum_of_0": lambda z: pt.maximum(0, z),
    "silu": po.silu,
    "gelu": po.gelu,
    "gelu_tanh": partial(po.gelu, approximate="tanh"),
    "leaky_relu": partial(po.leaky_relu, slope=0.2),
    "elu": partial(po.elu, alpha=0.5),
    "hardswish": po.hardswish,
    "hardsigmoid": po.hardsigmoid,
}
# Each takes the kernels' way that its name gives.
NORMS = {
    "columns": (po.batch_norm, (9, 4, 3)),
    "planes": (po.instance_norm, (2, 4, 37)),
    "rows": (lambda x, w, b: po.group_norm(x, 2, w, b), (2, 4, 11)),
    "given": (lambda x, w, b: po.batch_norm(x, w, b, statistics=(b, 1 + w * w)), (2, 4, 9)),
}
FORWARD, GRADIENT = "MeasureAndNormalize", "FusedNormalizeGrad"


def values_for(shape, dtype="float64"):
    """x, weight, bias, residual and dy. The activation's input is 0 throughout one channel."""
    rng = np.random.default_rng(0)
    x, residual, dy = rng.standard_normal((3, *shape), dtype)
    weight, bias = 3 * rng.standard_normal((2, shape[1]), dtype)
    weight[0] = bias[0] = residual[:, 0] = 0
    return [x, weight, bias, residual, dy]


def with_gradients(y, inputs):
    *wrt, dy = inputs
    return [y, *pytensor.grad(None, wrt, known_grads={y: dy}, disconnected_inputs="ignore")]


def compare(inputs, outputs, values, mode=FUSING):
    """Returns the function."""
    function = pytensor.function(inputs, outputs, mode=mode, on_unused_input="ignore")
    expected = PERFORM.function(inputs, outputs)(*values)
    for result, value in zip(function(*values), expected, strict=True):
        assert_close(np.asarray(result), value, TOLERANCE[values[0].dtype.name])
    return function


def names(function):
    return [type(op).__name__ for op in native_ops(function)]


def check_one_pass_each_way(device, dtype, norm, activation, has_residual):
    build, shape = NORMS[norm]
    inputs = symbols(values := values_for(shape, dtype))
    z = build(*inputs[:3])
    y = ACTIVATIONS[activation](inputs[3] + z if has_residual else z)
    mode = FUSING.including("cuda_ops") if device.device == "cuda" else FUSING
    function = compare(inputs, with_gradients(y, inputs), values, mode)
    assert set(names(function)) == {"FusedNormalize" if norm == "given" else FORWARD, GRADIENT}
    assert {op.activation for op in native_ops(function)} == {activation.split("_of_")[0]}


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation(device, dtype, activation):
    check_one_pass_each_way(device, dtype, "columns", activation, has_residual=True)


@pytest.mark.parametrize("has_residual", [False, True])
@pytest.mark.parametrize("norm", NORMS)
def test_each_norm(device, norm, has_residual):
    check_one_pass_each_way(device, "float32", norm, "silu", has_residual)


def test_each_linker(backend):
    x, weight, bias, residual, dy = inputs = symbols(values := values_for((3, 4, 5)))
    # These two sums are arrays that the norms may write over.
    hidden = po.relu(po.batch_norm(x + dy, weight, bias) + po.instance_norm(x, bias, weight))
    y = po.gelu(po.group_norm(hidden + residual, 2, weight, bias))
    mode = FUSING.including("cuda_ops") if backend.name == "cuda" else backend.mode
    function = compare(inputs, with_gradients(y, inputs), values, mode)
    assert sorted(names(function)) == [*[GRADIENT] * 2, *[FORWARD] * 3, "NormalizeGrad"]
    np.testing.assert_equal(values, values_for((3, 4, 5)))


def test_statistics_and_running_averages_cost_no_pass():
    x, mean, variance, *_ = inputs = symbols(values := values_for((3, 4, 5)))
    updates = po.batch_norm_updates(x, mean, variance)
    outputs = [po.batch_norm(x), *po.batch_statistics(x), *updates.values()]
    assert names(compare(inputs, outputs, values)) == [FORWARD, "RunningAverages"]


def also_returned(x, weight, bias, residual):
    z = po.batch_norm(x, weight, bias)
    return po.silu(z) * z


def two_activations(x, weight, bias, residual):
    z = po.batch_norm(x, weight, bias) + residual
    return po.silu(z) * po.relu(z)


def broadcast_residual(x, weight, bias, residual):
    return po.silu(po.batch_norm(x, weight, bias) + residual[0])


def broadcast_norm(x, weight, bias, residual):
    return po.relu(po.instance_norm(x[0][None], weight, bias) + residual)


def narrower_norm(x, weight, bias, residual):
    return po.silu(po.batch_norm(x.astype("float32")) + residual)


def shared_statistics(x, weight, bias, residual):
    return po.silu(po.batch_norm(x, weight, bias) + po.batch_norm(x, bias, weight))


def weight_from_statistics(x, weight, bias, residual):
    return po.silu(po.batch_norm(x, *po.batch_statistics(x)))


def added_to_its_input(x, weight, bias, residual):
    return po.relu(po.batch_norm(x, weight, bias) + x)


def another_floor(x, weight, bias, residual):
    return pt.maximum(po.batch_norm(x, weight, bias), 1)


def with_its_own_gradient(x, weight, bias, residual):
    y = po.silu(po.batch_norm(x, weight, bias) + residual)
    return y + pytensor.grad((y * y).sum(), x)


@pytest.mark.parametrize(
    "build",
    [
        *(also_returned, two_activations, broadcast_residual, broadcast_norm, narrower_norm),
        *(shared_statistics, weight_from_statistics, added_to_its_input, another_floor),
        with_its_own_gradient,
    ],
)
def test_graphs_that_cannot_be_joined_whole(build):
    inputs = symbols(values := values_for((3, 4, 5)))
    compare(inputs, with_gradients(build(*inputs[:4]), inputs), values)


def test_gradients_for_two_losses_and_a_residual_that_is_returned():
    x, weight, bias, residual, dy = inputs = symbols(values := values_for((3, 4, 5)))
    y = po.silu(po.batch_norm(x, weight, bias) + residual)
    outputs = [g for u in (dy, y) for g in pytensor.grad(None, [x, residual], known_grads={y: u})]
    assert names(compare(inputs, outputs, values)) == [FORWARD, GRADIENT, GRADIENT]


@pytest.mark.parametrize(
    "activation", ["relu6", "maximum_of_x", "maximum_of_0", "gelu_tanh", "elu"]
)
def test_a_fused_op_is_its_graph(activation):
    inputs = symbols(values := values_for((3, 4, 5)))
    y = ACTIVATIONS[activation](po.batch_norm(*inputs[:3]) + inputs[3])
    function = compare(inputs, with_gradients(y, inputs), values, FUSING.excluding("po_in_place"))
    fgraph = function.maker.fgraph
    nodes = [node for node in fgraph.toposort() if type(node.op).__name__ in (FORWARD, GRADIENT)]
    unfused = [output for node in nodes for output in node.op.graph(node.inputs)]
    fused = [output for node in nodes for output in node.outputs]
    results = PERFORM.function(fgraph.inputs, fused + unfused)(*values)
    for result, expected in zip(results[:8], results[8:], strict=True):
        assert_close(result, expected, 1e-12, scale=10)
