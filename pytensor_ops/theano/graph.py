"""In place of `theano.clone` and `theano.gof.graph`."""

from collections.abc import Iterable
from typing import Any

from pytensor.compile import SharedVariable
from pytensor.graph import traversal
from pytensor.graph.basic import Apply, Variable, equal_computations
from pytensor.graph.replace import clone_replace

__all__ = ["ancestors", "clone", "inputs", "io_toposort", "is_same_graph"]


def clone(output: Any, replace: Any = None, strict: bool = True, share_inputs: bool = True) -> Any:
    """Copy a graph, with some of its variables replaced.

    Parameters
    ----------
    output : Variable or list of Variable
    replace : dict or pairs, optional
        From old variables to new ones.
    strict : bool
        Whether each new variable must have the old one's type.
    share_inputs : bool
        If False the inputs are copied too. A shared variable's copy holds the same value as the
        original at all times, but has a `default_update` of its own.

    Returns
    -------
    Variable or list of Variable

    Examples
    --------
    >>> import pytensor.tensor as pt
    >>> from pytensor_ops.theano.graph import clone
    >>> x = pt.dscalar()
    >>> float(clone(x + 1, {x: 2 * x}).eval({x: 3}))
    7.0
    """
    return clone_replace(
        output, dict(replace or {}), rebuild_strict=strict, copy_inputs_over=share_inputs
    )


def ancestors(variable_list: Iterable[Variable], blockers: Any = None) -> list[Variable]:
    """The variables, and all that they are computed from, without looking behind `blockers`."""
    # In Theano's order: depth first, from the last variable, and from each node's first input.
    seen: dict[Variable, None] = {}
    stack, stops = list(variable_list), set(blockers or ())
    while stack:
        if (variable := stack.pop()) not in seen:
            seen[variable] = None
            if variable.owner and variable not in stops:
                stack += reversed(variable.owner.inputs)
    return list(seen)


def inputs(variable_list: Iterable[Variable], blockers: Any = None) -> list[Variable]:
    """Those `ancestors` that no node computes. Old code saved its parameters in this order."""
    return [variable for variable in ancestors(variable_list, blockers) if not variable.owner]


def io_toposort(inputs: Iterable[Variable], outputs: Iterable[Variable]) -> list[Apply]:
    """The nodes between the inputs and the outputs, each after those that it reads."""
    return list(traversal.toposort(outputs, blockers=inputs))


def is_same_graph(var1: Variable, var2: Variable, givens: Any = None) -> bool:
    """Whether the two apply the same Ops to the same inputs, after the replacements in `givens`."""
    first, second = clone([var1, var2], givens)
    return equal_computations([first], [second])


def shared_inputs(outputs: Iterable[Variable], blockers: Any = ()) -> list[SharedVariable]:
    """The shared variables that the outputs read, and those that their default updates read."""
    found: dict[SharedVariable, None] = {}
    while outputs := list(outputs):
        reached = inputs(outputs, blockers)
        new = [v for v in reached if isinstance(v, SharedVariable) and v not in found]
        found |= dict.fromkeys(new)
        outputs = [v.default_update for v in new if v.default_update is not None]
    return list(found)
