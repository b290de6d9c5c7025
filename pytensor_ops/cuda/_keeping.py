"""Gives existing shared variables the storage of a `po.shared` one."""

import gc
from collections.abc import Iterable
from typing import Any

import numpy as np
from pytensor.compile import Function
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable
from pytensor.link.basic import Container, JITLinker, PerformLinker
from pytensor.link.vm import VMLinker
from pytensor.tensor.random.type import RandomGeneratorType
from pytensor.tensor.sharedvar import TensorSharedVariable

from pytensor_ops._shared import DeviceSharedVariable, Storage
from pytensor_ops.ops._arguments import Arguments


def _refuse() -> None:
    raise RuntimeError(
        "this function was compiled before cuda.keep_on_device moved a shared variable that it"
        " uses, and could read an old value. Compile it again."
    )


def _can_follow(function: Function) -> bool:
    """C code cannot, since its graph lacks what rewrites/shared_values.py would have added."""
    linker = function.maker.linker
    runs_python = isinstance(linker, VMLinker) and linker.c_thunks is False
    return runs_python or isinstance(linker, JITLinker | PerformLinker)


def _link_again(function: Function) -> None:
    """A linker binds a function to its variables' storage. The rewritten graph can stay."""
    fresh = function.maker.create(function.input_storage)
    fresh.name, fresh.trust_input = function.name, function.trust_input
    for slot in Function.__slots__:
        setattr(function, slot, getattr(fresh, slot))


def _arrays_among(variables: Any) -> list[TensorSharedVariable]:
    args = Arguments("cuda.keep_on_device")
    if isinstance(variables, Variable) or not isinstance(variables, Iterable):
        variables = [variables]
    arrays = []
    for variable in variables:
        if isinstance(variable, TensorSharedVariable):
            arrays.append(variable)
        elif not (
            isinstance(variable, SharedVariable) and isinstance(variable.type, RandomGeneratorType)
        ):
            raise args.error(TypeError, "variables", "be shared variables of arrays", variable)
    return arrays


def keep_on_device(variables: SharedVariable | Iterable[SharedVariable]) -> None:
    """Make existing shared variables stay on the GPU between calls, as those of `po.shared` do.

    Use it for variables that another package makes, such as pytensor-ml's parameters and its
    optimisers' state. It needs no GPU, and the variables still work in every other mode.

    Functions that were compiled earlier follow the change. The exception is one that runs C code,
    as in the "CVM" mode: it raises a RuntimeError when called, and must be compiled again.

    Parameters
    ----------
    variables : shared variable, or iterable of them
        Such as ``function.get_shared()``. Random generators are accepted, and stay on the host.

    Examples
    --------
    >>> import numpy as np, pytensor, pytensor_ops as po
    >>> w = pytensor.shared(np.ones(2))
    >>> step = pytensor.function([], updates={w: 3 * w}, mode="CUDA")
    >>> po.cuda.keep_on_device(step.get_shared())
    >>> step(), step(), w.get_value()
    ([], [], array([9., 9.]))
    """
    arrays = _arrays_among(variables)
    # Holding the old lists keeps their ids from being reused.
    old = {id(v.container.storage): v.container.storage for v in arrays}
    new = {key: Storage(np.asarray(cell[0])) for key, cell in old.items() if type(cell) is list}
    if not new:
        return
    # PyTensor keeps no record of the functions that use a variable, so they must be searched for.
    gc.unfreeze()  # Frozen objects are not listed.
    gc.collect()
    holders = [x for x in gc.get_objects() if issubclass(type(x), Container | Function)]
    functions = [x for x in holders if isinstance(x, Function) and hasattr(x, "input_storage")]
    functions = [f for f in functions if any(id(c.storage) in new for c in f.input_storage)]
    for container in [*holders, *(variable.container for variable in arrays)]:
        if (key := id(getattr(container, "storage", None))) in new:
            container.storage = new[key]
    for variable in arrays:
        if type(variable) is TensorSharedVariable:  # A subclass is its owner's, and must stay.
            variable.__class__ = DeviceSharedVariable
    # All of them refuse first, so that an interruption leaves none with the old storage.
    for function in functions:
        function.vm = _refuse
    for function in filter(_can_follow, functions):
        _link_again(function)
