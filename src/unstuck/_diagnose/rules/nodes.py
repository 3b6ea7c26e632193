"""The nodes of the wait graph: threads, in any process that was watched."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from unstuck._core.frames import Frame, Stack
from unstuck._diagnose.rules import stock
from unstuck._diagnose.rules.activity import Wait
from unstuck._diagnose.rules.job import Job, Member
from unstuck._diagnose.rules.threads import ThreadFacts
from unstuck._os.stacks import users_frame

Thread = tuple[int, int]  # a pid, and a thread's ident or 0 for the main thread


@dataclass(frozen=True)
class Node:
    member: Member
    stack: Stack | None  # None for a process that is not Python, or cannot be read

    @property
    def key(self) -> Thread:
        return self.member.pid, self.stack.ident if self.stack and not self.stack.main else 0

    @property
    def facts(self) -> ThreadFacts:
        finding = self.member.finding
        return finding.threads.get(self.stack.ident if self.stack else 0) or ThreadFacts()

    @property
    def wait(self) -> Wait | None:
        return self.facts.wait

    @property
    def wakeups(self) -> int | None:
        activity = self.member.finding.activity
        main = activity.threads[0] if activity.threads else 0
        return activity.wakeups.get(self.stack.thread or 0 if self.stack else main)

    @property
    def where(self) -> Frame | None:
        """The user's line, else a library's."""
        finding = self.member.finding
        if self.facts.tasks:
            return users_frame(self.facts.tasks[0].frames)
        if self.stack and finding.stack and self.stack.ident == finding.stack.ident:
            return finding.where  # This is the most frequent line of several dumps.
        return users_frame(self.stack.frames) if self.stack else None

    @property
    def runs_users_code(self) -> bool:
        return self.stack is not None and stock.runs_users_code(self.stack)

    @property
    def finished(self) -> bool:
        """Whether this is a main thread whose script or function has returned."""
        return self.stack is not None and stock.is_exiting(self.stack)

    @property
    def ticks(self) -> bool:
        """Whether it only logs and sleeps for ever, as a heartbeat does."""
        return self.facts.loop is not None and self.facts.loop.idles and self.facts.loop.endless

    @property
    def listens(self) -> bool:
        in_server = self.stack is not None and stock.is_idle_server(self.stack)
        return in_server or (self.wait is not None and self.wait.kind == "listener")

    @property
    def never_wakes(self) -> bool:
        untimed = self.wait is not None and self.wait.timed is False and self.wakeups == 0
        return untimed and not self.member.finding.activity.wakers

    def siblings(self) -> Iterator[Node]:
        """The other Python threads of its process."""
        others = (replace(self, stack=stack) for stack in self.member.finding.stacks)
        return (other for other in others if other.key != self.key)


def node(job: Job, thread: Thread) -> Node | None:
    """None if the process was not watched."""
    pid, ident = thread
    if (member := job.member(pid)) is None:
        return None
    stacks = member.finding.stacks
    return Node(
        member, next((s for s in stacks if s.ident == ident), stacks[0] if stacks else None)
    )
