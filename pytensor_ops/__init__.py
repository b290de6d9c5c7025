"""Convolution, pooling, local response normalisation and attention cropping for PyTensor."""

from pytensor_ops import backends, cuda, rewrites  # noqa: F401
from pytensor_ops._version import __version__
from pytensor_ops.ops import _vectorize  # noqa: F401
from pytensor_ops.ops.conv import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from pytensor_ops.ops.crop import attention_crop, crop_window
from pytensor_ops.ops.lrn import lrn
from pytensor_ops.ops.pool import (
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)
from pytensor_ops.runtime import release_memory, runtime_info

__all__ = [
    "__version__",
    "attention_crop",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "crop_window",
    "cuda",
    "lrn",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "release_memory",
    "runtime_info",
]
