"""pytensor-ml's layers on our kernels. It needs Python 3.12, and conftest.py knows that."""

import pickle
import sys
from collections import Counter
from functools import cache

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.mode import Mode, get_mode
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.db import RewriteDatabaseQuery
from pytensor.tensor.elemwise import DimShuffle
from pytensor_ml import activations, layers, load_state, loss, optim, pytensorf, save_state
from pytensor_ml.base import LayerOp
from pytensor_ml.layers.attention import scaled_dot_product_attention
from pytensor_ml.model import Model

import pytensor_ops as po
from pytensor_ops.rewrites.accelerate import pytensor_ml
from tests.rewrites.test_accelerate import replaced, with_gradients
from tests.support import gpu
from tests.support import strategies as some
from tests.support.backends import QUICK, assert_close, native_ops, symbols

pytestmark = pytest.mark.usefixtures("plain_inner_graphs")
NATIVE = po.native.mode(strict=True)
# pytensor-ml adds to a mode's query, which QUICK lacks.
PLAIN = Mode("py", RewriteDatabaseQuery(include=["merge"]))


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


def kinds(function):
    return Counter(type(node.op).__name__ for node in function.maker.fgraph.apply_nodes)


def wrapped(function):
    """The layers that are left, and their gradients."""
    ops = [node.op for node in function.maker.fgraph.apply_nodes]
    return [op for op in ops if isinstance(op, LayerOp) or type(op) is OpFromGraph]


def agrees(inputs, outputs, values, tolerance=1e-11):
    """Compares the "NATIVE" mode with the graph as it is written, and gives our function."""
    with np.errstate(invalid="ignore"):
        expected = pytensor.function(inputs, outputs, mode=QUICK)(*values)
    function = pytensor.function(inputs, outputs, mode=NATIVE)
    for result, value in zip(function(*values), expected, strict=True):
        assert result.dtype == value.dtype
        assert_close(result, value, tolerance, max(np.nan_to_num(abs(value)).max(), 1))
    return function


def randomised(outputs, rng):
    """The shared variables, since a scale of 1 and a shift of 0 would hide a mix-up."""
    variables = pytensorf.collect_shared_variables(outputs)
    for variable in variables:
        variable.set_value(rng.uniform(0.5, 2, variable.type.shape).astype(variable.dtype))
    return variables


def predicting(layer):
    return lambda x: pytensorf.rewrite_for_prediction(layer(x))


def twice(layer):
    return lambda x: layer(pt.sin(layer(x)))


LAYERS = {
    "batch": lambda **options: layers.BatchNorm(momentum=0.3, **options),
    "batch, applied twice": lambda **options: twice(layers.BatchNorm(**options)),
    "batch, untracked": lambda **options: layers.BatchNorm(track_running_stats=False, **options),
    "batch, predicting": lambda **options: predicting(layers.BatchNorm(**options)),
    "layer": layers.LayerNorm,
    "rms": layers.RMSNorm,
    "group": lambda **options: layers.GroupNorm(n_groups=2, **options),
    "linear": lambda affine, epsilon: layers.Linear(n_in=6, n_out=3, bias=affine),
}


@pytest.mark.usefixtures("no_c_compiler")
@pytest.mark.parametrize(("shape", "affine"), [((5, 6), False), ((2, 3, 4, 6), True)])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_its_gradients_and_its_statistics(name, shape, affine, rng):
    x = pt.tensor(shape=(*[None] * (len(shape) - 1), 6))
    y = LAYERS[name](affine=affine, epsilon=0.01)(x)
    variables = randomised(y, rng)
    if name.startswith("batch") and "predicting" not in name:
        variables = pytensorf.collect_trainable_params(y)
    outputs = [*with_gradients(y, [x, *variables]), *y.owner.outputs[1:]]
    function = agrees([x], outputs, [3 + rng.standard_normal(shape)])
    assert not wrapped(function)
    assert name == "linear" or kinds(function)["NormalizeGrad"] == 1 + ("twice" in name)


@pytest.mark.usefixtures("no_c_compiler")
@pytest.mark.parametrize("used", [[1], [0, 2], [0, 1, 2]])
def test_gradients_through_running_statistics(used, rng):
    x = pt.tensor(shape=(None, 3))
    results = layers.BatchNorm()(x).owner.outputs
    cost = sum(pt.sin(results[i]).sum() for i in used)
    gradients = pytensor.grad(cost, [x, *randomised(results, rng)], disconnected_inputs="ignore")
    assert not wrapped(agrees([x], gradients, [rng.standard_normal((5, 3))]))


@pytest.mark.usefixtures("no_c_compiler")
def test_second_derivatives_and_mixed_types(rng):
    x = pt.tensor(shape=(None, 3), dtype="float32")
    y = layers.LayerNorm(epsilon=0.1)(x)
    slope = pytensor.grad(pt.sin(y).sum(), x)
    outputs = [y, slope, pytensor.grad((slope**2).sum(), x)]
    agrees([x], outputs, [rng.standard_normal((5, 3), "float32")], 1e-5)


