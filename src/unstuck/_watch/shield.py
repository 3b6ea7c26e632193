"""Keeps our code and the program's apart, wherever ours runs inside a watched job.

Every interpreter of a job loads this file, so it imports only what Python has loaded already.
"""

from __future__ import annotations

import _thread
import os
import sys
from importlib.machinery import PathFinder, SourceFileLoader
from time import monotonic, sleep

from unstuck._watch import originals

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import FrameType, ModuleType, TracebackType
    from typing import Any

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STDLIB = os.path.dirname(os.__file__)
_STDLIB_PATH = [p for p in sys.path if p == _STDLIB or p.endswith(("lib-dynload", "DLLs"))]
_INSTALLED = os.sep + "site-packages" + os.sep, os.sep + "dist-packages" + os.sep
_LONGEST_IMPORT = 5.0  # seconds
_importers: set[int] = set()  # the threads that have begun an import in their present block


class _State(_thread._local):
    def __init__(self) -> None:
        self.depth = 0
        self.has_imported = False
        self.borrowed: set[str] = set()  # names of standard modules that the program uses too
        self.set_aside: dict[str, Any] = {}  # the program's modules of such names


_state = _State()


class _Shield:
    """A block of our code. Its errors are dropped, and it gets the real standard modules.

    A file of the program's may be named like one of those. We never run it, and the program never
    gets the standard module in its place.
    """

    def __enter__(self) -> None:
        _state.depth += 1

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> bool:
        state = _state
        state.depth -= 1
        if state.has_imported and not state.depth:
            if state.borrowed:
                _take_out(state.borrowed)
                sys.modules.update(state.set_aside)
            state.has_imported, state.borrowed, state.set_aside = False, set(), {}
            _importers.discard(_thread.get_ident())
        if not isinstance(error, Exception) or _is_from_a_handler(error.__traceback__):
            return False
        if os.environ.get("UNSTUCK_VERBOSE") == "1" and sys.__stderr__:
            sys.__stderr__.write(f"unstuck: a step of watching failed: {type(error).__name__}\n")
        return True

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not _state.depth:
            return None
        _state.has_imported = True
        _importers.add(_thread.get_ident())
        if name.startswith("unstuck."):
            _set_namesakes_aside()
            spec = PathFinder.find_spec(name, path)
            if spec and spec.origin and type(spec.loader) is SourceFileLoader:
                spec.loader = _OwnLoader(name, spec.origin)
            return spec
        is_standard = name in sys.stdlib_module_names and name not in sys.builtin_module_names
        if is_standard and (found := PathFinder.find_spec(name)) and _is_namesake(found.origin):
            _state.borrowed.add(name)
            if spec := PathFinder.find_spec(name, _STDLIB_PATH):
                return spec
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        return None


shielded = _Shield()


def finish_imports() -> None:
    """A fork inherits the lock of a module that is half imported, and hangs if it imports that."""
    deadline = monotonic() + _LONGEST_IMPORT
    while _importers - {_thread.get_ident()} and monotonic() < deadline:
        sleep(0.002)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=finish_imports, after_in_child=_importers.clear)


class _OwnLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        originals.give_to(module)
        super().exec_module(module)


def _is_namesake(file: object) -> bool:
    """Whether this file of a module with a standard name is the program's."""
    return type(file) is str and not (
        file.startswith((_STDLIB, *_STDLIB_PATH)) or any(part in file for part in _INSTALLED)
    )


def _set_namesakes_aside() -> None:
    names = set()
    for name in sys.stdlib_module_names.intersection(sys.modules.copy()) - _state.borrowed:
        module = sys.modules.get(name)
        # An ordinary look-up would run a module that is loaded lazily.
        own = object.__getattribute__(module, "__dict__") if type(module) is type(sys) else {}
        if _is_namesake(own.get("__file__")):
            names.add(name)
    if names:
        _state.borrowed |= names
        _state.set_aside |= _take_out(names)


def _take_out(packages: set[str]) -> dict[str, Any]:
    names = [name for name in sys.modules.copy() if name.partition(".")[0] in packages]
    return {name: sys.modules.pop(name) for name in names}


def _is_from_a_handler(trace: TracebackType | None) -> bool:
    """A signal's handler runs wherever the main thread is, and what it raises is the program's."""
    signals = sys.modules["_signal"]
    codes = set()
    for number in signals.valid_signals():
        handler = signals.getsignal(number)
        codes.add(getattr(getattr(handler, "func", handler), "__code__", None))
    while trace and (inner := trace.tb_next):
        if inner.tb_frame.f_code in codes or _is_given(inner.tb_frame, trace.tb_frame):
            return True
        trace = inner
    return False


def _is_given(frame: FrameType, caller: FrameType) -> bool:
    """A handler may have replaced itself by now, but its last argument is the frame below it."""
    if frame.f_code.co_filename.startswith(_OURS):
        return False
    values = list(frame.f_locals.values())
    values += [part for value in values if type(value) is tuple for part in value[-1:]]
    return any(value is caller for value in values)


def hide_our_frames(error: BaseException) -> None:
    """Call before a bare `raise`, so that the traceback is the one that stock would show."""
    kept, trace = [], error.__traceback__
    while trace:
        if not trace.tb_frame.f_code.co_filename.startswith(_OURS + "_watch"):
            kept.append(trace)
        trace = trace.tb_next
    for each in reversed(kept):
        each.tb_next, trace = trace, each
    # A frozen dataclass refuses an ordinary assignment.
    BaseException.with_traceback(error, trace)
