"""The libraries whose imports spawned workers may share, and one step of such an import."""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from typing import NamedTuple

from unstuck._os.stacks import origin

UNLOADED = object()
# Importing one of these gives the same in every process, which tests/supervisor checks. Any other
# package may read a file or the clock.
SHARED = (
    *("torch", "numpy", "scipy", "pandas", "pyarrow", "h5py", "PIL", "sklearn"),
    *("transformers", "tokenizers", "datasets", "sentencepiece"),
    *("tqdm", "yaml", "typing_extensions", "unstuck"),
)


class Import(NamedTuple):
    """`import module` or `from module import name`, and the attributes then read from that."""

    module: str
    name: str = ""
    attributes: tuple[str, ...] = ()

    @property
    def is_standard(self) -> bool:
        return self.module.partition(".")[0] in sys.stdlib_module_names

    @property
    def may_be_shared(self) -> bool:
        return self.is_standard or self.module.partition(".")[0] in SHARED

    def run(self) -> None:
        found = importlib.import_module(self.module)
        if self.name:
            found = __import__(self.module, fromlist=[self.name])
        if self.name != "*":
            functools.reduce(getattr, self._path(), found)

    def peek(self) -> object:
        """The value, or UNLOADED. It runs no code, since lazy modules import as names are read."""
        found: object = sys.modules.get(self.module, UNLOADED)
        for name in self._path():
            found = inspect.getattr_static(found, name, UNLOADED)
        return found

    def _path(self) -> tuple[str, ...]:
        return (self.name, *self.attributes) if self.name else self.attributes


def find_spec(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    """What an import would load now, whatever has been loaded before."""
    for finder in sys.meta_path:
        if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path)):
            return spec
    return None


def is_users(spec: ModuleSpec) -> bool:
    """An editable install is the user's, since its files lie outside site-packages."""
    if spec.has_location:
        return origin(str(spec.origin)) == "user"
    folders = spec.submodule_search_locations or ()
    return any(origin(f"{folder}/__init__.py") == "user" for folder in folders)
