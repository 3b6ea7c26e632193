"""Runs the pipeline on a live job."""

from __future__ import annotations

import contextlib
import itertools
import random
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from unstuck._diagnose.collect import process_tree
from unstuck._diagnose.collect.job import Collector
from unstuck._diagnose.history import with_history
from unstuck._diagnose.judge.activity import (
    PROOF_SECONDS,
    proves_deadlock,
    signal_is_harmless,
    summarise,
)
from unstuck._diagnose.judge.dead_ends import may_be_respawning
from unstuck._diagnose.judge.loops import READINGS_NEEDED, is_established
from unstuck._diagnose.judge.progress import advances
from unstuck._diagnose.judge.report import Report, judge
from unstuck._diagnose.snapshot import Process, Snapshot
from unstuck._os.stacks import parse_faulthandler

_STEP = 0.1
# The seconds after which a look asks whether it has seen enough. A history brings them forward.
_MOMENTS, _WITH_HISTORY = (0.7, 1.1, 1.7), 0.35
_MOST_STEPS = 50
_MOST_OUTSIDE_HOPS = 3
_FIRST_NEWCOMERS, _MOST_NEWCOMERS = 4, 16
# Drawing from the `random` module's generator would change the user's random numbers.
_jitter = random.SystemRandom()


class RuleFailed(Exception):
    """A fault of ours, with the snapshot that shows it."""

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__("a rule has failed")
        self.snapshot = snapshot


@contextlib.contextmanager
def rules_on(snapshot: Snapshot) -> Iterator[None]:
    """The edge at which a fault of ours becomes an answer that has the stacks."""
    try:
        yield
    except Exception as error:
        raise RuleFailed(snapshot) from error


def _has_a_new_count(process: Process) -> bool:
    tallies = (tally for strand in process.strands for tally in strand.tallies)
    new = (tally for tally in tallies if tally.moved and tally.readings < READINGS_NEEDED)
    return any(is_established(replace(tally, readings=READINGS_NEEDED)) for tally in new)


