"""Gives our modules the built-ins, and the functions of `os` and `time`, that Python began with.

Tests replace these and count their calls. A mocked `os.open` even returns what passes for
descriptor 1, which we would write to and close.
"""

from __future__ import annotations

import builtins
import os
import sys
import time

TYPE_CHECKING = False  # Every interpreter of a job loads this file, so it avoids imports.
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

_import, _Module = builtins.__import__, type(sys)
_copies: dict[int, ModuleType] = {}  # by the id of the real module
_names: dict[str, Any] = {"open": open}


def keep() -> None:
    """Call before the program runs."""
    for module in (os, os.path, time):
        _copies[id(module)] = copy = _Module(module.__name__)
        vars(copy).update(vars(module))
    # The copy shares its variables with os.environ, but not the methods that are set on that.
    environ = object.__new__(type(os.environ))
    vars(environ).update(vars(os.environ))
    vars(_copies[id(os)]).update(path=_copies[id(os.path)], environ=environ)
    _names["__builtins__"] = {**vars(builtins), "__import__": _import_original}


def give_to(module: ModuleType) -> None:
    """Call before a module of ours is run."""
    module.__dict__.update(_names)


def _import_original(*args: Any, **kwargs: Any) -> ModuleType:
    module = _import(*args, **kwargs)
    return _copies.get(id(module), module)
