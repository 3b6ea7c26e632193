"""Imports libraries in a Linux keeper, and checks that its forks would behave like fresh processes.

The libraries are known ones, but what they import in turn depends on what else is installed.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import random
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from unstuck._inspect.walk import users_modules
from unstuck._os import devices
from unstuck._os.native import processes
from unstuck._worker.libraries import UNLOADED, Import

assert sys.platform != "win32"

_STATELESS_FILES = ("/dev/null", "/dev/random", "/dev/urandom")
# This is a thread of pyarrow's allocator, which works without it.
_FORK_AWARE_THREADS = ("jemalloc_bg_thd",)


class Importer:
    def __init__(self) -> None:
        self.ran: list[Import] = []  # those that loaded something
        self._unseeded: dict[int, random.Random] = {}

    def run(self, imports: list[Import]) -> Import | None:
        """Returns the first import that cannot be shared. This process is then of no use."""
        before = _not_for_forks()
        gc.disable()  # One collection afterwards is far quicker than hundreds during the imports.
        with self._watching_seeds():
            for step in imports:
                if step.peek() is UNLOADED:
                    self.ran.append(step)
                    try:
                        step.run()
                    except (Exception, SystemExit):  # Each worker will handle or report it.
                        return step
                    if _not_for_forks() - before or devices.is_started() or _has_threads():
                        return step
        gc.enable()
        gc.collect()
        return None

    @contextlib.contextmanager
    def _watching_seeds(self) -> Iterator[None]:
        kind: Any = random.Random
        seed = kind.seed

        @functools.wraps(seed)
        def noting_seed(generator: Any, a: Any = None, version: int = 2) -> None:
            self._unseeded.pop(id(generator), None)
            if a is None:
                self._unseeded[id(generator)] = generator
            seed(generator, a, version)

        kind.seed = noting_seed
        try:
            yield
        finally:
            kind.seed = seed

    def reseed(self) -> None:
        """In a fork: seed anew the generators that a fresh import would have seeded by chance."""
        for generator in self._unseeded.values():
            random.Random.seed(generator)
        if numpy_random := sys.modules.get("numpy.random"):
            numpy_random.seed()
        if torch := sys.modules.get("torch"):
            torch.default_generator.seed()


def _not_for_forks() -> set[str]:
    """The user's modules, and what forks would share: open files and writable shared memory."""
    found = set(users_modules())
    for number in os.listdir("/proc/self/fd"):
        # This was the descriptor of the listing itself.
        with contextlib.suppress(FileNotFoundError):
            if (target := os.readlink(f"/proc/self/fd/{number}")) not in _STATELESS_FILES:
                found.add(f"{number} {target}")
    mappings = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    return found | {line for line in mappings if " rw-s " in line}


def _has_threads() -> bool:
    if not _other_threads():
        return False
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python warns of the very threads that this is about.
        if (pid := processes.fork()) == 0:  # BLAS ends its threads when the process forks.
            os._exit(0)
    with contextlib.suppress(ChildProcessError):
        os.waitpid(pid, 0)
    for _ in range(20):  # A thread stays listed for a moment after it has been joined.
        if not _other_threads():
            return False
        time.sleep(0.005)
    return True


def _other_threads() -> bool:
    for task in set(os.listdir("/proc/self/task")) - {str(os.getpid())}:
        with contextlib.suppress(OSError):
            if Path(f"/proc/self/task/{task}/comm").read_text().strip() not in _FORK_AWARE_THREADS:
                return True
    return False
