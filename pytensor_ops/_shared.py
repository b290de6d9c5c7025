"""Shared variables whose value can stay on the GPU between calls."""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.tensor import TensorType
from pytensor.tensor.sharedvar import TensorSharedVariable


class Storage(list[Any]):
    """A container's one slot, which always holds an ndarray, and any copy on a device.

    Whoever reads the slot may write to that array, so reading drops the device's copy. C code
    goes past these methods: `Current` reads for it, and its writes change the slot's identity.
    """

    def __init__(self, value: np.ndarray) -> None:
        super().__init__([value])
        self._on_device: Any = None
        self._copy_of: Any = None
        self._is_stale = False
        # Gives the array by which CUDA graphs know the variable, for as long as any does.
        self.home: Callable[[], Any] = lambda: None

    def set_home(self, array: Any) -> None:
        self.home = weakref.ref(array)

    def claim(self, array: Any, writes: bool) -> bool:
        """Whether this array holds the value. If so, `writes` says that it is about to change."""
        if self._on_device is not array or list.__getitem__(self, 0) is not self._copy_of:
            return False
        self._is_stale |= writes
        return True

    def on_device(self) -> Any:
        if super().__getitem__(0) is not self._copy_of:
            self.keep(None, newer=False)
        return self._on_device

    def keep(self, array: Any, newer: bool) -> None:
        self._on_device, self._is_stale = array, newer
        self._copy_of = None if array is None else super().__getitem__(0)

    def peek(self) -> Any:
        """The value, which the caller must not write to."""
        if (array := self.on_device()) is not None and self._is_stale:
            super().__setitem__(0, array.get())
            self.keep(array, newer=False)
        return super().__getitem__(0)

    def __getitem__(self, index: Any) -> Any:
        if self._on_device is not None:
            self.peek()
            self.keep(None, newer=False)
        return super().__getitem__(index)

    def __setitem__(self, index: Any, value: Any) -> None:
        super().__setitem__(index, value)
        self.keep(None, newer=False)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return Storage, (self.peek(),)


class DeviceSharedVariable(TensorSharedVariable):
    def get_value(self, borrow: bool = False, return_internal_type: bool = False) -> Any:
        return self.container.value if borrow else np.array(self.container.storage.peek())


def shared(
    value: Any, name: str | None = None, *, shape: tuple[int | None, ...] | None = None
) -> TensorSharedVariable:
    """Make a shared variable that stays on the GPU between calls in the "CUDA" mode.

    In every other mode it acts as `pytensor.shared` does, and needs no GPU. `get_value` and
    `set_value` take NumPy arrays, and a pickle holds one.

    Parameters
    ----------
    value : array_like
        The first value, which is copied. It sets the type and the rank.
    name : str, optional
    shape : tuple of int or None, optional
        Sizes that every later value must have too. By default all may change.

    Returns
    -------
    TensorSharedVariable

    Examples
    --------
    >>> import numpy as np, pytensor, pytensor_ops as po
    >>> w = po.shared(np.ones(2), "w")
    >>> pytensor.function([], updates={w: 3 * w})()
    []
    >>> w.get_value()
    array([3., 3.])
    """
    array = None if isinstance(value, Variable | np.ma.MaskedArray) else np.array(value)
    if array is None or array.dtype.kind not in "biufc":
        raise TypeError(f"shared: value must be an array of numbers, got {type(value).__name__}")
    sizes = (None,) * array.ndim if shape is None else tuple(shape)
    fits = all(n in (None, size) for n, size in zip(sizes, array.shape, strict=False))
    if len(sizes) != array.ndim or not fits:
        raise ValueError(f"shared: shape must agree with the value's {array.shape}, got {shape}")
    kind = TensorType(array.dtype.name, shape=sizes)
    variable = DeviceSharedVariable(type=kind, value=array, strict=False, name=name)
    variable.container.storage = Storage(variable.container.value)
    return variable
