"""Decides whether an interpreter can stand in for a freshly spawned one."""

from __future__ import annotations

import atexit
import contextlib
import gc
import os
import sys
import threading

from unstuck._child import generators
from unstuck._child.fingerprint import fingerprints
from unstuck._child.survey import Survey, is_generator, users_modules

_BUDGET = 100_000


def users_files() -> dict[str, int]:
    """When each of the user's modules was last edited. A spawned worker would see an edit."""
    files = {}
    for module in users_modules().values():
        with contextlib.suppress(OSError, AttributeError, TypeError):
            files[str(module.__file__)] = os.stat(str(module.__file__)).st_mtime_ns
    return files


def snapshot() -> object | None:
    """Equal snapshots show an interpreter as its imports left it. None if it cannot be seen."""
    survey = Survey(dict(users_modules()), _BUDGET)
    if not survey.complete:
        return None
    torch = sys.modules.get("torch")
    modes = torch and (
        torch.get_default_dtype(),
        torch.is_grad_enabled(),
        torch.are_deterministic_algorithms_enabled(),
    )
    return fingerprints(survey), dict(os.environ), os.getcwd(), list(sys.path), modes


def obligations() -> tuple[int, int]:
    """Threads and exit handlers, which only a real exit would see to."""
    # tqdm's monitor, for one, is a daemon that does nothing for a job that has ended.
    threads = [thread for thread in threading.enumerate() if type(thread).__name__ != "TMonitor"]
    return len(threads), atexit._ncallbacks()


def open_descriptors() -> set[int]:
    listed = map(int, os.listdir("/proc/self/fd"))
    return {number for number in listed if os.path.lexists(f"/proc/self/fd/{number}")}


def why_not_fork(descriptors_before: set[int]) -> str | None:
    """Why forks of this process could differ from processes that each did its imports. Linux."""
    import fcntl

    for number in open_descriptors() - descriptors_before:
        if not fcntl.fcntl(number, fcntl.F_GETFL) & os.O_APPEND:  # a log may be shared
            return f"an import opened {os.readlink(f'/proc/self/fd/{number}')}"
    survey = Survey(dict(users_modules()), _BUDGET)
    for place in survey.places:
        if type(place.value) in (int, str) and place.value in (os.getpid(), str(os.getpid())):
            return f"{place.path} holds the process id"
    reseeded = {id(generator) for generator in generators.global_generators().values()}
    suspects = gc.get_objects()
    suspects += [place.value for place in survey.places]
    for kind in {id(type(suspect)): type(suspect) for suspect in suspects}.values():
        if kind.__module__ == "multiprocessing.synchronize":
            return "an import made a lock"
        # Not family(), whose cache would keep an entry for each of the thousands of types.
        if is_generator(kind) and any(
            type(s) is kind and id(s) not in reseeded and _matters(s) for s in suspects
        ):
            return "an import made a random generator"
    # BLAS ends its threads when a process forks. Any that are left would be lost to a child.
    if (pid := os.fork()) == 0:
        os._exit(0)
    os.waitpid(pid, 0)
    return "an import started threads" if len(os.listdir("/proc/self/task")) > 1 else None


def _matters(generator: object) -> bool:
    """tempfile makes itself a new generator in each process."""
    names = getattr(sys.modules.get("tempfile"), "_name_sequence", None)
    return generator is not getattr(names, "_rng", None)
