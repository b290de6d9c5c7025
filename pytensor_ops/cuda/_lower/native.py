"""Our own Ops, through their launchers."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply

from pytensor_ops._native import call
from pytensor_ops._native.library import core
from pytensor_ops.cuda._arrays import DeviceArray, empty, is_dense, subarray
from pytensor_ops.cuda._generated import Shape, mapping
from pytensor_ops.cuda._lower._base import Context, Step, lower
from pytensor_ops.cuda._lower.convolution import with_cudnn
from pytensor_ops.ops import optim
from pytensor_ops.ops._base import NativeOp
from pytensor_ops.ops.conv import ConvOp
from pytensor_ops.ops.crop import CropOp, CropWindow
from pytensor_ops.ops.softmax import LossOp

# A function sees few shapes. This many validated calls are kept for each node.
_REMEMBERED = 16


def _host_inputs(node: Apply) -> list[int]:
    """Those whose values validation must have."""
    number = 1 if isinstance(node.op, optim.CheckGradients) else None
    return [i for i in (node.op.shape_index(node.inputs), node.op.mode_input, number) if i]


def _operands(inputs: Sequence[Any]) -> list[call.Operand]:
    return [
        call.Operand(x.dtype.str, x.shape, None if isinstance(x, DeviceArray) else np.array(x))
        for x in inputs
    ]


class _Validated:
    """A po_call for inputs of some shapes and strides, which lacks only their addresses."""

    def __init__(self, node: Apply, inputs: Sequence[Any]) -> None:
        self.operands, results = _operands(inputs), node.op.results(node.inputs)
        made = call.validated(node.op.spec(node.inputs), self.operands, results)
        self.pointer = ctypes.pointer(made)
        self.inputs = [(i, made.inputs[i]) for i, x in enumerate(inputs) if hasattr(x, "pointer")]
        for i, tensor in self.inputs:
            tensor.strides = (ctypes.c_int64 * inputs[i].ndim)(*inputs[i].strides)
        self.outputs = [made.outputs[i] for i in range(len(results))]
        self.shapes = [tuple(t.shape[: t.ndim]) for t in self.outputs]


class Launcher:
    def __init__(self, node: Apply) -> None:
        self.node, self.host = node, _host_inputs(node)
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

    def __call__(self, *inputs: Any, into: dict[int, DeviceArray] | None = None) -> list[Any]:
        validated = self.validated(inputs)
        outputs = [
            into[i] if into and i in into else empty(shape, self.dtypes[i])
            for i, shape in enumerate(validated.shapes)
        ]
        for i, tensor in validated.inputs:
            tensor.data = inputs[i].pointer
        for tensor, output in zip(validated.outputs, outputs, strict=True):
            tensor.data = output.pointer
        if status := core.po_launch_cuda(validated.pointer, ctypes.byref(outputs[0].gpu.native)):
            raise call.last_error(status)
        return outputs


def _ranges(op: NativeOp, inputs: Sequence[Any], shape: Shape) -> Iterator[tuple[Any, ...]]:
    """Each (least, a, b, most) that must be in that order, for what validation could not read."""
    if isinstance(op, LossOp):
        yield 0, inputs[1], inputs[1], inputs[0].shape[op.axis] - 1
    elif isinstance(op, CropWindow):
        yield 1, inputs[2], inputs[2], 2**63 - 1
    else:
        for d, size in enumerate((inputs[0].shape if op.shape_input is None else shape)[2:]):
            yield 0, *(subarray(limit, slice(None), d) for limit in inputs[3:5]), size


def _checking_values(launch: Launcher, context: Context) -> Callable[..., list[Any]]:
    node, code = launch.node, "if (a0 < v2 || a0 > a1 || a1 > v3) report(v0, v1);"
    check = mapping("InRange", ("int64",) * 2, ("int64",) * 4, code)

    def explain(operands: list[call.Operand], unread: dict[int, DeviceArray]) -> None:
        for i, array in unread.items():
            operands[i] = operands[i]._replace(values=array.get())
        call.infer(node.op.spec(node.inputs), operands, node.op.results(node.inputs))

    def run(*inputs: Any) -> list[Any]:
        validated = launch.validated(inputs)
        unread = {i: inputs[i] for i, _ in validated.inputs if inputs[i].dtype.kind == "i"}
        number = context.status.expect(partial(explain, list(validated.operands), unread))
        for least, a, b, most in _ranges(node.op, inputs, validated.shapes[0]):
            check(a.shape, [a, b], [*number, least, most])
        return launch(*inputs)

    return run


@lower.register
def _native(op: NativeOp, node: Apply, context: Context) -> Step:
    if not op.has_cuda or getattr(op, "activation", None):
        raise NotImplementedError
    launch = Launcher(node)
    run: Callable[..., list[Any]] = launch
    if isinstance(op, ConvOp):
        run = with_cudnn(node, Launcher, context.settings.cudnn)
    elif (
        isinstance(op, CropWindow)
        or (isinstance(op, LossOp) and op.sparse)
        or (isinstance(op, CropOp) and op.windowed)
    ):
        run = _checking_values(launch, context)
    return Step(run, from_host=launch.host)


@lower.register
def _check_gradients(op: optim.CheckGradients, node: Apply, context: Context) -> Step:
    launch = Launcher(node)

    def run(*inputs: Any) -> list[Any]:
        launch.validated(inputs)
        return [inputs[0]]

    return Step(run, from_host=launch.host)


@lower.register
def _optimiser_step(op: optim.Step, node: Apply, context: Context) -> Step:
    launch, pairs = Launcher(node), context.in_place

    def run(*inputs: Any) -> list[Any]:
        if pairs:
            context.status.settle()
        return launch(*inputs, into={i: inputs[j] for i, j in pairs if is_dense(inputs[j])})

    return Step(run)
