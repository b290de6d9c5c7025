"""Keeps a user's class out of the C linker's cache.

That cache pickles each Op by its import path, which a class from a notebook does not have. So the
same `c_code` is compiled for a stand-in that holds only plain values.
"""

from collections import ChainMap
from dataclasses import dataclass
from typing import Any

from pytensor.graph.basic import Apply
from pytensor.link.c.op import COp

from pytensor_ops._native.call import CallSpec, Result
from pytensor_ops.ops import _c_code


@dataclass(frozen=True)
class StandIn(COp):
    spec: CallSpec
    results: tuple[Result, ...]

    def make_node(self, *inputs: Any) -> Apply:
        raise NotImplementedError("it is never part of a graph")

    def perform(self, *args: Any) -> None:
        raise NotImplementedError("it is only compiled")

    def c_support_code(self, **kwargs: Any) -> str:
        return _c_code.support_code()

    def c_code_cache_version(self) -> tuple[int]:
        return (_c_code.version(),)

    def c_code(
        self, node: Apply, name: str, inputs: list[str], outputs: list[str], sub: dict[str, str]
    ) -> str:
        return _c_code.emit(self.spec, self.results, inputs, outputs, sub["fail"])


def make_c_thunk(node: Apply, storage_map: Any, compute_map: Any, no_recycling: Any) -> Any:
    op = StandIn(node.op.runnable_spec(node.inputs), tuple(node.op.results(node.inputs)))
    twin = Apply(op, node.inputs, [output.type() for output in node.outputs])
    originals = dict(zip(twin.outputs, node.outputs, strict=True))

    def extended(cells: Any) -> Any:
        return cells and ChainMap({new: cells[old] for new, old in originals.items()}, cells)

    kept_fresh = [new for new, old in originals.items() if old in no_recycling]
    return op.make_c_thunk(twin, extended(storage_map), extended(compute_map), kept_fresh)
