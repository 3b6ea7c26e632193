"""Records one process, reading after reading."""

from __future__ import annotations

import contextlib
import functools
import struct
import time
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import replace

from unstuck._core.frames import Frame
from unstuck._diagnose import known
from unstuck._diagnose.collect import own_python, process_tree, published, pyspy, tasks
from unstuck._diagnose.collect.cpython import Interpreter, LiveFrame, LiveThread, system_thread_id
from unstuck._diagnose.collect.levels import Levels
from unstuck._diagnose.collect.loops import Loops
from unstuck._diagnose.collect.names import read_by
from unstuck._diagnose.collect.numbers import Freed
from unstuck._diagnose.collect.objects import Objects
from unstuck._diagnose.collect.probe import open_probe
from unstuck._diagnose.collect.python_waits import Waits
from unstuck._diagnose.collect.remote_memory import Memory
from unstuck._diagnose.collect.series import Marks, Tallies
from unstuck._diagnose.collect.source import Sources
from unstuck._diagnose.snapshot import (
    Awaited,
    DeadThread,
    Frames,
    Obstacle,
    Process,
    ProcessSample,
    Sighting,
    Strand,
    Tally,
    ThreadSample,
    Wait,
    WorkerStatus,
)
from unstuck._os.stacks import own_frames

_MOST_READINGS = 64
_PYSPY_TIMEOUT = 10.0
_SEARCH_EVERY = 2.0
# The process runs on, so what is read may be anything.
_TORN = OSError, ValueError, IndexError, struct.error, Freed
_RENAMED = "<dynamic-code>"
_UNCHANGED_PAUSE = 0.6


class _Record:
    """One thread or task."""

    def __init__(self, strand: Strand, loops: Loops) -> None:
        self.strand, self.loops = strand, loops
        self.sightings: deque[Sighting] = deque(maxlen=_MOST_READINGS)
        self.marks = Marks()
        self.state: Hashable = None  # It differs if the strand has run.

    def ran(self, states: Mapping[int, ThreadSample]) -> bool:
        """Whether the thread may have run since its last reading."""
        state = states.get(self.strand.thread or 0)
        return state is None or not _sleeps(state) or state != self.state

    def repeat(self, now: float) -> None:
        if self.sightings:
            last = self.sightings[-1]
            self.sightings.append(Sighting(now, last.frames, last.resumed))
            self.loops.repeat(now)
            self.marks.repeat(now)


