"""Hypothesis strategies for arrays and window options."""

import numpy as np
from hypothesis import strategies as st

dtypes = st.sampled_from(["float32", "float64"])


def per_axis(values, rank):
    return st.tuples(*[values] * rank)


def spatial_sizes(rank):
    """Mostly small, and sometimes long enough for several vectors and tiles."""
    longest = {1: 700, 2: 60, 3: 14}[rank]
    return per_axis(st.integers(1, 9) | st.integers(1, longest), rank)


def named_or(paddings):
    return paddings | st.sampled_from(["valid", "same", "SAME", "Full"])


@st.composite
def arrays(draw, shape, dtype):
    """Normal values, in C order or with permuted, stepped, reversed or zero strides."""
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    layout = draw(st.sampled_from(["c", "c", "permuted", "stepped", "broadcast"]))
    if layout == "permuted":
        order = rng.permutation(len(shape))
        data = rng.standard_normal([shape[d] for d in order], dtype=dtype)
        return data.transpose(np.argsort(order))
    if layout == "stepped":
        steps = rng.choice([1, 1, 2, -1], len(shape))
        data = rng.standard_normal(np.abs(steps) * shape, dtype=dtype)
        return data[tuple(slice(None, None, step) for step in steps)]
    if layout == "broadcast":
        return np.broadcast_to(rng.standard_normal((1, *shape[1:]), dtype=dtype), shape)
    return rng.standard_normal(shape, dtype=dtype)


def data_shape(batch, channels, sizes, channels_last):
    return (batch, *sizes, channels) if channels_last else (batch, channels, *sizes)
