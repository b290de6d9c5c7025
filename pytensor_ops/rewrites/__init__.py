"""Graph rewrites. Importing this package registers them."""

from pytensor_ops.rewrites import (  # noqa: F401
    activations,
    cuda_ops,
    in_place,
    softmax,
    unused_outputs,
)
