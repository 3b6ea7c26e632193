"""Which of the user's source files a job loads, here or in its workers, and what code names."""

from __future__ import annotations

import contextlib
import dis
import functools
import hashlib
import os
import sys
import types
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, NamedTuple

from unstuck._inspect.kinds import attributes
from unstuck._os.stacks import origin

# With these, code reaches values that it does not name.
_OPEN_BUILTINS = {"eval", "exec", "globals"}
_OPEN_ATTRIBUTES = {"__subclasses__", "__globals__", "f_globals", "resolve_name"}


class Names(NamedTuple):
    read: list[str]  # globals
    mentioned: list[str]  # every name and string
    imports: list[str]  # modules, and what may be submodules; relative ones begin with dots
    unfollowed: list[str]


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> Names:
    read, mentioned, imports, unfollowed = (set[str]() for _ in range(4))
    waiting = [code]
    for inner in waiting:
        waiting += [value for value in inner.co_consts if type(value) is types.CodeType]
        mentioned.update(inner.co_names, [v for v in inner.co_consts if type(v) is str])
        unfollowed |= _OPEN_ATTRIBUTES.intersection(inner.co_names)
        if {"sys", "modules"} <= {*inner.co_names}:
            unfollowed.add("sys.modules")
        fillers = "EXTENDED_ARG", "PUSH_NULL", "PRECALL"
        steps = [step for step in dis.get_instructions(inner) if step.opname not in fillers]
        for at, step in enumerate(steps):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
                read.add(step.argval)
            if step.opname == "IMPORT_NAME":
                name = "." * steps[at - 2].argval + step.argval
                prefix = name if name.endswith(".") else f"{name}."
                imports.update([name], [prefix + word for word in steps[at - 1].argval or ()])
            elif step.opname[:5] == "LOAD_" and _is_importer(step.argval):
                argument = steps[at + 1]
                is_constant = argument.opname == "LOAD_CONST" and type(argument.argval) is str
                if is_constant and steps[at + 2].opname.startswith("CALL"):
                    imports.add(argument.argval)
                else:
                    unfollowed.add(step.argval)
    # Importing a submodule runs its packages too.
    imports |= {name[:at] for name in imports for at in range(1, len(name)) if name[at] == "."}
    unfollowed |= read & _OPEN_BUILTINS
    return Names(sorted(read), sorted(mentioned), sorted(imports), sorted(unfollowed))


def _is_importer(name: object) -> bool:
    return type(name) is str and name in ("import_module", "__import__")


def unloaded_code(name: str) -> list[tuple[types.CodeType, str]]:
    """Compiles a module of the user's without running it. Gives it with its package, if found."""
    file = find_file(name)
    if file and origin(file) == "user":
        package = name if os.path.basename(file) == "__init__.py" else name.rpartition(".")[0]
        with contextlib.suppress(OSError, SyntaxError), warnings.catch_warnings():
            # The import that follows will warn, so this must not.
            warnings.simplefilter("ignore")
            return [(compile(Path(file).read_bytes(), file, "exec", dont_inherit=True), package)]
    return []


def loaded_files() -> dict[str, str]:
    """Returns the user's loaded files, by the names of their modules."""
    files = {}
    for name, module in sys.modules.copy().items():
        if issubclass(type(module), types.ModuleType) and name != "__mp_main__":
            file = attributes(module).get("__file__")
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
    """Is empty if the file cannot be read, or may have been edited since it was loaded."""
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
        self.__wrapped__ = fn

    def __call__(self, item: Any) -> Any:
        result = self.fn(item)
        if len(sys.modules) == self._modules:
            return result
        self._modules = len(sys.modules)
        return WithImports(result, loaded_files())
