"""One small, awkward use of each Op, for the rules that hold for all of them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest

import pytensor_ops as po
from tests import reference


@dataclass(frozen=True)
class Family:
    name: str
    build: Callable
    reference: Callable
    shapes: tuple
    # How many leading inputs have a batch axis.
    per_sample: int = 1

    def values(self, dtype="float64", seed=0, batch=2):
        rng = np.random.default_rng(seed)
        shapes = [(batch, *s[1:]) if i < self.per_sample else s for i, s in enumerate(self.shapes)]
        values = [rng.standard_normal(shape) for shape in shapes]
        if self.name == "crop":
            values[1] += 3
            # One axis on each side of the kink at 1.
            values[2] = rng.uniform([0.4, 1.2], [0.8, 1.8], shapes[2])
        return [value.astype(dtype) for value in values]


def family(name, ours, theirs, *shapes, per_sample=1, **options):
    return Family(name, partial(ours, **options), partial(theirs, **options), shapes, per_sample)


WINDOW = dict(stride=(2, 1), dilation=(1, 2))
FAMILIES = [
    family(
        "conv",
        po.conv2d,
        reference.conv,
        (2, 4, 5, 4),
        (6, 2, 3, 2),
        (6,),
        groups=2,
        padding="same",
        flip=True,
        **WINDOW,
    ),
    family(
        "conv_transpose",
        po.conv_transpose2d,
        reference.conv_transpose,
        (2, 3, 4, 2),
        (3, 2, 3, 2),
        (3,),
        padding=1,
        output_padding=1,
        channels_last=True,
        **WINDOW,
    ),
    family(
        "max_pool",
        po.max_pool2d,
        reference.max_pool,
        (2, 2, 6, 5),
        kernel_size=(3, 2),
        padding=1,
        ceil_mode=True,
        **WINDOW,
    ),
    family(
        "avg_pool",
        po.avg_pool2d,
        reference.avg_pool,
        (2, 6, 5, 2),
        kernel_size=(3, 2),
        padding=1,
        ceil_mode=True,
        channels_last=True,
        **WINDOW,
    ),
    family("lrn", po.lrn, reference.lrn, (2, 6, 3), size=4, alpha=1.5, beta=0.6, k=1.2),
    family(
        "crop",
        po.attention_crop,
        reference.attention_crop,
        (2, 2, 7, 6),
        (2, 2),
        (2, 2),
        per_sample=3,
        patch_shape=(3, 4),
    ),
]

each_family = pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)