class Recorder:
    def __init__(self, pid: int, in_job: bool, sources: Sources, parent: Recorder | None) -> None:
        self.pid, self.in_job, self.parent = pid, in_job, process_tree.parent(pid)
        self.samples: deque[ProcessSample] = deque(maxlen=_MOST_READINGS)
        self._first_seen = 0.0  # The oldest sample that is kept moves on.
        self.exit_reader = process_tree.ExitCodeReader(pid)
        self.interpreter: Interpreter | None = None
        self._inherited = parent and parent.interpreter
        self._probe, self._sources = open_probe(pid), sources
        self.command, self._test = "?", ""
        self._obstacle: Obstacle | None = None
        self._heap: Objects | None = None
        self._records: dict[int, _Record] = {}
        self._explained: dict[int, tuple[object, Strand]] = {}
        self._files = Tallies()
        self._definitions = functools.partial(sources.definition, pid)
        self._levels = Levels(pid, self._definitions)
        self._started = process_tree.started_on_our_clock(pid)
        self._statuses: deque[tuple[float, WorkerStatus]] = deque(maxlen=_MOST_READINGS)
        self._dead_threads: tuple[DeadThread, ...] = ()
        self._next_search = self._next_reading = 0.0
        self._is_worker = True
        self.is_own = False  # for its Exit, by when its stacks are gone
        self.waker = ""  # a way to wake it that the system does not show

    def sample(self) -> bool:
        """Asks only the system. False once the process has ended."""
        if sample := self._probe.sample():
            self._first_seen = self._first_seen or sample.time
            self.samples.append(
                replace(sample, wakers=(*sample.wakers, *filter(None, [self.waker])))
            )
        return sample is not None

    def read(self) -> bool:
        """False once the process has ended."""
        if not self.sample():
            return False
        *_, before, sample = None, *self.samples
        now = sample.time
        slept = (
            before is not None
            and all(map(_sleeps, sample.threads))
            and before.threads == sample.threads
        )
        if self.interpreter is None and now >= self._next_search:
            self._find_interpreter(sample)
        if self._records and (slept or now < self._next_reading or not self.interpreter):
            for record in self._records.values():
                record.repeat(now)
        elif self.interpreter:
            self._read_python(sample)
        if slept:
            self._files.repeat(now)
        else:
            self._files.begin(now)
            for number, path, done, left in self._probe.offsets():
                self._files.see(number, path, Tally(now, now, done, left, "byte", path))
        if self._is_worker:
            self._read_status()
        self.is_own = self.is_own or self._seems_own()
        return True

    def _seems_own(self) -> bool:
        main = next(iter(self._records.values()), None)
        if main and main.sightings and (frames := main.sightings[-1].frames):
            return known.find(frames, "starting", "started") is not None
        return self.samples[-1].forked and process_tree.ends_as_a_fork(self.pid)

    def _read_status(self) -> None:
        status = published.read_status(self.pid)
        self._is_worker = status is not None
        if status:
            self._statuses.append((time.monotonic(), status))

    def _find_interpreter(self, sample: ProcessSample) -> None:
        """This is tried again and again, since the process may be starting, or call exec."""
        self.command = process_tree.short_command(self.pid)
        self._next_search = sample.time + _SEARCH_EVERY
        if not process_tree.is_python(self.pid):
            self._obstacle, self._records = "not python", {}
            return
        inherited, self._inherited = self._inherited if sample.forked else None, None
        self.interpreter = inherited or own_python.find(self.pid)
        if self.interpreter is None and self._obstacle not in ("refused", "no py-spy"):
            self._dump(sample)

    def dump(self) -> bool:
        """Takes a sample, and py-spy's stacks. False once the process has ended."""
        if not self.sample():
            return False
        self.command = process_tree.short_command(self.pid)
        self._dump(self.samples[-1])
        return True

    def _dump(self, sample: ProcessSample) -> None:
        dump = pyspy.dump(self.pid, _PYSPY_TIMEOUT)
        if isinstance(dump, str):
            self._obstacle = dump
            return
        self.interpreter, self._records = dump.interpreter, {}
        for index, (ident, thread, name, frames) in enumerate(dump.threads):
            self.take(frames, ident, thread if index else sample.threads[0].id, name or "a thread")

    def take(
        self, frames: Frames, ident: int = 0, thread: int | None = None, name: str = "MainThread"
    ) -> None:
        """Notes a stack that was not read from the process's memory."""
        sample = self.samples[-1]
        record = self._record(Strand(ident, name, thread or sample.threads[0].id), sample.time)
        record.sightings.append(Sighting(sample.time, own_frames(frames)))
        record.loops.has_source, self._records[ident] = False, record

    def _record(self, strand: Strand, now: float) -> _Record:
        loops = Loops(self._definitions, self._sources.may_differ)
        return _Record(replace(strand, since=now), loops)

    @contextlib.contextmanager
    def heap(self, unread: Collection[int] = ()) -> Iterator[tuple[Objects, list[LiveThread]]]:
        """A reader of its objects, and its threads from the main one on. May raise OSError."""
        if self.interpreter is None:
            raise OSError("unknown interpreter")
        with Memory(self.pid) as memory:
            heap = self._heap = Objects(memory, self.interpreter.version, self._heap)
            cells = self._sources.cells
            heap.cells = cells.names
            threads = heap.threads(self.interpreter.address, unread)
            if threads and cells.learn(heap, threads[0].frames):
                threads = heap.threads(self.interpreter.address, unread)
            for thread in threads:
                thread.frames[:] = cells.as_a_script(heap, thread.frames)
                thread.frames[:] = (_with_real_file(heap, frame) for frame in thread.frames)
            yield heap, threads

    def _read_python(self, sample: ProcessSample) -> None:
        before, self._records = self._records, {}
        states = {thread.id: thread for thread in sample.threads}
        hosted: dict[int | None, dict[int, _Record]] = defaultdict(dict)
        for key, record in before.items():
            hosted[record.strand.host][key] = record
        # Other threads may change what the main one waits for, so that is read even if it slept.
        others = list(hosted[None].items())[1:]
        slept = {key for key, record in others if record.loops.is_read and not record.ran(states)}
        try:
            with self.heap(slept) as (heap, threads):
                for thread in threads:
                    last, own = before.get(thread.ident), hosted[thread.ident]
                    try:
                        self._read_thread(heap, thread, thread is threads[0], states, last, own)
                    except _TORN:  # That does not show that any of its tasks has ended.
                        self._records |= own if thread.ident in self._records else {}
        except OSError:
            threads = []
        if not threads:
            self.interpreter, self._obstacle = None, "unreadable"
        elif process_tree.threads_tell_cpu_time() and len(self.samples) > 3:
            # Under Wine, being read costs a process enough CPU time to look busy.
            moves = any(t.moved for r in self._records.values() for t in r.loops.tallies.current())
            self._next_reading = sample.time + _UNCHANGED_PAUSE * (not moves)

    def _read_thread(
        self,
        heap: Objects,
        thread: LiveThread,
        is_main: bool,
        states: Mapping[int, ThreadSample],
        record: _Record | None,
        hosted: Mapping[int, _Record],
    ) -> None:
        """`hosted` are the records of its asyncio tasks."""
        now, places = self.samples[-1].time, [frame.place for frame in reversed(thread.frames)]
        if known.find(places, "unseen") or not (places or is_main or record):
            return
        if record is None or record.strand.thread not in states or not record.loops.is_read:
            name, made_at = ("MainThread", None) if is_main else _origin_of_thread(heap, thread)
            id = system_thread_id(heap.memory, thread.ident, states, is_main)
            record = self._record(Strand(thread.ident, name, id, made_at=made_at), now)
        self._records[thread.ident] = record
        ran, record.state = record.ran(states), states.get(record.strand.thread or 0)
        if not places and record.sightings:
            for each in (record, *hosted.values()):
                each.repeat(now)
            self._records |= hosted
            return
        record.sightings.append(Sighting(now, own_frames(places)))
        error = heap.handled_exception(thread)
        record.loops.read(now, heap, thread.frames, error, ran)
        with contextlib.suppress(*_TORN):
            record.marks.see(now, self._levels.read(heap, thread.frames, is_main))
        first, found = tasks.tasks_of(heap, thread)
        awaited = Awaited("tasks", strands=tuple(first[: len(found)])) if found else None
        has_callback = bool(found) and tasks.has_callback(heap, thread)
        record.strand = replace(record.strand, awaited=awaited, has_callback=has_callback)
        for task in found:
            self._read_task(heap, task, hosted.get(task.address), record.strand, now)

    def _read_task(
        self, heap: Objects, task: tasks.Task, record: _Record | None, host: Strand, now: float
    ) -> None:
        record = record or self._record(Strand(task.address, "", host.thread, host.id), now)
        state = task.awaits, *((frame.code, frame.variables) for frame in task.frames)
        ran, record.state = state != record.state, state
        if not task.frames:  # It is running, or about to.
            record.repeat(now)
        else:
            frames = own_frames(frame.place for frame in reversed(task.frames))
            resumed = record.sightings[-1].resumed + ran if record.sightings else 0
            record.sightings.append(Sighting(now, frames, resumed))
            record.loops.read(now, heap, task.frames, 0, ran or known.plays(frames[0], "pause"))
            record.loops.count_subtasks(len(task.subtasks))
            with contextlib.suppress(*_TORN):
                record.marks.see(now, self._levels.of_task(heap, task))
            name = next(
                (f.function for f in frames[::-1] if not known.plays(f, "asyncio")),
                frames[-1].function,
            )
            awaited = Awaited("tasks", strands=tuple(task.subtasks[:64])) if task.subtasks else None
            record.strand = replace(
                record.strand,
                name=name,
                awaited=awaited,
                is_on_own_future=tasks.is_on_own_future(heap, task),
                was_cancelled=tasks.was_cancelled(heap, task),
            )
        if record.sightings:
            self._records[task.address] = record

    def explain(self, since: float) -> None:
        """Finds out what is behind each thread's wait, which costs too much for every reading."""
        self.command = process_tree.short_command(self.pid)
        self._dead_threads = published.dead_threads(self.pid)
        self._read_status()
        plains = strands = self._strands(since)
        lock_files: dict[int, str] = {}
        with contextlib.suppress(*_TORN), self.heap() as (heap, threads):
            waits = Waits(heap, threads, strands, self._definitions)
            self._test = _running_test(heap, threads)
            lock_files = {thread.ident: waits.lock_file(thread) for thread in threads}
            strands = [waits.explained(strand) for strand in plains]
            self._dead_threads += waits.failed_tasks([*plains, *strands])
        for strand, plain in zip(strands, plains, strict=True):
            if strand.host is None:
                polls = any(not loop.is_for and not loop.acts for loop in strand.loops)
                strand = self._probe.explain(
                    strand, lock_files.get(strand.id) or strand.polled_path, polls
                )
                self._explained[strand.id] = _situation(plain), strand

    def _strands(self, since: float) -> list[Strand]:
        samples = [sample for sample in self.samples if sample.time >= since] or [self.samples[-1]]
        waits = _usual_waits(samples)
        if not self._records:
            # A process without stacks is taken for its one thread that is most clearly blocked.
            last, first = samples[-1].threads, set(samples[0].threads)
            blocked = (t for t in last if t.wait and t.wait.writing and t in first)
            id, since = next(blocked, last[0]).id, self._first_seen
            return [Strand(0, thread=id, since=since, has_source=False, wait=waits.get(id))]
        found = []
        for record in self._records.values():
            strand, loops = record.strand, record.loops
            wait = waits.get(strand.thread or 0) if strand.host is None else None
            found.append(
                replace(
                    strand,
                    sightings=tuple(record.sightings),
                    loops=loops.loops(samples[0].time),
                    tallies=loops.tallies.current(),
                    tracks=loops.tracks(),
                    has_source=loops.has_source,
                    wait=wait,
                    polled_path=loops.path,
                    marks=record.marks.kept(),
                )
            )
        return found

    def process(self, since: float) -> Process:
        strands = []
        for strand in self._strands(since):
            situation, known_strand = self._explained.get(strand.id, (None, strand))
            if situation == _situation(strand):
                wait, now = known_strand.wait, strand.wait
                wait = replace(wait, timeout=now.timeout, until=now.until) if wait and now else wait
                strand = replace(
                    strand,
                    wait=wait,
                    awaited=strand.awaited or known_strand.awaited,
                    semaphores=known_strand.semaphores,
                )
            strands.append(strand)
        self._explained = {s.id: self._explained[s.id] for s in strands if s.id in self._explained}
        return Process(
            self.pid,
            self.parent,
            self.command,
            self.in_job,
            None if self._records else self._obstacle or "unreadable",
            tuple(self.samples),
            tuple(strands),
            self._files.current(),
            tuple(self._statuses),
            self._dead_threads,
            test=self._test,
            started=self._started,
            memory=process_tree.resident(self.pid),
        )


