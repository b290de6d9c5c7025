"""What PyTensor's Numba linker does differently for a function that holds our Ops.

PyTensor has no hook for this, so two of its functions are wrapped. That happens only once such a
function is compiled, and other functions then pass straight through.
"""

import sys
from functools import cache
from typing import Any

from pytensor.graph.fg import FunctionGraph
from pytensor.link import basic
from pytensor.link.numba.linker import NumbaLinker
from wrapt import wrap_function_wrapper

from pytensor_ops.backends._numba_failures import release_on_failure
from pytensor_ops.backends._numba_updates import in_parts, late_nodes
from pytensor_ops.ops._base import NativeOp
from pytensor_ops.rewrites._inner import all_nodes, core_op


def _holds_our_ops(fgraph: FunctionGraph) -> bool:
    return any(isinstance(core_op(node), NativeOp) for node in all_nodes(fgraph))


def _jit_compile(original: Any, linker: Any, args: Any, kwargs: Any) -> Any:
    def jit(*args: Any, **kwargs: Any) -> Any:
        release_on_failure(function := original(*args, **kwargs))
        return function

    if late := late_nodes(linker.fgraph):
        return in_parts(linker.fgraph, late, lambda part: jit(linker.fgraph_convert(part)))
    return jit(*args, **kwargs)


def _raise_with_op(original: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """Numba turns a Ctrl-C that arrives as it hands back arrays into a SystemError."""
    error = sys.exception()
    while isinstance(error, SystemError):
        error = error.__cause__
    if isinstance(error, KeyboardInterrupt) and _holds_our_ops(args[0]):
        raise error from None
    return original(*args, **kwargs)


@cache
def install() -> None:
    wrap_function_wrapper(NumbaLinker, "jit_compile", _jit_compile)
    wrap_function_wrapper(basic, "raise_with_op", _raise_with_op)
