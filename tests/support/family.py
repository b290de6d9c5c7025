"""One small, awkward use of an Op, for the rules that hold for all of them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

WINDOW = dict(stride=(2, 1), dilation=(1, 2))


@dataclass(frozen=True)
class Family:
    name: str
    build: Callable
    reference: Callable
    shapes: tuple
    # How many leading inputs have a batch axis.
    per_sample: int = 1
    # (normal values, rng) -> values that suit the Op.
    adjust: Callable = lambda values, rng: values

    def values(self, dtype="float64", seed=0, batch=2):
        rng = np.random.default_rng(seed)
        shapes = [(batch, *s[1:]) if i < self.per_sample else s for i, s in enumerate(self.shapes)]
        values = self.adjust([rng.standard_normal(shape) for shape in shapes], rng)
        return [value.astype(dtype) for value in values]


def family(name, ours, theirs, *shapes, per_sample=1, adjust=Family.adjust, **options):
    builds = partial(ours, **options), partial(theirs, **options)
    return Family(name, *builds, shapes, per_sample, adjust)


def mixed(ours, theirs):
    """For an Op with two outputs, which `theirs` stacks on a last axis: one sum of the two."""

    def build(*inputs, **options):
        first, second = ours(*inputs, **options)
        return first + 2 * second

    def reference(*values, **options):
        both, pullback = theirs(*values, **options)
        return both @ [1, 2], lambda dy: pullback(dy[..., None] * [1, 2])

    return build, reference
