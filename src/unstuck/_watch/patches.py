"""Reversible changes to other packages, and hooks that apply them when a module is imported."""

from __future__ import annotations

import sys

TYPE_CHECKING = False  # Every interpreter of a job loads this file, so it avoids imports.
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


_ABSENT = object()


class Patches:
    def __init__(self) -> None:
        # A wrapper of ours cannot be removed once another library has wrapped it, so each checks
        # this flag.
        self.active = True
        self._undoers: list[Callable[[], object]] = []

    def set(self, owner: object, name: str, value: object) -> None:
        before = vars(owner).get(name, _ABSENT)

        def undo() -> None:
            if vars(owner).get(name) is not value:
                return
            if before is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, before)

        setattr(owner, name, value)
        self.on_undo(undo)

    def on_undo(self, undo: Callable[[], object]) -> None:
        self._undoers.append(undo)

    def undo(self) -> None:
        self.active = False
        while self._undoers:
            self._undoers.pop()()


class ImportHooks:
    """An entry of `sys.meta_path`. It finds nothing itself, and only wraps what others find."""

    def __init__(self, names: list[str], imported: Callable[[str, ModuleType], None]) -> None:
        self._waiting, self._imported = list(names), imported

    def start(self) -> None:
        sys.meta_path.insert(0, self)
        for name in self._waiting.copy():
            if module := sys.modules.get(name):
                self.fire(name, module)

    def stop(self) -> None:
        self._waiting.clear()
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def fire(self, name: str, module: ModuleType) -> None:
        if name in self._waiting:
            self._waiting.remove(name)
            self._imported(name, module)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._waiting or self not in sys.meta_path:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec, self)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    def __init__(self, spec: ModuleSpec, hooks: ImportHooks) -> None:
        self._spec, self._hooks = spec, hooks
        self._real: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_real"), name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._real
        self._real.exec_module(module)
        self._hooks.fire(self._spec.name, module)
