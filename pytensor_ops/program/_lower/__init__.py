"""The steps that are the same on every device. Importing a module registers its own."""

from pytensor_ops.program._lower import control, indexing, scan, shapes  # noqa: F401
