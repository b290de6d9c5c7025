"""Graph rewrites. Importing this package registers them."""

from pytensor_ops.rewrites import (  # noqa: F401
    activations,
    conv,
    cuda_ops,
    in_place,
    loss,
    matmul,
    softmax,
    unused_outputs,
)
