"""Finds the gradient of an `OpFromGraph`, and replaces it together with that Op.

PyTensor wraps such a gradient in another `OpFromGraph`, which has no class of its own. It takes the
Op's inputs, its outputs and their gradients, and computes the forward pass again.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import combinations
from typing import Any, NamedTuple

from pytensor.compile.builders import OpFromGraph
from pytensor.gradient import DisconnectedType, grad
from pytensor.graph.basic import Apply
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.replace import graph_replace
from pytensor.tensor import TensorVariable

Replacements = dict[TensorVariable, TensorVariable]
# From a layer's Op and its inputs to its outputs.
Formula = Callable[..., list[TensorVariable]]


class Gradient(NamedTuple):
    inputs: Sequence[TensorVariable]
    upstreams: dict[int, TensorVariable]  # By the position of their output.
    results: dict[int, TensorVariable]  # By the position of their input.


def gradients_of(fgraph: FunctionGraph, layer: Apply) -> Iterator[Gradient]:
    """A node counts only if differentiating the layer gives its very graph. Names prove nothing."""
    count, positions = len(layer.inputs), range(len(layer.outputs))
    for node in dict.fromkeys(user for user, _ in fgraph.clients[layer.outputs[0]]):
        inputs, outputs = node.inputs[:count], node.inputs[count : count + len(positions)]
        given = node.inputs[count + len(positions) :]
        if type(node.op) is not OpFromGraph or outputs != layer.outputs or not given:
            continue
        for chosen in combinations(positions, len(given)):
            upstreams = dict(zip(chosen, given, strict=True))
            every = [upstreams.get(i, DisconnectedType()()) for i in positions]
            try:
                results = layer.op.pullback(inputs, outputs, every)
            except TypeError:  # These are not the gradients of those outputs.
                continue
            made = {i: v for i, v in enumerate(results) if v.owner and v.owner.op == node.op}
            if made:
                yield Gradient(
                    inputs, upstreams, {i: node.outputs[v.index] for i, v in made.items()}
                )
                break


def differentiated(formula: Formula, op: Any, gradient: Gradient) -> Replacements:
    # On stand-ins, or `grad` would walk through the whole network for each layer.
    inputs = [variable.type() for variable in gradient.inputs]
    upstreams = {i: variable.type() for i, variable in gradient.upstreams.items()}
    outputs = formula(op, *inputs)
    results = grad(
        None,
        [inputs[i] for i in gradient.results],
        known_grads={outputs[i]: dy.astype(outputs[i].dtype) for i, dy in upstreams.items()},
        disconnected_inputs="ignore",
    )
    stand_ins, actual = (
        [*inputs, *upstreams.values()],
        [*gradient.inputs, *gradient.upstreams.values()],
    )
    results = graph_replace(results, dict(zip(stand_ins, actual, strict=True)), strict=False)
    return dict(zip(gradient.results.values(), results, strict=True))
