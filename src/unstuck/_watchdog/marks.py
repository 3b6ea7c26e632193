"""Sums up where a thread of another process stands, so that two samples can be compared."""

from __future__ import annotations

from collections.abc import Hashable

from unstuck._diagnose.probes import loops
from unstuck._diagnose.probes.cpython import LiveFrame, LiveThread
from unstuck._diagnose.probes.objects import Objects
from unstuck._os.stacks import origin

_DEQUE_STATE = 56  # A deque counts its changes there.
# In these functions a pool's worker holds its task.
_TASK_RUNNERS = {
    "run": "/concurrent/futures/thread.py",
    "_process_worker": "/concurrent/futures/process.py",
    "worker": "/pool.py",
}


def of_thread(heap: Objects, thread: LiveThread) -> Hashable:
    """The user's lines, the imports under way, the loops' counts and the queue that it polls."""
    lines = [
        heap.place(frame)
        for frame in thread.frames
        if origin(frame.file) == "user" or frame.function == "<module>"
    ]
    queues = [_changes_of_queue(heap, f) for f in thread.frames if _is_in(f, "/queue.py")]
    # A loop that is found in its `except` block may be counting its retries.
    running = () if heap.handled_exception(thread) else loops.loops_of_thread(heap, thread)
    return hash((*lines, *queues, task_of(thread), *((loop.done, loop.left) for loop in running)))


def task_of(thread: LiveThread) -> Hashable:
    """The addresses of the task that a worker of a stock pool is on, or None."""
    for frame in thread.frames:
        if frame.function in _TASK_RUNNERS and _is_in(frame, _TASK_RUNNERS[frame.function]):
            return frame.variables
    return None


def items_begun(pid: int) -> Hashable:
    """What a worker of ours has noted in its slot, or None."""
    from unstuck._ipc import slot
    from unstuck._os.native import memory

    slots = memory.read_slots_of(pid, slot.LOG)
    fields = (slot.Fields.from_buffer_copy(data.ljust(slot.LOG, b"\0")) for data in slots)
    return next(((f.task, f.ticks) for f in fields if f.pid == pid), None)


def _is_in(frame: LiveFrame, file: str) -> bool:
    return frame.file.replace("\\", "/").endswith(file) and origin(frame.file) != "user"


def _changes_of_queue(heap: Objects, frame: LiveFrame) -> int:
    items = heap.attribute(frame.variables[0], "queue") if frame.variables else 0
    is_deque = heap.type_name(items) == "collections.deque"
    return heap.memory.word(items + _DEQUE_STATE) if is_deque else 0
