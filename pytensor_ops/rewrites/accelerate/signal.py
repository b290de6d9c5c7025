"""`pytensor.tensor.signal`'s convolutions, and the sums over their channels."""

import sys
from contextlib import suppress
from dataclasses import replace
from math import prod
from typing import Any

import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import copy_stack_trace, in2out, node_rewriter
from pytensor.tensor import TensorVariable
from pytensor.tensor.basic import Alloc, get_underlying_scalar_constant_value
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.exceptions import NotScalarConstantError
from pytensor.tensor.math import Sum

from pytensor_ops.ops.convolve import Convolve, is_quicker_inline
from pytensor_ops.rewrites._inner import core_op


def _collapsed(x: TensorVariable, axes: set[int]) -> TensorVariable | None:
    """x with size 1 on these axes, if the graph shows that it is constant along them."""
    axes = {d for d in axes if not x.type.broadcastable[d]}
    if not axes or not x.owner:
        return None if axes else x
    op, (first, *rest) = x.owner.op, x.owner.inputs
    if isinstance(op, Alloc):
        first, rest = (
            pt.atleast_Nd(first, n=x.ndim),
            [1 if d in axes else n for d, n in enumerate(rest)],
        )
    elif isinstance(op, Elemwise):
        rest = [_collapsed(other, axes) for other in rest]
    elif isinstance(op, DimShuffle):
        axes = {op.new_order[d] for d in axes}
    elif isinstance(op, CAReduce):
        axes = {[d for d in range(first.ndim) if d not in op.axis][d] for d in axes}
    else:
        return None
    inputs = [_collapsed(first, axes), *rest]
    return None if any(value is None for value in inputs) else op(*inputs)


def _mode(node: Apply) -> TensorVariable | None:
    """Whether it is "full", as one scalar. A gradient's is computed for the whole batch."""
    mode = pt.as_tensor_variable(node.inputs[2])
    # Constants have been folded by now, so a conversion of one would run at every call.
    with suppress(NotScalarConstantError):
        return pt.constant(get_underlying_scalar_constant_value(mode), dtype="bool")
    mode = _collapsed(mode, set(range(mode.ndim)))
    return mode.dimshuffle() if mode is not None and mode.ndim else mode


def suits(node: Apply) -> bool:
    module = sys.modules.get("pytensor.tensor.signal.conv")
    return (
        module is not None
        and type(core_op(node)) in (module.Convolve1d, module.Convolve2d)
        # Integers would not stay exact, and each call has one mode.
        and node.outputs[0].dtype in ("float32", "float64")
        and _mode(node) is not None
    )


def _unbroadcast(x: TensorVariable, other: TensorVariable, leading: int) -> TensorVariable:
    """x, less any copies along the leading axes that the other operand has too."""
    if not x.owner or not isinstance(x.owner.op, Alloc):
        return x
    value, *sizes = x.owner.inputs
    value = pt.atleast_Nd(value, n=x.ndim)
    for d in range(leading):
        if value.type.broadcastable[d] and not other.type.broadcastable[d]:
            sizes[d] = 1
    smaller = pt.alloc(value, *sizes)
    return value if smaller.type.broadcastable == value.type.broadcastable else smaller


def _convolve(op: Convolve, inputs: list[Any], shape: Any) -> TensorVariable:
    # Not through make_node, whose errors belong to the call, as the original's do.
    return Apply(op, inputs, [pt.tensor(dtype=inputs[0].dtype, shape=shape)]).outputs[0]


def _is_known_to_be_short(node: Apply) -> bool:
    a, b, y = (v.type.shape for v in (*node.inputs[:2], *node.outputs))
    if core_op(node).ndim > 1 or None in (a[-1], b[-1], *y[:-1]):
        return False
    mode = _mode(node)
    may_be_full = not isinstance(mode, Constant) or bool(mode.data)
    return is_quicker_inline(prod(y[:-1]), a[-1], b[-1], may_be_full, is_static=True)


def _replacement(linker: str, node: Apply) -> list[Variable] | None:
    if not suits(node) or (linker == "numba" and _is_known_to_be_short(node)):
        return None
    core, [old] = core_op(node), node.outputs
    leading = old.ndim - core.ndim
    a, b = (operand.astype(old.dtype) for operand in node.inputs[:2])
    a = _unbroadcast(a, b, leading)
    b = _unbroadcast(b, a, leading)
    roles = tuple(
        "shared" if of_a == of_b else "second" if of_a else "first"
        for of_a, of_b in zip(a.type.broadcastable[:leading], b.type.broadcastable, strict=False)
    )
    op = Convolve(
        function=f"convolve{core.ndim}d",
        rank=core.ndim,
        may_transform=getattr(core, "method", "direct") != "direct",
        roles=roles,
    )
    # PyTensor may have left the mode as the only input that has some axis's size.
    of_mode = [
        d for d in range(leading) if a.type.shape[d] == b.type.shape[d] == 1 != old.type.shape[d]
    ]
    shape = [1 if d in of_mode else size for d, size in enumerate(old.type.shape)]
    new = _convolve(op, [a, b, _mode(node)], shape)
    if of_mode:
        sizes = [(node.inputs[2] if d in of_mode else new).shape[d] for d in range(old.ndim)]
        new = pt.alloc(new, *sizes)
    return [copy_stack_trace(old, new)]


@node_rewriter([Sum])
def po_sum_in_convolve(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    [x], [old] = node.inputs, node.outputs
    shuffle = x.owner.op if x.owner and isinstance(x.owner.op, DimShuffle) else None
    y = x.owner.inputs[0] if shuffle else x
    if not y.owner or not isinstance(op := y.owner.op, Convolve) or old.dtype != y.dtype:
        return None
    if len(fgraph.clients[x]) > 1 or len(fgraph.clients[y]) > 1:
        return None
    order = shuffle.new_order if shuffle else range(x.ndim)
    axes = range(x.ndim) if node.op.axis is None else node.op.axis
    shared = [d for d, role in enumerate(op.roles) if role == "shared" and y.type.shape[d] != 1]
    if not (summed := [order[axis] for axis in axes if order[axis] in shared]):
        return None
    roles = tuple("summed" if d in summed else role for d, role in enumerate(op.roles))
    shape = [1 if d in summed else size for d, size in enumerate(y.type.shape)]
    new = _convolve(replace(op, roles=roles), y.owner.inputs, shape).dimshuffle(*order)
    rest = [axis for axis in axes if new.type.shape[axis] != 1]
    new = (new.sum(rest, keepdims=True) if rest else new).squeeze(tuple(axes))
    return [copy_stack_trace(old, new)]


def change(fgraph: FunctionGraph, linker: str) -> None:
    @node_rewriter(None)
    def po_convolve(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
        return _replacement(linker, node)

    in2out(po_convolve).rewrite(fgraph)
    in2out(po_sum_in_convolve).rewrite(fgraph)
