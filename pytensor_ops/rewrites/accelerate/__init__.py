"""The tag "po_accelerate", which sends other packages' Ops to our kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pytensor
from pytensor.compile import optdb
from pytensor.graph.basic import Apply, NominalVariable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import GraphRewriter, graph_rewriter
from pytensor.graph.rewriting.db import RewriteDatabaseQuery
from pytensor.link.basic import JITLinker
from pytensor.link.c.basic import CLinker, OpWiseCLinker
from pytensor.link.numba.linker import NumbaLinker
from pytensor.link.vm import VMLinker

from pytensor_ops import _compat
from pytensor_ops.rewrites._inner import has_inner_graph
from pytensor_ops.rewrites.accelerate import matmul, pytensor_ml, signal, softmax

# What an outer graph has been through when its convolutions are replaced.
_SIMPLIFY = RewriteDatabaseQuery(
    include=["fast_run"], exclude=["cxx_only", "BlasOpt", "scan"], position_cutoff=3.1
)


def _linker(fgraph: FunctionGraph) -> str | None:
    """What the graph is being rewritten for, unless that is another framework."""
    linker = _compat.mode_of(fgraph).linker
    if getattr(fgraph, "po_for_jax", False):
        return None
    if name := getattr(linker, "po_name", None):
        return str(name)
    if isinstance(linker, NumbaLinker):
        return "numba"
    compiles = isinstance(linker, VMLinker) and linker.c_thunks is not False and pytensor.config.cxx
    if compiles or isinstance(linker, CLinker | OpWiseCLinker):
        return "c"
    return None if isinstance(linker, JITLinker) else "python"


@dataclass(eq=False)
class Accelerate(GraphRewriter):
    """Calls `change(fgraph, linker)` on each graph that has a node which `suits`."""

    suits: Callable[[Apply], bool]
    change: Callable[[FunctionGraph, str], None]
    linkers: tuple[str, ...] = ("c", "numba", "cuda", "native")
    simplify: bool = False
    # Given a whole function, says whether to change it and all its inner graphs.
    is_wanted: Callable[[FunctionGraph], bool] | None = None

    def apply(self, fgraph: FunctionGraph) -> None:
        is_inner = any(isinstance(variable, NominalVariable) for variable in fgraph.inputs)
        if (is_inner and self._goes_inside) or (linker := _linker(fgraph)) not in self.linkers:
            return
        if self.is_wanted is None or self.is_wanted(fgraph):
            self._change(fgraph, linker)

    @property
    def _goes_inside(self) -> bool:
        """Whether the outer graph's rewrite does the inner graphs, and theirs then nothing."""
        return not _compat.MODE_REACHES_INNER_GRAPHS or self.is_wanted is not None

    def _holds_any(self, op: Any) -> bool:
        nodes = op.fgraph.apply_nodes if has_inner_graph(op) else ()
        return any(self.suits(node) or self._holds_any(node.op) for node in nodes)

    def _change(self, fgraph: FunctionGraph, linker: str) -> None:
        def inside(inner: FunctionGraph) -> None:
            if self.simplify:
                optdb.query(_SIMPLIFY).rewrite(inner)
                inner.remove_feature(inner.shape_feature)
            self._change(inner, linker)

        if any(map(self.suits, fgraph.apply_nodes)):
            self.change(fgraph, linker)
        for node in fgraph.toposort() if self._goes_inside else []:
            if self._holds_any(node.op):
                op = _compat.with_inner_graph(node.op, inside)
                new = Apply(op, node.inputs, [output.type() for output in node.outputs])
                fgraph.replace_all(zip(node.outputs, new.outputs, strict=True), reason=self.name)


@graph_rewriter
def _mark_for_jax(fgraph: FunctionGraph) -> None:
    """The graph may have no mode to go by when PyMC calls JAX's optimiser directly."""
    fgraph.po_for_jax = True


optdb.register("po_mark_for_jax", _mark_for_jax, "jax", position=0.01)

_CPU = "c", "numba", "python"
for _name, _rewriter, _position in [
    # Once broadcasting and shapes have been simplified.
    ("po_signal", Accelerate(signal.suits, signal.change, simplify=True), 3.5),
    # Before that, so that it simplifies what takes these layers' place.
    ("po_pytensor_ml", Accelerate(pytensor_ml.suits, pytensor_ml.change), 0.02),
    # Once PyTensor has made its softmaxes stable, and before cuda_ops moves ours.
    ("po_cuda_softmax", Accelerate(softmax.suits, softmax.change, ("cuda", "native")), 48.4),
    # After cuda_ops has taken its Ops off the CPU.
    ("po_matmul", Accelerate(matmul.suits, matmul.change, _CPU, is_wanted=matmul.is_wanted), 48.6),
]:
    optdb.register(_name, _rewriter, "fast_run", "po_accelerate", position=_position)
