"""Our Ops as formulas on arrays, which JAX and PyTorch share.

PyTensor's own Ops would not serve: under PyTorch there is no `scan` and no reversed slice, and
under JAX a size that is computed is not a number.
"""

from pytensor_ops.backends.arrays import activations, crop, flow, lrn, optim, softmax, windows  # noqa: F401
from pytensor_ops.backends.arrays._bridge import register
from pytensor_ops.backends.arrays._framework import Array, Framework, Slide

__all__ = ["Array", "Framework", "Slide", "register"]
