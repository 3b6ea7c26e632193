"""Finds the asyncio tasks of a thread in another process, and which of them awaits which."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from unstuck._diagnose import known
from unstuck._diagnose.collect.cpython import LiveFrame, LiveThread
from unstuck._diagnose.collect.names import Callee, Names
from unstuck._diagnose.collect.notebooks import inside_the_cell
from unstuck._diagnose.collect.objects import Objects

_MOST_READ = 48
_MOST_COUNTED = 4096
_DEEPEST = 100
_TASK_WORDS = 22  # A task's own fields are within these in every version.


@dataclass
class Task:
    address: int
    awaits: int  # the future that it is parked on; 0 while it runs
    frames: list[LiveFrame]  # outermost first
    subtasks: list[int] = field(default_factory=list)  # the unfinished ones that it waits for


def loop_of(heap: Objects, thread: LiveThread) -> int:
    """The event loop that the thread runs, or 0."""
    for frame in thread.frames:
        if known.plays(frame.place, "event loop"):
            return heap.variables(frame).get("self", 0)
    main = _main_task(heap, thread)
    return main and heap.memory.word(main + 16)


def tasks_of(heap: Objects, thread: LiveThread) -> tuple[list[int], list[Task]]:
    """The tasks that the thread waits for, and the first of all its tasks, from those on."""
    found: dict[int, Task] = {}
    first: list[int] = []
    with contextlib.suppress(OSError):
        if not (loop := loop_of(heap, thread)):
            return [], []
        main = _main_task(heap, thread)
        every = [
            t
            for t in _all(heap, thread, main)
            if _coroutine(heap, t) and heap.memory.word(t + 16) == loop
        ]
        if not main and known.find((frame.place for frame in thread.frames), "kernel"):
            # A cell with `await` is a task. The kernel's own tasks are no part of the job.
            main = next((t for t in every if _begins_as(heap, t, "cell task")), 0)
            every = [t for t in every if main and not _begins_as(heap, t, "harness")]
        first = _unfinished(heap, [main]) if main else every
        for pending in (list(first), every):
            for address in pending:
                if address not in found and len(found) < _MOST_READ:
                    found[address] = task = Task(address, 0, [])
                    # One that is resumed as we read it counts as running, and hides no other.
                    with contextlib.suppress(OSError):
                        found[address] = task = _read(heap, address)
                    # These wait on something that does not lead to the tasks.
                    if known.find([f.place for f in task.frames], "as completed", "server"):
                        task.subtasks = [other for other in every if other not in found]
                    pending += task.subtasks[:_MOST_READ]
    return first, list(found.values())


def has_callback(heap: Objects, thread: LiveThread) -> bool:
    """Whether a timer of the thread's event loop will call the user's code, or wake a task.

    Those of sleeps and time limits do neither, and no stack shows the others.
    """
    names = Names(heap, thread.frames[-1])
    for timer in heap.items(heap.attribute(loop_of(heap, thread), "_scheduled"), _MOST_READ):
        callback = heap.attribute(timer, "_callback")
        if heap.type_name(callback) == "functools.partial":
            callback = heap.memory.word(callback + 16)
        places = (names.identify(callback) or Callee()).identities
        is_users = any(known.is_users(place) and place.line for place in places)
        if is_users or known.find(places, "wakes a task"):
            return True
    return False


def is_on_own_future(heap: Objects, task: Task) -> bool:
    """`run_in_executor` gives its future a function as the first callback, before the task's."""
    if heap.type_name(task.awaits) != "_asyncio.Future":
        return False
    return heap.type_name(heap.memory.word(task.awaits + 24)) not in ("", "function")


def was_cancelled(heap: Objects, task: Task) -> bool:
    """Whether its `cancelling()` is above 0. Python keeps that count from 3.11 on."""
    if heap.version < (3, 11) or not (coroutine := _coroutine(heap, task.address)):
        return False
    (count,) = heap.memory.unpack("i", coroutine + (32 if heap.version < (3, 13) else -16))
    return bool(count > 0)


def _main_task(heap: Objects, thread: LiveThread) -> int:
    for frame in thread.frames:
        if known.plays(frame.place, "main task"):
            variables = heap.variables(frame)
            if main := variables.get("future") or variables.get("task"):
                return main
    return 0


def _all(heap: Objects, thread: LiveThread, main: int) -> list[int]:
    outer = next(f for f in thread.frames if known.plays(f.place, "event loop", "main task"))
    module = heap.attributes(heap.globals(outer).get("tasks", 0))
    listed = heap.attribute(module.get("_scheduled_tasks") or module.get("_all_tasks", 0), "data")
    return [heap.memory.word(ref + 16) for ref in heap.items(listed)] or list(_linked(heap, main))


def _linked(heap: Objects, main: int) -> Iterator[int]:
    """From Python 3.14 on, tasks are in a ring that runs through each of them."""
    for offset in range(16, 8 * _TASK_WORDS, 8):
        with contextlib.suppress(OSError):
            node = main + offset
            if heap.memory.word(heap.memory.word(node) + 8) == node:
                for _ in range(_MOST_COUNTED):
                    yield node - offset
                    if (node := heap.memory.word(node)) == main + offset:
                        return


def _coroutine(heap: Objects, task: int) -> int:
    """The address of the field that holds the task's coroutine, or 0 if there is none to run."""
    if "_asyncio.Task" in heap.classes(task):
        for index, value in enumerate(heap.slots(task + 16, _TASK_WORDS)):
            if value and heap.type_name(value) == "coroutine":
                return 0 if heap.has_ended(value) else task + 16 + 8 * index
    return 0


def _begins_as(heap: Objects, task: int, role: known.Role) -> bool:
    frame = heap.generator_frame(heap.memory.word(_coroutine(heap, task)))
    return frame is not None and known.plays(frame.place, role)


def _read(heap: Objects, address: int) -> Task:
    # The future that a task is parked on is the field before its coroutine.
    awaits, coroutine = heap.slots(_coroutine(heap, address) - 8, 2)
    frames: list[LiveFrame] = []
    while awaits and coroutine and len(frames) < _DEEPEST:
        if (frame := heap.generator_frame(coroutine)) is None:
            break
        frames.append(frame)
        coroutine = next(filter(None, (_suspended(heap, value) for value in frame.stack)), 0)
    holders = [awaits]
    # wait, wait_for, shield and a TaskGroup park on a future of their own.
    for frame in reversed(frames):
        if not known.plays(frame.place, "asyncio"):
            break
        variables = heap.variables(frame)
        holders += [*variables.values(), heap.attribute(variables.get("self", 0), "_tasks")]
    awaited = [item for holder in holders for item in (holder, *heap.items(holder))]
    subtasks = [task for task in _unfinished(heap, awaited) if task != address]
    return Task(address, awaits, inside_the_cell(frames), subtasks)


def _suspended(heap: Objects, address: int) -> int:
    name = heap.type_name(address)
    if name in ("async_generator_asend", "coroutine_wrapper"):
        return heap.memory.word(address + 16)
    return address if name == "coroutine" and not heap.has_ended(address) else 0


def _unfinished(heap: Objects, futures: list[int]) -> list[int]:
    """The tasks among these, and among the parts of any that `gather` has made."""
    for future in futures:
        if heap.type_name(future) == "_GatheringFuture" and len(futures) < _MOST_COUNTED:
            futures += heap.items(heap.attribute(future, "_children"))
    return [future for future in dict.fromkeys(futures) if _coroutine(heap, future)]
