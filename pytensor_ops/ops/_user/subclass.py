"""What happens when a user defines a subclass of KernelOp, and when they construct one."""

import inspect
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pytensor_ops.ops._arguments import Arguments
from pytensor_ops.ops._user.definition import ATTRIBUTES, CODE, plain
from pytensor_ops.ops._user.origins import find_origin


def find_props(cls: Any, base: type) -> None:
    """They are the annotated attributes, unless the class lists `__props__` itself."""
    if "__props__" not in vars(cls):
        annotated = inspect.get_annotations(cls).items()
        new = [name for name, kind in annotated if "ClassVar" not in str(kind)]
        names = dict.fromkeys([*cls.__props__, *(name for name in new if name not in ATTRIBUTES)])
        cls.__props__ = tuple(names)
    for name in cls.__props__:
        if name not in ATTRIBUTES and hasattr(base, name):
            raise TypeError(f"{cls.__name__}: KernelOp uses the name '{name}', so a prop cannot")


def find_texts(cls: Any) -> None:
    """Notes where each text is. A file is read now, so that its text travels with the class."""
    frame: Any = sys._getframe(1)
    while frame.f_code.co_name in ("__init_subclass__", "__new__"):
        frame = frame.f_back
    cls.origins = dict(cls.origins)
    for name in vars(cls).keys() & set(ATTRIBUTES):
        value = vars(cls)[name]
        if name in CODE and isinstance(value, os.PathLike):
            cls.origins[name] = os.fspath(value), 1
            setattr(cls, name, Path(value).read_text(encoding="utf-8"))
        else:
            cls.origins[name] = find_origin(frame, name, value if isinstance(value, str) else "")


def bind_props(cls: Any, values: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
    """From a constructor's arguments. A class's own value is the default."""
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    constructor = inspect.Signature([inspect.Parameter(name, kind) for name in cls.__props__])
    try:
        given = constructor.bind_partial(*values, **named).arguments
    except TypeError as error:
        raise TypeError(f"{cls.__name__}: {error}; its props are {cls.__props__}") from None
    annotations: dict[str, Any] = {}
    for ancestor in reversed(cls.__mro__):
        annotations |= inspect.get_annotations(ancestor)
    args, props = Arguments(cls.__name__), {}
    for name in cls.__props__:
        if name not in given and not hasattr(cls, name):
            continue  # The class's own constructor may set it.
        value = plain(given[name] if name in given else getattr(cls, name))
        # Or else `1 / gamma` would divide integers when gamma is given as 2.
        if annotations.get(name) in (float, "float") and not isinstance(value, float):
            value = args.real(name, value)
        elif annotations.get(name) in (int, "int"):
            value = args.integer(name, value, least=-(2**50))
        props[name] = value
    return props
