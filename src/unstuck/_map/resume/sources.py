"""Which of the user's source files a job loads, here or in its workers."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import sys
import types
import warnings
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from unstuck._inspect.kinds import attributes
from unstuck._os.stacks import origin

# Taking this argument out again, once it has done its work, is no edit to ask about.
_ANSWER = re.compile(rb""",\s*on_change=["'](keep|recompute)["']""")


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
                return hashlib.sha256(_ANSWER.sub(b"", file.read())).hexdigest()[:32]
    return ""
