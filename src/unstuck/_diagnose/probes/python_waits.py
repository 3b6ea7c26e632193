"""Finds the object that each thread of another process waits on, and the threads behind it."""

from __future__ import annotations

import contextlib
import functools
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

from unstuck._core.frames import Stack
from unstuck._diagnose.probes import source, tasks
from unstuck._diagnose.probes.cpython import Interpreter, LiveFrame, LiveThread
from unstuck._diagnose.probes.objects import Objects, open_heap
from unstuck._diagnose.rules.activity import Wait
from unstuck._diagnose.rules.threads import Awaited, ThreadFacts
from unstuck._os.stacks import origin, source_line

_LOCKS = ("_thread.lock", "_thread.RLock")
_PRIMITIVES = ("Event", "Condition", "Semaphore", "Barrier")
_SIMPLE_QUEUE = "_queue.SimpleQueue"
_LOCK_LIBRARY = re.compile(r"(?i)(?<!b)lock|baton|fasteners")
_LOCK_PATH = re.compile(r"(?i)(?<![bc])lock$|\.lck$")
_REFERENCE_DEPTH = 3
_MOST_REFERENCES = 3000
_GIL_WORDS = 12  # The holder's field is within these before the condition that waiters sleep on.
_GIL_PATIENCE = 0.15  # seconds; a thread that runs Python code lets go within 0.005


def read_facts(
    pid: int, interpreter: Interpreter | None, stacks: Sequence[Stack], waits: Mapping[int, Wait]
) -> dict[int, ThreadFacts]:
    """`waits` and the result are by the threads' idents."""
    with contextlib.suppress(OSError), open_heap(pid, interpreter) as (heap, threads):
        reader = _Reader(heap, threads, waits)
        return {stack.ident: reader.facts(stack) for stack in stacks}
    return {stack.ident: ThreadFacts(waits.get(stack.ident)) for stack in stacks}


