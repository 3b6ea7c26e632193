"""The answer to "should I wait?" for one process."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from unstuck._core.frames import Frame, Stack
from unstuck._diagnose.rules.activity import Activity, Wait, WaitKind
from unstuck._diagnose.rules.position import Position
from unstuck._diagnose.rules.threads import ThreadFacts

Verdict = Literal["working", "busy", "waiting", "starved", "deadlocked", "unknown"]
# These are the reasons why stacks may be unreadable.
Obstacle = Literal["refused", "gone", "no py-spy", "not python", "unreadable"]


@dataclass(frozen=True)
class Finding:
    """The verdict on one process, with its evidence."""

    pid: int
    verdict: Verdict
    where: Frame | None = None  # the user's line
    position: Position | None = None  # only of a loop that advances
    standing: Position | None = None  # a loop of the user's that does not advance
    wait: Wait | None = None
    stack: Stack | None = None  # of the thread that the verdict is about
    stacks: tuple[Stack, ...] = ()
    hits: tuple[int, int] = (0, 0)  # dumps that showed `where`, and all dumps
    activity: Activity = field(default_factory=Activity)
    obstacle: Obstacle | None = None
    threads: Mapping[int, ThreadFacts] = field(default_factory=dict)  # by ident; 0 if no stack
    delivers: bool = False  # it reads through a file, or its results are seen to arrive

    def wait_of(self, stack: Stack) -> Wait | None:
        return self.activity.waits.get(stack.thread or 0)

    def wakeups_of(self, stack: Stack) -> int | None:
        return self.activity.wakeups.get(stack.thread or 0)


def judge(
    activity: Activity, *, deadlocked: bool, moving: bool, wait: Wait | None, has_stack: bool
) -> Verdict:
    if activity.starvation in ("stopped", "frozen"):
        return "starved"
    if deadlocked:
        return "deadlocked"
    # Slow progress is still progress, and its estimate answers the question best.
    if moving:
        return "working"
    if activity.starvation:
        return "starved"
    if not activity.seconds:
        return "unknown"
    if activity.busy:
        return "busy"
    # Where thread states are not available, a little CPU time is the only sign of a process that is
    # competing for a core.
    if not activity.quiet and (wait is None or (wait.guessed and wait.kind == "lock")):
        return "busy"
    if wait is None:
        return "waiting" if has_stack else "unknown"
    # Without its timeout or its stack, a wait on a lock cannot be told from a deadlock.
    if wait.kind == "lock" and wait.timed is None and not has_stack:
        return "unknown"
    return "waiting"


_BY_FILE: dict[str, WaitKind] = {
    "threading.py": "lock",
    "multiprocessing/synchronize.py": "shared lock",
    "multiprocessing/connection.py": "pipe",
    "multiprocessing/popen_fork.py": "child",
    "multiprocessing/popen_spawn_win32.py": "child",
    "subprocess.py": "child",
    "socket.py": "socket",
    "ssl.py": "socket",
    "selectors.py": "events",
    "asyncio/windows_events.py": "events",
}
_BY_CALL: dict[str, WaitKind] = {
    r"\bsleep\(": "sleep",
    r"\.acquire\(|^with .*(?i:lock)\w*:": "lock",
    r"\.(recv|recv_into|recvfrom|sendall|connect)\(": "socket",
    r"\binput\(|\bstdin\.read": "terminal",
    r"\bos\.(system|wait|waitpid)\(": "child",
}


def guess_wait(stack: Stack, innermost_line: str) -> Wait | None:
    kinds = [kind for file, kind in _BY_FILE.items() if stack.is_at(file)]
    kinds += [kind for call, kind in _BY_CALL.items() if re.search(call, innermost_line)]
    return Wait(kinds[0], guessed=True) if kinds else None
