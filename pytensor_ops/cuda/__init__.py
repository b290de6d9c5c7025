"""Running on an NVIDIA GPU: whole functions in the "CUDA" mode, or our Ops alone by "cuda_ops".

Importing this loads nothing of CUDA; the first call that needs it does.
"""

from pytensor_ops.cuda import _service  # noqa: F401
from pytensor_ops.cuda._discovery import devices
from pytensor_ops.cuda._keeping import keep_on_device
from pytensor_ops.cuda._mode import mode, why_not_replayed

__all__ = ["devices", "keep_on_device", "mode", "why_not_replayed"]
