"""The CPU as the planner sees it. Importing a module here registers its own steps."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pytensor_ops.native._arrays import NativeArray
from pytensor_ops.native._fusion import fused_order
from pytensor_ops.native._lower import (  # noqa: F401
    along_axis,
    indexing,
    loops,
    native,
    products,
    python,
    random,
)
from pytensor_ops.native._lower._base import lower
from pytensor_ops.program._arrays import astype
from pytensor_ops.program._graph import Graph, Node
from pytensor_ops.program._steps import Context, Device, Step


class NativeDevice(Device):
    arrays = NativeArray
    keys = staticmethod(indexing.find_keys)
    gather, scatter = staticmethod(indexing.gather), staticmethod(indexing.scatter)

    def order(self, graph: Graph, places: Any) -> list[Node]:
        return fused_order(graph, places)

    def lower(self, node: Any, context: Context) -> Step:
        return lower(node.op, node, context)

    def fallback(self, node: Any) -> Step:
        return python.performed(node)

    def require(self, condition: Any, fail: Callable[[], Any]) -> None:
        if not self.is_true(condition):
            fail()

    def is_true(self, condition: Any) -> bool:
        # A replay then checks only the truth, and not the very number.
        is_array = isinstance(condition, NativeArray)
        return super().is_true(astype(condition, np.dtype("bool")) if is_array else condition)
