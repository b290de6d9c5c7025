"""The looser forms in which Theano took its arguments."""

from collections.abc import Iterable
from typing import Any

from pytensor.compile import In, Out
from pytensor.graph.basic import Variable

from pytensor_ops.ops._arguments import Arguments


def either(args: Arguments, **names: Any) -> Any:
    """The value that was given under an argument's new name or its old one."""
    (new, value), (old, other) = names.items()
    if value is not None and other is not None:
        raise args.error(ValueError, old, f"be left out beside {new}, its newer name", other)
    return other if value is None else value


def static_shape(function: str, broadcastable: Iterable[Any]) -> tuple[int | None, ...]:
    """From Theano's flags, which PyTensor would read as sizes if they are written 0 and 1."""
    flags = [Arguments(function).flag("each entry of broadcastable", b) for b in broadcastable]
    return tuple(1 if flag else None for flag in flags)


def variables_in(*values: Any) -> list[Variable]:
    """Those among the values, and in their lists. PyTensor reports whatever else is there."""
    found = []
    for value in values:
        if isinstance(value, list | tuple):
            found += variables_in(*value)
        elif isinstance(value, In | Out):
            found.append(value.variable)
        elif isinstance(value, Variable):
            found.append(value)
    return found
