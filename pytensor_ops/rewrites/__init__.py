"""Graph rewrites. Importing this package registers them."""

from pytensor_ops.rewrites import cuda_ops, unused_outputs  # noqa: F401
