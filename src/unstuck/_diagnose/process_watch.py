"""Watches one process, and says whether it is worth waiting for."""

from __future__ import annotations

import contextlib
import random
import time
from collections import Counter, deque
from collections.abc import Callable, Hashable
from dataclasses import replace

from unstuck._core.frames import Frame, Stack
from unstuck._diagnose.probes import own_python, pyspy, tasks
from unstuck._diagnose.probes.cpython import Dump, Interpreter
from unstuck._diagnose.probes.loops import read_loops
from unstuck._diagnose.probes.objects import with_real_files
from unstuck._diagnose.probes.probe import open_probe
from unstuck._diagnose.probes.python_waits import read_facts
from unstuck._diagnose.rules.activity import (
    PROOF_SECONDS,
    Activity,
    ProcessSample,
    Wait,
    proves_deadlock,
    signal_is_harmless,
    summarise,
)
from unstuck._diagnose.rules.position import READINGS_NEEDED, Loop, LoopTracker, Position
from unstuck._diagnose.rules.progress import with_progress
from unstuck._diagnose.rules.threads import ThreadFacts
from unstuck._diagnose.rules.verdict import Finding, Obstacle, guess_wait, judge
from unstuck._os.stacks import origin, own_frames, parse_faulthandler, source_line, users_frame

_RECENT_SECONDS = 5.0
_STEP = 0.09
_FINDING_TIMEOUT = 1.5
_MOST_TASKS = 32
_UNCHANGED_PAUSE = 0.6
# Drawing from the `random` module's generator would change the user's random numbers.
_jitter = random.SystemRandom()


def pause(mean: float) -> None:
    """Sleep for a random time, since a loop with our own period would seem to creep forward."""
    time.sleep(mean * _jitter.uniform(0.5, 1.5))


