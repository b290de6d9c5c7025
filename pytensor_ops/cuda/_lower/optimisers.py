"""All the steps of an optimiser in one launch, in place where that is safe."""

from collections import defaultdict
from functools import cache
from itertools import islice
from typing import Any

import numpy as np

from pytensor_ops.cuda import _tables
from pytensor_ops.cuda._arrays import DeviceArray, empty
from pytensor_ops.cuda._generated import GeneratedKernel, c_type
from pytensor_ops.cuda._lower._base import lower
from pytensor_ops.cuda._lower.native import NativeCall
from pytensor_ops.ops.optim import OptimiserStep
from pytensor_ops.program._arrays import copy, dense, is_dense
from pytensor_ops.program._graph import Graph, Group, Node, members
from pytensor_ops.program._schedule import is_final_update
from pytensor_ops.program._steps import Context, Step

_PACK_BYTES = 16


def joined(graph: Graph, order: list[Node]) -> list[Node]:
    """With one group for the final steps that share their rule, settings and type."""
    others, alike = [], defaultdict(list)
    for node in order:
        if isinstance(node.op, OptimiserStep) and is_final_update(graph, node):
            alike[node.op, node.inputs[0], node.inputs[1].dtype, len(node.inputs)].append(node)
        else:
            others.append(node)
    return others + [
        Group(
            op, [v for n in nodes for v in n.inputs], [v for n in nodes for v in n.outputs], nodes
        )
        for (op, *_), nodes in alike.items()
    ]


@cache
def _kernel(dtype: np.dtype, rule: str, slots: int, settings: int) -> GeneratedKernel:
    name = f"po::optim::Rule::k{rule.title().replace(' ', '')}"
    row = f"po::cuda::OptimiserRow<{c_type(dtype)}, {name}, {slots}, {settings}>"
    return GeneratedKernel(["optimise"], "", "for_each_stretch", "TableArguments", row)


def _packable(x: DeviceArray) -> DeviceArray:
    return x if is_dense(x) and not x.pointer % _PACK_BYTES else copy(x)


@lower.register
def _optimise(op: OptimiserStep, node: Any, context: Context) -> Step:
    steps, in_place, status = members(node), context.in_place(), context.device.status
    calls, count = list(map(NativeCall, steps)), len(steps[0].inputs)
    arrays = count - 2 - (op.rule == "adam")  # The parameter and its slots.

    def run(*inputs: Any) -> list[Any]:
        remaining, rows, results, alive = iter(inputs), [], [], []
        for step, call in zip(steps, calls, strict=True):
            call.validated(own := list(islice(remaining, count)))
            gradient, *old = map(_packable, own[1 : 2 + arrays])
            # A copy that was made just now can be written over too.
            new = [
                x if y in in_place or x is not given else empty(x.shape, x.dtype)
                for x, given, y in zip(old, own[2:], step.outputs, strict=False)
            ]
            counts = [c for x in own[2 + arrays :] for c in (x, empty((), x.dtype))]
            pointers = [x.pointer for x in (gradient, *old, *new, *counts)]
            rows.append(
                [gradient.size * gradient.dtype.itemsize, *pointers, *[0, 0][len(counts) :]]
            )
            results += new + counts[1:]
            alive.append(gradient)
        settings = dense(inputs[0])
        kernel = _kernel(inputs[1].dtype, op.rule, arrays - 1, settings.size)
        _tables.launch(kernel, rows, status.guard() if in_place else 0, settings.pointer)
        return results

    return Step(run)
