"""Folds a bias, a residual and an activation into a matrix product, for the "NATIVE" mode.

The kernel applies them while its sums are in the cache, which saves a pass over memory for each.
"""

from typing import Any

from pytensor import scalar as ps
from pytensor.compile import optdb
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import copy_stack_trace, graph_rewriter
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.math import Dot
from pytensor.tensor.subtensor import Subtensor

from pytensor_ops.ops.activations import Activation, ActivationGrad, Relu, ReluGrad
from pytensor_ops.ops.gelu import Gelu, GeluGrad
from pytensor_ops.ops.matmul import FusedMatMul, stacked_axes
from pytensor_ops.rewrites._inner import core_op
from pytensor_ops.rewrites.activations import activation_props


def _is_plain_product(node: Apply) -> bool:
    """Not one with a vector, for which PyTensor's own rewrites have better forms."""
    if not isinstance(core_op(node), Dot):
        return False
    a, b = node.inputs
    is_float = {a.dtype, b.dtype} in ({"float32"}, {"float64"})
    return is_float and a.ndim == b.ndim >= 2 and not any(b.type.broadcastable[-2:])


def _with_terms(fgraph: FunctionGraph, total: Variable) -> tuple[Variable, dict[str, Variable]]:
    """Follows a product through the sums that the kernel can take, and gives their other terms."""
    pattern = total.type.broadcastable
    # The roles that are still free, with the axes that each broadcasts.
    free, terms = {"bias": (True,) * (len(pattern) - 1) + (False,), "added": pattern}, {}
    while len(fgraph.clients[total]) == 1:
        [(user, position)] = fgraph.clients[total]
        is_sum = isinstance(user.op, Elemwise) and isinstance(user.op.scalar_op, ps.Add)
        if not is_sum or len(user.inputs) != 2:
            break
        term = user.inputs[1 - position]
        role = next((name for name, own in free.items() if own == term.type.broadcastable), None)
        if role is None or term.dtype != total.dtype:
            break
        del free[role]
        terms[role], [total] = term, user.outputs
    return total, terms


def _fuse(fgraph: FunctionGraph, node: Apply) -> None:
    total, operands = _with_terms(fgraph, node.outputs[0])
    props: Any = {}
    old, users = [total], fgraph.clients[total]
    for user, _ in users:
        if isinstance(user.op, Relu | Gelu | Activation):
            old, props = [*user.outputs, *[total] * (len(users) > 1)], activation_props(user.op)
        elif isinstance(user.op, ReluGrad | GeluGrad | ActivationGrad) and users == [(user, 1)]:
            old, props, operands["slope_at"] = (
                user.outputs,
                activation_props(user.op),
                user.inputs[0],
            )
    # PyTensor computes only the part of a product that an index takes.
    if old == node.outputs or all(isinstance(user.op, Subtensor) for user, _ in users):
        return
    op = FusedMatMul(
        function="dot",
        stacked=stacked_axes(*node.inputs),
        operands=tuple(operands),
        keeps_total=len(old) > 1,
        **props,
    )
    new = Apply(op, [*node.inputs, *operands.values()], [y.type() for y in old]).outputs
    copy_stack_trace(old, new)
    fgraph.replace_all(list(zip(old, new, strict=True)), reason="po_fuse_products")


@graph_rewriter
def po_fuse_products(fgraph: FunctionGraph) -> None:
    nodes = fgraph.toposort()
    # PyTensor must still see inv(a) @ b, and its kin.
    if any(type(core_op(n)).__module__.startswith("pytensor.tensor.linalg") for n in nodes):
        return
    of_constants: set[Variable] = set()
    for node in nodes:
        if all(isinstance(v, Constant) or v in of_constants for v in node.inputs):
            of_constants.update(node.outputs)  # It will be folded.
        elif _is_plain_product(node):
            _fuse(fgraph, node)


# Before PyTensor's rewrites, which would put reshapes between a stack's product and its bias.
optdb.register("po_fuse_products", po_fuse_products, "po_native", position=0.025)