class Watch:
    """`ask_stack` signals the process and returns faulthandler's text, if all else fails.

    `sample`, `deadlocked` and `finding` are enough for one process. To watch many at once, call
    `read_stacks`, `look` and `conclude`, which `finding` is made of. A verdict rests on the last
    `window` seconds.
    """

    def __init__(
        self,
        pid: int,
        ask_stack: Callable[[], str] | None = None,
        *,
        window: float = _RECENT_SECONDS,
        ask_thread: Callable[[], str | None] = lambda: None,
    ) -> None:
        self.pid = pid
        self.gone = False
        self._ask_stack, self._ask_thread = ask_stack, ask_thread
        self._window = max(window, PROOF_SECONDS)
        self._probe = open_probe(pid)
        self._samples: list[ProcessSample] = []
        self._dumps: deque[tuple[Stack, ...]] = deque(maxlen=8)
        self._task_states: deque[tuple[float, dict[int, Hashable]]] = deque(maxlen=16)
        self._interpreter: Interpreter | None = None
        self._obstacle: Obstacle | None = None
        self._dumped_after: ProcessSample | None = None
        self._last_loops: list[Loop] | None = None
        self._unread_until = 0.0
        self._loops = LoopTracker()
        self._files = LoopTracker()

    @property
    def interpreter(self) -> Interpreter | None:
        return self._interpreter

    def sample(self) -> None:
        # Whatever goes wrong while watching must not reach the job that is watched.
        with contextlib.suppress(Exception):
            sample = self._probe.sample()
            self.gone = sample is None
            if sample is None:
                self._samples.clear()
                return
            slept = bool(self._samples) and sample.slept_since(self._samples[-1])
            self._samples.append(sample)
            while len(self._samples) > 2 and sample.time - self._samples[1].time >= self._window:
                del self._samples[0]
            self._follow_loops(sample, slept)

    def _follow_loops(self, sample: ProcessSample, slept: bool) -> None:
        known = self._last_loops is not None and (slept or sample.time < self._unread_until)
        if self._interpreter and not known:
            loops = read_loops(self.pid, self._interpreter)
            # Where threads do not show that they slept, read less often while nothing changes:
            # under Wine, being read costs a process enough CPU time to look busy.
            if loops == self._last_loops and sample.threads[0].state == "unknown":
                self._unread_until = sample.time + _UNCHANGED_PAUSE
            self._last_loops = loops
            if any(
                stack.runs("asyncio/base_events.py") or stack.runs("asyncio/runners.py")
                for stack in self._stacks
            ):
                self._task_states.append(
                    (sample.time, tasks.states(self.pid, self._interpreter, _MOST_TASKS))
                )
        if self._last_loops is not None:
            self._loops.see(sample.time, self._last_loops)

    @property
    def _stacks(self) -> tuple[Stack, ...]:
        return self._dumps[-1] if self._dumps else ()

    def deadlocked(self) -> bool:
        return proves_deadlock(self._samples)

    def finding(self) -> Finding:
        try:
            deadline = time.monotonic() + _FINDING_TIMEOUT
            self._dumps.clear()
            self.look()
            self.read_stacks(timeout=_FINDING_TIMEOUT)
            for step in range(READINGS_NEEDED + 1):
                if self.gone or self.deadlocked() or time.monotonic() > deadline:
                    break
                pause(_STEP)
                self.look()
                if step % 3 == 2 and (left := deadline - time.monotonic()) > 0:
                    self.read_stacks(timeout=left)
            if not self._dumps:
                self._ask_for_stack()
            return self.conclude()
        except Exception:
            return Finding(self.pid, "unknown", obstacle="unreadable")

    def look(self) -> None:
        """Take a sample, and read the offsets of the files that the process is reading."""
        self.sample()
        self._files.see(time.monotonic(), self._probe.files_being_read())

    def read_stacks(self, timeout: float) -> None:
        """Take a stack dump if it may have changed. This may run in another thread than `look`."""
        for sample in self._samples[-1:]:
            if not (self._dumps and sample.slept_since(self._dumped_after)):
                self._dump(sample, timeout)

    def _dump(self, sample: ProcessSample, timeout: float) -> None:
        threads = [thread.id for thread in sample.threads]
        dump: Dump | None = None
        if self._obstacle not in ("refused", "no py-spy"):
            answer = pyspy.dump(self.pid, threads, timeout)
            self._obstacle, dump = (answer, None) if isinstance(answer, str) else (None, answer)
        if dump := dump or own_python.dump(self.pid, threads):
            self._interpreter = dump.interpreter
            self._dumps.append(with_real_files(self.pid, dump))
            self._dumped_after = sample

    def conclude(self) -> Finding:
        if self.gone:
            return Finding(self.pid, "unknown", obstacle="gone")
        activity = summarise(self._samples)
        stacks = self._stacks
        threads = self._read_threads(stacks, activity)
        leading = _leading_threads(stacks, activity)
        position = self._loops.moving([stack.ident for stack in leading])
        reading = self._files.moving([None])
        if position is None or position.total is None:
            position = reading or position
        focus = next((s for s in leading if position and s.ident == position.thread), None)
        focus, where, hits = self._hottest(focus or (leading[0] if leading else None))
        facts = threads[focus.ident if focus else 0]
        wait = None if activity.busy else facts.wait
        verdict = judge(
            activity,
            deadlocked=self.deadlocked(),
            moving=position is not None or facts.advance is not None,
            wait=wait,
            has_stack=bool(stacks),
        )
        return Finding(
            self.pid,
            verdict,
            where=where,
            position=position
            if verdict == "working" and position and position.unit != "step"
            else None,
            standing=self._users_standing_loop(focus),
            wait=wait,
            stack=focus,
            stacks=stacks,
            hits=hits,
            activity=activity,
            obstacle=None if stacks else self._obstacle,
            threads=threads,
            delivers=reading is not None,
        )

    def _read_threads(
        self, stacks: tuple[Stack, ...], activity: Activity
    ) -> dict[int, ThreadFacts]:
        # A process without stacks is taken for its one thread that is most clearly blocked.
        blocked = (
            i for i, wait in activity.waits.items() if wait.writing and i not in activity.waking
        )
        stacks = stacks or (Stack((), thread=next(blocked, next(iter(activity.threads), None))),)
        waits = {s.ident: wait for s in stacks if (wait := _wait(s, activity))}
        found = read_facts(self.pid, self._interpreter, stacks, waits)
        since = self._samples[0].time if self._samples else 0
        states = [states for time, states in list(self._task_states) if time >= since]
        for stack in stacks:
            ident = stack.ident
            own = [by_thread.get(ident) for by_thread in states]
            found[ident] = with_progress(
                self._probe.explain(found[ident]),
                stack,
                activity,
                self._loops.moving([ident]),
                (
                    self._loops.counts(ident),
                    *(state for state in own[-1:] if isinstance(state, tuple)),
                ),
                tasks_move=len(set(own[len(own) // 2 :])) > 1
                and activity.wakeups.get(stack.thread or 0) != 0,
            )
        return found

    def _ask_for_stack(self) -> None:
        with contextlib.suppress(Exception):
            text = self._ask_thread()
            # If the thread for it gets no turn while the process computes, native code has the GIL.
            has_gil = text == "" and summarise(self._samples).busy
            if not text and self._ask_stack and (has_gil or signal_is_harmless(self._samples)):
                text = self._ask_stack()
            if frames := own_frames(parse_faulthandler(text or "")):
                self._dumps.append((Stack(frames, thread=self._samples[-1].threads[0].id),))

    def _hottest(self, thread: Stack | None) -> tuple[Stack | None, Frame | None, tuple[int, int]]:
        """The thread's most frequent line: a stack there, the line, and (hits, dumps)."""
        looks = [s for dump in self._dumps for s in dump if thread and s.ident == thread.ident]
        if not looks:
            return None, None, (0, 0)
        by_place = {users_frame(stack.frames): stack for stack in looks}
        places = Counter(users_frame(stack.frames) for stack in reversed(looks))
        where, count = places.most_common(1)[0]
        return by_place[where], where, (count, len(looks))

    def _users_standing_loop(self, focus: Stack | None) -> Position | None:
        for loop in self._loops.standing([focus.ident] if focus else []):
            if origin(loop.file) == "user" and (loop.total or 0) > 1:
                return replace(loop, rate=0.0, seconds_left=None)
        return None


def _wait(stack: Stack, activity: Activity) -> Wait | None:
    if wait := activity.waits.get(stack.thread or 0):
        return wait
    if stack.frames and not activity.wakeups:
        return guess_wait(stack, source_line(stack.frames[0]))
    return None


def _leading_threads(stacks: tuple[Stack, ...], activity: Activity) -> list[Stack]:
    """The threads whose progress counts as the program's, the most important first.

    A heartbeat thread that counts its beats must not make a stuck program look alive.
    """
    if not stacks:
        return []
    main, *others = stacks

    def cores(stack: Stack) -> float:
        return activity.thread_cores.get(stack.thread or 0, 0.0)

    if activity.busy:
        computing = [stack for stack in stacks if cores(stack) > activity.cores / (4 * len(stacks))]
        return sorted(computing, key=cores, reverse=True) or [main]
    waits_for_threads = main.runs("threading.py", "join", "_shutdown") or main.runs("_base.py")
    users = [s for s in others if any(origin(frame.file) == "user" for frame in s.frames)]
    return [*users, main] if waits_for_threads and main.is_at("threading.py") else [main]
