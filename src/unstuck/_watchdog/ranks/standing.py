"""Follows a rank's thread while its collectives stand still, and finds what it waits in."""

from __future__ import annotations

import _thread
import sys
import threading
import time
import traceback
from collections.abc import Iterable
from dataclasses import replace
from datetime import timedelta
from types import FrameType
from typing import Any

from unstuck._core.frames import Frame
from unstuck._diagnose import collectives, known, recorded
from unstuck._diagnose.collect.flight_recorder import FlightRecorder, timeout_of
from unstuck._diagnose.collectives import POLLING, RENDEZVOUS, UNNAMED
from unstuck._diagnose.snapshot import Call, Frames, Rank
from unstuck._os.stacks import own_frames, source_line, users_frame

LONGEST_PATIENCE = 30.0
_SIGHTINGS = 3  # in one place, before the thread is taken to stand there


class Standing:
    """One pause between collectives. `status` is the recorder's, which is the same throughout."""

    def __init__(
        self, recorder: FlightRecorder, status: list[tuple[int, int]] | None, since: float
    ) -> None:
        self._recorder, self._status, self._began = recorder, status, since
        self._place: object = None
        self._since = since  # in that place
        self._runs: list[bool] = []  # whether it was on a core, at each sighting there
        self._made: list[recorded.Entry] | None = None
        self._failure = ""

    def see(
        self, rank: Rank, thread: int, timeout: float, haste: float, after: float | None
    ) -> Rank:
        """Adds where the rank is, and what it waits in.

        An answer is needed within `haste` seconds. The recorder's entries count from the time
        `after`, and None forbids reading it.
        """
        recorder, now = self._recorder, time.time()
        thread, frame, stack, compiles = _calling_frame(thread)
        if (stack, frame.f_lasti) != self._place:
            self._since, self._runs = now if self._place else self._began, []
            self._place = stack, frame.f_lasti
        self._runs = [*self._runs[1 - _SIGHTINGS :], _is_running(thread)]
        stands, where = len(self._runs) == _SIGHTINGS, users_frame(stack)
        lack, on_gpu = recorder.lack or self._failure, recorder.on_gpu
        seen = collectives.call_in(stack, source_line(stack[0]), on_gpu)
        if seen and seen.certainty == "possible" and not any(self._runs) and not (on_gpu and lack):
            seen = replace(seen, certainty="likely")
        # CUDA spins in whichever call first needs the GPU, and a line does not always show that.
        spins = not seen and on_gpu and all(self._runs)
        may_read = stands and after is not None and self._made is None and not (lack or compiles)
        if may_read and (seen or spins) and self._is_worth_reading(now, haste):
            entries = recorder.read()
            self._made = [entry for entry in entries if entry.made_at >= (after or 0)]
            self._failure = "" if entries else "torch's Flight Recorder gave nothing"
        made, calls = self._made or [], []
        if stands and (seen or spins):
            calls = recorded.waits(made, seen or Call(UNNAMED, where), self._since, spins)
        if self._status is None:  # Then nothing shows that the entries are still unfinished.
            calls = [replace(call, certainty="possible") for call in calls]
        if seen and not calls and (lack or _shows_a_wait(seen, stack)):
            calls = [_with_arguments(seen, frame, stack, timeout)]
        since = self._began if calls and calls[0].operation in POLLING else self._since
        own_timeout = _own_timeout(frame)
        calls = [replace(c, waited=now - since, timeout=own_timeout or c.timeout) for c in calls]
        return replace(
            rank,
            call=next(iter(calls), None),
            queued=tuple(calls[1:]),
            where=where,
            source=source_line(where)[:200] if where else "",
            counts={**(rank.counts or {}), **recorded.counts(made)},
            recent=recorded.recent(made),
            unrecorded=lack,
        )

    def _is_worth_reading(self, now: float, haste: float) -> bool:
        status = self._status
        if not self._recorder.is_costly and (status is None or any(a != b for a, b in status)):
            return True
        # The status hides a transfer that later work has overtaken, or that has the same number.
        has_work = status is None or any(queued >= 0 for queued, _ in status)
        return has_work and now - self._since >= min(LONGEST_PATIENCE, 2 * haste)


def joining(rank: Rank, thread: int, waited: float, timeout: float) -> Rank:
    where = users_frame(_calling_frame(thread)[2])
    call = Call(RENDEZVOUS, where, waited=waited, timeout=timeout)
    return replace(rank, call=call, where=where, source=source_line(where)[:200] if where else "")


def frames_of(walk: Iterable[tuple[FrameType, int]]) -> Frames:
    return own_frames(Frame(f.f_code.co_filename, line or 0, f.f_code.co_name) for f, line in walk)


def _shows_a_wait(seen: Call, stack: Frames) -> bool:
    """Whether it is more than a guess at a collective that the recorder would have."""
    is_torchs = known.plays(stack[0], "collective")
    return is_torchs or (not seen.inside and collectives.is_wait_for_work(source_line(stack[0])))


def _calling_frame(thread: int) -> tuple[int, FrameType, Frames, bool]:
    """Of the thread that joined the group, or of one that makes a collective for it.

    Also says whether any thread compiles.
    """
    frames = sys._current_frames()
    del frames[_thread.get_ident()]  # It would make a cycle, which keeps all the others alive.
    thread = thread if thread in frames else threading.main_thread().ident or 0
    stacks = {each: frames_of(traceback.walk_stack(frame)) for each, frame in frames.items()}
    index = collectives.awaited_thread(stacks[thread], list(stacks.values()))
    thread = thread if index is None else list(stacks)[index]
    compiles = any(known.find(stack, "compiles") for stack in stacks.values())
    return thread, frames[thread], stacks[thread], compiles


def _is_running(thread: int) -> bool:
    native = next((each.native_id for each in threading.enumerate() if each.ident == thread), 0)
    try:
        with open(f"/proc/self/task/{native}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].split()[0] == b"R"
    except OSError:
        return False


def _with_arguments(seen: Call, frame: FrameType, stack: Frames, timeout: float) -> Call:
    """Adds the peer and the timeout, for a call that the recorder does not have."""
    if not known.find(stack[:1], "collective"):
        # Only torch's own waits are sure to be for other ranks.
        return replace(seen, timeout=timeout if seen.inside else None)
    values: dict[str, Any] = frame.f_locals
    world = sys.modules["torch.distributed"].group.WORLD
    peer = values.get("src", values.get("dst"))
    return replace(
        seen,
        peer=peer if type(peer) is int and known.find(stack[:1], "blocking transfer") else None,
        timeout=timeout_of(values.get("group") or world) or timeout,
    )


def _own_timeout(frame: FrameType) -> float | None:
    """The `timeout=` of torch's barriers, which replaces that of the group."""
    if frame.f_code.co_name not in ("barrier", "monitored_barrier"):
        return None
    timeout = frame.f_locals.get("timeout")
    return timeout.total_seconds() if type(timeout) is timedelta else None
