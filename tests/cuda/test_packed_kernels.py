"""How softmax, the elementwise kernels and copies move packs. tests/ops has the rest."""

from functools import partial

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.mode import Mode

import pytensor_ops as po
from pytensor_ops.cuda import _kernels
from tests.ops import test_softmax
from tests.support import gpu
from tests.support.backends import CUDA, QUICK, Backend, symbols

pytestmark = pytest.mark.cuda


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, "float32")


@pytest.mark.parametrize(
    "shape",
    [
        (259, 3, 1),  # Ragged rows, in an array that ends within a pack.
        (35, 131, 1),
        (5, 2047, 1),  # The longest, with a team of two warps.
        (70, 100, 1),  # Whole packs, of which the last stripe has one.
        (2, 8192, 1),
        (5, 8196, 1),  # Too long for registers.
        (3, 21, 92),  # Across rows.
        (3, 150, 12),
        (1, 1021, 12),  # A team that has members in one warp and in several.
    ],
    ids=str,
)
def test_each_layout_of_softmax(shape):
    test_softmax.check_all(CUDA.once(), 3 * normal(*shape), abs(normal(*shape, seed=1)), 1)


@pytest.mark.parametrize("shape", [(3, 40, 1), (3, 7, 4), (3, 8200, 1)], ids=str)
def test_an_ignored_label_far_beyond_the_classes(shape):
    x, labels = normal(*shape), np.ones(shape[::2], "int64")
    labels[1] = 1 << 40
    build = partial(po.sparse_softmax_cross_entropy, axis=1, ignore_index=1 << 40)
    CUDA.once().check(
        build, partial(test_softmax.sparse_cross_entropy, **build.keywords), x, labels
    )


def test_a_misaligned_array_gives_the_same_bits():
    x, start = normal(7, 301), pt.lscalar()
    [flat] = symbols([x.ravel()])
    view = flat[start : start + x.size].reshape(x.shape)
    outputs = [f(view) for f in (po.softmax, po.silu, po.gelu)]
    outputs += [po.sigmoid_cross_entropy(view, view), po.optim.clip_by_global_norm([view], 1.0)[1]]
    outputs += [po.dropout(view, 0.5, pt.random.shared_rng(seed=0))[1]]
    function = Backend("cuda-mode").function([flat, start], outputs)
    aligned, shifted = (function(np.append(x.flat[:k], x), k) for k in (0, 1))
    assert [v.tobytes() for v in aligned] == [v.tobytes() for v in shifted]


def copies():
    return next(k.launches for k in _kernels.all_kernels() if "gather_elements" in k.expression)


VIEWS = {
    "packs": lambda x: x.swapaxes(0, 1),
    "packs of a broadcast": lambda x: pt.broadcast_to(x[0], x.shape),
    "squares in pairs": lambda x: x.swapaxes(1, 2),
    "squares": lambda x: x.swapaxes(1, 2)[:, :20, ::-1],
    "spread": lambda x: x[..., ::-1],
    "spread, as rows are ragged": lambda x: x.reshape((3, 16, 18))[..., :16],
    "items": lambda x: x[:, 1:, 1:],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_each_piece_of_a_copy(view, dtype):
    [x] = symbols([value := abs(normal(3, 12, 24)).astype(dtype)])
    expected = view(x).eval({x: value}, mode=QUICK)
    # Without rewrites, so that the view reaches the kernel, which needs it contiguous.
    mode = Mode(po.cuda.mode(replay=False).linker, None)
    function = pytensor.function([x], po.leaky_relu(view(x)), mode=mode)
    before = copies()
    for result in gpu.calls(function, value, variants=[{}, {"wide": True}]):
        np.testing.assert_array_equal(result, expected)
    assert copies() == before + 2
