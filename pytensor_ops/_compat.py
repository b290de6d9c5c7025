"""Every difference between versions of PyTensor, and every private name of PyTensor or Numba.

A new release of either is most likely to break this file. tests/test_layout.py keeps such code out
of the others. Nothing here imports Numba until it is called.
"""

from collections.abc import Callable, Sequence
from copy import copy
from typing import Any

from pytensor.compile import mode as modes
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.graph.replace import _vectorize_node
from pytensor.tensor import blas, subtensor
from pytensor.tensor.elemwise import Elemwise

# PyTensor: differences between 3.0 and 3.4

try:
    from pytensor.conditional.op import IfElse
except ImportError:
    from pytensor.ifelse import IfElse  # noqa: F401

# In 3.4 an inner graph is frozen, and is rewritten in the outer function's mode. In 3.0 it is
# mutable, and each linker rewrites it in a mode of its own.
MODE_REACHES_INNER_GRAPHS = hasattr(OpFromGraph, "clone_with_inner_graph")

# 3.4 has no Ger. Nothing is an instance of ().
Ger = getattr(blas, "Ger", ())

# Each Op that writes into an array by integer arrays, with the Op that reads the same places. Only
# 3.0 has the pair for a single vector.
ADVANCED_READERS: dict[type, type] = {
    getattr(subtensor, f"AdvancedIncSubtensor{suffix}"): getattr(
        subtensor, f"AdvancedSubtensor{suffix}"
    )
    for suffix in ("", "1")
    if hasattr(subtensor, f"AdvancedSubtensor{suffix}")
}
READERS = {subtensor.IncSubtensor: subtensor.Subtensor} | ADVANCED_READERS


def reader_of(writer: Any) -> Op:
    """The Op that reads the places that an IncSubtensor of any kind writes."""
    reader = READERS[type(writer)]
    return reader() if reader.__name__.endswith("1") else reader(writer.idx_list)


def index_entries(op: Any) -> Sequence[Any]:
    """The `idx_list`, which 3.0's Ops for a single vector lack."""
    return getattr(op, "idx_list", None) or [0]


def fixed_axis(op: Any) -> int | None:
    """That of a Join or a Split. It is None in 3.0, where the axis is an input."""
    return getattr(op, "axis", None)


def node_and_shapes(arguments: Sequence[Any]) -> tuple[Apply, list[Any]]:
    """From the arguments of `infer_shape`, which 3.0 starts with the graph."""
    return arguments[-2], list(arguments[-1])


def branches(op: Op) -> list[Any]:
    """The graphs inside a lazy `ifelse`, which only 3.4 has."""
    return list(getattr(op, "inner_graphs", {}).values())


def mutable_inner_graph(op: Any) -> FunctionGraph:
    """A copy, since other functions may hold the Op too."""
    return op.fgraph.unfreeze() if MODE_REACHES_INNER_GRAPHS else op.fgraph.clone()


def with_inner_graph(op: Any, rewrite: Callable[[FunctionGraph], Any]) -> Op:
    """A copy of a `scan` or an `OpFromGraph`, after `rewrite` has changed its inner graph."""
    inner = mutable_inner_graph(op)
    rewrite(inner)
    if MODE_REACHES_INNER_GRAPHS:
        return op.clone_with_inner_graph(inner)
    changed = copy(op)
    changed.fgraph = inner
    changed._frozen_fgraph = inner.freeze()  # Equality goes by this.
    changed._fn = changed._fn_wrapped = None
    return changed


def rewrite_inner_graphs_as_for_jax(linker: type) -> None:
    """That is, with nothing working in place. In 3.0 the linker must see to it itself."""
    if MODE_REACHES_INNER_GRAPHS:
        from pytensor.compile.rewriting import rewrite_ofg_inner_graph
        from pytensor.scan.rewriting.inner_graph import rewrite_scan_inner_graph

        for rewrite in (rewrite_ofg_inner_graph, rewrite_scan_inner_graph):
            rewrite.register(linker, rewrite.dispatch(modes.JAXLinker))


# PyTensor: private names

register_vectorize = _vectorize_node.register


def drop_generated_methods(cls: type) -> None:
    """Those that PyTensor's metaclass writes for `__props__`, which would hide a base class's."""
    for name in ("__eq__", "__hash__", "__str__", "_props", "_props_dict"):
        if getattr(vars(cls).get(name), "__qualname__", "").startswith("MetaType."):
            delattr(cls, name)


def set_default_update(variable: Any, update: Any) -> None:
    """Without the warning that PyTensor has deprecated it, on which Theano's streams depend."""
    variable._default_update = update


def mode_of(fgraph: FunctionGraph) -> modes.Mode:
    """The mode that a graph is being rewritten for. 3.0 does not always say."""
    return modes.get_mode(getattr(fgraph, "_compile_mode", None))


def check_broadcast(op: Any, node: Apply, *values: Any) -> None:
    """Raises the Op's own error if a size of 1 that is not static would have to broadcast."""
    op._check_runtime_broadcast(node, *values)


def check_elementwise_broadcast(node: Apply, arrays: Sequence[Any]) -> None:
    check_broadcast(Elemwise, node, arrays)


def core_node(node: Apply) -> tuple[Apply, list[Any]]:
    """A node of a Blockwise's core Op, and stand-ins for the inputs that it may have wrapped."""
    core, inputs = node.op._create_dummy_core_node(node.inputs, return_dummy_inputs=True)
    return core, inputs


# Numba: private names


def llvm_value(array: Any) -> Any:
    """Of what `context.make_array` gives."""
    return array._getvalue()


def knows_numbas_lowering() -> bool:
    """Whether the two functions below have been checked against the installed version."""
    import numba

    return bool((0, 65) <= numba.version_info.short <= (0, 68))


def use_pipeline(dispatcher: Any, pipeline: type) -> None:
    """As if a function that has not been compiled yet had been given `pipeline_class`."""
    dispatcher._compiler.pipeline_class = pipeline


def lowering_state(lower: Any) -> tuple[Sequence[Any], dict[str, Any]]:
    """The statements of the block being lowered, and the values of its own variables."""
    return lower._cur_ir_block.body, lower._blk_local_varmap