class _Reader:
    def __init__(self, heap: Objects, threads: list[LiveThread], waits: Mapping[int, Wait]) -> None:
        self._heap, self._waits = heap, waits
        self._threads = {thread.ident: thread for thread in threads}
        self._variables = functools.cache(heap.variables)
        self._references = functools.cache(self._read_references)
        self._gil_is_kept = functools.cache(self._watch_gil)

    def facts(self, stack: Stack) -> ThreadFacts:
        heap, thread = self._heap, self._threads.get(stack.ident)
        wait = self._waits.get(stack.ident)
        sleeps = wait is not None and wait.kind == "sleep"
        loop = source.loop_of(stack, sleeps)
        facts = ThreadFacts(wait, loop=loop, has_source=sleeps and source.is_readable(stack))
        with contextlib.suppress(OSError):
            if thread and thread.frames:
                parked = tasks.parked(heap, thread)
                return replace(
                    facts,
                    awaited=self._awaited(thread, stack),
                    loop=source.loop_of(parked[0], sleeps=False) if parked else facts.loop,
                    error=heap.type_name(heap.handled_exception(thread)),
                    semaphores=tuple(self._semaphores(thread)),
                    tasks=parked,
                )
        return facts

    def _awaited(self, thread: LiveThread, stack: Stack) -> Awaited | None:
        if (wait := self._waits.get(thread.ident)) is None:
            return None
        if wait.kind == "sleep":
            return self._lock_file(thread)
        if wait.kind != "lock":
            return None
        if gil := self._gil(wait):
            return gil if gil.threads else None
        return self._standard(thread) or self._lock(thread, stack, wait)

    def _gil(self, wait: Wait) -> Awaited | None:
        """It has no threads if the GIL is only contended."""
        if wait.timed and wait.address:
            start = wait.address // 8 * 8 - 8 * _GIL_WORDS
            for index, word in enumerate(self._heap.slots(start, _GIL_WORDS)):
                for holder in self._threads.values():
                    if word == holder.address:
                        kept = self._gil_is_kept(start + 8 * index + 16)
                        return Awaited("GIL", threads=(holder.ident,) if kept else ())
        return None

    def _watch_gil(self, switch_count: int) -> bool:
        before = self._heap.memory.word(switch_count)
        time.sleep(_GIL_PATIENCE)
        return self._heap.memory.word(switch_count) == before

    def _standard(self, thread: LiveThread) -> Awaited | None:
        """The standard library builds all of these on locks. The outermost call says the most."""
        heap, found = self._heap, None
        for frame in reversed(thread.frames):
            if origin(frame.file) != "stdlib":
                break
            variables = self._variables(frame)
            this, file = variables.get("self", 0), re.split(r"[/\\]", frame.file)[-1]
            match file, frame.function:
                case "threading.py", "join":
                    joined = heap.integer(heap.attribute(this, "_ident"))
                    name = heap.text(heap.attribute(this, "_name"))
                    return Awaited("thread", name, tuple({joined or 0} & self._threads.keys()))
                case "threading.py", "_shutdown":
                    return Awaited("thread", threads=self._not_daemons(thread, frame))
                case "threading.py", "wait" | "acquire":
                    name = next((c for c in heap.classes(this) if c in _PRIMITIVES), "")
                    found = self._used_by_others("event", name, this, thread)
                case "queue.py", "get" | "put" | "join":
                    return self._used_by_others("queue", frame.function, this, thread)
                case "_base.py", "result" | "exception":
                    return self._future((this,))
                case "_base.py", "wait" | "as_completed":
                    return self._future(heap.items(variables.get("fs", 0)))
                case "<frozen importlib._bootstrap>", "acquire":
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

    def _future(self, futures: tuple[int, ...]) -> Awaited:
        """The threads that run these futures, or else those of the pool in whose queue they are."""
        heap, running, pools = self._heap, [], {}
        for thread in self._threads.values():
            for frame in thread.frames:
                if frame.file.replace("\\", "/").endswith("concurrent/futures/thread.py"):
                    variables = self._variables(frame)
                    if heap.attribute(variables.get("self", 0), "future") in futures:
                        running.append(thread.ident)
                    elif frame.function == "_worker":
                        pools[thread.ident] = variables.get("work_queue", 0)
        if running:
            return Awaited("future", threads=tuple(running))
        holding = {
            queue
            for queue in set(pools.values())
            if any(heap.attribute(item, "future") in futures for item in heap.items(queue))
        }
        ahead = tuple(i for i in pools if pools[i] in holding)
        return Awaited("future", "queued" * bool(ahead), ahead)

    def _lock(self, thread: LiveThread, stack: Stack, wait: Wait) -> Awaited | None:
        heap, word, innermost = self._heap, self._heap.memory.word, thread.frames[-1]
        variables = self._variables(innermost)
        objects = [self._method(value)[0] or value for value in reversed(innermost.stack)]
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
        if holders := [t.ident for t in self._threads.values() if self._holds(t, lock, stack)]:
            return Awaited("lock", name, tuple(holders))
        others = self._used_by_others("event", name, lock, thread).threads
        waiting = {i for i in others if i in self._waits and self._same_wait(i, wait)}
        return Awaited("lock", name, tuple(i for i in others if i not in waiting), sure=False)

    def _same_wait(self, ident: int, wait: Wait) -> bool:
        other, word = self._waits[ident], self._heap.memory.word
        if other.kind != "lock" or not other.address or not wait.address:
            return False
        return other.address == wait.address or (
            self._heap.version >= (3, 13) and word(other.address - 8) == word(wait.address - 8)
        )

    def _holds(self, thread: LiveThread, lock: int, waiter: Stack) -> bool:
        """Whether the thread stands inside a `with` on the lock."""
        entered = sum(self._entered(frame).count(lock) for frame in thread.frames)
        wait = self._waits.get(thread.ident)
        # Most versions put `__exit__` on the stack before they wait for the lock.
        if wait and self._heap.version not in ((3, 12), (3, 13)) and entered:
            waits_too = thread.ident == waiter.ident or self._same_wait(waiter.ident, wait)
            line = self._heap.place(thread.frames[-1])
            entered -= waits_too and not (line.line and ".acquire(" in source_line(line))
        return entered > 0

    def _entered(self, frame: LiveFrame) -> list[int]:
        """The context managers whose `__exit__` is on the frame's stack."""
        found = {}
        for slot, (value, following) in enumerate(pairwise((*frame.stack, 0))):
            owner, name = self._method(value)
            if name == "__exit__":  # Python 3.14 keeps the method and its object apart.
                found[value if owner else slot] = owner or following
        # A slot past the top may point at memory that now holds another `with` block's method.
        return list(found.values())[: source.open_contexts(self._heap.place(frame)) if found else 0]

    def _method(self, value: int) -> tuple[int, str]:
        """The object that a method is bound to, if any, and the method's name."""
        heap, word = self._heap, self._heap.memory.word
        with contextlib.suppress(OSError):
            match heap.type_name(value):
                case "builtin_function_or_method" | "builtin_method":
                    return word(value + 24), heap.memory.c_string(word(word(value + 16)), 16)
                case "method_descriptor":
                    return 0, heap.text(word(value + 24))
                case "method":
                    return word(value + 24), self._method(word(value + 16))[1]
                case "function":
                    return 0, heap.text(word(value + (32 if heap.version >= (3, 10) else 64)))
        return 0, ""

    def _semaphores(self, thread: LiveThread) -> Iterator[int]:
        """The addresses of multiprocessing's locks that the thread has taken."""
        heap, seen = self._heap, set[int]()
        for frame in thread.frames:
            values = self._entered(frame)
            if origin(frame.file) == "user" or frame.file.endswith("queues.py"):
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

    def _used_by_others(self, kind: str, name: str, thing: int, waiter: LiveThread) -> Awaited:
        # An event loop serves those who refer to it, as in `run_coroutine_threadsafe(job, loop)`.
        mine = self._references(waiter.ident) if len(self._threads) > 1 else frozenset()
        users = tuple(
            ident
            for ident, thread in self._threads.items()
            if thread is not waiter
            and (thing in self._references(ident) or tasks.loop_of(self._heap, thread) in mine)
        )
        return Awaited("queue" if kind == "queue" else "event", name, users, sure=False)

    def _read_references(self, ident: int) -> frozenset[int]:
        """The objects that the thread's frames can reach in a few steps."""
        heap, thread = self._heap, self._threads[ident]
        frames = [*thread.frames, *(f for t in tasks.tasks_of(heap, thread) for f in t.frames)]
        level = {value for frame in frames for value in self._variables(frame).values()}
        found = set(level)
        for _ in range(_REFERENCE_DEPTH):
            level = {part for value in level for part in self._parts(value)} - found
            found |= level
            if len(found) > _MOST_REFERENCES:
                break
        return frozenset(found - {0})

    def _parts(self, value: int) -> tuple[int, ...]:
        heap = self._heap
        match heap.type_name(value):
            case "" | "module" | "type" | "ABCMeta" | "function" | "str" | "int" | "Logger":
                return ()
            case "dict":
                return tuple(item for _, item in heap.entries(value)[:64])
            case "method" | "builtin_function_or_method":
                return (self._method(value)[0],)
        return (*heap.items(value)[:64], *heap.attributes(value).values())

    def _lock_file(self, thread: LiveThread) -> Awaited | None:
        """The path of a lock that the thread polls."""
        heap = self._heap
        for frame in reversed(thread.frames):
            if origin(frame.file) == "stdlib":
                continue
            variables = self._variables(frame)
            variables = {**heap.attributes(variables.get("self", 0)), **variables}
            paths = {name: path for name in variables if (path := heap.path(variables[name]))}
            if origin(frame.file) == "library" and _LOCK_LIBRARY.search(_package_path(frame)):
                named = (path for name, path in paths.items() if re.search("file|path", name))
                if path := next(named, ""):
                    return Awaited("lock file", path)
                continue
            texts = (*paths.values(), *map(heap.text, heap.constants(frame)))
            path = next(filter(_LOCK_PATH.search, texts), "")
            return Awaited("lock file", path, sure=False) if path else None
        return None


def _package_path(frame: LiveFrame) -> str:
    return frame.file.rpartition("-packages")[2]
