"""The ranks under one watchdog: what their helpers say, and what a look adds to that."""

from __future__ import annotations

import contextlib
import math
import time
from dataclasses import replace
from typing import Any

import psutil

from unstuck._diagnose.probes import process_tree, rank_notes
from unstuck._diagnose.probes.rank_notes import Note
from unstuck._diagnose.rules.collectives import Rank, rank_from
from unstuck._watchdog.children import Look

_SHORTEST_LOOK = 3.0
_FRESH_SECONDS = 2.0


class Machine:
    def __init__(self, root: int) -> None:
        self._root = root
        self.notes: dict[int, Note] = {}  # the latest of each rank, by its number
        self._looked: dict[int, Rank] = {}
        self._look: Look | None = None
        self._deadline = self._fresh_until = 0.0

    def announce(self, note: Note) -> None:
        number, pid = note["rank"]["number"], note["rank"]["pid"]
        known = self.notes.get(number)
        # A rank's number may change as it joins, and torchrun may start all ranks anew.
        self.notes = {
            other: its
            for other, its in self.notes.items()
            if its["rank"]["pid"] != pid
            and not (known and known["rank"]["pid"] != pid and _has_ended(its))
        } | {number: note}

    @property
    def timeout(self) -> float:
        return float(min((note["timeout"] for note in self.notes.values()), default=math.inf))

    @property
    def has_all_ranks(self) -> bool:
        notes = list(self.notes.values())
        return all(note["rank"]["size"] <= len({*self.notes, *self._looked}) for note in notes)

    @property
    def has_ended(self) -> bool:
        return all(map(_has_ended, self.notes.values()))

    @property
    def launcher(self) -> int:
        """The nearest Python above all ranks, so that a look leaves out other jobs."""
        lines = []
        for note in self.notes.values():
            with contextlib.suppress(psutil.Error):
                lines.append([p.pid for p in psutil.Process(note["rank"]["pid"]).parents()])
        if lines and all(self._root in line for line in lines):
            for pid in lines[0][: lines[0].index(self._root)]:
                if all(pid in line for line in lines) and process_tree.is_python(pid):
                    return pid
        return self._root

    def ranks(self) -> list[Rank]:
        found = dict(self._looked)
        for number, note in self.notes.items():
            self.notes[number] = note = rank_notes.read(note["rank"]["pid"]) or note
            found[number] = _merged(rank_notes.rank_now(note), found.get(number))
        return list(found.values())

    def start_look(self, seconds: float) -> None:
        """Follow the waits of the ranks that are late, if there are any and there is time."""
        if self._look is None:
            if seconds < _SHORTEST_LOOK or time.monotonic() < self._fresh_until:
                return
            late = any(not r.call and r.state not in ("dead", "finished") for r in self.ranks())
            if not late and all(note["joined"] for note in self.notes.values()):
                return
            self._look, self._deadline = Look(self.launcher), math.inf
        self._deadline = min(self._deadline, time.monotonic() + seconds)

    def is_looking(self) -> bool:
        if self._look and self._look.is_done:
            self.take_in(self._look.answer().ranks)
            self._look = None
        elif time.monotonic() > self._deadline or time.monotonic() < self._fresh_until:
            self.cancel()
        return self._look is not None

    def take_in(self, looked: list[dict[str, Any]]) -> None:
        """The result of any look, which may be of another job. Any thread may call this."""
        pids = {note["rank"]["pid"] for note in list(self.notes.values())}
        if any(rank["pid"] in pids for rank in looked):
            self._looked = {rank.number: rank for rank in map(rank_from, looked)}
            self._fresh_until = time.monotonic() + _FRESH_SECONDS

    def ranks_after_look(self, seconds: float) -> list[Rank]:
        self.start_look(seconds)
        while self.is_looking():
            time.sleep(0.05)
        return self.ranks()

    def cancel(self) -> None:
        look, self._look = self._look, None
        if look:
            look.cancel()

    def forget(self) -> None:
        self.cancel()
        self._looked, self._fresh_until = {}, 0.0


def _has_ended(note: Note) -> bool:
    return rank_notes.rank_now(note).state in ("dead", "finished")


def _merged(rank: Rank, looked: Rank | None) -> Rank:
    if not looked or looked.pid != rank.pid or rank.call or rank.state in ("dead", "finished"):
        return rank
    return replace(
        rank,
        where=rank.where or looked.where,
        verdict=looked.verdict,
        seconds_left=looked.seconds_left,
        account=looked.account,
        advice=looked.advice,
    )
