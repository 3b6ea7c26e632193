"""Tells installed libraries from the user's modules, and imports the first kind only."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from typing import Any, NamedTuple

from unstuck._os.stacks import origin

UNLOADED = object()
_LoaderBasics: Any = SourceFileLoader.__mro__[-2]  # the base of the loaders of Python modules


class Import(NamedTuple):
    """`import module` or `from module import name`, and the attributes then read from that."""

    module: str
    name: str = ""
    attributes: tuple[str, ...] = ()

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


@contextlib.contextmanager
def refusing_users_modules(before_each: Callable[[], None]) -> Iterator[None]:
    """Raise SystemExit if a library imports a module of the user's, such as a plug-in."""
    refused = []
    create = _LoaderBasics.create_module

    def create_module(loader: object, spec: ModuleSpec) -> None:
        before_each()
        if is_users(spec):
            refused.append(spec)
            raise SystemExit  # The library would catch an ImportError.

    _LoaderBasics.create_module = create_module
    try:
        yield
    finally:
        _LoaderBasics.create_module = create
    if refused:
        raise SystemExit
