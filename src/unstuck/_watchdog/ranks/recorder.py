"""Reads torch's Flight Recorder, its list of this rank's recent collectives. Private to torch."""

from __future__ import annotations

import contextlib
import pickle
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from unstuck._core.frames import Frame
from unstuck._diagnose.rules.collectives import BACKWARD, Call, hidden_in, runs
from unstuck._os.stacks import users_frame

# NCCL has a recorder of its own. The other one serves gloo, in recent versions of torch.
_DUMPS = ("_dump_nccl_trace", "_dump_fr_trace")
_RECENT = 3


@dataclass(frozen=True)
class Recording:
    counts: dict[str, int] | None = None  # None without a recorder
    recent: tuple[Call, ...] = ()
    pending: Call | None = None  # the oldest collective that has not ended
    since: float = 0.0  # by time.time()
    on_gpu: bool = False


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


def timeout_of(group: Any) -> float | None:
    with contextlib.suppress(Exception):
        return float(group._get_backend(group._device_types[0]).options._timeout.total_seconds())
    return None


class Recorder:
    def __init__(self, c10d: Any, since: float) -> None:
        """Entries from before `since` are of an earlier process group."""
        self._c10d, self._since = c10d, since
        native = c10d.torch._C._distributed_c10d
        self._dumps = [getattr(native, name) for name in _DUMPS if hasattr(native, name)]

    def calls_made(self) -> int:
        """A number that grows with each collective. It costs about a microsecond a group."""
        total = 0
        for group in list(self._c10d._world.pg_map):
            with contextlib.suppress(Exception):  # Some back ends do not count.
                total += group._get_sequence_number_for_group()
        return total

    def shortest_timeout(self) -> float | None:
        return min(filter(None, map(timeout_of, list(self._c10d._world.pg_map))), default=None)

    def status(self) -> list[bytes]:
        """This changes when a collective ends, too.

        Torch reads it without a lock, so ask only while no collectives are being made.
        """
        with contextlib.suppress(Exception):
            return [dump(False, False, False) for dump in self._dumps]
        return []

    def read(self) -> Recording:
        """This holds the GIL for up to 0.2 s."""
        try:
            with _no_lazy_imports(self._c10d.torch):
                dumps = [pickle.loads(dump(True, True, False)) for dump in self._dumps]
            return self.interpret([entry for dump in dumps for entry in dump.get("entries", ())])
        except Exception:  # This version of torch has another form, so the stacks must do.
            return Recording()

    def interpret(self, entries: list[dict[str, Any]]) -> Recording:
        entries = [entry for entry in entries if entry["time_created_ns"] / 1e9 >= self._since]
        entries.sort(key=lambda entry: entry["time_created_ns"])
        counts = {entry["process_group"][0]: entry["collective_seq_id"] for entry in entries}
        recent = tuple(replace(self._call(entry), members=()) for entry in entries[-_RECENT:])
        for entry in entries:
            if not entry["retired"] and entry["state"] != "completed":
                since, name = entry["time_created_ns"] / 1e9, entry["profiling_name"]
                return Recording(counts, recent, self._call(entry), since, "gloo" not in name)
        return Recording(counts or None, recent)

    def _call(self, entry: dict[str, Any]) -> Call:
        backend, _, name = entry["profiling_name"].partition(":")
        operation = name.split(" ")[0].replace("all_reduce_barrier", "barrier").lstrip("_")
        frames = [Frame(f["filename"], f["line"], f["name"]) for f in entry.get("frames", ())]
        # On a GPU, gradients are reduced from autograd's own thread, which runs no Python.
        from_autograd = not frames and backend != "gloo" and operation == "all_reduce"
        call = Call(
            operation,
            users_frame(frames),
            BACKWARD if from_autograd else hidden_in(frames),
            timeout=entry.get("timeout_ms", 0) / 1000 or None,
        )
        group, world = entry["process_group"][0], self._c10d._world
        members: dict[int, int] = next(
            (world.pg_group_ranks[pg] for pg, its in list(world.pg_names.items()) if its == group),
            {},
        )
        if entry.get("is_p2p"):  # Its name is like "nccl:recv 0<-1", in ranks of the group.
            peer = re.search(r"(?:<-|->)(\d+)$", name)
            peers = (rank for rank, within in members.items() if peer and within == int(peer[1]))
            return replace(call, peer=next(peers, None))
        types = entry.get("input_dtypes", ())
        shapes = (f"{t.lower()}{s}" for t, s in zip(types, entry["input_sizes"][:4], strict=False))
        return replace(
            call,
            group=group,
            members=runs(sorted(members)),
            number=entry["collective_seq_id"],
            recorded_as=operation,
            shapes=", ".join(shapes),
        )
