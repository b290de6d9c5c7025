"""Our own Ops, and users' KernelOps."""

from functools import lru_cache
from itertools import starmap, zip_longest
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply

from pytensor_ops._native import call
from pytensor_ops.native._arrays import NativeArray, run_kernel
from pytensor_ops.native._encoding import Action, Kernel
from pytensor_ops.native._lower._base import lower
from pytensor_ops.ops._base import NativeOp
from pytensor_ops.ops._declarations import Index, Integers
from pytensor_ops.program._steps import Context, Step, dtype_of


def _output(shape: Any, dtype: np.dtype, model: NativeArray | None) -> Any:
    """With the model's order of axes, if that keeps the last one contiguous."""
    if model and model.ndim == len(shape) and model.strides[-1] == dtype.itemsize:
        return NativeArray.empty_like([model], shape, dtype)
    return NativeArray.empty(shape, dtype)


@lower.register
def _native(op: NativeOp, node: Apply, context: Context) -> Step:
    if op.device != "cpu":
        raise NotImplementedError("it is for the GPU")
    spec, results, uses = (
        op.runnable_spec(node.inputs),
        op.results(node.inputs),
        op.uses(node.inputs),
    )
    # Validation must have these values. Indices it reads again at each call.
    host = [i for i, use in uses.items() if use in (Integers.SHAPE, Integers.SETTING)]
    has_indices = any(isinstance(use, Index) for use in uses.values())
    kernel = Kernel(
        spec.operation,
        spec.options,
        function=spec.function,
        action=Action.VALIDATE_AND_RUN if has_indices else Action.RUN,
        may_fail=not op.is_update,
    )
    dtypes, overwrites = list(map(dtype_of, node.outputs)), op.may_overwrite(node)

    @lru_cache(32)
    def output_shapes(*known: Any) -> list[Any]:
        operands = []
        for v, (shape, data) in zip(node.inputs, known, strict=True):
            values = None if data is None else np.frombuffer(data, v.dtype).reshape(shape)
            operands.append(call.Operand(v.dtype, shape, values))
        return call.infer(spec, operands, results)

    def run(*inputs: Any) -> list[Any]:
        shapes = output_shapes(
            *[(x.shape, x.tobytes() if i in host else None) for i, x in enumerate(inputs)]
        )
        if op.only_checks:
            return [inputs[0]]
        arrays = [context.device.on_device(x) for x in inputs]
        models = [arrays[i] for i in op.laid_out_like]
        try:
            outputs = list(starmap(_output, zip_longest(shapes, dtypes, models)))
        except MemoryError as error:
            raise MemoryError(f"{op.function}: {error}") from None
        run_kernel(kernel, arrays, outputs, overwrites)
        return outputs

    return Step(run, from_host=host)
