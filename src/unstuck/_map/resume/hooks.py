"""Tells a listener which files, folders and environment variables its thread uses.

Files are seen by an audit hook, and the rest by wrapping `os.environ`'s methods and `Thread.start`.
Python cannot remove a hook, so they stay in the process, idle on any thread with no listener.
"""

from __future__ import annotations

import functools
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import PurePath
from types import FrameType
from typing import Any, Protocol

from unstuck._inspect.bytecode import mentions
from unstuck._os.stacks import origin

_WRITING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND
# These read code, and the records of installed packages.
_IMPORTING = re.compile(r"importlib[./\\_](_bootstrap|metadata)|zipimport")
_VARIABLE = re.compile(r"(?:^|[{$(])([A-Z][A-Z0-9_]+)(?=$|[^\w ])")  # alone, or in a template
_ENVIRON_READERS = {
    *("get", "getenv", "getenvb", "__contains__", "setdefault", "pop"),
    *("expandvars", "convert", "substitute", "safe_substitute"),
}
_CACHED = type(functools.cache(len))


class Listener(Protocol):
    def on_read(self, path: str, may_write: bool, is_cached: bool = False) -> None: ...
    def on_write(self, path: str) -> None: ...
    def on_variable(self, name: str, is_set: bool) -> None: ...
    def on_failure(self) -> None: ...
    def for_new_thread(self) -> Listener: ...


class _Current(threading.local):
    listener: Listener | None = None
    copying: tuple[int, int] | None = None  # the frame and instruction that read all variables


current = _Current()
_installing = threading.Lock()
_is_installed = False


def install() -> None:
    global _is_installed
    with _installing:
        if not _is_installed:
            sys.addaudithook(_on_event)
            _wrap_environ(type(os.environ))
            _wrap_start(threading.Thread)
            _is_installed = True


def _after_fork() -> None:
    global _installing
    current.listener, _installing = None, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _tell(handle: Callable[..., None], *arguments: Any) -> None:
    """What the listener itself opens is not heard, and its errors never reach the user's call."""
    if (listener := current.listener) is None:
        return
    current.listener = None
    try:
        handle(listener, sys._getframe(1).f_back, *arguments)
    except (OSError, ValueError, TypeError, AttributeError):
        listener.on_failure()
    finally:
        current.listener = listener


def _wrap_start(kind: Any) -> None:
    """Has a thread that the function starts listened to as well."""
    start = kind.start

    @functools.wraps(start)
    def starting(thread: threading.Thread) -> None:
        if listener := current.listener:
            run = thread.run

            def listening() -> None:
                vars(thread).pop("run", None)
                current.listener = listener.for_new_thread()
                run()

            vars(thread)["run"] = listening
        start(thread)

    kind.start = starting


# Files


def _on_open(listener: Listener, frame: FrameType, file: Any, mode: Any, flags: int) -> None:
    if (path := _data_path(file, frame)) is None:
        return
    if flags & _WRITING or (mode or "r")[0] in "wax":
        listener.on_write(path)
    elif not os.path.isdir(path):
        listener.on_read(path, bool(flags & os.O_RDWR), _is_under_cache(frame))


def _is_under_cache(frame: FrameType | None) -> bool:
    """Whether a function with a `functools` cache lies between map's function and this frame."""
    while frame and frame.f_back and not _is_from(frame.f_back, "unstuck"):
        if type(frame.f_globals.get(frame.f_code.co_name)) is _CACHED:
            return True
        frame = frame.f_back
    return False


def _on_listing(listener: Listener, frame: FrameType, folder: Any) -> None:
    if path := _data_path("." if folder is None else folder, frame):
        listener.on_read(path, False)


def _on_change(listener: Listener, frame: FrameType, *arguments: Any) -> None:
    for path in filter(None, [_data_path(argument, frame) for argument in arguments]):
        listener.on_write(path)


def _on_putenv(listener: Listener, frame: FrameType, name: str | bytes, *_: object) -> None:
    listener.on_variable(os.fsdecode(name), is_set=True)


_EVENTS: dict[str, Callable[..., None]] = {
    "open": _on_open,
    "os.listdir": _on_listing,
    "os.scandir": _on_listing,
    "os.rename": _on_change,
    "os.remove": _on_change,
    "os.truncate": _on_change,
    "os.putenv": _on_putenv,
    "os.unsetenv": _on_putenv,
}


def _on_event(
    event: str, arguments: tuple[Any, ...], events: dict[str, Any] = _EVENTS, tell: Any = _tell
) -> None:
    # The defaults keep this working while Python shuts down and clears our globals.
    if event in events and current is not None:
        tell(events[event], *arguments)


def _data_path(file: Any, frame: FrameType | None) -> str | None:
    """None for a descriptor, an installed file, or a file that an import opens."""
    if not isinstance(file, (str, bytes, PurePath, os.DirEntry)):
        return None
    path = os.fsdecode(file)
    while frame and origin(source := frame.f_code.co_filename) != "user":
        # Tracebacks and warnings read code through linecache, and programs read data.
        if _IMPORTING.search(source) or ("linecache" in source and path.endswith(".py")):
            return None
        if origin(source) == "unstuck":
            break
        frame = frame.f_back
    return path if origin(os.path.join(os.path.dirname(path), "_")) == "user" else None


# Variables


def _wrap_environ(kind: Any) -> None:
    get, iterate = kind.__getitem__, kind.__iter__

    def __getitem__(self: Any, name: Any) -> Any:
        if isinstance(name, (str, bytes)):
            _tell(_on_variable, name)
        return get(self, name)

    def __iter__(self: Any) -> Iterator[Any]:
        _tell(_on_all_variables)
        return iterate(self)  # type: ignore[no-any-return]

    kind.__getitem__, kind.__iter__ = __getitem__, __iter__


def _on_variable(listener: Listener, frame: FrameType | None, name: str | bytes) -> None:
    while frame and frame.f_code.co_name in _ENVIRON_READERS and _is_from(frame, "stdlib"):
        frame = frame.f_back
    if frame and _is_from(frame, "user") and current.copying != (id(frame), frame.f_lasti):
        listener.on_variable(os.fsdecode(name), is_set=False)


def _on_all_variables(listener: Listener, frame: FrameType | None) -> None:
    """A copy is mostly for a child process, and holds what differs in every job of a cluster.

    So only those variables count whose names begin with a word that the copying code spells out.
    """
    while frame and _is_from(frame, "stdlib"):
        frame = frame.f_back
    if frame and _is_from(frame, "user"):
        current.copying = id(frame), frame.f_lasti
        for text in mentions(frame.f_code).mentioned:
            for word in _VARIABLE.findall(text):
                listener.on_variable(f"{word}*", is_set=False)


def _is_from(frame: FrameType, whose: str) -> bool:
    return origin(frame.f_code.co_filename) == whose
