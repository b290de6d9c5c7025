"""A step for each kind of Op that runs on the device. Importing a module registers its own."""

from pytensor_ops.cuda._lower import (  # noqa: F401
    elementwise,
    indexing,
    native,
    products,
    random,
    reductions,
)
from pytensor_ops.program._lower import control, scan, shapes  # noqa: F401
from pytensor_ops.program._steps import Context, Place, Step, lower

__all__ = ["Context", "Place", "Step", "lower"]
