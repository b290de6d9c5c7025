"""Our own Ops, through their launchers."""

import ctypes
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply

from pytensor_ops._native import call
from pytensor_ops._native.library import core
from pytensor_ops.cuda._arrays import DeviceArray, empty
from pytensor_ops.cuda._generated import Shape, mapping
from pytensor_ops.cuda._lower._base import lower
from pytensor_ops.cuda._lower.convolution import with_cudnn
from pytensor_ops.ops._base import NativeOp
from pytensor_ops.ops._declarations import Index, Integers
from pytensor_ops.program._arrays import subarray
from pytensor_ops.program._steps import Context, Step

# A function sees few shapes. This many validated calls are kept for each node.
_REMEMBERED = 16


def _operands(inputs: Sequence[Any]) -> list[call.Operand]:
    return [
        call.Operand(x.dtype.str, x.shape, None if isinstance(x, DeviceArray) else np.array(x))
        for x in inputs
    ]


class _Validated:
    """A po_call for inputs of some shapes and strides, which lacks only their addresses."""

    def __init__(self, node: Apply, inputs: Sequence[Any]) -> None:
        self.operands, results = _operands(inputs), node.op.results(node.inputs)
        made = call.validated(node.op.runnable_spec(node.inputs), self.operands, results)
        self.pointer = ctypes.pointer(made)
        self.inputs = [(i, made.inputs[i]) for i, x in enumerate(inputs) if hasattr(x, "pointer")]
        for i, tensor in self.inputs:
            tensor.strides = (ctypes.c_int64 * inputs[i].ndim)(*inputs[i].strides)
        self.outputs = [made.outputs[i] for i in range(len(results))]
        self.shapes = [tuple(t.shape[: t.ndim]) for t in self.outputs]


class NativeCall:
    """Validates a node's inputs, allocates its outputs and launches its kernels."""

    def __init__(self, node: Apply) -> None:
        self.node, uses = node, node.op.uses(node.inputs)
        # Validation must have these values.
        self.host = [i for i, use in uses.items() if use in (Integers.SHAPE, Integers.SETTING)]
        self.dtypes = [np.dtype(output.dtype) for output in node.outputs]
        self._calls: dict[Any, _Validated] = {}

    def validated(self, inputs: Sequence[Any]) -> _Validated:
        key = tuple(
            [x.tobytes() if i in self.host else (x.shape, x.strides) for i, x in enumerate(inputs)]
        )
        if (found := self._calls.get(key)) is None:
            if len(self._calls) == _REMEMBERED:
                del self._calls[next(iter(self._calls))]
            found = self._calls[key] = _Validated(self.node, inputs)
        return found

    def shapes(self, inputs: Sequence[Any]) -> list[Shape]:
        return self.validated(inputs).shapes

    def __call__(self, *inputs: Any) -> list[Any]:
        validated = self.validated(inputs)
        outputs = list(map(empty, validated.shapes, self.dtypes))
        for i, tensor in validated.inputs:
            tensor.data = inputs[i].pointer
        for tensor, output in zip(validated.outputs, outputs, strict=True):
            tensor.data = output.pointer
        if status := core.po_launch_cuda(validated.pointer, ctypes.byref(outputs[0].gpu.native)):
            raise call.last_error(status)
        return outputs


def _checking_indices(
    run: Callable[..., list[Any]], native: NativeCall, context: Context
) -> Callable[..., list[Any]]:
    """`run`, after kernels that check what validation could not read on the device."""
    node, indices = native.node, defaultdict(list)
    for i, use in sorted(node.op.uses(node.inputs).items()):
        if isinstance(use, Index):
            indices[use].append(i)
    if not indices:
        return run
    code = "if ((a0 < v2 || a0 > a1 || a1 > v3) && !(v4 && a0 == v5)) report(v0, v1);"
    check = mapping("InRange", ("int64",) * 2, ("int64",) * 6, code)

    def explain(operands: list[call.Operand], unread: dict[int, DeviceArray]) -> None:
        for i, array in unread.items():
            operands[i] = operands[i]._replace(values=array.get())
        call.infer(node.op.spec(node.inputs), operands, node.op.results(node.inputs))

    def checked(*inputs: Any) -> list[Any]:
        validated = native.validated(inputs)
        unread = {i: inputs[i] for places in indices.values() for i in places}
        number = context.device.status.expect(partial(explain, list(validated.operands), unread))
        for index, places in indices.items():
            pair = [inputs[places[0]], inputs[places[-1]]]
            most = index.most([x.shape for x in inputs], validated.shapes)
            exempt = [int(index.exempt is not None), index.exempt or 0]
            if isinstance(most, int):
                check(pair[0].shape, pair, [*number, index.least, most, *exempt])
                continue
            for column, bound in enumerate(most):
                columns = [subarray(x, *[slice(None)] * (x.ndim - 1), column) for x in pair]
                check(columns[0].shape, columns, [*number, index.least, bound, *exempt])
        return run(*inputs)

    return checked


def _only_validating(native: NativeCall, *inputs: Any) -> list[Any]:
    native.validated(inputs)
    return [inputs[0]]


@lower.register
def _native(op: NativeOp, node: Apply, context: Context) -> Step:
    if not op.has_cuda:
        raise NotImplementedError
    native, linker = NativeCall(node), context.device.linker
    run: Callable[..., list[Any]] = native
    if op.only_checks:
        run = partial(_only_validating, native)
    elif op.as_convolution(node) and linker.cudnn is not False:
        run = with_cudnn(node, NativeCall, linker.cudnn, linker.precision == "tf32")
    return Step(_checking_indices(run, native, context), from_host=native.host)
