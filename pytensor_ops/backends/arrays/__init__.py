"""Our Ops as formulas on arrays, which JAX and PyTorch share.

PyTensor's own Ops would not serve: under PyTorch there is no `scan` and no reversed slice, and
under JAX a size that is computed is not a number.
"""

from pytensor_ops.backends.arrays import (  # noqa: F401
    activations,
    crop,
    dropout,
    flow,
    grid_sample,
    lrn,
    norm,
    optim,
    softmax,
    spatial_maps,
    windows,
)
from pytensor_ops.backends.arrays._bridge import register
from pytensor_ops.backends.arrays._framework import Array, Framework, Slide

__all__ = ["Array", "Framework", "Slide", "register"]
