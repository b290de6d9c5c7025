"""Has C code see the current value of a `po.shared` variable."""

from collections.abc import Sequence
from typing import Any

from pytensor.compile import optdb
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import graph_rewriter
from pytensor.link.c.op import COp

from pytensor_ops import _compat
from pytensor_ops._shared import Storage


class Current(COp):
    """Reads its input's storage as Python does, which fetches a newer value from the GPU."""

    __props__ = ()
    view_map = {0: [0]}  # noqa: RUF012

    def make_node(self, x: Variable) -> Apply:
        return Apply(self, [x], [x.type()])

    def infer_shape(self, *args: Any) -> Any:
        return _compat.node_and_shapes(args)[1]

    def pullback(self, inputs: Any, outputs: Any, cotangents: list[Variable]) -> list[Variable]:
        return cotangents

    def perform(self, node: Apply, inputs: Sequence[Any], output_storage: list[list[Any]]) -> None:
        output_storage[0][0] = inputs[0]

    def c_code_cache_version(self) -> tuple[int]:
        return (1,)

    def c_code(
        self, node: Apply, name: str, inputs: list[str], outputs: list[str], sub: dict[str, str]
    ) -> str:
        [x], [y] = inputs, outputs
        return f"""
            Py_XDECREF({y});
            {y} = (PyArrayObject*)PySequence_GetItem(storage_{x}, 0);
            if (!{y}) {sub["fail"]}
        """


@graph_rewriter
def po_current_values(fgraph: FunctionGraph) -> None:
    for variable in fgraph.inputs:
        if isinstance(getattr(getattr(variable, "container", None), "storage", None), Storage):
            current = Current()(variable)
            for client, index in list(fgraph.clients[variable]):
                if not isinstance(client.op, Current):
                    fgraph.change_node_input(client, index, current, reason="po_current_values")


# In every mode that may run C, and before anything is told to work in place.
optdb.register("po_current_values", po_current_values, "minimum_compile", "cxx_only", position=49.4)
