"""A convolution with the sum and the activation that follow it. Only a rewrite makes it."""

from typing import Any

from pytensor_ops.ops._base import with_props
from pytensor_ops.ops.conv import Conv


@with_props
class FusedConv(Conv):
    """x, w, [bias], [an array like y, which is added] -> then(total)"""

    operation = "fused_conv"
    has_cuda = False

    then: str = "none"  # One of kKindNames in common_src/ops/activations.h.
    parameter: float = 0.0

    def gradients(self, inputs: Any, upstream: Any) -> Any:
        raise NotImplementedError("take gradients of the graph, and not of a compiled function")
