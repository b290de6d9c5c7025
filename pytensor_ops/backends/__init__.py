"""Bridges to PyTensor's other linkers, each loaded only once that linker is."""

from importlib import import_module

from wrapt import register_post_import_hook

# PyTensor has no entry point for dispatches, and importing Numba takes a while.
register_post_import_hook(
    lambda module: import_module("pytensor_ops.backends.numba"), "pytensor.link.numba.dispatch"
)
