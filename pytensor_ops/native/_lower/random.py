"""Uniform, normal and Bernoulli draws. The generator gives each draw a key for Philox."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.random.op import RandomVariable

from pytensor_ops.native._arrays import NativeArray, call_python, run_kernel
from pytensor_ops.native._encoding import Kernel
from pytensor_ops.native._lower._base import lower
from pytensor_ops.program._arrays import broadcast_to, subarray
from pytensor_ops.program._draws import advanced, draw_of
from pytensor_ops.program._graph import Graph
from pytensor_ops.program._steps import Context, Place, Step

_UNIFORM = Kernel("uniform")


@lower.register
def _draw(op: RandomVariable, node: Apply, context: Context) -> Step:
    (count, value, is_valid, rule), unknown = draw_of(node), (None,) * node.outputs[1].ndim
    context.device.require_kernels([*node.inputs[2:], node.outputs[1]])

    def compiled(build: Callable[..., Any], dtypes: list[str]) -> Any:
        inputs = [pt.tensor(dtype=dtype, shape=unknown) for dtype in dtypes]
        output = build(*(x.astype("float64") for x in inputs))
        return context.compile(Graph(inputs, [output]), [Place.DEVICE] * len(inputs))

    dtypes = [v.dtype for v in node.inputs[2:]]
    transform = compiled(
        lambda *xs: Elemwise(value)(*xs).astype(op.dtype), ["float64"] * count + dtypes
    )
    check = compiled(lambda *xs: Elemwise(is_valid)(*xs).all(), dtypes)

    def run(rng: Any, size: Any, *given: NativeArray) -> list[Any]:
        together = np.broadcast_shapes(*(x.shape for x in given))
        shape = together if size is None else tuple(size.tolist())
        parameters = [broadcast_to(x, shape) for x in given]
        together = (1,) * (len(shape) - len(together)) + together
        if not check(*(broadcast_to(x, together) for x in given))[0].get():
            raise ValueError(f"{op.name}: {rule}")
        rng, key = call_python(advanced, [rng], [False, True])
        run_kernel(_UNIFORM, [key], [draws := NativeArray.empty((count, *shape), np.dtype("f8"))])
        return [rng, *transform(*(subarray(draws, i) for i in range(count)), *parameters)]

    return Step(run, from_host=[0, 1], gives=[Place.EITHER, Place.DEVICE])
