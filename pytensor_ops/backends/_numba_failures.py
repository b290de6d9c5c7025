"""Makes a failed call of one of our Ops end under Numba as it does under the C linker.

Numba returns from an exception without releasing a frame's arrays, so each failure would leak the
inputs and all that had been computed. So the functions that lead to one of our calls are compiled
by a pipeline that releases them. Each of those has our Op's key in its own cache key, so code that
other graphs share is never touched.
"""

from collections.abc import Iterator
from typing import Any
from weakref import WeakSet

from numba.core import ir
from numba.core.compiler import CompilerBase, DefaultPassBuilder
from numba.core.compiler_machinery import register_pass
from numba.core.dispatcher import Dispatcher
from numba.core.lowering import Lower
from numba.core.typed_passes import NativeLowering

from pytensor_ops import _compat

# Our intrinsics, and the functions that are known to lead to one.
MAY_FAIL: WeakSet[Any] = WeakSet()


class _ReleasingLower(Lower):
    def lower_call(self, result_type: Any, call: Any) -> Any:
        kind, builder = self.typeof(call.func.name), self.builder
        callee = getattr(kind, "dispatcher", None) or getattr(kind, "typing_key", None)
        if callee not in MAY_FAIL:
            return super().lower_call(result_type, call)

        # Any return that is emitted inside a call is that of its failure.
        def release_and_return(status: Any) -> Any:
            self._release_variables(call)
            return type(builder).ret(builder, status)

        builder.ret = release_and_return
        try:
            return super().lower_call(result_type, call)
        finally:
            del builder.ret

    def _release_variables(self, call: Any) -> None:
        statements, values = _compat.lowering_state(self)
        live = set()
        for statement in statements:
            if isinstance(statement, ir.Assign):
                if statement.value is call:
                    break
                live.add(statement.target.name)
            elif isinstance(statement, ir.Del):
                live.discard(statement.value)
        # A variable of one block has a value, which Numba keeps after its death and after that
        # block. Any other has a slot, which is null while it is dead.
        held = {name: value for name, value in values.items() if name in live}
        held |= {n: self.builder.load(slot) for n, slot in self.varmap.items() if n not in values}
        for name, value in held.items():
            self.decref(self.typeof(name), value)


@register_pass(mutates_CFG=True, analysis_only=False)
class _ReleasingLowering(NativeLowering):
    _name = "pytensor_ops_lowering"
    lowering_class = _ReleasingLower


class _Pipeline(CompilerBase):
    def define_pipelines(self) -> list[Any]:
        manager = DefaultPassBuilder.define_nopython_pipeline(self.state)
        manager.passes = [
            (_ReleasingLowering if own is NativeLowering else own, description)
            for own, description in manager.passes
        ]
        manager.finalize()
        return [manager]


def _named_in(function: Any) -> Iterator[Any]:
    """The globals and the closure's values that a Python function uses."""
    yield from map(function.__globals__.get, function.__code__.co_names)
    yield from (cell.cell_contents for cell in function.__closure__ or ())


def release_on_failure(function: Dispatcher) -> None:
    """Gives our pipeline to a function, and to each that it calls, if that leads to one of ours."""
    leads: dict[int, bool] = {}

    def visit(value: Any) -> bool:
        if not isinstance(value, Dispatcher):
            return callable(value) and value in MAY_FAIL
        if id(value) not in leads:
            leads[id(value)] = False  # In case it calls itself.
            # A list, so that every callee is visited.
            leads[id(value)] = any([visit(callee) for callee in _named_in(value.py_func)])
            if leads[id(value)]:
                MAY_FAIL.add(value)
                _compat.use_pipeline(value, _Pipeline)
        return leads[id(value)]

    # With another version, a leak is better than a double free.
    if _compat.knows_numbas_lowering():
        visit(function)
