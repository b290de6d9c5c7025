"""Running our Ops on an NVIDIA GPU, for a mode that includes "cuda_ops".

Importing this loads nothing of CUDA; the first call that needs it does.
"""

from pytensor_ops.cuda import _service  # noqa: F401
from pytensor_ops.cuda._device import devices

__all__ = ["devices"]
