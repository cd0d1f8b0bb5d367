"""Waits for a program to import a module, so that a plugin imports nothing ahead of its host."""

import importlib.machinery
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_actions: dict[str, Callable[[], None]] = {}


class _AfterImport:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in _actions:
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            execute(module)
            _actions[name]()

        spec.loader.exec_module = execute_and_act
        return spec


def after_import(name: str, action: Callable[[], None]) -> None:
    """Calls `action` when the module `name` has been imported, or now if it already has."""
    if not _actions:
        sys.meta_path.insert(0, _AfterImport())
    _actions[name] = action
    if name in sys.modules:
        action()


def exists(name: str) -> bool:
    """Whether an imported package has this submodule. Unlike importlib, it imports no parents."""
    package, *parts = name.split(".")
    folders = list(sys.modules[package].__path__)
    for part in parts:
        # With its full name, a folder that has no __init__.py would need its parent imported.
        if (spec := importlib.machinery.PathFinder.find_spec(part, folders)) is None:
            return False
        folders = list(spec.submodule_search_locations or [])
    return True
