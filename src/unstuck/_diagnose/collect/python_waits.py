"""Finds the object that each thread of another process waits on, and the threads behind it."""

from __future__ import annotations

import ast
import contextlib
import functools
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from unstuck._diagnose import known
from unstuck._diagnose.collect import source, tasks
from unstuck._diagnose.collect.cpython import LiveFrame, LiveThread
from unstuck._diagnose.collect.flow import Definitions, path_of
from unstuck._diagnose.collect.names import Names, Ref, read_by
from unstuck._diagnose.collect.objects import Objects
from unstuck._diagnose.snapshot import Awaited, AwaitedKind, DeadThread, Strand, Wait
from unstuck._os.stacks import origin

_LOCKS = ("_thread.lock", "_thread.RLock")
_PRIMITIVES = ("Event", "Condition", "Semaphore", "Barrier")
_WAITS: tuple[known.Role, ...] = (
    "join",
    "exit",
    "event",
    "queue",
    "future",
    "futures",
    "import lock",
)
_SYSTEM_TELLS: bool = sys.platform == "linux"
_SIMPLE_QUEUE = "_queue.SimpleQueue"
_REFERENCE_DEPTH = 3
_MOST_REFERENCES = 3000
_MOST_ALIKE = 16
_TASK_EXCEPTION = 48
# The other versions put `__exit__` on the stack before they wait for the lock.
_LATE_EXIT = (3, 12), (3, 13)
_GIL_WORDS = 12  # The holder's field is within these before the condition that waiters sleep on.
_GIL_PATIENCE = 0.15  # seconds; a thread that runs Python code lets go within 0.005


