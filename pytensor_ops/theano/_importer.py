"""Answers `import theano` with modules that it fills from the table in `_modules`."""

import importlib
import importlib.util
import sys
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from pytensor_ops.theano import configuration
from pytensor_ops.theano._modules import MODULES


def _public_names(source: str) -> dict[str, Any]:
    """No submodule is among them, since PyTensor's would bypass our own of that name."""
    module = importlib.import_module(source)
    names = module.__all__ if source.startswith("pytensor_ops") else vars(module)
    values = {name: getattr(module, name) for name in list(names) if not name.startswith("_")}
    return {name: value for name, value in values.items() if not isinstance(value, ModuleType)}


def _submodule(parent: str, name: str) -> ModuleType:
    """Theano imported most of its submodules itself, so old code uses them as attributes."""
    if f"{parent}.{name}" not in MODULES:
        raise AttributeError(f"module {parent!r}, as pytensor_ops offers it, has no {name!r}")
    return importlib.import_module(f"{parent}.{name}")


class Importer(MetaPathFinder, Loader):
    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(fullname, self, is_package=True) if fullname in MODULES else None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ == "theano":
            # No sooner, because a script may set THEANO_FLAGS just before this import.
            configuration.read_settings()
        name = module.__name__
        names: dict[str, Any] = {}
        for source in MODULES[name]:
            if isinstance(source, str):
                source = _public_names(source)
            names |= source() if callable(source) else source
        children = {path.rpartition(".")[2] for path in MODULES if path.rpartition(".")[0] == name}
        # Importing the module `tensor.var` later would replace the function of that name.
        for child in children & set(names):
            _submodule(name, child)
        public = sorted(n for n in children | set(names) if not n.startswith("_"))
        vars(module).update(names, __all__=public, __getattr__=partial(_submodule, name))


def install() -> None:
    found = importlib.util.find_spec("theano")
    if found and isinstance(found.loader, Importer):
        return
    # A mere folder of that name is found too, but has no origin.
    if found and found.origin:
        raise RuntimeError(
            f"install: a real Theano is installed, at {found.origin}. "
            "Uninstall it, or use another environment."
        )
    sys.meta_path.insert(0, Importer())
