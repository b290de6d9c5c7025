"""Neural-network layers, losses and optimisers for PyTensor, with CPU and CUDA kernels."""

from pytensor_ops import backends, cuda, native, optim, rewrites, theano  # noqa: F401
from pytensor_ops._checking.checks import check_op
from pytensor_ops._shared import shared
from pytensor_ops._version import __version__
from pytensor_ops.ops import _vectorize  # noqa: F401
from pytensor_ops.ops.activations import (
    elu,
    hardsigmoid,
    hardswish,
    leaky_relu,
    relu,
    relu6,
    silu,
    sincos,
)
from pytensor_ops.ops.adaptive_pool import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    adaptive_max_pool3d,
)
from pytensor_ops.ops.affine_grid import affine_grid
from pytensor_ops.ops.attention import scaled_dot_product_attention
from pytensor_ops.ops.conv import (
    conv1d,
    conv2d,
    conv3d,
    conv_algorithm,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from pytensor_ops.ops.crop import attention_crop, attention_paste, crop_window
from pytensor_ops.ops.dropout import dropout
from pytensor_ops.ops.flow import horn_schunck
from pytensor_ops.ops.gelu import gelu
from pytensor_ops.ops.grid_sample import grid_sample
from pytensor_ops.ops.im2col import col2im, im2col
from pytensor_ops.ops.kernel_op import KernelOp
from pytensor_ops.ops.lrn import lrn
from pytensor_ops.ops.norm import (
    batch_norm,
    batch_norm_updates,
    batch_statistics,
    group_norm,
    instance_norm,
    layer_norm,
    rms_norm,
)
from pytensor_ops.ops.pad import pad
from pytensor_ops.ops.pool import (
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)
from pytensor_ops.ops.resize import resize
from pytensor_ops.ops.sigmoid_loss import sigmoid_cross_entropy
from pytensor_ops.ops.softmax import (
    log_softmax,
    softmax,
    softmax_cross_entropy,
    sparse_softmax_cross_entropy,
)
from pytensor_ops.runtime import release_memory, runtime_info

__all__ = [
    "KernelOp",
    "__version__",
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "affine_grid",
    "attention_crop",
    "attention_paste",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "batch_norm",
    "batch_norm_updates",
    "batch_statistics",
    "check_op",
    "col2im",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_algorithm",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "crop_window",
    "cuda",
    "dropout",
    "elu",
    "gelu",
    "grid_sample",
    "group_norm",
    "hardsigmoid",
    "hardswish",
    "horn_schunck",
    "im2col",
    "instance_norm",
    "layer_norm",
    "leaky_relu",
    "log_softmax",
    "lrn",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "native",
    "optim",
    "pad",
    "release_memory",
    "relu",
    "relu6",
    "resize",
    "rms_norm",
    "runtime_info",
    "scaled_dot_product_attention",
    "shared",
    "sigmoid_cross_entropy",
    "silu",
    "sincos",
    "softmax",
    "softmax_cross_entropy",
    "sparse_softmax_cross_entropy",
    "theano",
]
