"""Graph rewrites. Importing this package registers them."""

from pytensor_ops.rewrites import (  # noqa: F401
    accelerate,
    activations,
    channels_last,
    checked,
    constant_norm,
    conv,
    cuda_ops,
    fused_conv,
    fused_products,
    in_place,
    jax_shapes,
    loss,
    norm,
    plain_arithmetic,
    repeated_sums,
    shared_values,
    softmax,
    summed_products,
    unused_outputs,
)
