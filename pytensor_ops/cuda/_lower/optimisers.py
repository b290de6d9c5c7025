"""All the steps of an optimiser in one launch, in place where that is safe."""

from collections import defaultdict
from functools import cache
from itertools import islice
from typing import Any

from pytensor_ops.cuda import _tables
from pytensor_ops.cuda._arrays import aligned, empty
from pytensor_ops.cuda._generated import GeneratedKernel, c_type
from pytensor_ops.cuda._lower._base import lower
from pytensor_ops.cuda._lower.native import NativeCall
from pytensor_ops.ops._declarations import TableRow
from pytensor_ops.program._graph import Graph, Group, Node, members
from pytensor_ops.program._schedule import is_final_update
from pytensor_ops.program._steps import Context, Step


def joined(graph: Graph, order: list[Node]) -> list[Node]:
    """With one group for the final updates that one kernel can make."""
    others, alike = [], defaultdict(list)
    for node in order:
        if is_final_update(graph, node) and (row := node.op.as_table_row(node)):
            alike[row, node.outputs[0].dtype].append(node)
        else:
            others.append(node)
    return others + [
        Group(
            row, [v for n in nodes for v in n.inputs], [v for n in nodes for v in n.outputs], nodes
        )
        for (row, _), nodes in alike.items()
    ]


@cache
def _kernel(row: TableRow, dtype: str) -> GeneratedKernel:
    kind = row.template.format(c_type(dtype))
    return GeneratedKernel([row.header], "", "for_each_stretch", "TableArguments", kind)


@lower.register
def _optimise(row: TableRow, node: Any, context: Context) -> Step:
    steps, in_place, status = members(node), context.in_place(), context.device.status
    calls, count = list(map(NativeCall, steps)), len(steps[0].inputs)
    arrays, kernel = row.arrays, _kernel(row, node.outputs[0].dtype)

    def run(*inputs: Any) -> list[Any]:
        remaining, rows, results, alive = iter(inputs), [], [], []
        for step, call in zip(steps, calls, strict=True):
            call.validated(own := list(islice(remaining, count)))
            settings, gradient, *old = map(aligned, own[: 2 + arrays])
            # A copy that was made just now can be written over too.
            new = [
                x if y in in_place or x is not given else empty(x.shape, x.dtype)
                for x, given, y in zip(old, own[2:], step.outputs, strict=False)
            ]
            counts = [c for x in own[2 + arrays :] for c in (x, empty((), x.dtype))]
            pointers = [x.pointer for x in (settings, gradient, *old, *new, *counts)]
            sizes = [gradient.size * gradient.dtype.itemsize, settings.size]
            rows.append(sizes + pointers + ([] if counts else [0, 0]))
            results += new + counts[1:]
            alive += [settings, gradient]  # They may be copies, which the launch still needs.
        _tables.launch(kernel, rows, status.guard() if in_place else 0)
        return results

    return Step(run)
