"""Decides whether one process's imports can serve all its forks. Linux."""

from __future__ import annotations

import fcntl
import gc
import os
import sys

from unstuck._child import generators
from unstuck._child.reuse import survey_imports
from unstuck._child.survey import is_generator

assert sys.platform != "win32"


def open_descriptors() -> set[int]:
    listed = map(int, os.listdir("/proc/self/fd"))
    return {number for number in listed if os.path.lexists(f"/proc/self/fd/{number}")}


def why_not_fork(descriptors_before: set[int]) -> str | None:
    """Why forks of this process could differ from processes that each did its imports."""
    for number in open_descriptors() - descriptors_before:
        if not fcntl.fcntl(number, fcntl.F_GETFL) & os.O_APPEND:  # a log may be shared
            return f"an import opened {os.readlink(f'/proc/self/fd/{number}')}"
    survey = survey_imports()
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
