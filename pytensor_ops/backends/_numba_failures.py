"""Makes a failed call under Numba end as it does under the C linker.

Numba returns from an exception without releasing a frame's arrays, so each failure would leak the
inputs and all that had been computed. And it turns a Ctrl-C that arrives as it hands back arrays
into a SystemError. Neither has a hook, so these wrap Numba's lowering and PyTensor's error report.
"""

import sys
from typing import Any

import numba
from numba.core import ir
from numba.core.lowering import Lower
from pytensor.link import basic
from wrapt import patch_function_wrapper, wrap_function_wrapper

# Ours, and those of PyTensor's functions that run a graph. Other calls are compiled as ever.
_MAY_FAIL = {
    "call_native",
    "inline_or_native",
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
    live = set()
    for step in lower._cur_ir_block.body:
        if isinstance(step, ir.Assign):
            if step.value is call:
                break
            live.add(step.target.name)
        elif isinstance(step, ir.Del):
            live.discard(step.value)
    # A variable of one block has a value, which Numba keeps after its death and after that block.
    # Any other has a slot, which is null while it is dead.
    values = lower._blk_local_varmap
    held = {name: value for name, value in values.items() if name in live}
    held |= {n: lower.builder.load(slot) for n, slot in lower.varmap.items() if n not in values}
    for name, value in held.items():
        lower.decref(lower.typeof(name), value)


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


# It relies on Numba's private state. With another version a leak is better than a double free.
if (0, 65) <= numba.version_info.short <= (0, 68):
    wrap_function_wrapper(Lower, "lower_call", _lower_call)


@patch_function_wrapper(basic, "raise_with_op")
def _raise_with_op(original: Any, _: Any, args: Any, kwargs: Any) -> Any:
    error = sys.exception()
    while isinstance(error, SystemError):
        error = error.__cause__
    if isinstance(error, KeyboardInterrupt):
        raise error from None
    return original(*args, **kwargs)