class Waits:
    """For one reading of a process."""

    def __init__(
        self,
        heap: Objects,
        threads: list[LiveThread],
        strands: Sequence[Strand],
        definitions: Definitions,
    ) -> None:
        self._heap, self._definitions = heap, definitions
        self._threads = {thread.ident: thread for thread in threads if thread.frames}
        self._variables = functools.cache(heap.variables)
        self._references = functools.cache(self._read_references)
        self._gil_is_kept = functools.cache(self._watch_gil)
        # A thousand threads may wait on one object, so what is known of it is found only once.
        self._parts = functools.cache(self._read_parts)
        self._entered = functools.cache(self._read_entered)
        self._users = functools.cache(self._find_users)
        self._locks: dict[int, Awaited] = {}
        self._by_address = {thread.address: ident for ident, thread in self._threads.items()}
        self._waits = {s.id: wait for s in strands if (wait := s.wait or self._guess(s))}

    def explained(self, strand: Strand) -> Strand:
        with contextlib.suppress(OSError):
            if thread := self._threads.get(strand.id):
                awaited, held = self._awaited(thread), tuple(self._semaphores(thread))
                return replace(
                    strand, wait=self._waits.get(strand.id), awaited=awaited, semaphores=held
                )
        return strand

    def failed_tasks(self, strands: Sequence[Strand]) -> tuple[DeadThread, ...]:
        """The tasks that hold an exception, among what those who wait for an object refer to."""
        heap, found = self._heap, []
        kinds = ("queue", "event", "future", "tasks")
        waiters = (s.id for s in strands if s.awaited and s.awaited.kind in kinds and not s.host)
        near = {value for id in waiters if id in self._threads for value in self._references(id)}
        for value in sorted(near):
            with contextlib.suppress(OSError):
                kind, error = heap.type_name(value), 0
                if kind == "_asyncio.Task":
                    error = heap.memory.word(value + _TASK_EXCEPTION)
                elif kind == "Future":
                    error = heap.attribute(value, "_exception")
                if "Exception" in heap.classes(error):
                    found.append(DeadThread("", heap.type_name(error), None))
        return tuple(dict.fromkeys(found))

    def lock_file(self, thread: LiveThread) -> str:
        """The path of a lock that the thread polls through a library."""
        for frame in thread.frames:
            if row := known.find([frame.place], "lock file"):
                found = map(self._heap.path, read_by(row, self._heap, frame))
                if path := next(filter(None, found), ""):
                    return path
        return ""

    def _guess(self, strand: Strand) -> Wait | None:
        """Only Linux says what a thread waits for. Elsewhere, go by what its line calls."""
        thread = self._threads.get(strand.id)
        if _SYSTEM_TELLS or thread is None:
            return None
        frame = thread.frames[-1]
        names, places = Names(self._heap, frame), [frame.place]
        for statement in self._statements(frame)[-1:]:
            entered = [
                (*path_of(item.context_expr), "__enter__")
                for item in getattr(statement, "items", ())
            ]
            calls = (
                n
                for n in ast.walk(statement)
                if isinstance(n, ast.Call) and n.lineno == frame.place.line
            )
            for path in filter(None, [*entered, *(path_of(call.func) for call in calls)]):
                places += (
                    place for place in names.callee(Ref(0, path)).identities if not place.line
                )
        kinds = (row.wait for place in places for row in known.rows(place.file, place.function))
        return next((Wait(kind, guessed=True) for kind in kinds if kind), None)

    def _statements(self, frame: LiveFrame) -> list[ast.AST]:
        definition = self._definitions(replace(frame.place, line=frame.first_line))
        return list(source.around(definition, frame.place.line)) if definition else []

    def _awaited(self, thread: LiveThread) -> Awaited | None:
        if (wait := self._waits.get(thread.ident)) is None or wait.kind != "lock":
            return None
        if gil := self._gil(wait):
            return gil if gil.strands else None
        return self._standard(thread) or self._lock(thread, wait)

    def _gil(self, wait: Wait) -> Awaited | None:
        """It has no threads if the GIL is only contended."""
        if wait.timed and wait.address:
            start = wait.address // 8 * 8 - 8 * _GIL_WORDS
            for index, word in enumerate(self._heap.slots(start, _GIL_WORDS)):
                if word in self._by_address and self._is_the_gil(start + 8 * index, wait):
                    kept = self._gil_is_kept(start + 8 * index + 16)
                    return Awaited("GIL", strands=(self._by_address[word],) * kept)
        return None

    def _is_the_gil(self, holder_field: int, wait: Wait) -> bool:
        """An ordinary lock may lie next to a thread's address too."""
        microseconds, locked = self._heap.memory.unpack("q8xi", holder_field - 8)
        return locked in (0, 1) and max(wait.timeout or 0, 0) * 1e6 < microseconds <= 1e7

    def _watch_gil(self, switch_count: int) -> bool:
        before = self._heap.memory.read_anew(switch_count, 8)
        time.sleep(_GIL_PATIENCE)
        return self._heap.memory.read_anew(switch_count, 8) == before

    def _standard(self, thread: LiveThread) -> Awaited | None:
        """The standard library builds all of these on locks. The outermost call says the most."""
        heap, found = self._heap, None
        for frame in reversed(thread.frames):
            if origin(frame.place.file) != "stdlib":
                break
            variables = self._variables(frame)
            this = variables.get("self", 0)
            row = known.find([frame.place], *_WAITS)
            match row and row.role:
                case "join":
                    joined = heap.integer(heap.attribute(this, "_ident"))
                    name = heap.text(heap.attribute(this, "_name"))
                    return Awaited("thread", name, tuple({joined or 0} & self._threads.keys()))
                case "exit":
                    return Awaited("thread", strands=self._not_daemons(thread, frame))
                case "event":
                    name = next((c for c in heap.classes(this) if c in _PRIMITIVES), "")
                    found = self._used_by_others("event", name, this, thread)
                case "queue":
                    return self._used_by_others("queue", frame.place.function, this, thread)
                case "future":
                    return self._future((this,)) or self._used_by_others("future", "", this, thread)
                case "futures":
                    return self._future(heap.items(variables.get("fs", 0))) or Awaited("future")
                case "import lock":
                    owner = heap.integer(heap.attribute(this, "owner")) or 0
                    name = heap.text(heap.attribute(this, "name"))
                    return Awaited("import", name, tuple({owner} & self._threads.keys()))
        return found

    def _not_daemons(self, main: LiveThread, frame: LiveFrame) -> tuple[int, ...]:
        heap = self._heap
        living = heap.entries(heap.globals(frame).get("_active", 0))
        idents = (
            heap.integer(i) for i, t in living if not heap.integer(heap.attribute(t, "_daemonic"))
        )
        return tuple(i for i in idents if i and i != main.ident and i in self._threads)

    @functools.cached_property
    def _pool_threads(self) -> tuple[dict[int, int], dict[int, int]]:
        """The thread that runs each future, and the queue of each thread that is a pool's."""
        runners, pools = {}, {}
        for thread in self._threads.values():
            for frame in thread.frames:
                if known.plays(frame.place, "pool thread"):
                    pools[thread.ident] = self._variables(frame).get("work_queue", 0)
                elif known.plays(frame.place, "pool task"):
                    task = self._variables(frame).get("self", 0)
                    runners[self._heap.attribute(task, "future")] = thread.ident
        return runners, pools

    def _future(self, futures: tuple[int, ...]) -> Awaited | None:
        """The threads that run these futures, or else those of the pool in whose queue they are."""
        heap, (runners, pools) = self._heap, self._pool_threads
        if running := tuple(runners[future] for future in futures if future and future in runners):
            return Awaited("future", strands=running)
        holding = {
            queue
            for queue in set(pools.values())
            if any(heap.attribute(item, "future") in futures for item in heap.items(queue))
        }
        ahead = tuple(i for i in pools if pools[i] in holding)
        return Awaited("future", "queued", ahead) if ahead else None

    def _lock(self, thread: LiveThread, wait: Wait) -> Awaited | None:
        heap, word, innermost = self._heap, self._heap.memory.word, thread.frames[-1]
        variables = self._variables(innermost)
        objects = [self._heap.method(value)[0] or value for value in reversed(innermost.stack)]
        if not wait.address:  # Only Linux says which lock it is, so go by the stack.
            lock = next((x for x in objects if heap.type_name(x) in _LOCKS), 0)
        else:
            # Newer versions park a thread on a semaphore of its own, next to the lock's address.
            awaited = {wait.address, word(wait.address - 8)}
            locks = (x for x in objects if heap.type_name(x) in (*_LOCKS, _SIMPLE_QUEUE))
            lock = next((x for x in locks if awaited & {x + 16, word(x + 16)}), 0)
        if heap.type_name(lock) == _SIMPLE_QUEUE:
            return self._used_by_others("queue", "get", lock, thread)
        if not lock:
            return None
        name = next((name for name, value in variables.items() if value == lock), "")
        if heap.type_name(lock) == "_thread.RLock":
            return Awaited("lock", name, tuple({word(lock + 24)} & self._threads.keys()))
        if lock not in self._locks or not wait.address:
            self._locks[lock] = self._plain_lock(lock, thread, wait)
        return replace(self._locks[lock], name=name)

    def _plain_lock(self, lock: int, waiter: LiveThread, wait: Wait) -> Awaited:
        """Such a lock does not know its holder."""
        if holders := [t.ident for t in self._threads.values() if self._holds(t, lock, waiter)]:
            return Awaited("lock", strands=tuple(holders))
        if (wrapper := self._entering(waiter.frames[-1])) and (
            holders := [t.ident for t in self._threads.values() if self._is_inside(t, wrapper)]
        ):
            return Awaited("lock", strands=tuple(holders), sure=False)
        users = self._used_by_others("event", "", lock, waiter).strands
        users = tuple(i for i in users if not (i in self._waits and self._same_wait(i, wait)))
        takers = tuple(i for i in users if self._has_taken(self._threads[i], lock))
        return Awaited("lock", strands=takers, sure=False, users=users)

    def _entering(self, frame: LiveFrame) -> int:
        """The object whose `__enter__` the frame runs, or 0."""
        return self._variables(frame).get("self", 0) * (frame.place.function == "__enter__")

    def _is_inside(self, thread: LiveThread, wrapper: int) -> bool:
        """Whether the thread has got into a `with` on an object that wraps a lock."""
        # A Condition lets go of its lock while it waits.
        waits = (f for f in thread.frames if known.plays(f.place, "event"))
        if any(self._variables(frame).get("self") == wrapper for frame in waits):
            return False
        blocks = {frame for frame in thread.frames if wrapper in self._entered(frame)}
        tries = {f for f, called in pairwise(thread.frames) if self._entering(called) == wrapper}
        return bool(blocks - tries)

    def _has_taken(self, thread: LiveThread, lock: int) -> bool:
        """Whether one of the thread's functions has come past an `acquire()` of the lock."""
        for frame in (f for f in thread.frames if origin(f.place.file) != "stdlib"):
            definition = self._definitions(replace(frame.place, line=frame.first_line))
            steps = (
                s
                for s in getattr(definition, "body", ())
                if not isinstance(s, (*source.FUNCTIONS, ast.ClassDef))
            )
            for node in (node for step in steps for node in ast.walk(step)):
                is_earlier = isinstance(node, ast.Attribute) and node.lineno < frame.place.line
                path = path_of(node) if is_earlier else ()
                if (
                    path[-1:] == ("acquire",)
                    and Names(self._heap, frame).find(Ref(0, path[:-1])) == lock
                ):
                    return True
        return False

    def _same_wait(self, ident: int, wait: Wait) -> bool:
        other, word = self._waits[ident], self._heap.memory.word
        if other.kind != "lock" or not other.address or not wait.address:
            return False
        return other.address == wait.address or (
            self._heap.version >= (3, 13) and word(other.address - 8) == word(wait.address - 8)
        )

    def _holds(self, thread: LiveThread, lock: int, waiter: LiveThread) -> bool:
        """Whether the thread stands inside a `with` on the lock."""
        entered = sum(self._entered(frame).count(lock) for frame in thread.frames)
        wait = self._waits.get(thread.ident)
        if wait and self._heap.version not in _LATE_EXIT and entered:
            waits_too = thread.ident == waiter.ident or self._same_wait(waiter.ident, wait)
            last = self._statements(thread.frames[-1])[-1:]
            entered -= waits_too and all(isinstance(node, ast.With) for node in last)
        return entered > 0

    def _read_entered(self, frame: LiveFrame) -> list[int]:
        """The context managers whose `__exit__` is on the frame's stack."""
        found = {}
        for slot, (value, following) in enumerate(pairwise((*frame.stack, 0))):
            owner, name = self._heap.method(value)
            if name == "__exit__":  # Python 3.14 keeps the method and its object apart.
                found[value if owner else slot] = owner or following
        # A slot past the top may point at memory that now holds another `with` block's method.
        around = self._statements(frame) if found else []
        blocks = sum(len(getattr(statement, "items", ())) for statement in around)
        if around and isinstance(around[-1], ast.With) and self._heap.version in _LATE_EXIT:
            blocks -= 1
        entered = list(found.values())[: blocks if around else None]
        return entered + [inner for manager in entered for inner in self._kept_by(manager)]

    def _kept_by(self, manager: int) -> list[int]:
        """What the generator of a `@contextmanager` has entered, if it is on no thread's stack."""
        heap = self._heap
        if heap.type_name(manager) != "_GeneratorContextManager":
            return []
        frame = heap.generator_frame(heap.attribute(manager, "gen"))
        running = (f.address for thread in self._threads.values() for f in thread.frames)
        return self._entered(frame) if frame and frame.address not in running else []

    def _semaphores(self, thread: LiveThread) -> Iterator[int]:
        """The addresses of multiprocessing's locks that the thread has taken."""
        heap, seen = self._heap, set[int]()
        for frame in thread.frames:
            values = list(self._entered(frame))
            if origin(frame.place.file) == "user" or known.plays(
                frame.place, "shared queue", "shared lock", "feeder"
            ):
                values += self._variables(frame).values()
                values += heap.attributes(self._variables(frame).get("self", 0)).values()
            for value in set(values) - seen:
                seen.add(value)
                if heap.type_name(value) in ("Lock", "RLock"):
                    semaphore = heap.attribute(value, "_semlock")
                    if heap.type_name(semaphore).endswith(".SemLock"):
                        handle, taker, count = heap.memory.unpack("qLi", semaphore + 16)
                        if count > 0 and taker == thread.ident:
                            yield handle

    def _used_by_others(
        self, kind: AwaitedKind, name: str, thing: int, waiter: LiveThread
    ) -> Awaited:
        if len(self._threads) == 1:
            return Awaited(kind, name, sure=False)
        users = self._users(thing, waiter is next(iter(self._threads.values())))
        # An event loop serves those who refer to it, as in `run_coroutine_threadsafe(job, loop)`.
        hosts = (i for i, loop in self._loops.items() if loop in self._references(waiter.ident))
        others = (ident for ident in dict.fromkeys([*users, *hosts]) if ident != waiter.ident)
        return Awaited(kind, name, tuple(others), sure=False)

    @functools.cached_property
    def _loops(self) -> dict[int, int]:
        return {i: loop for i, t in self._threads.items() if (loop := tasks.loop_of(self._heap, t))}

    @functools.cached_property
    def _referrers(self) -> dict[int, list[int]]:
        found = defaultdict(list)
        for ident in self._threads:
            for value in self._references(ident):
                found[value].append(ident)
        return found

    def _find_users(self, thing: int, wants_all: bool) -> list[int]:
        """The threads that refer to it. Unless all are wanted, a few stand for each like stack."""
        alike: Counter[object] = Counter()
        found = []
        for ident in self._referrers[thing]:
            alike[stack := tuple(frame.place for frame in self._threads[ident].frames)] += 1
            found += [ident] * (wants_all or alike[stack] <= _MOST_ALIKE)
        return found

    def _read_references(self, ident: int) -> frozenset[int]:
        """The objects that the thread's frames can reach in a few steps."""
        heap, thread = self._heap, self._threads[ident]
        frames = [*thread.frames, *(f for t in tasks.tasks_of(heap, thread)[1] for f in t.frames)]
        level = {value for frame in frames for value in self._variables(frame).values()}
        found = set(level)
        for _ in range(_REFERENCE_DEPTH):
            level = {part for value in level for part in self._parts(value)} - found
            found |= level
            if len(found) > _MOST_REFERENCES:
                break
        return frozenset(found - {0})

    def _read_parts(self, value: int) -> tuple[int, ...]:
        heap = self._heap
        match heap.type_name(value):
            case "" | "module" | "type" | "ABCMeta" | "function" | "str" | "int" | "Logger":
                return ()
            case "dict":
                return tuple(item for _, item in heap.entries(value)[:64])
            case "method" | "builtin_function_or_method":
                return (self._heap.method(value)[0],)
        return (*heap.items(value)[:64], *heap.attributes(value).values())
