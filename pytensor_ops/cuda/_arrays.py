"""Launching an Op on arrays that are already on the GPU. The context must be current."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply

from pytensor_ops._native import call
from pytensor_ops._native.library import core
from pytensor_ops.cuda._device import gpu


def empty(shape: Sequence[int], dtype: Any) -> Any:
    """A GPUArray. Use it as storage only: its arithmetic runs nvcc."""
    from pycuda.gpuarray import GPUArray

    return GPUArray(shape, dtype, gpu().allocate)


def upload(value: np.ndarray) -> Any:
    array = empty(value.shape, value.dtype)
    array.set(np.ascontiguousarray(value))
    return array


class Launch:
    """A node's validated call, with its `outputs` allocated. Calling it queues the kernels.

    The inputs are C-contiguous GPUArrays, except that a shape stays in NumPy.
    """

    def __init__(self, node: Apply, inputs: Sequence[Any]) -> None:
        shape_index, results = node.op.shape_index(inputs), node.op.results(node.inputs)
        operands = [
            call.Operand(value.dtype.str, value.shape, value if i == shape_index else None)
            for i, value in enumerate(inputs)
        ]
        self._call = call.validated(node.op.native(), operands, results)
        self._inputs = inputs
        for i, value in enumerate(inputs):
            if i != shape_index:
                self._call.inputs[i].data = int(value.gpudata or 0)
                self._call.inputs[i].strides = (ctypes.c_int64 * value.ndim)(*value.strides)
        self.outputs = []
        for i, (dtype, ndim) in enumerate(results):
            self.outputs.append(empty(self._call.outputs[i].shape[:ndim], dtype))
            self._call.outputs[i].data = int(self.outputs[i].gpudata or 0)

    def __call__(self) -> None:
        if status := core.po_launch_cuda(ctypes.byref(self._call)):
            raise call.last_error(status)
