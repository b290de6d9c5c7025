"""The looser forms in which Theano took its arguments."""

from typing import Any

from pytensor_ops.ops._arguments import Arguments


def either(args: Arguments, **names: Any) -> Any:
    """The value that was given under an argument's new name or its old one."""
    (new, value), (old, other) = names.items()
    if value is not None and other is not None:
        raise args.error(ValueError, old, f"be left out beside {new}, its newer name", other)
    return other if value is None else value
