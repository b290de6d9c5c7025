"""`vectorize_graph` for every Op: new leading axes on the data join the batch axis."""

from functools import partial
from typing import Any

import pytensor.tensor as pt
from pytensor.graph.basic import Apply
from pytensor.tensor import TensorVariable
from pytensor.tensor.basic import Alloc
from pytensor.tensor.utils import safe_signature

from pytensor_ops import _compat
from pytensor_ops.ops._base import NativeOp, sizes_of, wide_integers
from pytensor_ops.ops._declarations import Batching, PerSample
from pytensor_ops.ops._looped import Looped


def _single_shape(shapes: TensorVariable) -> TensorVariable:
    """Vectorising a shape repeats it along the new axes."""
    if shapes.ndim > 1 and shapes.owner and isinstance(shapes.owner.op, Alloc):
        shapes = shapes.owner.inputs[0]
    return shapes[(0,) * (shapes.ndim - 1)] if shapes.ndim > 1 else shapes


def _leading_sizes(tensors: list[TensorVariable], counts: list[int]) -> list[Any]:
    """What the first `counts` axes of the tensors broadcast to."""
    leading: list[Any] = [1] * max(counts)
    for tensor, count in zip(tensors, counts, strict=True):
        for d, size in enumerate(sizes_of(tensor)[:count], start=len(leading) - count):
            # A mismatch is caught when the tensors are broadcast to the result.
            if size != 1 and (leading[d] == 1 or isinstance(size, int)):
                leading[d] = size
    return leading


def _spread(tensor: TensorVariable, count: int, leading: list[Any]) -> TensorVariable:
    """The tensor with its first `count` axes broadcast to `leading`."""
    sizes = sizes_of(tensor)
    return tensor if sizes[:count] == leading else pt.broadcast_to(tensor, leading + sizes[count:])


def _fold(tensor: TensorVariable, count: int, leading: list[Any]) -> TensorVariable:
    batch, *rest = sizes_of(tensor)[count:]
    tensor = _spread(tensor, count, leading)
    for size in leading:
        batch = batch * size
    return tensor.reshape((batch, *rest))


@_compat.register_vectorize(NativeOp)
@wide_integers()
def _vectorize(op: NativeOp, node: Apply, *new_inputs: TensorVariable) -> Any:
    inputs = list(new_inputs)
    shape_index = op.shape_index(inputs)
    if shape_index is not None:
        inputs[shape_index] = _single_shape(inputs[shape_index])
    extra = [new.ndim - old.ndim for new, old in zip(inputs, node.inputs, strict=True)]
    batched = [i for i, count in enumerate(extra) if count]
    if not batched:
        return op.make_node(*inputs)
    if op.batching is Batching.BROADCAST:
        # An input that lacks some of the old leading axes needs them, behind its new ones.
        ranks = op.leading_ranks(node.inputs)
        for i in batched:
            gap = range(extra[i], extra[i] + max(ranks) - ranks[i])
            inputs[i] = pt.expand_dims(inputs[i], tuple(gap))
        return op.make_node(*inputs)
    if op.batching is Batching.ANY_RANK:
        leading = _leading_sizes(inputs, extra)
        return op.make_node(*map(partial(_spread, leading=leading), inputs, extra))
    if not isinstance(op.batching, PerSample) or not op.can_fold(batched):
        cores = [[v.ndim for v in variables] for variables in (node.inputs, node.outputs)]
        return Looped(op, safe_signature(*cores)).make_node(*inputs)

    leading = _leading_sizes(inputs, extra)
    batch = sizes_of(inputs[0])[extra[0]]
    for i in op.batching:
        if i >= len(inputs) or (node.inputs[i].ndim == 1 and not extra[i]):
            continue
        if node.inputs[i].ndim == 1:  # One row, which stood for every sample.
            *sizes, width = sizes_of(inputs[i])
            inputs[i] = pt.broadcast_to(pt.expand_dims(inputs[i], -2), (*sizes, batch, width))
        inputs[i] = _fold(inputs[i], extra[i], leading)
    outputs = op.make_node(*inputs).outputs
    return [output.reshape((*leading, batch, *sizes_of(output)[1:])) for output in outputs]
