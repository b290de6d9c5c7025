"""A convolution with the sum and the activation that follow it. Only a rewrite makes it."""

from typing import Any

from pytensor.graph.basic import Apply

from pytensor_ops.ops._activated import activated
from pytensor_ops.ops._base import Variables, with_props
from pytensor_ops.ops.conv import Conv, ConvOp


@with_props
class FusedConv(Conv):
    """x, w, [bias], [an array like y, which is added] -> then(total)"""

    operation = "fused_conv"

    then: str = "none"  # One of kKindNames in common_src/ops/activations.h.
    parameter: float = 0.0

    def _epilogue(self, node: Apply) -> ConvOp:
        return self.changed(operation="fused_conv_epilogue")

    def specimen(self) -> ConvOp:
        return super().specimen().relative(Conv)

    def graph(self, inputs: Variables) -> Variables:
        layer = len(inputs) - (len(inputs) > 2 and inputs[-1].ndim > 1)
        total = sum(inputs[layer:], self.relative(Conv)(*inputs[:layer]))
        return [activated(self, self.then, self.parameter, total)]

    def gradients(self, inputs: Any, upstream: Any) -> Any:
        raise NotImplementedError("take gradients of the graph, and not of a compiled function")
