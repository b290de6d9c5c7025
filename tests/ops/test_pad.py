from functools import partial

import numpy as np
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pytensor_ops as po
from tests.support import strategies as some
from tests.support.backends import first_line, graph_of
from tests.support.family import family

MODES = {"zeros": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def pad(x, padding, mode="zeros", channels_last=False):
    """`padding` is a pair for each axis."""
    widths = [(0, 0), *padding, (0, 0)] if channels_last else [(0, 0), (0, 0), *padding]
    # Each element's number, from 1, so that 0 stands for a zero.
    numbers = np.pad(np.arange(1, x.size + 1).reshape(x.shape), widths, MODES[mode])

    def pullback(dy):
        return [np.bincount(numbers.ravel(), dy.ravel(), x.size + 1)[1:].reshape(x.shape)]

    return np.append(0.0, x)[numbers], pullback


FAMILIES = [family("pad", po.pad, pad, (2, 2, 3, 2), padding=((1, 0), (1, 3)), mode="reflect")]
LARGE = {"pad": (partial(po.pad, padding=2, mode="circular"), (3, 5, 70, 90))}


def other_graphs(dtype):
    yield graph_of(lambda x: [po.pad(x, 1, channels_last=True)], np.ones((1, 3, 2), dtype))


@given(st.data(), st.integers(1, 3), st.sampled_from(list(MODES)), st.booleans(), some.dtypes)
def test_random(device, data, rank, mode, channels_last, dtype):
    channels = data.draw(st.sampled_from([1, 3, 19] if rank < 3 else [1, 2]))
    sizes = data.draw(some.per_axis(st.integers(1, [70, 20, 4][rank - 1]), rank))
    x = data.draw(some.arrays(some.data_shape(2, channels, sizes, channels_last), dtype))
    padding = data.draw(some.per_axis(some.per_axis(st.integers(0, 9 - 2 * rank), 2), rank))
    options = dict(padding=padding, mode=mode, channels_last=channels_last)
    device.once().check(partial(po.pad, **options), partial(pad, **options), x)


def test_a_reflection_may_be_longer_than_the_data(device):
    x = np.array([[[1, 2, 3]]], "float32")
    for y in device.run(partial(po.pad, padding=((4, 3),), mode="reflect"), x):
        assert y.tolist() == [[[1, 2, 3, 2, 1, 2, 3, 2, 1, 2]]]


@pytest.mark.parametrize("size", [4, 90])
@pytest.mark.parametrize("mode", ["zeros", "reflect"])
def test_values_are_copied_exactly(device, rng, size, mode):
    x = rng.choice([-0.0, 0.0, np.inf, np.nan, 1e-310], (1, 5, 4, size))
    for y in device.run(partial(po.pad, padding=3, mode=mode), x):
        assert y.tobytes() == pad(x, [(3, 3)] * 2, mode)[0].tobytes()


def test_the_spellings_of_padding():
    x = pt.tensor(shape=(None, 3, 4, 5))
    assert po.pad(x, 1).type.shape == (None, 3, 6, 7)
    assert po.pad(x, (1, 2)).type.shape == (None, 3, 6, 9)
    assert po.pad(x, ((1, 2), 0), channels_last=True).type.shape == (None, 6, 4, 5)
    assert po.pad(pt.tensor(shape=(1, 1, None, 5)), 1).type.shape == (1, 1, None, 7)


def test_only_zeros_can_pad_an_empty_axis(device):
    empty = np.ones((1, 2, 0))
    for y in device.run(partial(po.pad, padding=1), empty):
        assert y.tolist() == [[[0, 0], [0, 0]]]
    message = "pad: x must have no empty spatial axis, got a size of 0 on spatial axis 0"
    build = partial(po.pad, padding=1, mode="circular")
    device.check_error(build, [np.ones((1, 2, 1))], [empty], message)


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        (dict(mode="edge"), ValueError, "mode must be one of"),
        (dict(padding=-1), ValueError, "padding must be at least 0, got -1"),
        (dict(padding="same"), TypeError, "padding must be a constant integer"),
        (dict(padding=(1, 1, 1, 1)), ValueError, "padding must have one entry per spatial axis"),
        (dict(x=pt.matrix()), TypeError, "x must have 3 to 5 dimensions"),
    ],
)
def test_bad_argument(change, kind, message):
    call = partial(po.pad, **dict(x=pt.tensor4(), padding=1) | change)
    assert first_line(kind, call).startswith(f"pad: {message}")
