"""Two ways of calling a function that PyTensor has dropped: defaults, and a dict of outputs."""

from collections.abc import Sequence
from typing import Any

import pytensor
from pytensor.compile import SharedVariable
from pytensor.graph.basic import Variable
from pytensor.link.basic import Container


class In(pytensor.In):
    """As PyTensor's, but `value` may be a default for calls that leave the argument out."""

    def __init__(
        self,
        variable: Variable,
        name: str | None = None,
        value: Any = None,
        update: Variable | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        is_state = update is not None or isinstance(value, Container | SharedVariable)
        super().__init__(variable, name, value if is_state else None, update, *args, **kwargs)
        self.default = None if is_state else value


def Param(
    variable: Variable,
    default: Any = None,
    name: str | None = None,
    mutable: bool = False,
    strict: bool = False,
    allow_downcast: bool | None = None,
) -> In:
    """The older spelling of `In`."""
    return In(
        variable, name, default, mutable=mutable, strict=strict, allow_downcast=allow_downcast
    )


class Function:
    """Stands for a compiled function. With `keys`, its results come as a dict."""

    def __init__(self, compiled: Any, inputs: Sequence[Any], keys: Sequence[Any] | None) -> None:
        self._compiled, self._keys = compiled, keys
        self._inputs = [(given.name, getattr(given, "default", None)) for given in inputs]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        values = list(args)
        for name, default in self._inputs[len(args) :]:
            if name not in kwargs and default is None:
                raise TypeError(f"Missing required input: {name or len(values)}")
            values.append(kwargs.pop(name, default))
        results = self._compiled(*values, **kwargs)
        return results if self._keys is None else dict(zip(self._keys, results, strict=True))

    def __getattr__(self, name: str) -> Any:
        # A copy of the compiled function would have lost what this class adds.
        if name.startswith("_") or name == "copy":
            raise AttributeError(f"a function with defaults or a dict of outputs has no {name!r}")
        return getattr(self._compiled, name)
