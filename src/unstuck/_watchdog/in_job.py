"""What each interpreter of a watched job does. It starts no thread, and imports next to nothing."""

from __future__ import annotations

import atexit
import os
import sys

from unstuck._ipc import watchdog
from unstuck._watch.patches import ImportHooks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_MOST_DEAD_THREADS = 5
_MOST_CALLS = 24
_INTERRUPTED = -2
_dead_threads: dict[int, list[dict[str, object]]] = {}  # by pid, since a fork copies this


def start() -> None:
    if sys.platform == "linux" and watchdog.is_watched():
        atexit.register(_report_exit)
        ImportHooks(list(_ON_IMPORT), lambda name, module: _ON_IMPORT[name](module)).start()


def _report_exit() -> None:
    """Before Linux 6.15 only a parent learns how a process ended, so say that it was no signal."""
    error = getattr(sys, "last_value", None)
    watchdog.send("exit", _INTERRUPTED if isinstance(error, KeyboardInterrupt) else 0)


def _watch_threads(threading: Any) -> None:
    # Each Thread calls what this makes, whichever threading.excepthook the program sets.
    if (make_hook := getattr(threading, "_make_invoke_excepthook", None)) is None:
        return

    def make_recording_hook() -> Any:
        hook = make_hook()

        def record_and_call(thread: Any) -> None:
            try:
                hook(thread)
            finally:
                try:  # noqa: SIM105 (contextlib is not imported for the program)
                    _record_death(thread.name, sys.exc_info()[1])
                except Exception:  # The interpreter may be shutting down.
                    pass

        # Each Thread makes its own, so this is where the thread is made.
        frame: Any = sys._getframe(1)
        calls: list[tuple[str, int, str]] = []
        while frame and len(calls) < _MOST_CALLS:
            calls.append((frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
            frame = frame.f_back
        record_and_call.made_in = calls  # type: ignore[attr-defined]
        return record_and_call

    threading._make_invoke_excepthook = make_recording_hook


def _record_death(name: str, error: BaseException | None) -> None:
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return
    import traceback

    from unstuck._core.frames import Frame
    from unstuck._ipc import notes
    from unstuck._os.stacks import users_frame

    calls = traceback.walk_tb(error.__traceback__)
    frames = [Frame(f.f_code.co_filename, line, f.f_code.co_name) for f, line in calls][::-1]
    where = users_frame(frames) or frames[0]
    dead = _dead_threads.setdefault(os.getpid(), [])
    # The error's text may hold a secret, which the program's own hook has kept out of the log.
    dead.append({"name": name, "error": type(error).__name__, **vars(where)})
    del dead[:-_MOST_DEAD_THREADS]
    notes.post("dead threads", dead)


def _watch_ranks(c10d: Any) -> None:
    from unstuck._watchdog.ranks import helper

    helper.patch(c10d)


# Each function is called with its module, once the program has imported that.
_ON_IMPORT = {"threading": _watch_threads, "torch.distributed.distributed_c10d": _watch_ranks}
