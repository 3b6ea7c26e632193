"""The names under which release 0.1.0 pickled its objects, and which its checksums include.

Pickle imports a module by name and asks it for an attribute. Each old module is therefore entered
in `sys.modules` as an alias, which imports nothing until it is asked for one of the names below.
"""

from __future__ import annotations

import importlib
import sys

TYPE_CHECKING = False  # every interpreter of a job loads this file, so it imports little
if TYPE_CHECKING:
    from typing import Any

# For each old module: where its names are now, and the names, as "old=new" if they have changed.
_MOVED = {
    "_api.executor": "_pools.executor _NotUnpickled",
    "_api.pool": "_pools.pool _NotEncoded _Terminated",
    "_api.shared_list": "_shared_list SharedList Store _copied",
    "_core.autoscale": "_core.sizing Tuner Spell",
    "_report.checks": "_loader.check_report Report Problem",
    "_report.stats": "_loader.stats Stats",
    "_runtime.skips": "_report.skips Skip",
    "_torch.journal": "_loader.history Journal=LoaderHistory",
    "_torch.loader": "_loader.loader DataLoader",
    "_torch.resumable": "_loader.resume.iterator Place=LoaderPosition",
    "_torch.stateful": "_loader.resume.loader StatefulDataLoader",
    "_torch.stats": "_loader.meter Meter",
    "_wire.arrays": "_ipc.arrays _tensor _empty_tensor storage_over",
    "_wire.failure": "_ipc.failure RemoteTraceback _remake",
    "_wire.names": "_ipc.names find find_module class_for inherited_class",
    "_wire.packer": "_ipc.packer _namespace _cached",
}


class _Alias(type(sys)):  # type: ignore[misc]
    def __getattr__(self, name: str) -> Any:
        home, *names = _MOVED.get(self.__name__.removeprefix("unstuck."), "none").split()
        for old, _, new in (entry.partition("=") for entry in names):
            if old == name:
                found = getattr(importlib.import_module(f"unstuck.{home}"), new or old)
                setattr(self, name, found)
                return found
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")


def enter_old_modules() -> None:
    for name in (*_MOVED, "_api", "_runtime", "_torch", "_wire"):
        sys.modules.setdefault(f"unstuck.{name}", _Alias(f"unstuck.{name}"))


def keep_old_names(module: str) -> None:
    """Have a module's functions pickled as they were: saved states hold digests of such pickles."""
    for old, entry in _MOVED.items():
        home, *names = entry.split()
        if module == f"unstuck.{home}":
            old_name = f"unstuck.{old}"  # one object for all, since pickle notes that too
            for name in names:
                getattr(sys.modules[module], name).__module__ = old_name


def old_module_of(kind: type) -> str:
    """The module that a class of ours had then; for any other class, the one that it has."""
    for old, entry in _MOVED.items():
        home, *names = entry.split()
        if kind.__module__ == f"unstuck.{home}" and kind.__name__ in names:
            return f"unstuck.{old}"
    return kind.__module__
