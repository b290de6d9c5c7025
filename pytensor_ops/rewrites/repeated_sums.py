"""A sum starts from an earlier sum of some of its terms, in the "NATIVE" and "CUDA" modes.

PyTensor flattens nested sums even where the inner one is needed too. Each layer of a residual
network would then add up the outputs of all the layers before it again.
"""

from collections import Counter

import pytensor.tensor as pt
from pytensor.compile import optdb
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import copy_stack_trace, graph_rewriter


@graph_rewriter
def po_repeated_sums(fgraph: FunctionGraph) -> None:
    sums = [node for node in fgraph.toposort() if node.op == pt.add]
    sums.sort(key=lambda node: len(node.inputs))
    # By its first term: each sum so far, with its terms.
    known: dict[Variable, list[tuple[Counter[Variable], Variable]]] = {}
    current: dict[Variable, Variable] = {}  # A sum that was replaced may be a term of another.
    for node, terms in [(node, Counter(node.inputs)) for node in sums]:
        [total] = node.outputs
        parts = [
            (own, part)
            for term in terms
            for own, part in known.get(term, [])
            if own < terms and part.dtype == total.dtype
        ]
        if parts:
            own, part = max(parts, key=lambda pair: pair[0].total())
            rest = [current.get(term, term) for term in (terms - own).elements()]
            current[total] = copy_stack_trace(total, pt.add(current.get(part, part), *rest))
            fgraph.replace(total, current[total], reason="po_repeated_sums")
        known.setdefault(next(iter(terms)), []).append((terms, total))


# After the rewrites that flatten, and before those that join loops.
optdb.register("po_repeated_sums", po_repeated_sums, "po_native", position=48.4)
