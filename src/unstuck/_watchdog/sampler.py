"""Looks cheaply for signs that a job advances, so that a healthy one seldom needs a full look.

It goes from the first process's main thread to the threads and children that this waits for, and
stops at the first sign. A sign that it misses costs a full look. A sign that it wrongly believes
hides a stall, so it believes only these:

- a line of the user's, a count of a loop or a pool's task that it has not seen lately;
- the end of a wait that has no timeout, or before its timeout;
- input or output by a thread that does not poll;
- a new child that does more than sleep.
"""

from __future__ import annotations

import contextlib
import math
import re
import time
from collections import deque
from collections.abc import Hashable

from unstuck._core.frames import Frame
from unstuck._diagnose.probes import own_python
from unstuck._diagnose.probes.cpython import Interpreter, LiveThread, system_thread_id
from unstuck._diagnose.probes.objects import Objects
from unstuck._diagnose.probes.remote_memory import Memory
from unstuck._diagnose.rules.activity import Wait
from unstuck._os.stacks import origin
from unstuck._watchdog import marks, readings
from unstuck._watchdog.readings import ThreadReading
from unstuck._watchdog.stalls import Sample

_BUSY_CORES = 0.25
_MARKS_KEPT = 32
_FIRST_FEW = 6
_MOST_REMEMBERED = 4096
_POLL_MEMORY = 3  # A thread that was seen to poll is taken for a poller for so many samples.
_MORE_THAN_A_LOG = 1 << 14  # bytes written between two samples
_RUNS_A_PROGRAM = re.compile(r"/subprocess\.py$")
_RUNS_WORKERS = re.compile(
    r"/(multiprocess(ing)?|concurrent/futures|joblib|torch/utils/data|torch/distributed/elastic)/"
    r"|/unstuck/_(loader|pools|map|supervisor|worker/keeper)\b"
)
_SUPERVISES = re.compile(r"/torch/distributed/elastic/|/unstuck/_")  # These read /proc, and log.
_PROXIES = re.compile(r"/multiprocess(ing)?/managers\.py$")
_WAITS_FOR_THREADS = re.compile(r"/(concurrent/futures/_base|multiprocessing/pool|joblib/\w+)\.py$")
_JOINS, _JOINS_IN = ("join", "_shutdown"), ("threading.py", "queue.py")


def _polls(wait: Wait | None) -> bool:
    if wait is None:
        return False
    return wait.kind == "sleep" or (wait.kind.endswith("lock") and wait.timed is not False)


class _Thread:
    def __init__(self) -> None:
        self.reading: ThreadReading | None = None
        self._marks: deque[Hashable] = deque(maxlen=_MARKS_KEPT)
        self._unconfirmed = False
        self.polled = 0
        self._read_at = self._waits_since = -math.inf  # The wait began no earlier than that.

    def has_moved_on(self, mark: Hashable) -> bool:
        """A poller is now and then caught at a rare place, so a new one must not lead back."""
        is_new = bool(self._marks) and mark not in self._marks
        moved = self._unconfirmed and (is_new or mark == self._marks[-1])
        self._unconfirmed = is_new
        if not self._marks or mark != self._marks[-1]:
            self._marks.append(mark)
        return moved

    def has_stayed(self) -> bool:
        return bool(self._marks) and self.has_moved_on(self._marks[-1])

    def was_served(self, reading: ThreadReading, counts_bytes: bool, asks: bool = False) -> bool:
        """`asks` is for a thread that may be polling through requests, and so never sleeps."""
        before, self.reading, wait = self.reading, reading, reading.wait
        read_at, self._read_at = self._read_at, time.monotonic()
        self.polled = _POLL_MEMORY if asks or _polls(wait) else max(0, self.polled - 1)
        if before is None:
            return False
        if reading.written - before.written >= _MORE_THAN_A_LOG:
            return True
        if self.polled:
            return False
        if wait and wait.kind != "child" and reading.turns != before.turns:
            longest, self._waits_since = self._read_at - self._waits_since, read_at
            is_early = wait.kind in ("socket", "pipe") and longest < (wait.timeout or 0)
            if wait.timed is False or is_early:
                return True
        is_event_loop = wait is not None and wait.kind in ("events", "child", "signal")
        return counts_bytes and not is_event_loop and reading.transferred > before.transferred


