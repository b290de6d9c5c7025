"""The rules for every function: types, shapes, and working inside PyTensor's other constructs."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.mode import Mode
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.traversal import ancestors
from pytensor.tensor.blockwise import Blockwise

import pytensor_ops as po
from tests.support import gpu, reference
from tests.support.backends import (
    PERFORM,
    QUICK,
    REWRITTEN,
    Backend,
    assert_close,
    native_ops,
    symbols,
)
from tests.support.families import BY_NAME, FAMILIES, each_family


def with_gradients(family, inputs):
    y = family.build(*inputs)
    return [y, *pytensor.grad(None, inputs, known_grads={y: y})]


def expected_with_gradients(family, values):
    y, pullback = family.reference(*values)
    return [y, *pullback(y)]


def assert_all_close(results, expected):
    for result, value in zip(results, expected, strict=True):
        assert_close(result, value, 1e-12)


@pytest.mark.once
@each_family
def test_check_op(device, family):
    def forward(*values):
        return family.reference(*values)[0]

    report = po.check_op(family.build, *family.values(), modes=[device.mode], reference=forward)
    assert set(report.values()) == {"passed"}, report


def test_the_c_linker_reuses_a_fitting_buffer():
    x = pt.matrix()
    output = pytensor.Out(po.lrn(x), borrow=True)
    function = pytensor.function([x], output, mode=Mode(linker="cvm_nogc"))
    first = function(np.ones((2, 3)))
    assert function(np.zeros((2, 3))) is first and not first.any()
    assert function(np.ones((3, 2))).shape == (3, 2)


@pytest.mark.parametrize("name", ["max_pool", "avg_pool", "lrn", "crop"])
def test_zero_channels(backend, name):
    family = BY_NAME[name]
    x, *others = family.values()
    values = [x[..., :0] if name == "avg_pool" else x[:, :0], *others]
    inputs = symbols(values)
    results = backend.function(inputs, with_gradients(family, inputs))(*values)
    assert results[0].size == 0
    for result, value in zip(results[1:], values, strict=True):
        np.testing.assert_array_equal(result, np.zeros_like(value), strict=True)


@each_family
def test_static_shapes_are_kept(family):
    values = family.values()
    expected = [value.shape for value in expected_with_gradients(family, values)]
    inputs = [pt.tensor(shape=value.shape) for value in values]
    assert [output.type.shape for output in with_gradients(family, inputs)] == expected
    for i in range(family.per_sample):
        inputs[i] = pt.tensor(shape=(None, *values[i].shape[1:]))
    shapes = [output.type.shape for output in with_gradients(family, inputs)]
    assert shapes[0][0] is None
    assert [shape[1:] for shape in shapes] == [shape[1:] for shape in expected]


def test_partly_known_shapes():
    x, w = pt.tensor(shape=(4, None, 9, None)), pt.tensor4()
    assert po.conv2d(x, w, np.ones(7), stride=2, padding="same").type.shape == (4, 7, 5, None)
    assert po.conv_transpose2d(x, w, stride=2, padding="same").type.shape == (4, None, 18, None)
    assert po.attention_crop(w, np.ones((6, 2)), pt.matrix(), 3).type.shape == (6, None, 3, 3)


@each_family
def test_shapes_are_inferred_without_running(family):
    inputs = symbols(values := family.values())
    shapes = [output.shape for output in with_gradients(family, inputs)]
    function = pytensor.function(inputs, shapes, mode=REWRITTEN, on_unused_input="ignore")
    assert not native_ops(function)
    expected = [value.shape for value in expected_with_gradients(family, values)]
    assert [tuple(shape) for shape in function(*values)] == expected


@pytest.mark.parametrize("padding", ["valid", "same", "full", ((0, 2),)])
def test_inferred_and_computed_sizes_agree(padding):
    x, w = pt.tensor3(), pt.tensor3()
    options = dict(stride=3, padding=padding, dilation=2)
    outputs = [
        po.conv1d(x, w, **options),
        po.conv_transpose1d(x, w, **options),
        *(po.avg_pool1d(x, 2, ceil_mode=ceil_mode, **options) for ceil_mode in (False, True)),
    ]
    inferred = pytensor.function([x, w], [y.shape[2] for y in outputs], mode=REWRITTEN)
    computed = PERFORM.function([x, w], outputs)
    for size in range(3, 12):
        values = np.ones((1, 1, size)), np.ones((1, 1, 2))
        assert inferred(*values) == [y.shape[2] for y in computed(*values)]


@pytest.mark.parametrize(
    ("x", "w", "floatX", "expected"),
    [
        ("float32", "float64", "float32", "float64"),
        ("int64", "float32", "float64", "float32"),
        ("float32", "bool", "float64", "float32"),
        ("uint8", "int32", "float32", "float32"),
        ("uint8", "int32", "float64", "float64"),
        ("float16", "float16", "float64", "float32"),
    ],
)
def test_promotion(x, w, floatX, expected):
    with pytensor.config.change_flags(floatX=floatX):
        y = po.conv1d(np.array([[[1, 2, 3]]], x), np.array([[[1, 1]]], w))
    np.testing.assert_array_equal(y.eval(mode=QUICK), np.array([[[3, 5]]], expected), strict=True)


def test_shared_random_and_numpy_arguments():
    rng = pytensor.shared(np.random.default_rng(0))
    _, noise = pt.random.uniform(2, 3, size=(1, 1, 6), rng=rng, return_next_rng=True)
    w = pytensor.shared(np.ones((1, 1, 2)))
    y = po.conv1d(noise, w, [0.5], stride=np.int32(2), padding=np.array([0]), groups=np.array(1))
    drawn, result = pytensor.function([], [noise, y], mode=QUICK)()
    np.testing.assert_allclose(result, drawn[..., ::2] + drawn[..., 1::2] + 0.5)


def test_equal_ops_merge_and_different_ones_do_not(linker):
    x = pt.matrix()
    function = linker.function([x], [po.lrn(x, 3), po.lrn(x, 3), po.lrn(x, 3, k=2)])
    assert len(native_ops(function)) == 2
    first, _, other = function([[1.0]])
    assert first > other


@pytest.mark.usefixtures("plain_inner_graphs")
@each_family
@pytest.mark.slow
def test_inside_scan(device, family, request):
    # That one's gradient has a sum of squares, which PyTensor 3.0.7 gets wrong without C.
    if family.name != "user":
        request.getfixturevalue("no_c_compiler")
    x, *others = values = family.values()
    sequence, *rest = inputs = symbols([np.stack([x, 2 * x]), *others])
    ys = pytensor.scan(family.build, sequence, non_sequences=rest, return_updates=False)
    outputs = [ys, *pytensor.grad(None, inputs, known_grads={ys: ys})]
    results = pytensor.function(inputs, outputs, mode=device.mode)(np.stack([x, 2 * x]), *others)
    steps = [expected_with_gradients(family, v) for v in (values, [2 * x, *others])]
    expected = [np.stack(pair) for pair in zip(*steps, strict=True)]
    assert_all_close(results, [*expected[:2], *(pair.sum(0) for pair in expected[2:])])


@pytest.mark.usefixtures("plain_inner_graphs", "no_c_compiler")
@each_family
def test_inside_op_from_graph(device, family):
    inner, inputs = symbols(values := family.values()), symbols(values)
    y = OpFromGraph(inner, [family.build(*inner)], inline=False)(*inputs)
    outputs = [y, *pytensor.grad(None, inputs, known_grads={y: y})]
    results = pytensor.function(inputs, outputs, mode=device.mode)(*values)
    assert_all_close(results, expected_with_gradients(family, values))


def in_scan(layer, x, w):
    return pytensor.scan(layer, x, non_sequences=w, return_updates=False)


def in_op_from_graph(layer, x, w):
    inner = [x.type(), w.type()]
    return OpFromGraph(inner, [in_scan(layer, *inner)], inline=False)(x, w)


def in_blockwise(layer, x, w):
    one, other = x[0].type(), w.type()
    return vectorize_graph(layer(one, other), {one: x, other: pt.stack([w, w])})


@pytest.mark.parametrize("nest", [in_scan, in_op_from_graph, in_blockwise])
def test_inner_graphs_follow_the_mode(linker, nest, rng):
    values = [rng.standard_normal((2, 1, 2, 5)), rng.standard_normal((3, 2, 2))]
    inputs = symbols(values)
    y = nest(po.conv1d, *inputs)
    expected = [reference.conv(x, values[1])[0] for x in values[0]]
    # The same graph with and without the tag: neither may change it for the other.
    for backend in (linker, Backend(linker.name.removeprefix("cuda-"))):
        function, before = pytensor.function(inputs, y, mode=backend.mode), gpu.launch_count()
        assert_close(function(*values), expected, 1e-12)
        assert gpu.launch_count() - before == (2 if backend.device == "cuda" else 0)


def vectorized(family, index, leading):
    """The inputs, outputs, values and expected results with new axes on one input."""
    values = family.values()
    each = [family.values(seed=1 + i)[index] for i in range(np.prod(leading))]
    expected = [
        expected_with_gradients(family, [*values[:index], one, *values[index + 1 :]])
        for one in each
    ]
    inputs = symbols(values)
    outputs = with_gradients(family, inputs)
    values[index] = np.reshape(each, leading + each[0].shape)
    [stack] = symbols([values[index]])
    outputs = vectorize_graph(outputs, {inputs[index]: stack})
    inputs[index] = stack
    expected = [np.reshape(e, leading + e[0].shape) for e in zip(*expected, strict=True)]
    return inputs, outputs, values, expected


@pytest.mark.usefixtures("plain_inner_graphs")
@each_family
def test_new_axes_on_the_data_are_folded(device, family):
    inputs, outputs, values, expected = vectorized(family, 0, (3, 2))
    ops = [v.owner.op for v in ancestors(outputs[:2]) if v.owner]
    assert not [op for op in ops if isinstance(op, Blockwise) and hasattr(op.core_op, "operation")]
    assert_all_close(device.function(inputs, outputs)(*values), expected)


@pytest.mark.parametrize("family", [f for f in FAMILIES if len(f.shapes) > 1], ids=lambda f: f.name)
@pytest.mark.usefixtures("plain_inner_graphs")
def test_new_axes_on_a_parameter(device, family):
    inputs, outputs, values, expected = vectorized(family, 1, (3,))
    assert_all_close(pytensor.function(inputs, outputs, mode=device.mode)(*values), expected)


@each_family
def test_vectorizing_keeps_static_shapes_and_takes_an_empty_axis(family):
    x, *others = family.values()
    one, many = pt.tensor(shape=x.shape), pt.tensor(shape=(None, *x.shape))
    y = family.build(one, *others)
    outputs = vectorize_graph([y, pytensor.grad((y * y).sum(), one)], {one: many})
    assert outputs[0].type.shape == (None, *y.type.shape)
    results = PERFORM.function([many], outputs)(np.empty((0, *x.shape)))
    assert [result.shape for result in results] == [(0, *y.type.shape), (0, *x.shape)]


@pytest.mark.parametrize("index", [0, 1])
def test_vectorized_crop_window(index):
    values = [np.array([9, 20]), np.array([[4.0, 5], [1, 15], [7, 7]])]
    inputs, stacked = symbols(values), np.stack([values[index], values[index] + 3])
    outputs = list(po.crop_window(*inputs, np.ones((3, 2)), 4))
    plain, [stack] = PERFORM.function(inputs, outputs), symbols([stacked])
    outputs = vectorize_graph(outputs, {inputs[index]: stack})
    other = 1 - index
    results = PERFORM.function([stack, inputs[other]], outputs)(stacked, values[other])
    for i, one in enumerate(stacked):
        expected = plain(*([one, values[1]] if index == 0 else [values[0], one]))
        np.testing.assert_array_equal([result[i] for result in results], expected)


@each_family
def test_jacobian(family):
    x, *others = family.values(batch=1)
    [symbol] = symbols([x])
    y = family.build(symbol, *others).ravel()
    result = pytensor.gradient.jacobian(y, symbol, vectorize=True).eval({symbol: x}, mode=QUICK)
    expected, pullback = family.reference(x, *others)
    rows = [pullback(row.reshape(expected.shape))[0] for row in np.eye(expected.size)]
    assert_close(result, rows, 1e-12)
