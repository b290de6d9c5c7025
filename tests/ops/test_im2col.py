from functools import partial

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import pytensor_ops as po
from tests.support import reference
from tests.support import strategies as some
from tests.support.family import WINDOW, family


def taps(shape, kernel_size, stride=1, padding=0, dilation=1):
    """The padding, the outputs on each axis, and what each tap reads of the padded image."""
    sizes = shape[2:]
    kernel, stride, dilation = (
        reference.per_axis(v, len(sizes)) for v in (kernel_size, stride, dilation)
    )
    span = reference.spans(kernel, dilation)
    pads = reference.resolve_padding(padding, sizes, span, stride)
    outputs = [
        (n + sum(p) - k) // s + 1 for n, p, k, s in zip(sizes, pads, span, stride, strict=True)
    ]
    return (
        pads,
        outputs,
        [part for _, part in reference.tap_slices(kernel, outputs, stride, dilation)],
    )


def unfold(x, **options):
    pads, outputs, parts = taps(x.shape, **options)
    padded = np.pad(x.astype(float), [(0, 0), (0, 0), *pads])
    columns = np.stack([padded[part] for part in parts], axis=2)
    return columns.reshape(len(x), x.shape[1] * len(parts), np.prod(outputs))


def fold(columns, shape, **options):
    pads, outputs, parts = taps(shape, **options)
    padded = np.pad(np.zeros(shape), [(0, 0), (0, 0), *pads])
    for i, part in enumerate(parts):
        padded[part] += columns.reshape(*shape[:2], len(parts), *outputs)[:, :, i]
    return reference.unpad(padded, pads, shape[2:])


def im2col(x, **options):
    return unfold(x, **options), lambda dy: [fold(dy, x.shape, **options)]


def col2im(columns, output_size, **options):
    count = np.prod(reference.per_axis(options["kernel_size"], len(output_size)))
    shape = (len(columns), columns.shape[1] // count, *output_size)
    return fold(columns, shape, **options), lambda dy: [unfold(dy, **options)]


OPTIONS = dict(kernel_size=(3, 2), padding="same", **WINDOW)
FAMILIES = [
    family("im2col", po.im2col, im2col, (2, 2, 4, 3), **OPTIONS),
    family("col2im", po.col2im, col2im, (2, 12, 6), output_size=(4, 3), **OPTIONS),
]
LARGE = {"im2col": (partial(po.im2col, kernel_size=3, padding=1), (1, 2, 150, 130))}


def check(backend, x, **options):
    backend.check(partial(po.im2col, **options), partial(im2col, **options), x)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 3, 90, 75), dict(kernel_size=3, padding=1)),
        ((1, 1, 9000), dict(kernel_size=5, stride=2, padding="full", dilation=3)),
        ((2, 2, 20, 19, 18), dict(kernel_size=(2, 1, 3), stride=(1, 2, 1))),
    ],
)
def test_several_tiles(device, dtype, rng, shape, options):
    check(device, rng.standard_normal(shape, dtype=dtype), **options)


@given(st.data(), st.integers(1, 3), some.dtypes)
def test_random(device, data, rank, dtype):
    small = some.per_axis(st.integers(1, 3), rank)
    pairs = some.per_axis(some.per_axis(st.integers(0, 5), 2), rank)
    strategies = dict(kernel_size=small, stride=small, dilation=small, padding=some.named_or(pairs))
    options = data.draw(st.fixed_dictionaries(strategies))
    sizes = data.draw(some.spatial_sizes(rank))
    shape = (data.draw(st.integers(1, 2)), data.draw(st.integers(1, 3)), *sizes)
    assume(min(taps(shape, **options)[1]) > 0)
    x = data.draw(some.arrays(shape, dtype))
    if data.draw(st.booleans()):
        return check(device, x, **options)
    columns = data.draw(some.arrays(unfold(x, **options).shape, dtype))
    builds = (partial(f, output_size=sizes, **options) for f in (po.col2im, col2im))
    device.check(*builds, columns)


def test_known_answers(backend):
    # The rows of torch.nn.functional.unfold: by channel, then by tap.
    x = np.arange(12.0).reshape(1, 2, 2, 3)
    for columns, image in backend.run(lambda x: [c := po.im2col(x, 2), po.col2im(c, (2, 3), 2)], x):
        assert columns[0].T.tolist() == [[0, 1, 3, 4, 6, 7, 9, 10], [1, 2, 4, 5, 7, 8, 10, 11]]
        assert (image == x * [1, 2, 1]).all()


def test_zero_channels(device):
    check(device, np.ones((2, 0, 4, 4)), kernel_size=2)


def test_the_rank_of_col2im():
    assert po.col2im(np.ones((1, 4, 4)), 3, 2).type.shape == (1, 1, 3, 3)
    assert po.col2im(np.ones((1, 4, 2)), 3, (2,)).type.shape == (1, 2, 3)
    with pytest.raises(ValueError, match="col2im: output_size must have 1 to 3 entries"):
        po.col2im(np.ones((1, 4, 2)), (3,) * 4, 2)
    with pytest.raises(ValueError, match="col2im: output_size must be at least 1, got 0"):
        po.col2im(np.ones((1, 4, 2)), (3, 0), 2)
    with pytest.raises(TypeError, match="im2col: x must have 3 to 5 dimensions"):
        po.im2col(np.ones((4, 4)), 2)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((1, 6, 4), "have a multiple of the kernel's 4 taps on axis 1, got shape (1, 6, 4)"),
        ((1, 8, 5), "have shape (1, 8, 4), got (1, 8, 5)"),
    ],
)
def test_bad_columns(backend, shape, message):
    build = partial(po.col2im, output_size=3, kernel_size=2)
    backend.check_error(
        build, [np.ones((1, 4, 4))], [np.ones(shape)], f"col2im: cols must {message}"
    )
