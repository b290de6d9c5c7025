"""PyTensor's scalar Ops, computed by NumPy for the steps that run on the host.

Their own `perform` uses Python's numbers, which raise on a division by zero, do not wrap around as
a small integer should, and take at most 32 operands.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from importlib import import_module
from typing import Any

import numpy as np
from pytensor import scalar as ps
from pytensor.graph.basic import Apply, Constant
from pytensor.scalar.loop import ScalarLoop
from pytensor.tensor.elemwise import Elemwise

from pytensor_ops import _compat

Function = Callable[..., list[np.ndarray]]


def _power(base: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    """NumPy refuses an integer's negative power. As in the kernels, it is 0 unless 1 or -1."""
    if np.result_type(base, exponent).kind not in "iu":
        return np.power(base, exponent)
    whole = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (abs(base) != 1), 0, whole)


_WITHOUT_A_UFUNC: dict[type, Callable[..., Any]] = {
    ps.Cast: lambda x: x,
    ps.Clip: lambda x, low, high: np.where(x < low, low, np.where(x > high, high, x)),
    ps.Identity: lambda x: x,
    ps.Pow: _power,
    ps.Second: lambda _, x: x,
}


def _numpy_function(op: Any, count: int) -> Callable[..., Any]:
    if type(op) in _WITHOUT_A_UFUNC:
        return _WITHOUT_A_UFUNC[type(op)]
    name, takes, _ = getattr(op, "nfunc_spec", None) or ("", 0, 0)
    module, _, name = name.rpartition(".")
    function = getattr(import_module(module or "numpy"), name, None)
    if function is None:
        # With NumPy's scalars, which a plain `frompyfunc` would turn into Python's.
        def each(*arrays: np.ndarray) -> Any:
            together = np.broadcast(*arrays)
            results = np.array([op.impl(*values) for values in together])
            return results.reshape(together.shape)

        return each
    return function if takes == count else lambda *operands: reduce(function, operands)


def _single(op: Any, count: int, dtype: np.dtype) -> Function:
    function = _numpy_function(op, count)
    # As in the kernels, a float result is computed in its own type, also from small integers.
    promotes = dtype.kind == "f" and not isinstance(op, ps.Switch)

    def run(*operands: np.ndarray) -> list[np.ndarray]:
        if promotes:
            operands = tuple(x.astype(dtype) if x.dtype.kind in "biu" else x for x in operands)
        return [np.asarray(function(*operands)).astype(dtype)]

    return run


def _looping(op: Any) -> Function:
    """A ScalarLoop, on all the elements at once. One that has ended keeps its values."""
    body, count = _of_graph(op.fgraph), len(op.fgraph.outputs) - op.is_while

    def run(steps: np.ndarray, *operands: np.ndarray) -> list[np.ndarray]:
        carried, done = list(operands[:count]), np.array(False)
        for step in range(np.max(steps, initial=0)):
            if not (running := ~done & (step < steps)).any():
                break
            new = body(*carried, *operands[count:])
            carried = [np.where(running, *pair) for pair in zip(new, carried, strict=False)]
            done = done | (running & new[-1]) if op.is_while else done
        return carried + [done] * op.is_while

    return run


def _function(op: Any, count: int, dtypes: Sequence[str]) -> Function:
    if isinstance(op, ScalarLoop):
        return _looping(op)
    if isinstance(op, ps.Composite):
        return _of_graph(op.fgraph)
    return _single(op, count, np.dtype(dtypes[0]))


def _of_graph(graph: Any) -> Function:
    steps = [
        (node, _function(node.op, len(node.inputs), [v.dtype for v in node.outputs]))
        for node in graph.toposort()
    ]
    constants = {v: np.asarray(v.data, v.dtype) for v in graph.variables if isinstance(v, Constant)}

    def run(*operands: np.ndarray) -> list[np.ndarray]:
        values = constants | dict(zip(graph.inputs, operands, strict=True))
        for node, step in steps:
            values.update(zip(node.outputs, step(*map(values.get, node.inputs)), strict=True))
        return [values[v] for v in graph.outputs]

    return run


def suits(op: Any) -> bool:
    """Whether it is elementwise, and made of Ops that NumPy can compute."""
    op = op.scalar_op if isinstance(op, Elemwise) else op
    if isinstance(op, ps.Composite | ScalarLoop):
        return all(suits(node.op) for node in op.fgraph.apply_nodes)
    return isinstance(op, ps.ScalarOp) and op.nout == 1 and not hasattr(op, "fgraph")


def evaluator(node: Apply) -> Callable[..., list[Any]]:
    is_tensor = isinstance(node.op, Elemwise)
    op = node.op.scalar_op if is_tensor else node.op
    function = _function(op, len(node.inputs), [v.dtype for v in node.outputs])

    def run(*inputs: Any) -> list[Any]:
        arrays = [np.asarray(x, v.dtype) for x, v in zip(inputs, node.inputs, strict=True)]
        if is_tensor:
            _compat.check_elementwise_broadcast(node, arrays)
        shape = np.broadcast_shapes(*(x.shape for x in arrays))
        with np.errstate(all="ignore"):
            results = [np.array(np.broadcast_to(y, shape)) for y in function(*arrays)]
        return results if is_tensor else [y[()] for y in results]

    return run
