"""The GPU as the planner sees it. Importing a module here registers its own steps."""

from collections.abc import Callable
from typing import Any

from pytensor_ops.cuda._arrays import DeviceArray
from pytensor_ops.cuda._generated import mapping
from pytensor_ops.cuda._lower import (  # noqa: F401
    cumulative,
    elementwise,
    indexing,
    native,
    optimisers,
    products,
    random,
    ranges,
    reductions,
)
from pytensor_ops.cuda._lower._base import lower
from pytensor_ops.cuda._status import Status
from pytensor_ops.program._arrays import Shape
from pytensor_ops.program._graph import Graph, Node
from pytensor_ops.program._host_steps import performer
from pytensor_ops.program._schedule import schedule
from pytensor_ops.program._steps import Context, Device, Place, Step


class CudaDevice(Device):
    arrays = DeviceArray
    gather, scatter = staticmethod(indexing.gather), staticmethod(indexing.scatter)

    def __init__(self, linker: Any) -> None:
        super().__init__(linker)
        self.status = Status()

    def order(self, graph: Graph, places: Any) -> list[Node]:
        return optimisers.joined(graph, schedule(graph))

    def lower(self, node: Any, context: Context) -> Step:
        return lower(node.op, node, context)

    def fallback(self, node: Any) -> Step:
        outputs = [Place.EITHER] * len(node.outputs)
        return Step(performer(node), from_host=range(len(node.inputs)), gives=outputs)

    def require(self, condition: Any, fail: Callable[[], Any]) -> None:
        code = "if (!a0) report(v0, v1);"
        check = mapping("Assert", (condition.dtype.name,), ("int64",) * 2, code)
        check((), [condition], self.status.expect(fail))

    def keys(self, x: Any, indices: dict[int, Any], shape: Shape) -> Any:
        return indexing.find_keys(x, indices, shape, self.status)

    def settle(self) -> None:
        self.status.settle()
