"""Finds the asyncio tasks of a thread in another process, and those that its main task awaits."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import islice

from unstuck._core.frames import Stack
from unstuck._diagnose.probes.cpython import Interpreter, LiveFrame, LiveThread
from unstuck._diagnose.probes.objects import Objects, open_heap

_MOST_TASKS = 500
_DEEPEST = 100
_TASK_WORDS = 22  # A task's own fields are within these in every version.


@dataclass(frozen=True)
class Task:
    address: int
    frames: list[LiveFrame]  # outermost first
    awaits: int  # the future that it is parked on

    @property
    def sleeps(self) -> bool:
        return bool(self.frames) and _in_asyncio(self.frames[-1], "sleep")


def runs_event_loop(thread: LiveThread) -> bool:
    return any(_in_asyncio(frame, "run_forever", "run") for frame in thread.frames)


def tasks_of(heap: Objects, thread: LiveThread, most: int = _MOST_TASKS) -> list[Task]:
    """The parked tasks of the thread's event loop, among the first `most` of the process."""
    found = []
    with contextlib.suppress(OSError):
        loop = loop_of(heap, thread)
        for address in _addresses(heap, thread, most):
            if _is_task(heap, address) and heap.memory.word(address + 16) == loop:
                found.append(_task(heap, address))
    return [task for task in found if task.frames]


def parked(heap: Objects, thread: LiveThread) -> tuple[Stack, ...]:
    """Follows the main task through what it awaits, to the tasks that await no other task."""
    main, ends = _main_task(heap, thread), []
    pending = [main] if main else []
    for address in pending:
        with contextlib.suppress(OSError):
            task = _task(heap, address)
            others = _awaited_tasks(heap, task)
            if task.frames and _in_asyncio(task.frames[-1], "serve_forever"):
                others = [t.address for t in tasks_of(heap, thread) if not t.sleeps]
            elif any(_in_asyncio(frame, "_wait_for_one") for frame in task.frames):
                # as_completed waits on a queue, which does not lead to the tasks.
                rest = [t for t in tasks_of(heap, thread) if t.address not in pending]
                others = [t.address for t in [t for t in rest if not t.sleeps] or rest]
            awaited = [other for other in others if other not in pending]
            pending += awaited[: _MOST_TASKS - len(pending)]
            if task.frames and not awaited:
                frames = tuple(map(heap.place, reversed(task.frames)))
                own = (f.function for f in task.frames if not _in_asyncio(f))
                ends.append(Stack(frames, name=next(own, frames[-1].function), main=False))
    return tuple(ends)


def states(pid: int, interpreter: Interpreter | None, most: int) -> dict[int, Hashable]:
    """By thread, a value that changes whenever a task that does more than sleep is resumed."""
    with contextlib.suppress(OSError), open_heap(pid, interpreter) as (heap, threads):
        return {t.ident: _state(heap, t, most) for t in threads if runs_event_loop(t)}
    return {}


def _state(heap: Objects, thread: LiveThread, most: int) -> Hashable:
    if len(_addresses(heap, thread, most + 2)) > most + 1:
        # Any of the tasks that are not read may have been resumed, if the loop has run at all.
        return time.monotonic()
    return tuple(
        (task.address, task.awaits, *((frame.code, frame.variables) for frame in task.frames))
        for task in tasks_of(heap, thread, most)
        if not task.sleeps
    )


def _addresses(heap: Objects, thread: LiveThread, most: int) -> list[int]:
    if not runs_event_loop(thread):
        return []
    outer = next(f for f in thread.frames if _in_asyncio(f, "run_forever", "run"))
    module = heap.attributes(heap.globals(outer).get("tasks", 0))
    known = heap.attribute(module.get("_scheduled_tasks") or module.get("_all_tasks", 0), "data")
    main, others = _main_task(heap, thread), heap.items(known)[:most]
    found = [heap.memory.word(ref + 16) for ref in others] or islice(_linked(heap, main), most)
    return list(dict.fromkeys([main, *found]))


def loop_of(heap: Objects, thread: LiveThread) -> int:
    """The event loop that the thread runs, or 0."""
    for frame in thread.frames:
        if _in_asyncio(frame, "run_forever"):
            return heap.variables(frame).get("self", 0)
    main = _main_task(heap, thread)
    return main and heap.memory.word(main + 16)


def _in_asyncio(frame: LiveFrame, *functions: str) -> bool:
    inside = "/asyncio/" in frame.file.replace("\\", "/")
    return inside and (not functions or frame.function in functions)


def _main_task(heap: Objects, thread: LiveThread) -> int:
    for frame in thread.frames:
        if _in_asyncio(frame, "run_until_complete", "run"):
            variables = heap.variables(frame)
            if main := variables.get("future") or variables.get("task"):
                return main
    return 0


def _linked(heap: Objects, main: int) -> Iterator[int]:
    """From Python 3.14 on, tasks are in a ring that runs through each of them."""
    for offset in range(16, 8 * _TASK_WORDS, 8):
        with contextlib.suppress(OSError):
            node = main + offset
            if heap.memory.word(heap.memory.word(node) + 8) == node:
                for _ in range(_MOST_TASKS):
                    yield node - offset
                    if (node := heap.memory.word(node)) == main + offset:
                        return


def _is_task(heap: Objects, address: int) -> bool:
    return "_asyncio.Task" in heap.classes(address)


def _task(heap: Objects, address: int) -> Task:
    fields = heap.slots(address + 16, _TASK_WORDS) if _is_task(heap, address) else ()
    index = next((i for i, field in enumerate(fields) if heap.type_name(field) == "coroutine"), 0)
    if not index:  # This is a plain future, such as gather's.
        return Task(address, [], address)
    # The future that a task is parked on is the field before its coroutine.
    awaits, coroutine = fields[index - 1 : index + 1]
    frames: list[LiveFrame] = []
    while awaits and coroutine and len(frames) < _DEEPEST:
        if (frame := heap.generator_frame(coroutine)) is None:
            break
        frames.append(frame)
        coroutine = next(filter(None, (_suspended(heap, value) for value in frame.stack)), 0)
    return Task(address, frames, awaits)


def _suspended(heap: Objects, address: int) -> int:
    name = heap.type_name(address)
    if name == "async_generator_asend":
        return heap.memory.word(address + 16)
    return address if name == "coroutine" else 0


def _awaited_tasks(heap: Objects, task: Task) -> list[int]:
    holders = [task.awaits, heap.attribute(task.awaits, "_children")]
    # wait, wait_for, shield and a TaskGroup park on a future of their own.
    for frame in reversed(task.frames):
        if not _in_asyncio(frame):
            break
        variables = heap.variables(frame)
        holders += [*variables.values(), heap.attribute(variables.get("self", 0), "_tasks")]
    found = (item for holder in holders for item in (holder, *heap.items(holder)))
    return [
        other
        for other in dict.fromkeys(found)
        if other != task.address and "_asyncio.Future" in heap.classes(other)
        if heap.attribute(other, "_children") or _task(heap, other).frames
    ]
