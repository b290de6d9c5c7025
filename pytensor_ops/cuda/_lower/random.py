"""Uniform, normal and Bernoulli draws. The generator stays on the host, and gives each a key."""

from copy import copy
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply, Constant
from pytensor.tensor.random.op import RandomVariable

from pytensor_ops.cuda._arrays import empty
from pytensor_ops.cuda._generated import broadcast_strides, mapping
from pytensor_ops.cuda._lower._base import lower
from pytensor_ops.cuda._lower.elementwise import operand_names
from pytensor_ops.program._steps import Context, Place, Step

# By class name: the value, and what the parameters {0} and {1} must satisfy, in C++ and in words.
_DRAWS = {
    "UniformRV": (
        "{0} + ({1} - {0}) * draw.uniform()",
        "{1} - {0} >= 0 && {1} - {0} < infinity<double>()",
        "high - low must be finite and at least 0",
    ),
    "NormalRV": ("{0} + {1} * draw.normal()", "!({1} < 0)", "the scale must be at least 0"),
    "BernoulliRV": ("draw.uniform() < {0}", "{0} >= 0 && {0} <= 1", "p must be in [0, 1]"),
    "BinomialRV": ("draw.uniform() < {1}", "{1} >= 0 && {1} <= 1", "p must be in [0, 1]"),
}


@lower.register
def _draw(op: RandomVariable, node: Apply, context: Context) -> Step:
    name, parameters = type(op).__name__, node.inputs[2:]
    if name not in _DRAWS or not type(op).__module__.startswith("pytensor."):
        raise NotImplementedError
    trials = parameters[0]
    if name == "BinomialRV" and not (isinstance(trials, Constant) and (trials.data == 1).all()):
        raise NotImplementedError("only a single trial has a kernel")
    value, valid, rule = _DRAWS[name]
    scalars = [i - 2 for i in context.scalars(node) if i >= 2]
    arrays = [i for i in range(len(parameters)) if i not in scalars]
    names = [f"(double){operand}" for operand in operand_names(len(parameters), scalars, 1)]
    n = len(scalars)
    kernel = mapping(
        name,
        (op.dtype, *(parameters[i].dtype for i in arrays)),
        (*["float64"] * n, "uint64", "uint64", "int64", "int64"),
        f"""const Draw draw(v{n}, v{n + 1}, i);
        if (!({valid.format(*names)})) report(v{n + 2}, v{n + 3});
        a0 = {value.format(*names)};""",
        ("random",),
    )

    def fail() -> None:
        raise ValueError(f"{op.name}: {rule}")

    def run(rng: np.random.Generator, size: Any, *given: Any) -> list[Any]:
        shapes = [parameter.shape for parameter in given]
        shape = np.broadcast_shapes(*shapes) if size is None else tuple(size.tolist())
        for own in shapes:
            broadcast_strides(shape, own, own)
        rng = rng if op.inplace else np.random.Generator(copy(rng.bit_generator))
        result, key = empty(shape, np.dtype(op.dtype)), rng.integers(2**64, size=2, dtype="uint64")
        values = [
            *(given[i].item() for i in scalars),
            *key.tolist(),
            *context.device.status.expect(fail),
        ]
        kernel(shape, [result, *(given[i] for i in arrays)], values)
        return [rng, result]

    host = [0, 1, *(i + 2 for i in scalars)]
    return Step(run, from_host=host, gives=[Place.EITHER, Place.DEVICE])
