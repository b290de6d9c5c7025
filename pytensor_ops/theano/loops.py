"""In place of `theano.scan` and its kin, which take PyTensor's arguments in the same order.

Each returns `(outputs, updates)`. Every random stream that a step reads draws anew at each step.
"""

import warnings
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import pytensor
from pytensor.scan import views
from pytensor.scan.basic import get_updates_and_outputs
from pytensor.scan.utils import until

from pytensor_ops.theano._arguments import variables_in
from pytensor_ops.theano.graph import shared_inputs
from pytensor_ops.theano.variables import set_default_update

__all__ = ["OrderedUpdates", "foldl", "foldr", "map", "reduce", "scan"]


class OrderedUpdates(OrderedDict[Any, Any]):
    """A dict of updates, which `+` joins with another dict or with a list of pairs."""

    def __add__(self, other: Any) -> "OrderedUpdates":
        other = dict(other)
        if clashes := [v for v in other if v in self and self[v] is not other[v]]:
            raise KeyError(f"{clashes[0]} has two different updates")
        return OrderedUpdates([*self.items(), *other.items()])

    def __radd__(self, other: Any) -> "OrderedUpdates":
        return OrderedUpdates(other) + self


def _as_in_theano(loop: Callable[..., Any]) -> Callable[..., tuple[Any, OrderedUpdates]]:
    def run(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, OrderedUpdates]:
        """PyTensor's function of this name, as the module's docstring describes."""
        self_updating = []

        def step(*arguments: Any) -> Any:
            # PyTensor would follow only the default updates of variables that the step creates.
            condition, outputs, updates = get_updates_and_outputs(fn(*arguments))
            roots = variables_in(outputs, condition, list(updates.values()))
            for variable in shared_inputs(roots, arguments):
                if variable.default_update is not None and variable not in updates:
                    updates[variable] = variable.default_update
                    self_updating.append(variable)
            stop = None if condition is None else until(condition)
            parts = [part for part in (outputs, updates, stop) if part]
            return parts[0] if len(parts) == 1 else parts

        with warnings.catch_warnings():
            for message in ("Scan return signature", "Setting default_update"):
                warnings.filterwarnings("ignore", message, DeprecationWarning)
            outputs, updates = loop(step, *args, **kwargs)
        for variable in self_updating:
            # PyTensor has cleared the default update of a variable that this step created. One
            # from a loop inside the step still has that loop's, which means nothing out here.
            if variable.default_update is None or hasattr(variable.tag, "made_in_a_loop"):
                variable.tag.made_in_a_loop = True
                set_default_update(variable, updates[variable])
        return outputs, OrderedUpdates(updates)

    run.__name__ = run.__qualname__ = loop.__name__
    return run


scan = _as_in_theano(pytensor.scan)
map = _as_in_theano(views.map)
reduce = _as_in_theano(views.reduce)
foldl = _as_in_theano(views.foldl)
foldr = _as_in_theano(views.foldr)
