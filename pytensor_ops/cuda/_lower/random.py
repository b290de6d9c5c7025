"""Uniform, normal and Bernoulli draws. The generator stays on the host, and gives each a key."""

from typing import Any

import numpy as np
from pytensor.graph.basic import Apply
from pytensor.tensor.random.op import RandomVariable

from pytensor_ops.cuda._arrays import empty
from pytensor_ops.cuda._generated import broadcast_strides, mapping
from pytensor_ops.cuda._lower._base import lower
from pytensor_ops.cuda._lower._scalar import statements
from pytensor_ops.cuda._lower.elementwise import operand_names
from pytensor_ops.program._draws import advanced, draw_of
from pytensor_ops.program._steps import Context, Place, Step
from pytensor_ops.program._tape import calculate


@lower.register
def _draw(op: RandomVariable, node: Apply, context: Context) -> Step:
    (count, value, is_valid, rule), parameters = draw_of(node), node.inputs[2:]
    scalars = [i - 2 for i in context.scalars(node) if i >= 2]
    arrays = [i for i in range(len(parameters)) if i not in scalars]
    names = [f"(double){operand}" for operand in operand_names(len(parameters), scalars, 1)]
    n = len(scalars)
    lines = [f"const Draw draw(((const Philox::Word*)v{n})[0], ((const Philox::Word*)v{n})[1], i);"]

    def computed(formula: Any, operands: list[str]) -> str:
        dtypes = ["float64"] * len(operands), [formula.outputs[0].dtype]
        return statements(formula, operands, *dtypes, lines)[0]

    uniforms = [f"draw.uniform({word})" for word in range(count)]
    valid, drawn = computed(is_valid, names), computed(value, uniforms + names)
    lines += [f"if (!{valid}) report(v{n + 1}, v{n + 2});", f"a0 = {drawn};"]
    kernel = mapping(
        type(op).__name__,
        (op.dtype, *(parameters[i].dtype for i in arrays)),
        (*["float64"] * n, *["int64"] * 3),
        "\n".join(lines),
        ("random", "scalar"),
    )

    def fail() -> None:
        raise ValueError(f"{op.name}: {rule}")

    def run(rng: Any, size: Any, *given: Any) -> list[Any]:
        shapes = [parameter.shape for parameter in given]
        shape = np.broadcast_shapes(*shapes) if size is None else tuple(size.tolist())
        for own in shapes:
            broadcast_strides(shape, own, own)
        rng, key = calculate(advanced, rng)
        result, key = empty(shape, np.dtype(op.dtype)), context.device.on_device(key)
        values = [given[i].item() for i in scalars]
        values += [key.pointer, *context.device.status.expect(fail)]
        kernel(shape, [result, *(given[i] for i in arrays)], values)
        return [rng, result]

    host = [0, 1, *(i + 2 for i in scalars)]
    return Step(run, from_host=host, gives=[Place.EITHER, Place.DEVICE])
