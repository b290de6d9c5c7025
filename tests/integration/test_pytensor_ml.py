"""pytensor-ml's layers on our kernels. It needs Python 3.12, and conftest.py knows that."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytensor.compile.mode import get_mode
from pytensor.graph.fg import FunctionGraph
from pytensor.tensor.elemwise import DimShuffle
from pytensor_ml import layers

from pytensor_ops.rewrites.accelerate import pytensor_ml
from tests.rewrites.test_accelerate import replaced, with_gradients
from tests.support import strategies as some
from tests.support.backends import QUICK, assert_close, native_ops, symbols

pytestmark = pytest.mark.usefixtures("plain_inner_graphs")


def ml_pass(layer, x):
    [symbol] = symbols([x])
    y = layer(symbol)
    parameters = [getattr(layer, name) for name in "Wb" if hasattr(layer, name)]
    return [symbol], with_gradients(y, [symbol, *parameters])


@pytest.mark.usefixtures("no_c_compiler")
@settings(max_examples=settings().max_examples // 10)
@given(
    st.data(),
    st.integers(1, 2),
    st.sampled_from(["Conv", "ConvTranspose", "MaxPool", "AvgPool"]),
)
def test_random_layers(device, data, rank, kind):
    options = {
        n: data.draw(some.per_axis(st.integers(1, 3), rank))
        for n in ("kernel_size", "stride", "dilation")
    }
    options["padding"] = data.draw(
        st.sampled_from([0, 1] if kind == "ConvTranspose" else [0, 2, "same"])
    )
    if "Conv" in kind:
        options |= dict(in_channels=3, out_channels=2, bias=data.draw(st.booleans()))
    if kind == "Conv":
        options["padding_mode"] = data.draw(st.sampled_from(["constant", "edge"]))
    x = data.draw(
        some.arrays([2, *data.draw(some.per_axis(st.integers(7, 9), rank)), 3], "float64")
    )
    inputs, outputs = ml_pass(getattr(layers, f"{kind}{rank}D")(**options), x)
    expected = pytensor.function(inputs, outputs, mode=QUICK)(x.round())
    function = device.function(inputs, replaced(pytensor_ml, outputs))
    assert not any(map(pytensor_ml.suits, function.maker.fgraph.apply_nodes))
    for result, value in zip(function(x.round()), expected, strict=True):
        assert_close(result, value, 1e-12, max(np.nan_to_num(abs(value), posinf=0).max(), 1))


@pytest.mark.parametrize("name", ["NUMBA", "CVM"])
def test_max_pooling_treats_nan_as_that_linkers_original_does(name, rng):
    x = rng.integers(0, 3, (2, 7, 7, 3)).astype("float64")
    x[rng.random(x.shape) < 0.2] = np.nan
    [symbol] = symbols([x])
    y = layers.MaxPool2D(kernel_size=3, stride=2)(symbol)
    outputs = [y, pytensor.grad(y.sum(), symbol)]
    original = pytensor.function([symbol], outputs, mode=get_mode(name).excluding("po_accelerate"))
    ours = pytensor.function([symbol], outputs, mode=name)
    assert native_ops(ours) and not native_ops(original)
    np.testing.assert_equal(ours(x), original(x))


def test_a_layers_padding_and_bias_go_into_the_kernel():
    conv = layers.Conv2D(in_channels=3, out_channels=4, kernel_size=3, padding="same")
    x = pt.tensor4()
    fgraph = FunctionGraph(outputs=[conv(x)])
    get_mode("NUMBA").excluding("inplace").optimizer.rewrite(fgraph)
    [node] = [n for n in fgraph.apply_nodes if not isinstance(n.op, DimShuffle)]
    assert node.op.padding == ((1, 1), (1, 1)) and len(node.inputs) == 3
    assert node.op.algorithm == "direct"  # As the original, it makes no tiny negatives.


@pytest.mark.parametrize("kind", ["Conv2D", "MaxPool2D", "AvgPool2D"])
def test_a_layer_with_a_prop_that_we_do_not_know_is_left_alone(kind, monkeypatch):
    channels = dict(in_channels=3, out_channels=4) if kind == "Conv2D" else {}
    _, outputs = ml_pass(getattr(layers, kind)(kernel_size=2, **channels), np.ones((1, 4, 4, 3)))
    nodes = list(filter(pytensor_ml.suits, FunctionGraph(outputs=outputs).apply_nodes))
    assert len(nodes) == 2
    for node in nodes:
        monkeypatch.setattr(type(node.op), "__props__", (*node.op.__props__, "groups"))
        assert not pytensor_ml.suits(node)