ATTENTIONS = {
    "plain": {"scale": 0.7},
    "causal": {"is_causal": True},
    "causal, lengths unknown": {"is_causal": True, "static": False},
    "causal, fewer queries": {"is_causal": True, "queries": 2},
    "causal, more queries": {"is_causal": True, "queries": 7},
    "groups of heads": {"heads": 2},
    "one head of keys": {"heads": 1},
    "a mask": {"mask": np.array([0.5, -np.inf, 2, 0, -1])},
    "a mask that leaves a query no key": {"mask": np.array([[0], [-np.inf], [1], [0], [0]])},
    "causal, and a mask": {"is_causal": True, "mask": np.array([[[[0, 1, -np.inf, 2, 0]]]] * 2)},
    "a boolean mask, which it adds": {"mask": np.eye(5, dtype=bool)},
}


@pytest.mark.usefixtures("no_c_compiler")
@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention(name, rng):
    options = dict(ATTENTIONS[name])
    queries, heads = options.pop("queries", 5), options.pop("heads", 4)
    shapes = [(2, 4, queries, 3), (2, heads, 5, 3), (2, heads, 5, 6)]
    values, static = list(map(rng.standard_normal, shapes)), options.pop("static", True)
    inputs = [pt.tensor(shape=(None, h, n if static else None, d)) for _, h, n, d in shapes]
    if "mask" in options:
        values.append(options["mask"])
        inputs.append(pt.as_tensor(values[-1]).type())
        options["mask"] = inputs[-1]
    y = scaled_dot_product_attention(*inputs[:3], **options)
    function = agrees(inputs, with_gradients(y, [x for x in inputs if x.dtype != "bool"]), values)
    assert not wrapped(function)
    assert kinds(function)["Attention"] == kinds(function)["AttentionGrad"] == 1


@pytest.mark.usefixtures("no_c_compiler")
def test_an_op_that_only_looks_like_a_gradient_is_left_alone(rng):
    x, dy = pt.tensor(shape=(4, 3)), pt.tensor(shape=(4, 3))
    y = layers.LayerNorm(affine=False)(x)
    inner = [x.type() for _ in range(3)]
    impostor = OpFromGraph(inner, [inner[0] * inner[1] + inner[2]], name="LayerNorm_LOp")
    function = agrees([x, dy], [impostor(x, y, dy)], rng.standard_normal((2, 4, 3)))
    assert len(wrapped(function)) == 1


@pytest.mark.usefixtures("no_c_compiler")
def test_a_gradient_is_found_whatever_has_been_cached(rng):
    x = pt.tensor(shape=(None, 3))
    y = layers.BatchNorm()(x)
    outputs = with_gradients(y, [x])
    y.owner.op._lop_op_cache.clear()
    assert not wrapped(pytensor.function([x], outputs, mode=NATIVE))


@pytest.mark.usefixtures("no_c_compiler")
def test_a_norm_whose_parameters_broadcast_is_left_alone(rng):
    x = pt.matrix()
    y = layers.LayerNorm(n_in=1)(x)
    outputs = with_gradients(y, [x, *randomised(y, rng)])
    assert len(wrapped(agrees([x], outputs, [rng.standard_normal((4, 3))]))) == 2


@pytest.mark.parametrize("is_also_read", [False, True])
@pytest.mark.usefixtures("no_c_compiler")
def test_only_a_batch_norm_lets_a_convolution_use_a_transform(is_also_read):
    x = pt.tensor(shape=(None, 8, 8, 3))
    z = layers.Conv2D(in_channels=3, out_channels=4, kernel_size=3, padding="same")(x)
    y = layers.BatchNorm()(z) + z if is_also_read else layers.BatchNorm()(z)
    function = pytensor.function([x], with_gradients(y, [x, z.owner.inputs[1]]), mode=NATIVE)
    ops = [op for op in native_ops(function) if hasattr(op, "algorithm")]
    assert [op.algorithm for op in ops] == ["direct" if is_also_read else "auto"] * 3
    assert all(op.padding == ((1, 1), (1, 1)) for op in ops) and not kinds(function)["Pad"]


def network(is_whole=True):
    """Each family of layers, or only a few. It always has the same first values."""
    middle = [
        layers.Conv2D("conv", in_channels=2, out_channels=4, kernel_size=3, padding="same"),
        layers.BatchNorm("norm"),
        activations.ReLU(),
        layers.MaxPool2D(kernel_size=2, stride=2),
        lambda images: pt.join_dims(images, 1, 2),
        layers.TransformerBlock(d_model=4, n_head=2, mlp_ratio=1, is_causal=True),
    ]
    y = layers.Sequential(
        *(middle if is_whole else [layers.BatchNorm("norm", affine=False)]),
        layers.Flatten,
        layers.Linear("classes", n_in=16 if is_whole else 32, n_out=3, bias=is_whole),
    )(layers.Input("images", (None, 4, 4, 2)))
    return Model(y, {"mode": NATIVE}).initialize(seed=0)


