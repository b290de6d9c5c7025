"""Bridges to PyTensor's other linkers, each loaded only once that linker is."""

import logging
from functools import partial
from importlib import import_module

from pytensor_ops.backends._hooks import after_import


def _load(name: str) -> None:
    """This runs inside PyTensor's own import, which other graphs need, so it must not raise."""
    try:
        import_module(f"{__name__}.{name}")
    except Exception:
        logging.getLogger("pytensor_ops").exception(
            "pytensor_ops cannot load its bridge to %s, so its Ops will be slow or fail under that "
            "linker. Other graphs are not affected. Please report this.",
            name,
        )


# PyTensor has no entry point for dispatches, and importing these frameworks takes a while.
for _name in ("numba", "jax", "pytorch"):
    after_import(f"pytensor.link.{_name}.dispatch", partial(_load, _name))
