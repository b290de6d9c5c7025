"""Graph rewrites. Importing this package registers them."""

from pytensor_ops.rewrites import unused_outputs  # noqa: F401
