"""In place of `theano.function` and `theano.shared`."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pytensor
from pytensor.compile import SharedVariable
from pytensor.graph.basic import Variable
from pytensor.tensor.sharedvar import TensorSharedVariable

from pytensor_ops import _shared
from pytensor_ops.theano._arguments import static_shape, variables_in
from pytensor_ops.theano._lasagne_norm import using_our_norms
from pytensor_ops.theano.calls import Function, In, Param
from pytensor_ops.theano.configuration import resolved_mode, uses_cuda
from pytensor_ops.theano.graph import shared_inputs
from pytensor_ops.theano.variables import Shared, SharedOnDevice

__all__ = ["In", "Param", "function", "shared"]

Pairs = list[tuple[Any, Any]]


def shared(
    value: Any,
    name: str | None = None,
    strict: bool = False,
    allow_downcast: bool | None = None,
    *,
    borrow: bool = False,
    broadcastable: Sequence[bool] | None = None,
    target: str | None = None,
) -> SharedVariable:
    """Make a shared variable. If the configured mode is "CUDA", an array stays on the GPU.

    Parameters
    ----------
    value, name, strict, allow_downcast, borrow
        As for `pytensor.shared`.
    broadcastable : sequence of bool, optional
        Which axes always have size 1. As in Theano, 0 and 1 are flags and not sizes.
    target : str, optional
        "cpu" keeps the value on the host.

    Returns
    -------
    SharedVariable

    Examples
    --------
    >>> import numpy as np
    >>> from pytensor_ops.theano.compile import shared
    >>> shared(np.ones((1, 3)), broadcastable=(1, 0)).broadcastable
    (True, False)
    """
    options: dict[str, Any] = {"borrow": borrow}
    if broadcastable is not None and np.ndim(value) + len(broadcastable):
        options["shape"] = static_shape("shared", broadcastable)
    variable = pytensor.shared(value, name, strict, allow_downcast, **options)
    if type(value) is np.ndarray and value.ndim and target != "cpu" and uses_cuda():
        variable = _shared.shared(value, name, shape=variable.type.shape)
        variable.container.strict, variable.container.allow_downcast = strict, allow_downcast
        variable.__class__ = SharedOnDevice
    elif type(variable) is TensorSharedVariable:
        variable.__class__ = Shared
    return variable


def _pairs(given: Any) -> Pairs:
    """PyTensor would use up an iterator, such as a `zip`, in checking it, and then ignore it."""
    return list(given.items() if isinstance(given, Mapping) else given or ())


def _merged_copies(roots: list[Variable], updates: Pairs, givens: Pairs) -> Pairs:
    """Replacements that leave one of each set of shared variables that `clone` has made.

    They hold the same array, so one's update could otherwise overwrite it while another is read.
    """
    updated, replaced = {old for old, _ in updates}, {old for old, _ in givens}
    copies: dict[int, list[SharedVariable]] = {}
    for variable in shared_inputs([*roots, *updated], replaced):
        if variable not in replaced:
            copies.setdefault(id(variable.container), []).append(variable)
    pairs = []
    for group in copies.values():
        kept = max(group, key=lambda v: (v in updated, v.default_update is not None))
        pairs += [(v, kept) for v in group if v is not kept and v not in updated]
    return pairs


def function(
    inputs: Sequence[Any],
    outputs: Any = None,
    mode: Any = None,
    updates: Any = None,
    givens: Any = None,
    no_default_updates: Any = False,
    accept_inplace: bool = False,
    name: str | None = None,
    rebuild_strict: bool = True,
    allow_input_downcast: bool | None = None,
    profile: Any = None,
    on_unused_input: str | None = None,
) -> Any:
    """Compile a function, with our Ops for Lasagne's batch norm.

    Parameters
    ----------
    inputs : list of Variable or In
        An `In` may have a default `value`.
    outputs : Variable, list or dict, optional
        The results come in the same form.
    mode : str or Mode, optional
        If the configured mode is "NATIVE" or "CUDA", then "FAST_RUN" means that one.
    updates, givens, no_default_updates, accept_inplace, name, rebuild_strict
        As for `pytensor.function`.
    allow_input_downcast, profile, on_unused_input
        As for `pytensor.function`.

    Returns
    -------
    callable

    Examples
    --------
    >>> from pytensor_ops.theano.compile import function, shared
    >>> count = shared(0)
    >>> step = function([], count, updates=zip([count], [count + 1]))
    >>> [int(step()) for _ in range(3)]
    [0, 1, 2]
    """
    keys = None
    if isinstance(outputs, Mapping):
        keys, outputs = list(outputs), list(outputs.values())
    updates, givens = _pairs(updates), _pairs(givens)
    roots = variables_in(outputs, [new for _, new in updates + givens])
    named = variables_in(inputs, [old for old, _ in givens])
    givens = _merged_copies(roots, updates, givens) + givens
    with using_our_norms(roots, named), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The no_default_updates parameter", DeprecationWarning)
        compiled = pytensor.function(
            inputs,
            outputs,
            mode=resolved_mode(mode),
            updates=updates,
            givens=givens,
            no_default_updates=no_default_updates,
            accept_inplace=accept_inplace,
            name=name,
            rebuild_strict=rebuild_strict,
            allow_input_downcast=allow_input_downcast,
            profile=profile,
            on_unused_input=on_unused_input,
        )
    has_defaults = any(isinstance(given, In) and given.default is not None for given in inputs)
    return Function(compiled, inputs, keys) if has_defaults or keys is not None else compiled
