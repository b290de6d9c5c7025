"""What the linkers of our modes share."""

from copy import copy
from typing import Any

from pytensor.compile.mode import Mode
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.db import RewriteDatabaseQuery
from pytensor.link.basic import Container, PerformLinker
from pytensor.link.utils import map_storage

from pytensor_ops import _compat


class ProgramLinker(PerformLinker):
    """It gives a function one callable, which runs the whole graph."""

    po_name: str  # How our rewrites know it.
    strict = False

    def make_call(self, cells: list[list[Any]], storage_map: Any) -> Any:
        """What PyTensor's Function calls, with the inputs in their `cells`."""
        raise NotImplementedError

    def mode(self) -> Mode:
        return Mode(self, RewriteDatabaseQuery(include=["fast_run"]))

    def accept(self, fgraph: FunctionGraph, no_recycling: Any = None, profile: Any = None) -> Any:
        linker = copy(self)
        linker.fgraph = fgraph
        return linker

    def inner_graph(self, op: Any) -> FunctionGraph:
        fgraph = _compat.mutable_inner_graph(op)
        if not _compat.MODE_REACHES_INNER_GRAPHS:  # po_accelerate has been inside already.
            mode = type(self)().mode().excluding("po_accelerate", "symbolic_op_recognition")
            mode.optimizer.rewrite(fgraph)
        return fgraph

    def make_all(
        self, input_storage: Any = None, output_storage: Any = None, storage_map: Any = None
    ) -> Any:
        fgraph, order = self.fgraph, self.fgraph.toposort()
        inputs, outputs, cells = map_storage(
            fgraph, order, input_storage, output_storage, storage_map
        )
        call = self.make_call(inputs, cells)
        results = [
            Container(*pair, readonly=True) for pair in zip(fgraph.outputs, outputs, strict=True)
        ]
        return call, list(map(Container, fgraph.inputs, inputs)), results, [call], order[:1]
