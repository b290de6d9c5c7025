"""In place of `theano.config`, which THEANO_FLAGS and ~/.theanorc set."""

import configparser
import os
import re
import shlex
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pytensor
from pytensor.compile.mode import get_mode

from pytensor_ops import cuda

__all__ = ["config"]

_OUR_MODES = ("NATIVE", "CUDA")
# The names by which old code asks for whatever is fastest.
_FAST_MODES = ("Mode", "FAST_RUN")
# These sections tuned Theano's GPU code and its warnings. Their settings are kept, but do nothing.
_IDLE_SECTIONS = ("cuda", "dnn", "experimental", "gpu", "gpuarray", "lib", "nvcc", "warn")
_SECTIONS = (
    *_IDLE_SECTIONS,
    *("DebugMode", "NanGuardMode", "blas", "cmodule", "compile", "gcc", "optdb", "profiling"),
    *("scan", "tensor", "traceback", "vm"),
)

# The settings that PyTensor does not have, by their dotted names.
_own: dict[str, Any] = {"device": "cpu", "compute_test_value": "off", "force_device": False}
# The mode's name, if it is one that `pytensor.config.mode` takes only as an object.
_mode_names: dict[Any, str] = {}


def _linker_name(mode: Any) -> str | None:
    return getattr(get_mode(mode).linker, "po_name", None)


def uses_cuda() -> bool:
    return _linker_name(None) == "cuda"


def resolved_mode(mode: Any) -> Any:
    """A function that asks for "FAST_RUN" follows the setting too, if that is one of our modes."""
    return None if isinstance(mode, str) and mode in _FAST_MODES and _linker_name(None) else mode


def _set_mode(mode: Any) -> None:
    name, number = mode, re.search(r"\d*$", _own["device"])[0]  # type: ignore[index]
    if _own["device"] != "cpu" and mode in (*_FAST_MODES, "CUDA"):
        mode = cuda.mode(device=int(number or 0))
    elif mode in _OUR_MODES:
        mode = get_mode(mode)
    pytensor.config.mode = mode
    if mode is not name:
        _mode_names[mode] = name


def _get(name: str) -> Any:
    if name == "mode":
        return _mode_names.get(pytensor.config.mode, pytensor.config.mode)
    if name in _own:
        return _own[name]
    if hasattr(pytensor.config, new := name.replace(".", "__")):
        return getattr(pytensor.config, new)
    if name in _SECTIONS or (name.count(".") == 1 and name.startswith("dnn.")):
        return _Section(f"{name}.")
    raise AttributeError(f"theano.config has no {name!r}")


def _set(name: str, value: Any) -> None:
    new = name.replace(".", "__")
    if name == "mode":
        _set_mode(value)
    elif name == "device":
        if not re.fullmatch(r"cpu|(cuda|gpu)\d*", str(value)):
            rule = "be 'cpu', or 'cuda' or 'gpu' with an optional number"
            raise ValueError(f"theano.config: device must {rule}, got {value!r}")
        mode, _own[name] = _get("mode"), value
        _set_mode(mode)
    elif (setting := getattr(type(pytensor.config), new, None)) is None:
        is_idle = name.split(".")[0] in (*_IDLE_SECTIONS, "force_device")
        if not is_idle and value != _own.get(name):
            warnings.warn(f"theano.config: PyTensor has no {name}, so it is ignored", stacklevel=3)
        _own[name] = value
    elif setting.mutable:
        setattr(pytensor.config, new, value)
    else:
        advice = f"can be set only before PyTensor loads: put {new}={value} in PYTENSOR_FLAGS"
        warnings.warn(f"theano.config: {name} is ignored. It {advice}", stacklevel=3)


class _Section:
    """The settings whose names start with a prefix, such as "scan."."""

    _prefix: str

    def __init__(self, prefix: str) -> None:
        vars(self)["_prefix"] = prefix

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _get(self._prefix + name)

    def __setattr__(self, name: str, value: Any) -> None:
        _set(self._prefix + name, value)

    @contextmanager
    def change_flags(self, flags: Any = (), **more: Any) -> Iterator[None]:
        """Change settings for a `with` block, or for each call of a decorated function."""
        flags = dict(flags, **more)
        own, mode = _own.copy(), pytensor.config.mode
        names = [name.replace(".", "__") for name in flags]
        old = {n: getattr(pytensor.config, n) for n in names if hasattr(pytensor.config, n)}
        try:
            for name, value in flags.items():
                _set(name, value)
            yield
        finally:
            _own.clear()
            _own.update(own)
            for name, value in (old | {"mode": mode}).items():
                if getattr(pytensor.config, name) != value:
                    setattr(pytensor.config, name, value)


config = _Section("")


def read_settings() -> None:
    """Apply the files that THEANORC lists, and then THEANO_FLAGS."""
    files = configparser.RawConfigParser()
    files.read(map(os.path.expanduser, os.getenv("THEANORC", "~/.theanorc").split(os.pathsep)))
    settings = {}
    for section in files.sections():
        for key, value in files.items(section):
            # The parser gives keys in lower case.
            key = "floatX" if key == "floatx" else key
            settings[key if section == "global" else f"{section}.{key}"] = value
    flags = shlex.shlex(os.getenv("THEANO_FLAGS", ""), posix=True)
    flags.whitespace, flags.whitespace_split = ",", True
    for flag in filter(None, map(str.strip, flags)):
        name, equals, value = flag.partition("=")
        if not equals:
            raise ValueError(f"THEANO_FLAGS: each entry must be name=value, got {flag!r}")
        settings[name.strip()] = value.strip()
    for name, value in settings.items():
        _set(name, value)
