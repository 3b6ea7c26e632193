"""Reads the levels of a thread's work: its loops, through calls and generators, and its pools."""

from __future__ import annotations

import ast
import contextlib
import functools
import math
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar, cast

from unstuck._core.frames import Frame
from unstuck._diagnose import known
from unstuck._diagnose.collect import counts, outline, source
from unstuck._diagnose.collect.bounds import Exits, exits_of
from unstuck._diagnose.collect.counts import relabelled, share
from unstuck._diagnose.collect.cpython import LiveFrame
from unstuck._diagnose.collect.files import Files
from unstuck._diagnose.collect.flow import Body, Definitions, path_of
from unstuck._diagnose.collect.iterators import Iterators
from unstuck._diagnose.collect.names import Names, Ref
from unstuck._diagnose.collect.numbers import Numbers
from unstuck._diagnose.collect.objects import Objects
from unstuck._diagnose.collect.outline import Stretch, Work
from unstuck._diagnose.collect.tasks import Task
from unstuck._diagnose.known import Row
from unstuck._diagnose.snapshot import Count, Level
from unstuck._os.stacks import COMPREHENSIONS, origin

T = TypeVar("T")
Nest = list[Count]  # outermost first
_DEEPEST = 10
_MOST_KEPT = 4096
_WAITS: tuple[known.Role, ...] = ("workers", "program", "join", "exit", "event loop")
_RUN_BY_C = ("map", "filter", "itertools.starmap")
_NOTHING, _NO_SOURCE = Stretch(), ast.Pass()


class Levels:
    """For one process. It keeps what the source and the classes have shown."""

    def __init__(self, pid: int, definitions: Definitions) -> None:
        self.definitions, self.files = definitions, Files(pid)
        self._kept: dict[Hashable, Any] = {}

    def once(self, key: Hashable, find: Callable[[], T]) -> T:
        if key not in self._kept:
            if len(self._kept) > _MOST_KEPT:
                self._kept.clear()
            self._kept[key] = find()
        return cast(T, self._kept[key])

    def read(self, heap: Objects, frames: Sequence[LiveFrame], is_main: bool) -> tuple[Count, ...]:
        """Both come outermost first."""
        is_a_helper = not (is_main or any(known.is_users(frame.place) for frame in frames))
        return () if is_a_helper else tuple(_Reading(self, heap).of_thread(frames))

    def of_task(self, heap: Objects, task: Task) -> tuple[Count, ...]:
        own = [frame.place for frame in task.frames if known.is_users(frame.place)]
        level = own and Level(own[-1], "task", "task", "flat", must_move=True)
        gathers = [Count(level, None, len(task.subtasks))] if level and task.subtasks[1:] else []
        return tuple(_Reading(self, heap).of_frames(task.frames, gathers)) if own else ()


@dataclass(eq=False)
class _Place:
    """One frame, for one reading."""

    frame: LiveFrame
    names: Names
    numbers: Numbers
    stretches: list[Stretch]
    is_own: bool  # Its source shows all the work that it does.


class _Part(NamedTuple):
    """What one stretch of a frame holds."""

    place: _Place
    stretch: Stretch
    nest: Sequence[Count] = ()
    limits: Sequence[Count] = ()  # One that is further along takes the nest's place.


