"""Asks torch, inside a rank, for its counts of collectives and for its Flight Recorder.

All of it is private to torch. `known.RECORDERS` says what differs from version to version.
"""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from unstuck._diagnose import known, recorded
from unstuck._diagnose.recorded import Dump, Entry


def timeout_of(group: Any) -> float | None:
    with contextlib.suppress(Exception):
        return float(group._get_backend(group._device_types[0]).options._timeout.total_seconds())
    return None


class FlightRecorder:
    def __init__(self) -> None:
        self._torch = sys.modules["torch"]
        self._world = self._torch.distributed.distributed_c10d._world
        self._version = self._torch.__version__
        self.facts = known.recorder_of(self._version)
        self._size = recorded.buffer_size(os.environ)

    def turn_on(self) -> None:
        """Call before the first group is made. `os.environ` stays as the program knows it."""
        # Torch warns of a variable's older name, so only the version's own will do.
        if self.facts.is_off and not any(map(os.environ.get, self.facts.variables)):
            os.putenv(self.facts.variables[0], str(self._size))

    @property
    def is_costly(self) -> bool:
        return self._size > 2 * known.RECORDER_SIZE or recorded.has_cpp_stacks(os.environ)

    def _backends(self) -> dict[str, dict[str, Any]]:
        """By the name of their group, and their own."""
        found = {}
        for group, name in list(self._world.pg_names.items()):
            with contextlib.suppress(Exception):  # A back end from elsewhere may have no name.
                backends = map(group._get_backend, group._device_types)
                found[name] = {backend.name(): backend for backend in backends}
        return found

    def _names(self) -> set[str]:
        return {name for backends in self._backends().values() for name in backends}

    @property
    def on_gpu(self) -> bool:
        return not all(map(recorded.blocks, self._names()))

    @property
    def lack(self) -> str:
        return recorded.lack(self._version, self._names(), os.environ)

    def counts(self) -> dict[str, int]:
        """The collectives entered in each group, at most: some back ends count sends too."""
        found = {}
        for name, backends in self._backends().items():
            with contextlib.suppress(Exception):  # Some back ends do not count.
                found[name] = sum(b._get_sequence_number_for_group() for b in backends.values())
        return found

    def shortest_timeout(self) -> float | None:
        return min(filter(None, map(timeout_of, list(self._world.pg_map))), default=None)

    def _dumpers(self) -> list[Callable[..., bytes]]:
        native, names = self._torch._C._distributed_c10d, self._names()
        general, nccl = (getattr(native, f"_dump_{n}_trace", None) for n in ("fr", "nccl"))
        if self.facts.backends or not general:
            return list(filter(None, [general, nccl]))
        each = [functools.partial(general, backend=name) for name in sorted(names - {"nccl"})]
        return each + ([nccl] if nccl and "nccl" in names else [])

    def status(self) -> list[tuple[int, int]] | None:
        """Each group's last work that was queued, and its last that ended. It asks no GPU.

        Torch reads it without a lock, so ask only while no collectives are being made.
        """
        with contextlib.suppress(Exception):  # Before 2.5 there is none.
            dumps = [pickle.loads(dump(False, False, False)) for dump in self._dumpers()]
            groups = (group for dump in dumps for group in dump["pg_status"].values())
            return [(g["last_enqueued_collective"], g["last_completed_collective"]) for g in groups]
        return None

    def dumps(self, stacks: bool) -> list[Dump]:
        """This holds the GIL for 15 µs an entry, and queries the CUDA events of unfinished ones."""
        # Naming C++ frames can take seconds.
        stacks = stacks and not recorded.has_cpp_stacks(os.environ)
        switches = (True, stacks, False) if self.facts.has_switches else ()
        with _no_lazy_imports(self._torch):
            return [pickle.loads(dump(*switches)) for dump in self._dumpers()]

    def read(self, stacks: bool = True) -> list[Entry]:
        """Empty if there is no recorder, or this version of torch has another form."""
        with contextlib.suppress(Exception):
            if self.lack:
                return []
            backends, world = self._backends(), self._world
            groups = {name: world.pg_group_ranks[pg] for pg, name in world.pg_names.items()}
            mixed = {name for name in backends if len(backends[name]) > 1}
            return recorded.entries(self.dumps(stacks), self.facts, groups, mixed)
        return []


@contextlib.contextmanager
def _no_lazy_imports(torch: Any) -> Iterator[None]:
    """For its stacks, the recorder asks for `torch._inductor`, whose import takes seconds."""
    names, thread = vars(torch), threading.get_ident()
    import_lazily = names.get("__getattr__")

    def for_other_threads(name: str) -> Any:
        if import_lazily is None or threading.get_ident() == thread:
            raise AttributeError(name)
        return import_lazily(name)

    if import_lazily:
        names["__getattr__"] = for_other_threads
    try:
        yield
    finally:
        if names.get("__getattr__") is for_other_threads:
            names["__getattr__"] = import_lazily
