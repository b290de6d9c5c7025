"""PyTensor's softmax along one axis, which our kernel does in one launch on a GPU."""

import numpy as np
from pytensor.graph.basic import Apply
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import copy_stack_trace
from pytensor.tensor import special

from pytensor_ops.ops.softmax import log_softmax, softmax


def _axes(node: Apply) -> list[int]:
    axis = node.op.axis
    return list(range(node.inputs[0].ndim)) if axis is None else np.ravel(axis).tolist()


def suits(node: Apply) -> bool:
    return (
        isinstance(node.op, special.Softmax | special.LogSoftmax)
        and len(_axes(node)) == 1
        and node.inputs[0].dtype in ("float32", "float64")
    )


def change(fgraph: FunctionGraph, linker: str) -> None:
    for node in filter(suits, fgraph.toposort()):
        [x], [old] = node.inputs, node.outputs
        ours = softmax if isinstance(node.op, special.Softmax) else log_softmax
        fgraph.replace(old, copy_stack_trace(old, ours(x, *_axes(node))), reason="po_cuda_softmax")