class Watch:
    """Each look builds on those before it. Any of them gives None once the job has ended."""

    def __init__(
        self, pid: int, peers: Sequence[int] = (), history: Snapshot | None = None
    ) -> None:
        """`peers` belong to the job too, as a rank's fellows do. `history` is a watchdog's."""
        self.pid = pid
        self.is_cancelled = False
        self._collector = Collector(pid, peers)
        self._history = history
        self._focus: list[int] = []  # the processes that a glance reads

    def look(
        self,
        seconds: float,
        readings: int = READINGS_NEEDED,
        hops: int = _MOST_OUTSIDE_HOPS,
        may_hurry: bool = False,
    ) -> Report | None:
        """Reads the whole job for so long, and then whatever other processes it waits for.

        It also reads on once a Pool has lost a worker, since only a second death shows a habit.
        With `may_hurry`, it answers as soon as the job plainly advances.
        """
        outside = [pid for pid, each in self._collector.recorders.items() if not each.in_job]
        start = time.monotonic()
        moments = [*[_WITH_HISTORY] * bool(self._history), *_MOMENTS] * may_hurry
        for _ in range(1 + hops):
            for spent in self._readings(seconds, readings, outside, moments):
                # The look behind each wait costs too much to be taken in vain.
                for closely in (False, True):
                    report = self._judge(time.monotonic() - start, closely)
                    with rules_on(report.job.snapshot):
                        if not report.is_plain(seconds - spent):
                            break
                else:
                    return report
            if self.pid not in self._collector.recorders:
                return None
            report, moments = self._judge(time.monotonic() - start, closely=True), []
            read = {*outside, *self._collector.family()}
            unseen = [pid for pid in self._readable(report.unseen) if pid not in read]
            with rules_on(report.job.snapshot):
                is_open = unseen or (not report.dead_end and may_be_respawning(report.job))
            if not is_open or report.verdict == "working" or self.is_cancelled:
                break
            outside += unseen[:_MOST_NEWCOMERS]
            seconds, readings = min(seconds, PROOF_SECONDS), min(readings, READINGS_NEEDED)
        return report

    def _readings(
        self, seconds: float, readings: int, outside: list[int], moments: list[float]
    ) -> Iterator[float]:
        """Reads until the time is up or the job ends. It yields the time spent at each moment."""
        step = max(min(_STEP, seconds / readings) or _STEP, seconds / _MOST_STEPS)
        start = 0.0
        for count in itertools.count(1):
            began = time.monotonic()
            with self._collecting():
                if not self._collector.read([*self._collector.family(), *outside]):
                    return
            # The first reading is slow, and a loaded machine gives fewer of them in a second.
            now = time.monotonic()
            start, pause = start or now, step
            if self.is_cancelled or (now - start >= seconds and count > readings):
                return
            if moments and count <= readings:
                pause = max(moments[0] / readings - (now - began) * (count > 1), 0)
            elif moments and now - start >= moments[0] - step / 2:
                moments = [moment for moment in moments[1:] if moment > now - start]
                yield now - start
            # A loop with our own period would seem to creep forward.
            time.sleep(pause * _jitter.uniform(0.5, 1.5))

    def glance(self, seconds: float) -> Report | None:
        """Takes one more reading of those that were waited for, and judges the last `seconds`."""
        if not self._collector.read(self._focus):
            return None
        report = self._judge(seconds, closely=False)
        # A count is believed only after some readings. Those of a few cost far less than a look.
        movers = [p.pid for p in report.job.snapshot.processes if _has_a_new_count(p)]
        if report.verdict == "working" or not movers:
            return report
        for _ in range(READINGS_NEEDED - 2):
            time.sleep(_STEP / 4 * _jitter.uniform(0.5, 1.5))
            for pid in movers[:_FIRST_NEWCOMERS]:
                self._collector.recorders[pid].read()
        return self._judge(seconds, closely=False)

    @contextlib.contextmanager
    def _collecting(self) -> Iterator[None]:
        """Like `rules_on`, for a fault that leaves no snapshot to take the stacks from."""
        try:
            yield
        except Exception as error:
            raise RuleFailed(self._collector.stacks_alone()) from error

    def _judge(self, seconds: float, closely: bool) -> Report:
        with self._collecting():
            snapshot = self._collector.snapshot(seconds, closely)
        with rules_on(snapshot):
            snapshot = with_history(snapshot, self._history) if self._history else snapshot
            report = judge(snapshot)
        # One chain that advances is enough to follow. Otherwise the search widens step by step.
        hops = report.chain.hops if report.verdict == "working" else report.graph.hops.values()
        members = {hop.node.member for hop in hops}
        # Slow steps show their pace only to a long watch, so the oldest that has moved is kept.
        movers = (hop.node for hop in report.graph.hops.values() if advances(hop.node))
        members |= {node.member for node in sorted(movers, key=lambda n: n.strand.since)[:1]}
        if report.verdict != "working":
            members |= {m for m in report.job.members if m.is_idle or m.role == "helper"}
            members |= {m for m in report.job.members if report.dead_end or report.ranks}
        pids = {pid for member in members for pid in (member.pid, *member.ancestors())}
        self._focus = [pid for pid in report.job.everyone if pid in pids]
        if report.verdict != "working":
            most = min(_FIRST_NEWCOMERS * len(report.job.everyone), _MOST_NEWCOMERS)
            self._focus += self._readable(report.unseen[:most])
        return report

    @staticmethod
    def _readable(pids: Iterable[int]) -> list[int]:
        return [pid for pid in pids if not process_tree.is_observer(pid)]

    def is_deadlocked(self, waker: str) -> bool:
        """Takes a sample of the process alone, and says whether nothing can ever wake it."""
        recorder = self._collector.recorder(self.pid)
        recorder.waker = waker
        return recorder.sample() and proves_deadlock(recorder.samples)

    def ask_for_stack(
        self, ask_thread: Callable[[], str | None], signal: Callable[[], str], seconds: float
    ) -> Report:
        """For a worker whose memory cannot be read. Either callable gives faulthandler's text."""
        recorder = self._collector.recorder(self.pid)
        text, samples = ask_thread(), list(recorder.samples)
        # If the thread for it gets no turn while the process computes, native code has the GIL.
        if not text and ((text == "" and summarise(samples).busy) or signal_is_harmless(samples)):
            text = signal()
        if frames := parse_faulthandler(text or ""):
            recorder.take(tuple(frames))
        return self._judge(seconds, closely=True)