def _situation(strand: Strand) -> object:
    """What was found out about a wait holds while this stays the same."""
    wait = strand.wait
    place = (
        strand.sightings[-1].frames
        if strand.sightings and not (wait and wait.kind == "sleep")
        else ()
    )
    return (
        wait and (wait.kind, wait.target, wait.descriptor, wait.ends),
        place,
        [loop.header for loop in strand.loops][:1],
    )


def _sleeps(thread: ThreadSample) -> bool:
    return thread.state == "sleeping" and thread.wakeups is not None


def _usual_waits(samples: list[ProcessSample]) -> dict[int, Wait]:
    """Each thread's latest wait of the kind that it was in most often."""
    seen: dict[int, list[Wait]] = defaultdict(list)
    for sample in reversed(samples):
        for thread in sample.threads:
            seen[thread.id] += filter(None, [thread.wait])
    kinds = {id: Counter(wait.kind for wait in waits) for id, waits in seen.items()}
    return {id: max(w, key=lambda wait: kinds[id][wait.kind]) for id, w in seen.items() if w}


def _with_real_file(heap: Objects, frame: LiveFrame) -> LiveFrame:
    """cloudpickle renames the file of the code that it sends, but sends `__file__` along."""
    if frame.place.file == _RENAMED and (file := heap.text(heap.globals(frame).get("__file__", 0))):
        return replace(frame, place=replace(frame.place, file=file))
    return frame


def _running_test(heap: Objects, threads: list[LiveThread]) -> str:
    for frame in (frame for thread in threads for frame in thread.frames):
        if row := known.find([frame.place], "test"):
            return next(filter(None, map(heap.text, read_by(row, heap, frame))), "")
    return ""


def _origin_of_thread(heap: Objects, thread: LiveThread) -> tuple[str, Frame | None]:
    """Its name, and the user's line that made it."""
    this = heap.variables(thread.frames[0]).get("self", 0) if thread.frames else 0
    calls = map(heap.items, heap.items(heap.attribute(this, "_invoke_excepthook", "made_in")))
    frames = (
        Frame(heap.text(c[0]), heap.integer(c[1]) or 0, heap.text(c[2])) for c in calls if c[2:]
    )
    name = heap.text(heap.attribute(this, "_name")) or "a thread"
    return name, next(filter(known.is_users, frames), None)
