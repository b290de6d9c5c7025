"""Bridges to PyTensor's other linkers, each loaded only once that linker is."""

from functools import partial
from importlib import import_module

from pytensor_ops.backends._hooks import after_import

# PyTensor has no entry point for dispatches, and importing these frameworks takes a while.
for _name in ("numba", "jax", "pytorch"):
    after_import(f"pytensor.link.{_name}.dispatch", partial(import_module, f"{__name__}.{_name}"))