class _Reading:
    def __init__(self, levels: Levels, heap: Objects, depth: int = 0) -> None:
        self._levels, self._once, self._heap, self._depth = levels, levels.once, heap, depth
        self._iterators = Iterators(heap, lambda _: False)
        self._seen: set[Hashable] = set()
        self._is_installed = self._is_a_worker = self._is_in_a_loop = False

    def of_thread(self, frames: Sequence[LiveFrame]) -> Nest:
        serves = [known.plays(frame.place, "work loop", "pool thread") for frame in frames]
        if any(serves):
            self._is_a_worker, start = True, len(frames) - serves[::-1].index(True)
            task = Level(replace(frames[serves.index(True)].place, line=0), "task", "task", "task")
            return [Count(task), *self.of_frames(frames[start:])]
        # A program that was installed has no frame of the user's.
        self._is_installed = not any(known.is_users(frame.place) for frame in frames)
        return self.of_frames(frames)

    def of_frames(self, frames: Sequence[LiveFrame], awaited: Sequence[Count] = ()) -> Nest:
        parts: list[_Part] = []
        last_own = max((i for i, f in enumerate(frames) if known.is_users(f.place)), default=-1)
        for index, frame in enumerate(frames):
            parts += (own := list(self._of_frame(frame)))
            if index + 1 < len(frames):
                parts += self._of_a_call(frame, frames[index + 1], own, index < last_own)
            if any(count.level.kind != "loop" for part in own for count in part.nest):
                break
            # What `next` draws from lasts for many of the caller's steps.
            if self._is(outline.calls_next, own[-1].stretch.inside if own else None):
                break
        else:
            is_known = awaited and parts
            parts += (
                [_Part(parts[-1].place, _NOTHING, awaited)]
                if is_known
                else self._wait(frames, parts)
            )
        nest = self._joined(parts)
        if not nest or nest[0].left is None:
            nest = self._any_bar(parts) or nest
        ends = (i + 1 for i, count in enumerate(nest) if count.level.kind != "loop")
        return nest[: next(ends, None)]

    def _of_a_call(
        self, frame: LiveFrame, callee: LiveFrame, own: Sequence[_Part], calls_back: bool
    ) -> Iterator[_Part]:
        """What shows that the call at hand is not the frame's last, though no loop of it does."""
        where, name = frame.place, callee.place.function
        if (
            calls_back
            and origin(where.file) == "stdlib"
            and not (own or known.plays(where, "asyncio"))
        ):
            around = source.around(self._levels.definitions(frame.start) or _NO_SOURCE, where.line)
            if any(isinstance(node, source.LOOPS) for node in around):
                yield _Part(self._place(frame), _NOTHING, [_unsure(Count(Level(where)))])
        elif own and own[-1].place.is_own and not own[-1].nest:
            place, statement = own[-1].place, own[-1].stretch.inside
            if known.is_users(callee.place) and self._is(outline.hands_over, statement, name):
                yield _Part(place, _NOTHING, [Count(Level(where))])  # Native code calls it back.
            elif isinstance(statement, ast.stmt) and self._is(outline.has_two_calls, statement):
                work = Work(place.names, self._levels.definitions)
                calls = self._once((statement, name), lambda: work.around_a_call(statement, name))
                yield _Part(place, calls)

    def _is(self, test: Callable[..., T], *nodes: Any) -> T:
        return self._once((test, *nodes), lambda: test(*nodes))

    def _joined(self, parts: Sequence[_Part]) -> Nest:
        """Works outwards, since a loop's limit is compared with all that lies inside."""
        nest: Nest = []
        for part in reversed(parts):
            inner, nest = nest, [*part.nest, *nest]
            for limit in part.limits:
                if not nest or nest[0].left is None or share([limit]) > 1.05 * share(nest):
                    nest = [limit, *inner]
            if nest and part.place.is_own and nest[0].level.kind == "pool":
                nest[0] = self._with_a_total(nest[0], part.place)
            if nest and (
                part.place.is_own or (part.place.frame.is_generator and not nest[0].began)
            ):
                around = self._once(part.stretch, functools.partial(self._around, part))
                changes = {k: v for k, v in around.items() if v and not getattr(nest[0].level, k)}
                where, line = nest[0].level.where, getattr(part.stretch.inside, "lineno", 0)
                is_hidden = (
                    where.file and where != nest[0].level.after and not known.is_users(where)
                )
                if is_hidden and line and known.is_users(part.place.frame.place):
                    changes["where"] = replace(part.place.frame.place, line=line)
                nest[0] = relabelled(nest[0], **changes) if changes else nest[0]
        return nest

    def _around(self, part: _Part) -> dict[str, Any]:
        """What the stretch does beside the level that lies in it."""
        place, stretch, loop = part.place, part.stretch, part.stretch.inside
        work, before, later = Work(place.names, self._levels.definitions), False, []
        if place.is_own:
            before, later = any(work.within(stretch.before)), list(work.within(stretch.after))
        is_a_loop = loop is not None and isinstance(loop, outline.Loop)
        again = [s for s in later if loop and is_a_loop and outline.is_called_in(loop, s)][:1]
        lines = [s.lineno for s in (*outline.yields(stretch.after), *later) if s not in again]
        return {
            "before": before,
            "after": lines and replace(place.frame.place, line=min(lines)),
            "is_repeated": bool(again),
            "is_occasional": stretch.is_guarded,
        }

    def _definition(self, frame: LiveFrame) -> ast.AST:
        is_read = origin(frame.place.file) in ("user", "library")
        return (is_read and self._levels.definitions(frame.start)) or _NO_SOURCE

    def _place(self, frame: LiveFrame) -> _Place:
        names, kind = Names(self._heap, frame), origin(frame.place.file)
        stretches = self._once(
            (frame.place, frame.first_line),
            lambda: outline.stretches(self._definition(frame), frame.place.line),
        )
        is_own = kind == "user" or (kind == "library" and self._is_installed)
        return _Place(frame, names, Numbers(self._heap, self._drawn, names), stretches, is_own)

    def _of_frame(self, frame: LiveFrame) -> Iterator[_Part]:
        where, rows, kind = frame.place, _rows(frame.place), origin(frame.place.file)
        # A pool's own code runs through a chunk, or hands on the results of one.
        passes_on = kind != "unstuck" and known.plays(where, "workers")
        passes_on &= frame.is_generator or self._is_a_worker
        passes_on |= kind == "unstuck" and frame.is_generator and self._is_a_worker
        is_hidden = kind in ("stdlib", "unstuck") and not (rows or passes_on)
        if known.plays(where, "test") and not self._is_in_a_loop:  # More tests may follow.
            yield _Part(self._place(frame), _NOTHING, [_unsure(Count(Level(where, "test")))])
        is_hidden |= known.plays(where, "retries", "harness") and not known.plays(where, "suite")
        if is_hidden or frame.address in self._seen:
            return
        self._seen.add(frame.address)
        place = self._place(frame)
        if rows and (part := self._of_known_code(place, rows)):
            yield part
            return
        *loops, last = place.stretches
        slots = self._iterators.of_loops(frame)
        for stretch in loops:
            loop = cast(outline.Loop, stretch.inside)
            slot = slots.pop(0) if slots and isinstance(loop, ast.For) else None
            if slot is None and isinstance(loop, ast.For) and where.line < loop.body[0].lineno:
                yield _Part(place, self._is(_ahead_of, stretch))
                return
            yield self._of_loop(place, stretch, slot)
        # What is left on its stack belongs to a comprehension, or to a call such as `list`.
        looping = len(slots) * (frame.is_generator or where.function in COMPREHENSIONS)
        if slots and not looping and self._heap.version >= (3, 12):
            looping = passes_on or self._is(outline.inlined_loops, last.inside)
        nest, own = [], Level(replace(where, line=getattr(last.inside, "lineno", frame.first_line)))
        for index, slot in enumerate(slots):
            if index < looping or self._heap.type_name(frame.stack[slot]) in _RUN_BY_C:
                nest += self._of_iterator(frame.stack[slot : slot + 2], own) or [Count(own)]
        is_sure = place.is_own or passes_on or frame.is_generator
        yield _Part(place, last, nest if is_sure else list(map(_unsure, nest)))

    def _of_loop(self, place: _Place, stretch: Stretch, slot: int | None) -> _Part:
        frame, loop = place.frame, cast(outline.Loop, stretch.inside)
        exits = self._once(loop, lambda: self._exits(place, loop))
        if exits.retries:
            return _Part(place, stretch)
        name = self._is(outline.name_of_a_step, loop) if place.is_own else "item"
        name = "test" if known.plays(frame.place, "suite") else name
        own = Level(replace(frame.place, line=loop.lineno), name)
        nest = [] if slot is None else self._of_iterator(frame.stack[slot : slot + 2], own)
        if nest and self._heap.version >= (3, 12):
            nest[0] = _from_its_start(nest[0], place, loop)
        limits = list(self._limits(place, own, exits, bool(nest)))
        if exits.early:
            nest[:1] = (relabelled(count, early=exits.early) for count in nest[:1])
            limits = [relabelled(count, early=exits.early) for count in limits]
        if place.is_own or not nest or nest[0].left is None:
            limits += self._mentioned(place, loop, own, nest, exits.has_any)
        if not (nest or limits) and known.plays(frame.place, *_WAITS):
            return _Part(place, stretch)
        if exits.only_watches and not (nest or limits):
            return _Part(place, stretch, [_a_wait(own.where)])
        tops = [nest[0] if nest else Count(own), *limits]
        tops = tops if place.is_own or frame.is_generator else list(map(_unsure, tops))
        self._is_in_a_loop = True
        return _Part(place, stretch, [tops[0], *nest[1:]], tops[1:])

    def _exits(self, place: _Place, loop: outline.Loop) -> Exits:
        caught = outline.caught_around(self._definition(place.frame), loop)
        leaves = caught or any(map(outline.may_leave, ast.walk(loop)))
        with contextlib.suppress(RecursionError):
            if leaves or isinstance(loop, ast.While):
                return exits_of(
                    Body(loop, place.names, self._levels.definitions), place.numbers, caught
                )
        return Exits()

    def _limits(
        self, place: _Place, own: Level, exits: Exits, has_a_count: bool
    ) -> Iterator[Count]:
        for bound in exits.bounds:
            # An object's count, or one that limits an outer loop, goes on from run to run.
            key = place.frame.address, bound.mover or bound
            goes_on = key in self._seen or (has_a_count and bound.mover[1:] and self._is_in_a_loop)
            if not goes_on and all(place.numbers.of(proviso) != 0 for proviso in bound.provisos):
                self._seen.add(key)
                place.numbers.renew()
                if count := counts.of_bound(bound, place.numbers, own, place.frame.place.line):
                    yield count

    def _mentioned(
        self, place: _Place, loop: outline.Loop, own: Level, nest: Nest, has_an_exit: bool
    ) -> Iterator[Count]:
        """A bar that the loop updates, or a file or an iterator that a `while` loop reads."""
        heap, reads = self._heap, isinstance(loop, ast.While) and has_an_exit

        def useful() -> list[ast.AST]:
            found = ((node, place.numbers.object(node)) for node in outline.lasting_names(loop))
            live = ((node, x) for node, x in found if heap.type_name(x))
            return [n for n, x in live if self._bar_row(x) or (reads and heap.is_iterator(x))]

        for node in self._once((loop, "mentions"), useful):
            if self._bar_row(address := place.numbers.object(node)):
                bar = self._of_bar(address, own)
                # A bar that is ahead of the step at hand is about a part of that step.
                most = share([*nest[:1], Count(own, 1, 0)]) if nest and nest[0].left else 1
                yield from [bar] if bar and (has_an_exit or share([bar]) <= most) else ()
            elif (found := self._of_iterator((address,), own)) and found[0].left is not None:
                yield relabelled(found[0], kind="flat", must_move=found[0].level.unit == "byte")

    def _bar_row(self, address: int) -> Row | None:
        start = self._method(address, "update", lambda frame: known.plays(frame, "bar"))
        return known.find([start], "bar") if start else None

    def _of_bar(self, address: int, own: Level) -> Count | None:
        row, heap = self._bar_row(address), self._heap
        if not row or address in self._seen or heap.integer(heap.attribute(address, "disable")):
            return None
        self._seen.add(address)
        heap.memory.forget()
        count = counts.of_row(row, Numbers(heap, self._drawn, None, address), own)
        return relabelled(count, name="item") if count and count.left else None

    def _any_bar(self, parts: Sequence[_Part]) -> Nest:
        """A bar outside of all loops that is updated out of sight, as by a callback."""
        for index, part in enumerate(parts):
            if part.place.is_own and isinstance(part.stretch.inside, outline.Loop):
                break
            values = self._heap.variables(part.place.frame) if part.place.is_own else {}
            for value in values.values():
                if bar := self._of_bar(value, Level(part.place.frame.place, must_move=True)):
                    return self._joined([*parts[:index], part._replace(nest=[bar])])
        return []

    def _method(self, address: int, name: str, fits: Callable[[Frame], object]) -> Frame | None:
        """Where the object's class, or one of its bases, defines a known method."""
        heap = self._heap

        def find() -> Frame | None:
            methods = (table.get(name, 0) for table in heap.namespaces(heap.class_of(address)))
            functions = (heap.function(m) for m in methods if heap.type_name(m) == "function")
            return next(filter(fits, (heap.definition(f[0]) for f in functions)), None)

        kind = heap.type_name(address)
        return self._once((heap.class_of(address), kind, name), find) if kind else None

    def _of_known_code(self, place: _Place, rows: Sequence[Row]) -> _Part | None:
        """The counts of a function that has rows in the table."""
        place.numbers.renew()
        frame, this = place.frame, place.names.find(Ref(0, ("self",)))
        if (this, frame.place.file) in self._seen:  # A loop has counted it as its iterator.
            return _Part(place, _NOTHING)
        level = Level(frame.start)
        own, limit = (_first(rows, role, place.numbers, level) for role in ("counts", "limit"))
        if own is None:
            return None
        self._seen.add(this)
        slots = [frame.stack[i : i + 2] for i in self._iterators.of_loops(frame)]
        if own.moved_at and own.level.kind == "loop" and slots:  # A bar takes after what it wraps.
            for inner in self._of_iterator(slots[0], level)[-1:]:
                if inner.level.unit in ("item", "batch", "task"):
                    own = replace(own, level=replace(inner.level, where=level.where))
        # A library's loop over epochs has one over batches inside.
        batches = (
            self._of_iterator(slots[1], level) if slots[1:] and own.level.name == "epoch" else []
        )
        return _Part(place, _NOTHING, [own, *batches], [limit] if limit else [])

    def _of_iterator(self, slots: tuple[int, ...], own: Level) -> Nest:
        """The levels of what the first slot holds. The innermost is the loop `own`."""
        nest: Nest = []
        self._depth += 1
        with contextlib.suppress(OSError):  # An iterator that has ended lets go of its items.
            nest = self._behind(slots, own) if self._depth < _DEEPEST else []
        self._depth -= 1
        if len(nest) == 1 and (level := nest[0].level).unit != "byte":
            is_named = level.unit == "item" and own.name != "item"
            return [relabelled(nest[0], where=own.where, name=own.name if is_named else level.name)]
        return nest

    def _behind(self, slots: tuple[int, ...], own: Level) -> Nest:
        heap, address = self._heap, slots[0]
        name = heap.type_name(address)
        ours = [_a_wait(own.where)]  # Our workers publish their counts.
        for _, taken, left, _ in self._iterators.virtual(slots):
            return [counts.of_iterator(own, taken, left)]
        if name == "generator":
            frame = heap.generator_frame(address)
            if frame and _is_ours(frame.place) and not self._is_a_worker:
                return ours
            return self._joined(list(self._of_frame(frame))) if frame else []
        if start := self._method(address, "__next__", lambda f: _rows(f) or _is_ours(f)):
            if _is_ours(start):
                return ours
            self._seen.add((address, start.file))
            heap.memory.forget()
            count = _first(_rows(start), "counts", Numbers(heap, self._drawn, None, address), own)
            return [count] if count else []
        sources = self._iterators.sources(name, address)
        nests = [self._of_iterator((each,), own) for each in sources]
        ends = (nest for nest in nests if nest and nest[0].left is not None)
        behind = min(ends, key=lambda nest: nest[0].left or 0, default=next(iter(nests), []))
        if numbers := self._iterators.counts(name, address):
            count = counts.of_iterator(replace(own, is_even=name == "range_iterator"), *numbers)
            if not behind or (count.left and share([count]) >= share(behind)):
                return [count]
            if name == "enumerate" and len(behind) == 1 and behind[0].done is None:
                return [replace(behind[0], done=count.done)]
        return behind or ([] if numbers else self._of_file(address))

    def _of_file(self, address: int) -> Nest:
        descriptor = self._levels.files.descriptor(self._heap, address)
        if descriptor is None or not (found := self._levels.files.offset(descriptor)):
            return []
        path, done, left = found
        level = Level(Frame("", 0, ""), os.path.basename(path), "byte", "flat", is_even=True)
        return [Count(level, done, left)]

    def _drawn(self, iterator: int) -> tuple[int, int] | None:
        """The items that an iterator has handed out, and that it has in all."""
        reading, done, total = _Reading(self._levels, self._heap, self._depth), 0, 1
        nest = reading._of_iterator((iterator,), Level(Frame("", 0, "")))
        for count in nest:
            if count.done is None or count.left is None:
                return None
            steps = count.done + count.left
            done, total = done * steps + count.done, total * steps
        return (done + 1, total) if nest else None

    def _with_a_total(self, count: Count, place: _Place) -> Count:
        """A pool's iterator may not know how many tasks it has, but the call that made it shows."""
        line = place.frame.place.line

        def find() -> tuple[ast.Call, str] | None:
            calls = (n for n in ast.walk(self._definition(place.frame)) if isinstance(n, ast.Call))
            near = (c for c in calls if c.args[1:] and path_of(c.func) and c.lineno <= line + 3)
            for call in sorted(near, key=lambda call: abs(call.lineno - line)):
                callee = place.names.callee(Ref(0, path_of(call.func)))
                if row := known.find(callee.identities, "maps"):
                    return call, row.file
            return None

        is_partial = (count.done is None) != (count.left is None)
        if not (is_partial and (found := self._once((place.frame.place, "maps"), find))):
            return count
        call, file = found
        if any(word.arg is None for word in call.keywords):  # They may hold a chunk's size.
            return count
        sizes = [word.value for word in call.keywords if word.arg == "chunksize"]
        sizes += call.args[2:] if file.endswith("pool.py") else ()
        items, size = place.numbers.length(call.args[1]), place.numbers.of(sizes[0]) if sizes else 1
        size = 1 if file.endswith("_base.py") else size  # Threads take no chunks.
        total = math.ceil(items / size) if items and size else 0
        if total < max(count.left or 0, count.done or 0, 1):
            return count
        done = total - (count.left or 0) if count.done is None else count.done
        return replace(count, done=done, left=total - done)

    def _wait(self, frames: Sequence[LiveFrame], parts: Sequence[_Part]) -> Iterator[_Part]:
        """A wait for other threads or processes, whose own levels say how far they are."""
        inner = known.below_user(tuple(frame.place for frame in reversed(frames)))
        is_counted = any(row.words == "batch" for frame in inner for row in _rows(frame))
        if known.find(inner, *_WAITS) and not (is_counted or known.find(inner, "callback")):
            own = (p.place for p in reversed(parts) if p.place.is_own and p.stretch.inside)
            place = next(own, None) or self._place(frames[0])
            loop, statement = [None, *(stretch.inside for stretch in place.stretches)][-2:]
            is_on_item = self._is(outline.calls_an_item, statement, loop)
            yield _Part(place, _NOTHING, [_a_wait(place.frame.place, is_on_item)])


