"""Records the loops of one thread or task, reading after reading."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace

from unstuck._core.frames import Frame
from unstuck._diagnose import known
from unstuck._diagnose.collect import source
from unstuck._diagnose.collect.cpython import LiveFrame
from unstuck._diagnose.collect.flow import Body, Definitions
from unstuck._diagnose.collect.iterators import ENDLESS, Iterators
from unstuck._diagnose.collect.names import Names, Ref, read_by
from unstuck._diagnose.collect.objects import Objects
from unstuck._diagnose.collect.series import Changes, Tallies
from unstuck._diagnose.collect.shapes import Shape, shape_of
from unstuck._diagnose.collect.values import Value, digest
from unstuck._diagnose.snapshot import Loop, Tally, Track
from unstuck._os.stacks import COMPREHENSIONS, origin

_MOST_LOOPS = 64


class _Record:
    """One loop of the source."""

    def __init__(self) -> None:
        self.shape: Shape | None = None
        self.changes: dict[Ref, Changes] = {}
        self.starts: dict[Ref, int] = {}
        self.readings = 0
        self.since = self.until = 0.0
        self.has_woken = self.in_endless_generator = self.is_partly_read = False
        self.may_hide_work = False
        self.caught = ""

    def is_filled(self, ref: Ref) -> bool:
        return ref in self.changes and self.changes[ref].track().sort not in ("scalar", "nan")


class Loops:
    def __init__(self, definitions: Definitions, may_differ: Callable[[str], bool]) -> None:
        self._definitions, self._may_differ = definitions, may_differ
        self._records: dict[Hashable, _Record] = {}
        self._gauges: dict[Hashable, Changes] = {}
        self.tallies = Tallies()
        self.has_source = True
        self.path = ""  # the file whose existence the innermost loop tests
        self._before = self._now = 0.0
        self._held: dict[int, list[int]] = {}  # the slots with iterators, by a hash of the frame

    @property
    def is_read(self) -> bool:
        return bool(self._now)

    def count_subtasks(self, count: int) -> None:
        self._see("subtasks", "tasks", Value("scalar", count, (), 0, 0))

    def repeat(self, now: float) -> None:
        self.tallies.repeat(now)
        for record in self._records.values():
            record.until = now if record.until == self._now else record.until
            for changes in record.changes.values():
                changes.repeat(self._now, now)
        self._now = self._now and now

    def read(
        self, now: float, heap: Objects, frames: list[LiveFrame], error: int, ran: bool
    ) -> None:
        """`frames` come outermost first, and `error` is the exception that is being handled."""
        self._before, self._now, self.has_source, self.path = self._now, now, True, ""
        self.tallies.begin(now)
        iterators = Iterators(heap, self._loops_for_ever)
        sources = (f for f in frames if f.is_generator)
        endless = any(
            self._loops_for_ever(f) or any(map(iterators.is_endless, f.stack)) for f in sources
        )
        place: list[Frame] = []
        held: dict[int, list[int]] = {}
        has_looped, function, depth = False, "", -1
        for index, frame in enumerate(frames):
            if frame.place.function not in COMPREHENSIONS:
                function, depth = frame.place.function, depth + 1
            kind, names = origin(frame.place.file), Names(heap, frame)
            self._read_gauges(heap, frame, depth)
            # Our own loops, over lanes and messages, say nothing about the user's task.
            # Nor do those of a test runner, but for the one over the tests.
            is_suite = known.plays(frame.place, "suite")
            if kind == "unstuck" or (
                known.plays(frame.place, "retries", "harness") and not is_suite
            ):
                continue
            loops = list(self._loops_around(frame)) if kind != "stdlib" else []
            has_looped |= bool(loops) and not is_suite
            if not has_looped and (kind == "user" or function == "<module>"):
                place.append(frame.place)
            starved = endless and frame.is_generator
            here = Tally(
                now, now, None, None, "item", frame.place.file, function, depth, endless=starved
            )
            slots = iter(iterators.of_loops(frame) if loops else ())
            for node in loops:
                slot = None if isinstance(node, ast.While) else next(slots, None)
                kind_of_source = "" if slot is None else heap.type_name(frame.stack[slot])
                own = replace(
                    here, line=node.lineno, counts_turns=kind_of_source == "range_iterator"
                )
                counted = slot is not None and self._count(iterators, frame, slot, own, index)
                counted &= not endless  # Then only its items show whether it gets any.
                is_for = not isinstance(node, ast.While) and kind_of_source not in ENDLESS
                record = self._record(node, names, own, is_for, ran)
                record.in_endless_generator = starved
                with contextlib.suppress(OSError):
                    self._read_loop(record, names, own, counted, frame.place.line, error)
            # A frame that is still in the same call, with the same objects, has the same iterators.
            key = hash((index, frame.place, frame.objects, frame is frames[-1] and now))
            held[key] = self._held[key] if key in self._held else iterators.held_by(frame)
            for slot in held[key]:
                self._count(iterators, frame, slot, here, index)
        self._held = held
        self._see("place", "place", Value("rich", hash(tuple(place)), (), 0, 0))
        if len(self._records) > _MOST_LOOPS:
            self._records = {key: r for key, r in self._records.items() if r.until == now}

    def _loops_around(self, frame: LiveFrame) -> Iterator[ast.For | ast.AsyncFor | ast.While]:
        definition = self._definitions(frame.start)
        self.has_source &= definition is not None or not known.is_users(frame.place)
        nodes = source.around(definition, frame.place.line) if definition else ()
        return (node for node in nodes if isinstance(node, source.LOOPS))

    def _loops_for_ever(self, frame: LiveFrame) -> bool:
        if origin(frame.place.file) not in ("user", "library"):
            return False
        loops = (
            n
            for n in self._loops_around(frame)
            if isinstance(getattr(n, "test", None), ast.Constant)
        )
        # A library's exit may well be an option that is off, as in `repeat(None)`.
        is_own = known.is_users(frame.place)
        return any(
            not (is_own and any(isinstance(n, ast.Break | ast.Return) for n in ast.walk(loop)))
            for loop in loops
        )

    def _count(
        self, iterators: Iterators, frame: LiveFrame, slot: int, here: Tally, index: int
    ) -> bool:
        counters = iterators.counters(frame.objects[slot : slot + 2])
        for part, (address, taken, left, endless) in enumerate(counters):
            # The item that was handed out last is still being worked on.
            done, left = None if taken is None else taken - 1, None if left is None else left + 1
            tally = replace(here, done=done, left=left, endless=here.endless or endless)
            self.tallies.see((index, frame.code, slot, part, here.line), address, tally)
        return any(not counter.endless for counter in counters)

    def _record(
        self, node: ast.stmt, names: Names, here: Tally, is_for: bool, ran: bool
    ) -> _Record:
        header = Frame(here.file, node.lineno, here.function)
        record = self._records.setdefault((here.depth, header), _Record())
        if record.until != self._before or not record.readings:
            record.since, record.has_woken = self._now, False
        else:
            record.has_woken |= ran
        record.until, record.readings = self._now, record.readings + 1
        # A name may be unbound at first, or stand for another object later.
        if record.readings in (1, 4) or record.readings % 64 == 0:
            with contextlib.suppress(OSError, RecursionError):
                body = Body(node, names, self._definitions)
                record.shape = shape_of(body, header, here.depth, is_for)
        return record

    def _read_loop(
        self, record: _Record, names: Names, here: Tally, counted: bool, line: int, error: int
    ) -> None:
        heap, shape = names.heap, record.shape
        if shape is None:
            self.has_source = False
            return
        loop = shape.loop
        if error and any(first <= line <= last for first, last in loop.handlers):
            record.caught = heap.type_name(error)
        is_plain = loop.is_for and not (loop.asks or loop.retries)
        if not (is_plain and counted):
            names.renew()
        for ref, part in shape.variables.items():
            if (part == "item" and counted) or (part == "other" and is_plain):
                continue
            value = names.find(ref)
            # A variable that is reset in each turn says nothing until it is filled.
            if (kind := heap.type_name(value)) == "" or (
                kind == "NoneType" and part == "answer" and record.is_filled(ref)
            ):
                continue
            if ref in shape.rising and (count := heap.integer(value)) is not None:
                step = replace(here, done=count, unit="step", counts_turns=shape.rising[ref])
                self._rise(record, ref, step)
                continue
            if shape.rising.get(ref) and loop.pauses and part != "item":  # It adds up the pauses.
                waited = int(1000 * sum(digest(heap, value).numbers))
                self._rise(record, ref, replace(here, done=waited, unit="step", counts_turns=True))
                continue
            inside = (r for r in shape.ignored if r.function == ref.function and r != ref)
            skipped = {
                r.path[len(ref.path) :] for r in inside if r.path[: len(ref.path)] == ref.path
            }
            found = digest(heap, value, skipped)
            if ref in shape.sized and (size := heap.length(value)) is not None:
                found = found._replace(firm=size, numbers=(), loose=hash(found))
            record.changes.setdefault(ref, Changes(part)).see(self._now, found)
            record.may_hide_work |= shape.mutates and not found.is_whole
        tested = (ref for ref, part in shape.variables.items() if part in ("exit", "answer"))
        record.is_partly_read = any(
            ref not in record.changes and ref not in shape.rising for ref in tested
        )
        if shape.drains and (length := heap.length(todo := names.find(shape.drains))):
            self.tallies.see((record, "drains"), todo, replace(here, left=length))
        if not loop.is_for or loop.asks:
            path = shape.path
            self.path = heap.path(names.find(path)) if isinstance(path, Ref) else path
        if loop.retries and heap.type_name(error) == "FileExistsError":  # The file is the lock.
            texts = map(heap.path, heap.slots(error + 64, 5))
            self.path = "".join([text for text in texts if text][1:2])  # The first is the message.

    def _rise(self, record: _Record, ref: Ref, step: Tally) -> None:
        """The integer is the user's value, so only how much it has risen is kept."""
        rise = (step.done or 0) - record.starts.setdefault(ref, step.done or 0)
        rise = abs(rise) if step.counts_turns else rise  # Turns may be counted down.
        self.tallies.see((record, ref), 0, replace(step, done=rise))

    def _read_gauges(self, heap: Objects, frame: LiveFrame, depth: int) -> None:
        for row in known.rows(frame.place.file, frame.place.function):
            if row.reads and row.role != "lock file":
                for index, value in enumerate(read_by(row, heap, frame)):
                    if value:
                        self._see((row, index, depth), *_gauge(heap, value))

    def _see(self, key: Hashable, part: str, value: Value) -> None:
        self._gauges.setdefault(key, Changes(part)).see(self._now, value)

    def tracks(self) -> tuple[Track, ...]:
        return tuple(changes.track() for changes in self._gauges.values())

    def loops(self, since: float) -> tuple[Loop, ...]:
        """Those that the thread was in from then on."""
        found = []
        for record in self._records.values():
            if record.shape and record.until >= since:
                loop = record.shape.loop
                # The job may be running other code than the file holds, which may do anything.
                is_unsure = record.may_hide_work or self._may_differ(loop.header.file)
                acts = loop.acts or loop.header.line * is_unsure
                found.append(
                    replace(
                        loop,
                        acts=acts,
                        unread=loop.unread or record.is_partly_read,
                        in_generator=record.in_endless_generator,
                        catches=record.caught or loop.catches,
                        tracks=tuple(changes.track() for changes in record.changes.values()),
                        since=record.since,
                        has_woken=record.has_woken,
                    )
                )
        return tuple(sorted(found, key=lambda loop: (loop.depth, loop.header.line)))


def _gauge(heap: Objects, value: int) -> tuple[str, Value]:
    if heap.type_name(value) == "collections.deque":  # It counts its changes.
        return "items", Value("scalar", heap.memory.word(value + 56), (), 0, 0)
    count = heap.length(value) if (number := heap.integer(value)) is None else number
    return "tasks", Value("scalar", count or 0, (), 0, value if count is None else 0)
