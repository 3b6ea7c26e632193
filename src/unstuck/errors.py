"""What unstuck raises. Each error also has the type that stock raises in its place."""

from __future__ import annotations

import concurrent.futures
import pickle
import threading

# This import registers an exit hook, which Python refuses once the main thread has ended. A
# loader's first epoch may begin after that, on another thread.
_is_late = getattr(threading, "_SHUTTING_DOWN", False)
if _is_late:
    vars(threading)["_SHUTTING_DOWN"] = False
try:
    from concurrent.futures.process import BrokenProcessPool
finally:
    if _is_late:
        vars(threading)["_SHUTTING_DOWN"] = True

TYPE_CHECKING = False
if TYPE_CHECKING:
    from unstuck._core.frames import Frame


class Error(Exception):
    """The base of every error that unstuck itself raises."""


class OptionError(Error, ValueError):
    """An argument or an `UNSTUCK_*` variable has a value that cannot be used."""


class WorkerError(Error, BrokenProcessPool):
    """Workers could not do the work. A `RuntimeError` too, as torch raises."""


class WorkerDied(WorkerError):
    """A worker's process ended in the middle of an item or a task."""

    exitcode: int | None = None  # negative for a signal, as in multiprocessing
    where: Frame | None = None  # `file`, `line` and `function`, if they are known


class StartError(WorkerError):
    """A worker could not be started, or its initializer raised."""


class Deadlock(WorkerError):
    """Every thread of a worker waits for a lock that nothing can release."""


class NotRepeatable(WorkerError):
    """Going on would give other data than an undisturbed run."""


class Timeout(Error, concurrent.futures.TimeoutError, RuntimeError):
    """The user's own time limit has passed."""


class TransferError(Error, pickle.PicklingError, pickle.UnpicklingError, TypeError, AttributeError):
    """An object cannot be sent to, or rebuilt in, another process."""


class RemoteError(Error, RuntimeError):
    """Is mixed into, or replaces, the type of a worker's exception that cannot be rebuilt."""


class TooManyErrors(Error, RuntimeError):
    """More items failed than may be skipped."""


class ResumeError(Error, ValueError):
    """Saved progress is foreign, damaged, in use, or does not fit this run."""
