"""JAX and PyTorch. The `backend` fixture also gives them the known answers of tests/ops."""

import inspect
import sys
from functools import partial

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import Phase, given, settings
from pytensor.compile.builders import OpFromGraph

import pytensor_ops as po
from pytensor_ops.backends.arrays._framework import FORMULAS
from pytensor_ops.ops._base import NativeOp
from pytensor_ops.ops.fused_conv import FusedConv
from tests.every_op.test_graphs import (
    assert_all_close,
    expected_with_gradients,
    vectorized,
    with_gradients,
)
from tests.every_op.test_linkers import check_all, compile_all, values_of
from tests.ops import test_optim
from tests.support import reference
from tests.support.backends import (
    FRAMEWORK,
    PERFORM,
    Backend,
    assert_close,
    first_line,
    named,
    symbols,
)
from tests.support.families import BY_NAME, FAMILIES, MODULES, each_family
from tests.test_stored import op_classes

RANDOM = [
    test
    for module in MODULES
    for test in vars(module).values()
    if hasattr(test, "hypothesis") and "device" in inspect.signature(test).parameters
]
JAX = Backend("jax")


@pytest.fixture(params=named(FRAMEWORK))
def framework(request):
    return Backend(request.param)


def test_every_op_has_a_formula_or_a_graph():
    lacking = {c.__name__ for c in op_classes() if c not in FORMULAS and c.graph is NativeOp.graph}
    # A rewrite makes this for Numba only.
    assert lacking == {"MaxPoolByComparison"}


@pytest.mark.parametrize("test", RANDOM, ids=lambda t: f"{t.__module__[15:]}-{t.__name__[5:]}")
def test_random(framework, test):
    # Compiling is slow.
    @settings(max_examples=settings().max_examples // 20, phases=[Phase.generate])
    @given(**test.hypothesis._given_kwargs)
    def fewer(**drawn):
        test.hypothesis.inner_test(framework, **drawn)

    fewer()


@each_family
@pytest.mark.usefixtures("plain_inner_graphs")
def test_second_derivatives_and_an_empty_batch(framework, family):
    inputs = symbols(family.values())
    first = pytensor.grad(pt.sin(family.build(*inputs)).sum(), inputs)
    second = pytensor.grad(pt.add(*((g * g).sum() for g in first)), inputs)
    ours, theirs = PERFORM.function(inputs, second), framework.function(inputs, second)
    for values in (family.values(), family.values(batch=0)):
        for result, value in zip(theirs(*values), ours(*values), strict=True):
            assert_close(np.asarray(result), value, 1e-10)


@pytest.mark.parametrize(
    ("name", "index"), [("conv", 0), ("conv", 1), ("crop", 1), ("max_pool", 0)]
)
def test_vectorized(framework, name, index):
    inputs, outputs, values, expected = vectorized(BY_NAME[name], index, (2, 3))
    assert_all_close(pytensor.function(inputs, outputs, mode=framework.mode)(*values), expected)


def test_a_strided_pointwise_layer_with_channels_last(framework, rng):
    values = rng.random((2, 3, 153, 4), "float32"), rng.random((1, 1, 4, 3), "float32")
    for x in (values[0], values[0][..., :1]):
        options = dict(stride=(1, 3), channels_last=True)
        builds = (partial(conv, **options) for conv in (po.conv2d, reference.conv))
        framework.check(*builds, x, values[1][:, :, : x.shape[3]])


@pytest.mark.parametrize("name", test_optim.CASES)
def test_optimisers(framework, name):
    test_optim.check_against_torch(framework, name, "float64")


def network(x, w, labels):
    """Its gradients need sizes that are computed, and rewrites fuse some of its Ops."""
    y = po.max_pool2d(po.relu(po.conv2d(x, w, stride=2, padding="same")), 2, ceil_mode=True)
    y = po.conv2d(y.reshape((-1, 3, 1, y.shape[2] * y.shape[3])), w, padding=1)
    loss = po.sparse_softmax_cross_entropy(y.sum((2, 3)), labels).mean()
    return [loss, *pytensor.grad(loss, [x, w])]


# With no mark, so that PyTorch runs under torch.compile.
@pytest.mark.parametrize("name", sorted({"jax", FRAMEWORK}))
def test_a_network(name, rng):
    values = [
        rng.standard_normal((2, 3, 9, 6)),
        rng.standard_normal((3, 3, 3, 3)),
        np.array([0, 2]),
    ]
    assert_all_close(Backend(name).run(network, *values)[0], PERFORM.run(network, *values)[0])


def test_inner_graphs_under_jax():
    family = BY_NAME["conv"]
    x, *others = family.values()
    inner = symbols(family.values())
    layer = OpFromGraph(inner, [with_gradients(family, inner)[2]], inline=False)
    sequence, *rest = inputs = symbols([x[None], *others])
    ys = pytensor.scan(layer, sequence, non_sequences=rest, return_updates=False)
    result = pytensor.function(inputs, ys, mode="JAX")(np.stack([x, x]), *others)
    assert_close(result[1], expected_with_gradients(family, family.values())[2], 1e-12)


def test_what_jax_cannot_check_comes_out_as_nan():
    [loss] = JAX.run(po.sparse_softmax_cross_entropy, np.zeros((3, 2)), np.array([1, 2, -1]))
    np.testing.assert_allclose(loss, [np.log(2), np.nan, np.nan])

    def crop(x, at, start, stop):
        return po.attention_crop(x, at, at, 2, window=(start, stop))

    [y] = JAX.run(
        crop, np.ones((2, 1, 4)), np.ones((2, 1)), np.zeros((2, 1), int), np.array([[4], [5]])
    )
    assert np.isnan(y).tolist() == [[[False, False]], [[True, True]]]


def test_jax_takes_a_size_from_a_scalar_but_not_from_an_array():
    x, size, sizes = pt.tensor4(), pt.lscalar(), pt.lvector()
    ones = np.ones((1, 1, 2, 2))
    by_scalar = po.theano.conv2d_transpose(
        x, x, (None, None, size, size + 1), None, "valid", (2, 3)
    )
    assert JAX.function([x, size], by_scalar)(ones, 5).shape == (1, 1, 5, 6)
    by_array = JAX.function([x, sizes], po.theano.conv2d_transpose(x, x, sizes))
    assert "not from an array's values" in first_line(TypeError, by_array, ones, [1, 1, 3, 3])


if sys.version_info < (3, 12):

    def test_first_derivatives_under_jax():
        """The other Python has the rest, but PyTensor's bridge differs between the two."""
        check_all(compile_all("jax", FAMILIES)(*values_of(FAMILIES)), FAMILIES)


@pytest.mark.parametrize("extra", [(), (4,), (4, (1, 4, 3, 3)), ((1, 4, 3, 3),)], ids=str)
def test_a_fused_convolution_has_a_graph(rng, extra):
    """The tag cuda_ops makes this Op under any linker."""
    values = [rng.standard_normal(shape) for shape in [(1, 2, 5, 5), (4, 2, 3, 3), *extra]]
    inputs = symbols(values)
    op = po.conv2d(*inputs[:2]).owner.op.relative(FusedConv, then="elu", parameter=0.5)
    kernel, graph = PERFORM.function(inputs, [op(*inputs), *op.graph(inputs)])(*values)
    assert_close(graph, kernel, 1e-14)
