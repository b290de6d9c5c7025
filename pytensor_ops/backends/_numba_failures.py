"""Makes a failed call under Numba end as it does under the C linker.

Numba returns from an exception without releasing a frame's arrays, so each failure would leak the
inputs and all that had been computed. And it turns a Ctrl-C that arrives as it hands back arrays
into a SystemError. Neither has a hook, so these wrap Numba's lowering and PyTensor's error report.
"""

import sys
from itertools import takewhile
from typing import Any

from numba.core import ir
from numba.core.lowering import Lower
from pytensor.link import basic
from wrapt import patch_function_wrapper

# Ours, and those of PyTensor's functions that run a graph. Other calls are compiled as ever.
_MAY_FAIL = {
    "call_native",
    "native_op",
    "numba_funcified_fgraph",
    "numba_ofg",
    "numba_scan",
    "scan",
}


def _callee(lower: Any, call: Any) -> str:
    kind = lower.typeof(call.func.name)
    function = getattr(kind, "dispatcher", None) or getattr(kind, "typing_key", None)
    return getattr(function, "__name__", "")


def _release_variables(lower: Any, call: Any) -> None:
    before = takewhile(
        lambda step: getattr(step, "value", None) is not call, lower._cur_ir_block.body
    )
    deleted = {step.value for step in before if isinstance(step, ir.Del)}
    # A variable of one block has a value; any other has a slot, which is null while it is dead.
    held = {name: v for name, v in lower._blk_local_varmap.items() if name not in deleted}
    held |= {
        name: lower.builder.load(slot) for name, slot in lower.varmap.items() if name not in held
    }
    for name, value in held.items():
        lower.decref(lower.typeof(name), value)


@patch_function_wrapper(Lower, "lower_call")
def _lower_call(original: Any, lower: Any, args: Any, kwargs: Any) -> Any:
    builder, call = lower.builder, args[-1]
    if _callee(lower, call) not in _MAY_FAIL:
        return original(*args, **kwargs)

    # Any return inside a call is its failure's.
    def release_and_return(status: Any) -> Any:
        _release_variables(lower, call)
        return type(builder).ret(builder, status)

    builder.ret = release_and_return
    try:
        return original(*args, **kwargs)
    finally:
        del builder.ret


@patch_function_wrapper(basic, "raise_with_op")
def _raise_with_op(original: Any, _: Any, args: Any, kwargs: Any) -> Any:
    error = sys.exception()
    while isinstance(error, SystemError):
        error = error.__cause__
    if isinstance(error, KeyboardInterrupt):
        raise error from None
    return original(*args, **kwargs)
