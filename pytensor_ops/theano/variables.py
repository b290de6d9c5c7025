"""The classes of the inputs and shared variables that old code creates. Pickles name them.

Old code asks `if not x:` to learn whether a variable was given, which PyTensor's own refuse.
"""

from functools import partial
from typing import Any

import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.compile.ops import view_op
from pytensor.graph.basic import Apply
from pytensor.tensor.sharedvar import TensorSharedVariable

from pytensor_ops import _compat
from pytensor_ops._shared import DeviceSharedVariable


def with_type(x: Any, kind: Any) -> Any:
    """`x` with exactly this type, which may know fewer of its sizes."""
    x = kind.filter_variable(x)
    return x if x.type == kind else Apply(view_op, [x], [kind()]).outputs[0]


def set_default_update(variable: Any, update: Any) -> None:
    """PyTensor refuses one whose type knows a size that the variable's does not."""
    exact = None if update is None else with_type(update, variable.type)
    _compat.set_default_update(variable, exact)


class Input(pt.TensorVariable[Any, Any]):
    def __bool__(self) -> bool:
        return True


class Shared(TensorSharedVariable):
    default_update = SharedVariable.default_update.setter(set_default_update)

    def __bool__(self) -> bool:
        return True


class SharedOnDevice(Shared, DeviceSharedVariable):
    pass


def new_input(kind: pt.TensorType, name: str | None = None) -> Input:
    return Input(kind, None, name=name)


def making_inputs(kind: pt.TensorType) -> pt.TensorType:
    """An equal type, a call of which gives an `Input`."""
    twin = kind.clone()
    vars(twin)["make_variable"] = partial(new_input, kind)
    return twin
