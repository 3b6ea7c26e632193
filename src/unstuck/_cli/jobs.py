"""Finds the job that `unstuck why` is asked about, and lists jobs with their verdicts."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import psutil

from unstuck._diagnose.collect import process_tree, ranks
from unstuck._diagnose.collect.process_tree import short_command

_CPU_SECONDS = 0.3
_AT_ONCE = 8  # More would share one core so thinly that none might finish.
_LARGE = 8  # processes
_PATIENCE = 6.0  # seconds in which looks are begun, and twice as many for those to end
_KERNELS = " -m ipykernel_launcher", " -m ipykernel"


@dataclass(frozen=True)
class Candidate:
    pid: int
    user: str
    age: float  # seconds
    cores: float  # with its descendants
    descendants: int
    command: str
    notebook: str  # the file's name, for a Jupyter kernel


def _programs() -> Iterator[Candidate]:
    trees = [process_tree.family(pid) for pid in psutil.pids() if process_tree.is_program(pid)]

    def used() -> dict[int, float]:
        return {p: process_tree.ask(p, process_tree.cpu_seconds, 0.0) for t in trees for p in t}

    before, start = used(), time.monotonic()
    time.sleep(_CPU_SECONDS)
    after, seconds = used(), time.monotonic() - start
    for pid, *below in trees:
        user, command = process_tree.ask(pid, psutil.Process.username, ""), short_command(pid)
        cores = sum(max(0.0, after[each] - before[each]) for each in (pid, *below)) / seconds
        age = max(0.0, time.time() - process_tree.started_at(pid))
        # A kernel's children inherit the variable, so it counts only in the kernel itself.
        session = process_tree.environment(pid) if command.endswith(_KERNELS) else {}
        notebook = os.path.basename(session.get("JPY_SESSION_NAME", ""))
        if user and not command.endswith(" unstuck"):
            yield Candidate(pid, user, age, cores, len(below), command, notebook)


def candidates(name: str | None) -> list[Candidate]:
    """All Python programs, or those of that name. Another user's count only if we have none."""
    found = sorted(_programs(), key=lambda candidate: (-candidate.cores, candidate.age))
    if name is None:
        return found
    found = [each for each in found if _is_named(each, name)]
    return [each for each in found if not process_tree.refusal(each.pid)] or found


def _is_named(candidate: Candidate, name: str) -> bool:
    if os.path.dirname(name):
        with contextlib.suppress(OSError):
            return os.path.samefile(name, process_tree.script(candidate.pid))
    own = candidate.notebook or candidate.command.partition(" ")[2].removeprefix("-m ")
    return os.path.basename(name) in {own, os.path.splitext(own)[0]} - {""}


def the_one(matches: Sequence[Candidate]) -> int | None:
    """The pid to ask about, if the matches are one job, as its ranks or its own children are."""
    if not matches:
        return None
    oldest = max(matches, key=lambda match: match.age).pid
    own = {pid for root in (oldest, *ranks.peers(oldest)) for pid in process_tree.family(root)}
    return oldest if all(match.pid in own for match in matches) else None


def with_answers(
    found: Sequence[Candidate], seconds: float, answer: Callable[[int], dict[str, Any] | None]
) -> list[dict[str, Any]]:
    """The jobs are watched side by side, and the ranks of one job only once."""
    readable = (each for each in found if not process_tree.refusal(each.pid))
    waiting = deque(sorted(readable, key=lambda each: each.descendants > _LARGE))
    last_start = time.monotonic() + _PATIENCE
    deadline = last_start + seconds + 2 * _PATIENCE
    jobs: dict[int, int] = {}
    looked_at: dict[int, int] = {}
    answers: dict[int, dict[str, Any] | None] = {}

    def look() -> None:
        with contextlib.suppress(IndexError):
            while time.monotonic() < last_start:
                pid = waiting.popleft().pid
                jobs[pid] = job = min([pid, *ranks.peers(pid)])
                if looked_at.setdefault(job, pid) == pid:
                    answers[job] = answer(pid)

    looks = [threading.Thread(target=look, daemon=True) for _ in range(_AT_ONCE)]
    for each_look in looks:
        each_look.start()
    for each_look in looks:
        each_look.join(max(deadline - time.monotonic(), 0))
    told = ((each, answers.get(jobs.get(each.pid, 0), {})) for each in found)
    return [
        {**asdict(each), **{key: data.get(key) for key in ("verdict", "summary", "position")}}
        for each, data in told
        if data is not None  # Otherwise it has ended.
    ]
