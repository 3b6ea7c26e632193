"""The ranks under one watchdog: what their helpers say, and what a look adds to that."""

from __future__ import annotations

import math
import time
from dataclasses import replace

import psutil

from unstuck._diagnose.collect import process_tree, published
from unstuck._diagnose.collect.published import Note
from unstuck._diagnose.snapshot import Rank
from unstuck._diagnose.watch import Watch
from unstuck._watchdog.look import Look

_SHORTEST_LOOK = 3.0
_FRESH_SECONDS = 2.0


class Machine:
    def __init__(self, root: int) -> None:
        self._root = root
        self.notes: dict[int, Note] = {}  # the latest of each rank, by its number
        self._looked: dict[int, Rank] = {}
        self._advanced_at: dict[int, float] = {}  # when a look last saw each do so, by its pid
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
        pids = (note["rank"]["pid"] for note in self.notes.values())
        above = (process_tree.ask(pid, psutil.Process.parents, None) for pid in pids)
        lines = [[process.pid for process in line] for line in above if line]
        if lines and all(self._root in line for line in lines):
            for pid in lines[0][: lines[0].index(self._root)]:
                if all(pid in line for line in lines) and process_tree.is_python(pid):
                    return pid
        return self._root

    def ranks(self) -> list[Rank]:
        found = dict(self._looked)
        for number, note in self.notes.items():
            self.notes[number] = note = published.rank_note(note["rank"]["pid"]) or note
            rank = published.rank_now(note)
            if rank.call and rank.call.certainty != "sure":
                # Its helper cannot tell one long synchronisation from a loop around a short one.
                stood = time.monotonic() - self._advanced_at.get(rank.pid, -math.inf)
                call = replace(rank.call, waited=min(stood, rank.call.waited or 0.0))
                rank = replace(rank, call=call if stood > _FRESH_SECONDS else None)
            found[number] = _merged(rank, found.get(number))
        return list(found.values())

    def start_look(self, seconds: float, is_proven: bool = False) -> None:
        """Follow the waits of the ranks that may be late, if there are any and there is time."""
        if not self.is_looking():
            if seconds < _SHORTEST_LOOK or time.monotonic() < self._fresh_until:
                return
            ranks = [r for r in self.ranks() if r.state not in ("dead", "finished")]
            late = any(not r.call for r in ranks) or not all(
                n["joined"] for n in self.notes.values()
            )
            is_unsure = any(r.call and r.call.certainty != "sure" for r in ranks)
            if not (late or (is_unsure and not is_proven)):
                return
            self._look, self._deadline = self._look or Look(Watch(self.launcher)), math.inf
        self._deadline = min(self._deadline, time.monotonic() + seconds)

    def is_looking(self) -> bool:
        """Whether an answer should wait for the look.

        One that runs late goes on for the next answer, or a crowded machine would never finish any.
        """
        self.follow_look()
        return self._look is not None and time.monotonic() <= self._deadline

    def follow_look(self) -> None:
        """Takes in the look if it is done, and gives it up if another has made it needless."""
        if self._look and self._look.is_done():
            self.take_in(self._look.answer().ranks)
            self._look = None
        elif time.monotonic() < self._fresh_until:
            self.cancel()

    def take_in(self, looked: list[Rank]) -> None:
        """The result of any look, which may be of another job. Any thread may call this."""
        pids = {note["rank"]["pid"] for note in list(self.notes.values())}
        if any(rank.pid in pids for rank in looked):
            self._looked = {rank.number: rank for rank in looked}
            advancing = (rank.pid for rank in looked if rank.verdict == "working")
            self._advanced_at |= dict.fromkeys(advancing, time.monotonic())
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
    return published.rank_now(note).state in ("dead", "finished")


def _merged(rank: Rank, looked: Rank | None) -> Rank:
    if not looked or looked.pid != rank.pid or rank.call or rank.state in ("dead", "finished"):
        return rank
    return replace(
        rank,
        where=rank.where or looked.where,
        source=rank.source or looked.source,
        verdict=looked.verdict,
        seconds_left=looked.seconds_left,
        account=looked.account,
        advice=looked.advice,
    )
