"""Runs a callback once some module has been imported.

wrapt has this too, but its proxy of the loader recurses without end beside pytensor-ml's hook.
"""

import sys
from collections.abc import Callable
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any


class _Hook(MetaPathFinder):
    def __init__(self, name: str, callback: Callable[[], Any]) -> None:
        self.name, self.callback, self.asking = name, callback, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self.name or self.asking:
            return None
        self.asking = True  # The other finders, of which some are hooks too, do the finding.
        try:
            spec: Any = find_spec(name)
        finally:
            self.asking = False
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_call_back(module: ModuleType) -> None:
                execute(module)
                self.callback()

            spec.loader.exec_module = execute_and_call_back
        return spec


def after_import(name: str, callback: Callable[[], Any]) -> None:
    if name in sys.modules:
        callback()
    else:
        sys.meta_path.insert(0, _Hook(name, callback))
