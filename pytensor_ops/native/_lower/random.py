"""Uniform, normal and Bernoulli draws. The generator gives each draw a key for Philox."""

from collections.abc import Callable
from copy import copy
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Constant
from pytensor.tensor.random.op import RandomVariable

from pytensor_ops.native._arrays import NativeArray, call_python, run_kernel
from pytensor_ops.native._encoding import Kernel
from pytensor_ops.native._lower._base import lower
from pytensor_ops.native._scalar import name_of
from pytensor_ops.program._arrays import broadcast_to, subarray
from pytensor_ops.program._graph import Graph
from pytensor_ops.program._steps import Context, Place, Step

_UNIFORM = Kernel("uniform")


def _normal(u: Any, v: Any, mean: Any, scale: Any) -> Any:
    """Box and Muller's transform."""
    return mean + scale * pt.sqrt(-2 * pt.log(1 - u)) * pt.cos(np.float64(2 * np.pi) * v)


# By class name: how many uniform draws make a value, the value from those and the parameters, and
# what the parameters must satisfy, as a graph and in words.
_DRAWS: dict[str, tuple[int, Callable[..., Any], Callable[..., Any], str]] = {
    "UniformRV": (
        1,
        lambda u, low, high: low + (high - low) * u,
        lambda low, high: (high - low >= 0) & (high - low < np.inf),
        "high - low must be finite and at least 0",
    ),
    "NormalRV": (2, _normal, lambda _, scale: ~(scale < 0), "the scale must be at least 0"),
    "BernoulliRV": (1, lambda u, p: u < p, lambda p: (p >= 0) & (p <= 1), "p must be in [0, 1]"),
    "BinomialRV": (
        1,
        lambda u, _, p: u < p,
        lambda _, p: (p >= 0) & (p <= 1),
        "p must be in [0, 1]",
    ),
}


def _next_key(rng: np.random.Generator) -> list[Any]:
    rng = np.random.Generator(copy(rng.bit_generator))
    return [rng, rng.integers(2**64, size=2, dtype="uint64")]


@lower.register
def _draw(op: RandomVariable, node: Apply, context: Context) -> Step:
    if (name := name_of(op)) not in _DRAWS:
        raise NotImplementedError
    trials = node.inputs[2]
    if name == "BinomialRV" and not (isinstance(trials, Constant) and (trials.data == 1).all()):
        raise NotImplementedError("only a single trial has a kernel")
    context.device.require_kernels([*node.inputs[2:], node.outputs[1]])
    (count, value, is_valid, rule), unknown = _DRAWS[name], (None,) * node.outputs[1].ndim

    def compiled(build: Callable[..., Any], dtypes: list[str]) -> Any:
        inputs = [pt.tensor(dtype=dtype, shape=unknown) for dtype in dtypes]
        output = build(*(x.astype("float64") for x in inputs))
        return context.compile(Graph(inputs, [output]), [Place.DEVICE] * len(inputs))

    dtypes = [v.dtype for v in node.inputs[2:]]
    transform = compiled(lambda *xs: value(*xs).astype(op.dtype), ["float64"] * count + dtypes)
    check = compiled(lambda *xs: is_valid(*xs).all(), dtypes)

    def run(rng: Any, size: Any, *given: NativeArray) -> list[Any]:
        together = np.broadcast_shapes(*(x.shape for x in given))
        shape = together if size is None else tuple(size.tolist())
        parameters = [broadcast_to(x, shape) for x in given]
        together = (1,) * (len(shape) - len(together)) + together
        if not check(*(broadcast_to(x, together) for x in given))[0].get():
            raise ValueError(f"{op.name}: {rule}")
        rng, key = call_python(_next_key, [rng], [False, True])
        run_kernel(_UNIFORM, [key], [draws := NativeArray.empty((count, *shape), np.dtype("f8"))])
        return [rng, *transform(*(subarray(draws, i) for i in range(count)), *parameters)]

    return Step(run, from_host=[0, 1], gives=[Place.EITHER, Place.DEVICE])