class _Process:
    def __init__(self, pid: int, interpreter: Interpreter | None) -> None:
        self.pid = pid
        self.interpreter = interpreter
        self.ran = True
        self.cores = 0.0
        self.where: Frame | None = None
        self._main = _Thread()
        self._others: dict[int, _Thread] = {}
        self._files: list[str] = []  # of the main thread's frames
        self._joins = False
        self._cpu: tuple[float, float] | None = None
        self._children: set[int] | None = None

    @property
    def is_python(self) -> bool:
        return bool(self._files)

    @property
    def wait(self) -> Wait | None:
        return self._main.reading.wait if self._main.reading else None

    def has_moved(self, cpu: float) -> bool:
        now = time.monotonic()
        if self._cpu:
            self.cores = (cpu - self._cpu[1]) / max(now - self._cpu[0], 1e-3)
        self._cpu = now, cpu
        last, turns = self._main.reading, readings.turns(self.pid, self.pid)
        self.ran = not (last and turns and turns == last.turns)
        if not self.ran and not self._joins and (self.is_python or not self.cores):
            return self._main.has_stayed()
        moved = self._read_python()
        reading = readings.thread_reading(self.pid, self.pid, whole_process=not self.is_python)
        served = self._main.was_served(reading, not self._runs(_SUPERVISES), self._runs(_PROXIES))
        # A program such as tee passes on a heartbeat's lines too.
        relays = not self.is_python and reading.wait is not None and reading.wait.kind == "pipe"
        return moved or (served and not relays and not readings.has_timer_signal(self.pid))

    def awaited_children(self) -> tuple[list[int], set[int]]:
        """The children that the main thread may be waiting for, and the new ones among them."""
        wait = self.wait
        for_one = self._runs(_RUNS_A_PROGRAM)
        for_any = not self.is_python or self.needs_python_children
        if not (for_one or for_any or (wait and wait.kind == "child")):
            return [], set()
        children = readings.children(self.pid)
        new = (
            set() if self._children is None or self._main.polled else set(children) - self._children
        )
        self._children = set(children)
        if wait and wait.kind == "child" and wait.target:
            return [int(wait.target)], new
        return children[-1:] if for_one and not for_any else children, new

    @property
    def needs_python_children(self) -> bool:
        """A pool's workers are Pythons. Its other children, such as a metrics agent, are not."""
        return self._runs(_RUNS_WORKERS) and not self._runs(_RUNS_A_PROGRAM)

    def _runs(self, files: re.Pattern[str]) -> bool:
        return any(map(files.search, self._files))

    def _read_python(self) -> bool:
        self._files, self._joins = [], False
        # The interpreter is forgotten if the reading fails, since the process may have called exec.
        found, self.interpreter = self.interpreter, None
        if found is None and (dump := own_python.dump(self.pid, [])):
            found = dump.interpreter
        if found is None:
            return False
        with contextlib.suppress(OSError, ValueError), Memory(self.pid) as memory:
            heap = Objects(memory, found.version)
            *others, main = heap.threads(found.address)
            self.interpreter = found
            # The frames outside the user's innermost one only started it.
            users = [i for i, frame in enumerate(main.frames) if origin(frame.file) == "user"]
            inner = main.frames[users[-1] if users else 0 :]
            self._files = [frame.file.replace("\\", "/") for frame in inner] or [""]
            self.where = heap.place(inner[0]) if users else None
            self._joins = self._runs(_WAITS_FOR_THREADS) or any(
                frame.function in _JOINS and frame.file.endswith(_JOINS_IN) for frame in inner
            )
            in_ours = any(origin(frame.file) == "unstuck" for frame in main.frames)
            mark = marks.of_thread(heap, main), in_ours and marks.items_begun(self.pid)
            moved = self._main.has_moved_on(mark)
            return moved or (self._joins and self._another_has_moved(heap, others))
        return False

    def _another_has_moved(self, heap: Objects, others: list[LiveThread]) -> bool:
        ids, known, self._others = readings.threads(self.pid), self._others, {}
        for live in others:
            has_task = marks.task_of(live) is not None
            if not (has_task or any(origin(frame.file) == "user" for frame in live.frames)):
                continue
            thread = self._others[live.ident] = known.get(live.ident) or _Thread()
            id = system_thread_id(self.pid, live.ident, ids, main=False)
            reading = readings.thread_reading(self.pid, id) if id else ThreadReading()
            served = thread.was_served(reading, counts_bytes=True)
            # A heartbeat counts its beats too, so a thread that sleeps is left to a full look.
            is_trusted = has_task or not _polls(reading.wait)
            if (thread.has_moved_on(marks.of_thread(heap, live)) and is_trusted) or served:
                return True
        return False


class Sampler:
    def __init__(self, root: int) -> None:
        self._root = root
        self._processes: dict[int, _Process] = {}
        self._interpreters: dict[int, Interpreter | None] = {}  # They are slow to find.

    @property
    def where(self) -> Frame | None:
        """The user's line in the first process that has one."""
        return next((p.where for p in self._processes.values() if p.where), None)

    @property
    def has_python(self) -> bool:
        return any(process.is_python for process in self._processes.values())

    def sample(self) -> Sample:
        # A process that the last sample did not reach starts anew, or its old steps would count.
        known, self._processes = self._processes, {}
        if len(self._interpreters) > _MOST_REMEMBERED:
            self._interpreters.clear()
        # Most jobs show a sign in their first few processes, so widen the search step by step.
        newcomers = max(_FIRST_FEW, len(known))
        queue = deque([(self._root, False, False)])
        while queue:
            pid, is_new, must_be_python = queue.popleft()
            if pid in self._processes or (pid not in known and newcomers <= 0):
                continue
            letter, cpu = readings.state(pid)
            if letter in ("T", "t", "X", "") and pid == self._root:
                self._processes = known
                return Sample(stopped=True)
            if letter in ("X", ""):
                continue
            process = known.get(pid) or _Process(pid, self._interpreters.get(pid))
            moved = process.has_moved(cpu) or (is_new and not _polls(process.wait))
            self._interpreters[pid] = process.interpreter
            if must_be_python and not process.is_python:
                continue
            self._processes[pid] = process
            newcomers -= pid not in known
            if moved:
                return Sample(moved=True)
            children, new = process.awaited_children()
            queue += [(child, child in new, process.needs_python_children) for child in children]
        processes, is_same = self._processes.values(), known.keys() == self._processes.keys()
        return Sample(
            ran=not is_same or any(process.ran or process.cores for process in processes),
            computing=any(process.cores > _BUSY_CORES for process in processes),
        )