@functools.lru_cache(maxsize=4096)
def _rows(frame: Frame) -> tuple[Row, ...]:
    return tuple(r for r in known.rows(frame.file, frame.function) if r.role in ("counts", "limit"))


def _first(rows: Sequence[Row], role: str, numbers: Numbers, own: Level) -> Count | None:
    found = (counts.of_row(row, numbers, own) for row in rows if row.role == role)
    return next(filter(None, found), None)


def _a_wait(where: Frame, is_on_item: bool = False) -> Count:
    return Count(Level(where, "task", "task", "wait for item" if is_on_item else "wait"))


def _is_ours(frame: Frame) -> bool:
    return origin(frame.file) == "unstuck"


def _ahead_of(stretch: Stretch) -> Stretch:
    """The same stretch, while its loop has yet to begin."""
    return replace(stretch, after=[cast(ast.stmt, stretch.inside), *stretch.after], inside=None)


def _unsure(count: Count) -> Count:
    """A library's loop may be any part of what the library does, unless it has a bar."""
    return count if count.began else relabelled(count, before=True, after=count.level.where)


def _from_its_start(count: Count, place: _Place, loop: outline.Loop) -> Count:
    """From Python 3.12 a range forgets where it began, but the source says."""
    call = getattr(loop, "iter", None)
    if isinstance(call, ast.Call) and path_of(call.func) == ("range",) and count.left is not None:
        total = place.numbers.length(call)
        if total is not None and total >= count.left:
            return replace(count, done=int(total) - count.left)
    return count