def training_step(model, mode):
    rule, criterion = optim.adam(0.01, epsilon=1e-4), loss.CrossEntropy(expect_logits=True)
    return model.compile_train(rule, criterion, {"mode": mode})


def state(step):
    return {variable.name: variable.get_value() for variable in step.get_shared()}


BATCH = np.random.default_rng(0).standard_normal((6, 4, 4, 2)), np.arange(6) % 3


@cache
def alone(is_whole):
    """Four losses, the state after them, and a prediction, with none of our Ops."""
    with pytensor.config.change_flags(mode=QUICK, cxx=""):
        model = network(is_whole)
        step = training_step(model, PLAIN)
        losses = [step(*BATCH) for _ in range(4)]
        predict = pytensorf.compile_predict(model.y, compile_kwargs={"mode": PLAIN})
        assert not native_ops(step)
        return losses, state(step), predict(BATCH[0])


def assert_same_state(step, expected):
    assert state(step).keys() == expected.keys() >= {"norm_running_var"}
    for name, value in state(step).items():
        np.testing.assert_allclose(value, expected[name], rtol=0, atol=1e-10, err_msg=name)


@pytest.mark.usefixtures("no_c_compiler")
def test_a_model_trains_and_predicts_as_it_does_alone():
    model, original = network(), alone(True)
    step = training_step(model, NATIVE)
    np.testing.assert_allclose([step(*BATCH) for _ in range(4)], original[0], 1e-10)
    assert_same_state(step, original[1])
    assert_close(model.predict(BATCH[0]), original[2], 1e-10)
    counts = kinds(step)
    assert not wrapped(step)
    # No forward pass is computed twice, and the batch norm has taken in the ReLU both ways.
    assert counts["Attention"] == counts["Conv"] == counts["FusedNormalizeGrad"] == 1
    assert counts["MeasureAndNormalize"] == 3


@pytest.mark.cuda
@pytest.mark.simulator
@pytest.mark.usefixtures("no_c_compiler")
@pytest.mark.parametrize("is_whole", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_model_stays_on_the_gpu_and_its_checkpoints_work(is_whole, tmp_path):
    model, original, path = network(is_whole), alone(is_whole), tmp_path / "state.safetensors"
    step = training_step(model, po.cuda.mode(strict=True))
    po.cuda.keep_on_device(step.get_shared())
    losses = [step(*BATCH) for _ in range(2)]
    save_state(step.get_shared(), path)
    losses.append(step(*BATCH))
    with gpu.driver_log() as log:
        losses.append(step(*BATCH))
    (up, down), sent = log["transfers"], sum(array.nbytes for array in BATCH)
    assert sent <= up < sent + 512
    assert -512 < down < 0 and len(log["graphs"]) == 1
    assert po.cuda.why_not_replayed(step) is None
    np.testing.assert_allclose(losses, original[0], 1e-10)
    assert_close(model.predict(BATCH[0]), original[2], 1e-10)
    assert_same_state(step, original[1])
    load_state(step.get_shared(), path)
    np.testing.assert_allclose([step(*BATCH) for _ in range(2)], original[0][2:], 1e-10)
    weight = model.weights[0]
    copied = pickle.loads(pickle.dumps(weight))
    assert type(copied) is type(weight) and copied.layer_name == weight.layer_name
    assert_close(copied.get_value(), original[1][weight.name], 1e-10)


def every_layer():
    x = pt.tensor(shape=(None, 4, 4, 6))
    sliding = [layers.Conv2D(in_channels=6, out_channels=4, kernel_size=2), layers.MaxPool2D()]
    outputs = [y for layer in sliding for y in with_gradients(layer(x), [x])]
    outputs += [make(affine=True, epsilon=0.1)(x) for make in LAYERS.values()]
    return FunctionGraph(outputs=[*outputs, scaled_dot_product_attention(x, x, x)])


def test_a_layer_with_a_prop_that_we_do_not_know_is_left_alone(monkeypatch):
    fgraph = every_layer()
    nodes, classes = (
        set(fgraph.apply_nodes),
        {type(n.op) for n in fgraph.apply_nodes if pytensor_ml.suits(n)},
    )
    assert len(classes) == 12
    for cls in classes:
        monkeypatch.setattr(cls, "__props__", (*cls.__props__, "groups"))
    with pytest.warns(UserWarning, match="does not speed up a .* with the props .*groups"):
        pytensor_ml.change(fgraph, "native")
    assert {type(node.op) for node in fgraph.apply_nodes} == {type(node.op) for node in nodes}


def test_another_version_is_left_alone_with_a_warning(monkeypatch):
    fgraph = every_layer()
    monkeypatch.setattr(sys.modules["pytensor_ml"], "__version__", "0.3.1")
    with pytest.warns(UserWarning, match="does not speed up 0.3.1"):
        assert not any(map(pytensor_ml.suits, fgraph.apply_nodes))
