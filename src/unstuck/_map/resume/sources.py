"""Which of the user's source files a job has loaded, here or in its workers, and what they hold."""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass
from importlib.machinery import PathFinder
from typing import Any

from unstuck._os.stacks import origin


def loaded_files() -> dict[str, str]:
    """By the names of their modules."""
    files = {}
    for name, module in sys.modules.copy().items():
        if issubclass(type(module), types.ModuleType) and name != "__mp_main__":
            # Not getattr(), which would load a lazy module.
            file = object.__getattribute__(module, "__dict__").get("__file__")
            if type(file) is str and origin(file) == "user" and os.path.isfile(file):
                files[name] = os.path.abspath(file)
    return files


def find_file(name: str) -> str | None:
    """The file that importing this module would run. Imports nothing."""
    folders, file = sys.path, None
    with contextlib.suppress(Exception):
        for part in name.split("."):
            spec: Any = PathFinder.find_spec(part, folders)
            folders, file = list(spec.submodule_search_locations or ()), spec.origin
        return file
    return None


def file_digest(path: str, loaded_after: float) -> str:
    """Empty if it cannot be read, or may have been edited since it was loaded."""
    with contextlib.suppress(OSError, ValueError):
        if os.path.isfile(path) and os.path.getmtime(path) <= loaded_after:
            with open(path, "rb") as file:
                return hashlib.sha256(file.read()).hexdigest()[:32]
    return ""


@dataclass
class WithImports:
    result: Any
    files: dict[str, str]


class ReportingImports:
    """Calls `fn` in a worker, and wraps the result of a call that has imported something."""

    def __init__(self, fn: Callable[[Any], Any]) -> None:
        self.fn, self._modules = fn, 0

    def __call__(self, item: Any) -> Any:
        result = self.fn(item)
        if len(sys.modules) == self._modules:
            return result
        self._modules = len(sys.modules)
        return WithImports(result, loaded_files())
