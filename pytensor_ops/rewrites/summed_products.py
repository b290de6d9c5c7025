"""A sum over a stack of matrix products becomes one product, for the "NATIVE" mode.

That is the gradient of the weights in `x @ w`, where x has more than two axes. As it is written, it
makes a whole matrix for each sample.
"""

from collections.abc import Sequence

import pytensor.tensor as pt
from pytensor.compile import optdb
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import copy_stack_trace, in2out, node_rewriter
from pytensor.tensor.blas import BatchedDot
from pytensor.tensor.math import Dot, Sum

from pytensor_ops.rewrites._inner import core_op


@node_rewriter([Sum])
def po_summed_products(fgraph: FunctionGraph, node: Apply) -> Sequence[Variable] | None:
    [stack], [total] = node.inputs, node.outputs
    product, leading = stack.owner, tuple(range(stack.ndim - 2))
    if not product or not isinstance(core_op(product), Dot | BatchedDot) or node.op.axis != leading:
        return None
    a, b = product.inputs
    alike = a.ndim == stack.ndim and a.type.broadcastable[:-2] == b.type.broadcastable[:-2]
    if not leading or not alike or len(fgraph.clients[stack]) > 1 or "float" not in stack.dtype:
        return None
    # Joining the axes would hide that their sizes differ.
    a = pt.specify_shape(a.mT, [*(b.shape[d] for d in range(b.ndim - 1)), None])
    a, b = (x.reshape((x.shape[:-1].prod(), x.shape[-1])) for x in (a, b))
    result = pt.specify_shape(pt.dot(a.T, b).astype(total.dtype), total.type.shape)
    return [copy_stack_trace(total, result)]


optdb.register("po_summed_products", in2out(po_summed_products), "po_native", position=48.3)
