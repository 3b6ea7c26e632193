"""What a watched worker notes of its work, beside the fields that every slot has."""

from __future__ import annotations

import ctypes

from unstuck._ipc import slot
from unstuck._report.text import escape_controls

VERSION = 1  # The watchdog may be of another release than the job.
MOST_LISTED = 32


class WorkNote(ctypes.Structure):
    _fields_ = (
        # The parent writes these.
        ("version", ctypes.c_int64),
        ("number", ctypes.c_int64),  # the worker's
        ("is_sampled", ctypes.c_bool),
        ("is_examined", ctypes.c_bool),  # whether a loader's worker looks for wrong data
        ("is_started", ctypes.c_bool),  # whether the parent has come back from start()
        ("has_engine", ctypes.c_bool),  # whether `--engine` would run this loader or pool
        ("threads_at_fork", ctypes.c_char * 120),
        # The worker writes the rest.
        ("task", ctypes.c_int64),  # the number of its batch or of an executor's task, or -1
        ("size", ctypes.c_int64),  # the items of a chunk or the rows of a shard, or else 0
        ("rows_per_call", ctypes.c_int64),  # 0 unless it is a dataset's shard
        ("index", ctypes.c_int64),  # of a loader's item, or -1 if that is no number
        ("listed", ctypes.c_int64),  # the size of a batch that has `indices`, or else 0
        ("indices", ctypes.c_int64 * MOST_LISTED),
        ("mailed", ctypes.c_int64),  # how much of the slot's mail area is filled
        ("ready_at", ctypes.c_double),  # These times are perf_counter()'s.
        ("first_began", ctypes.c_double),
        ("last_ended", ctypes.c_double),
        ("longest", ctypes.c_double),
        ("is_reading", ctypes.c_bool),  # It then holds the lock of the pool's queue.
        ("is_datasets", ctypes.c_bool),  # Datasets notices a death by itself.
        ("has_a_bar", ctypes.c_bool),  # whether datasets shows the progress by itself
        ("relays_crash", ctypes.c_bool),  # whether stock would print faulthandler's dump
        ("is_interrupted", ctypes.c_bool),
        ("has_finished", ctypes.c_bool),  # whether the loop has returned
        ("in_set_up", ctypes.c_bool),  # whether its imports are done
        ("line", ctypes.c_int64),
        ("function", ctypes.c_char * 120),  # empty until the task is unpickled
        ("file", ctypes.c_char * 500),
        ("error", ctypes.c_char * 300),  # that ended its start-up, or its unpickling of a task
    )


def text_of(field: bytes) -> str:
    return escape_controls(field.decode(errors="replace"))


def doing(fields: slot.Fields, note: WorkNote, whole_task: bool = False) -> str:
    """Say what a worker is at, as in "on item 237"."""
    if fields.phase == slot.STARTING:
        return "in its set-up" if note.in_set_up else "in its start-up"
    if slot.JOBS[fields.job] == "DataLoader":
        return _in_loader(fields, note)
    return "while idle" if fields.phase == slot.IDLE else _in_pool(fields, note, whole_task)


def _in_loader(fields: slot.Fields, note: WorkNote) -> str:
    offset, batch = fields.offset_in_task(), f"batch {note.task}"
    if fields.phase == slot.IDLE:
        return f"after {batch}" if fields.task else "while idle"
    if note.task < 0:
        return "as it began an epoch"
    if fields.phase == slot.WORKING and offset >= 0:
        return f"on item {note.index}" if note.index >= 0 else f"on item {offset} of {batch}"
    if note.listed:
        listed = ", ".join(map(str, note.indices[: note.listed]))
        batch += f" (item{'s' * (note.listed > 1)} {listed}{', ...' * (note.listed > MOST_LISTED)})"
    return f"{'collating' if fields.phase == slot.COLLATING else 'on'} {batch}"


def _in_pool(fields: slot.Fields, note: WorkNote, whole_task: bool) -> str:
    if not (name := text_of(note.function)):
        return "on a task that it was unpickling"
    if (first := fields.first_item) < 0:
        return f"on {'a task' if note.task < 0 else f'task {note.task}'} ({name})"
    noun, step = "row" if note.rows_per_call else "item", note.rows_per_call or 1
    last, offset = first + max(note.size, 1) - 1, fields.offset_in_task()
    if fields.phase == slot.WORKING and offset >= 0 and not whole_task:
        first += offset * step
        last = min(last, first + step - 1)
    return (
        f"on {noun}s {first} to {last} ({name})" if last > first else f"on {noun} {first} ({name})"
    )
