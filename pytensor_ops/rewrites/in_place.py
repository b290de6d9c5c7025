"""Lets an Op write over an input that nothing needs afterwards."""

from dataclasses import replace

from pytensor.compile import optdb
from pytensor.graph.basic import Apply
from pytensor.graph.destroyhandler import DestroyHandler, inplace_candidates
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import GraphRewriter, copy_stack_trace
from pytensor.graph.traversal import ancestors
from pytensor.graph.utils import InconsistencyError
from pytensor.raise_op import CheckAndRaise

from pytensor_ops.ops._base import NativeOp, is_update


def _overwrite(fgraph: FunctionGraph, node: Apply, pairs: list[tuple[int, int]]) -> Apply | None:
    """The node that has taken `node`'s place, if the graph allows these pairs."""
    op = replace(node.op, overwrites=(*node.op.overwrites, *pairs))
    new = Apply(op, node.inputs, [output.type() for output in node.outputs])
    try:
        fgraph.replace_all_validate(
            list(zip(node.outputs, new.outputs, strict=True)), "po_in_place"
        )
    except InconsistencyError:
        return None
    copy_stack_trace(node.outputs, new.outputs)
    return new


def _steps_before_a_check(fgraph: FunctionGraph) -> set[Apply]:
    """The optimiser's steps, if an assertion could still fail after they have changed variables."""
    steps = {node for node in fgraph.apply_nodes if is_update(node)}
    checks = {node for node in fgraph.apply_nodes if isinstance(node.op, CheckAndRaise)}
    if not steps or not checks:
        return set()
    # A step waits for its settings, and so for every check that those depend on.
    waits = [{v.owner for v in ancestors([settings])} for settings in {s.inputs[0] for s in steps}]
    return set() if all(checks <= earlier for earlier in waits) else steps


class InPlace(GraphRewriter):
    def add_requirements(self, fgraph: FunctionGraph) -> None:
        fgraph.attach_feature(DestroyHandler())

    def apply(self, fgraph: FunctionGraph) -> None:
        spared = _steps_before_a_check(fgraph)
        for node in fgraph.toposort():
            if not isinstance(node.op, NativeOp) or node.op.overwrites or node in spared:
                continue
            pairs = node.op.may_overwrite(node)
            free = inplace_candidates(fgraph, [node.inputs[j] for _, j in pairs]) if pairs else []
            pairs = [(i, j) for i, j in pairs if node.inputs[j] in free]
            # Each attempt checks the whole graph, so first try every output at once.
            if len(dict(pairs)) == len(pairs) > 1 and _overwrite(fgraph, node, pairs):
                continue
            for pair in pairs:
                if pair[0] not in node.op.destroy_map:
                    node = _overwrite(fgraph, node, [pair]) or node


# Before Elemwise chooses, so that an optimiser's own variables are still free.
optdb.register("po_in_place", InPlace(), "fast_run", "inplace", position=50.05)
