"""A step for each kind of Op that runs on the device. Importing a module registers its own."""

from pytensor_ops.cuda._lower import (  # noqa: F401
    control,
    elementwise,
    indexing,
    native,
    products,
    random,
    reductions,
    scan,
    shapes,
)
from pytensor_ops.cuda._lower._base import Context, Place, Step, lower

__all__ = ["Context", "Place", "Step", "lower"]
