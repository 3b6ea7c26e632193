"""Reads what a worker of ours publishes, from any process of the same user."""

from __future__ import annotations

from unstuck._diagnose.rules.status import WorkerStatus
from unstuck._ipc import slot
from unstuck._os.native import memory


def read_status(pid: int) -> WorkerStatus | None:
    """None for a process that is no worker of ours."""
    for data in memory.read_slots_of(pid, slot.FIELDS * 8):
        if len(data) != slot.FIELDS * 8:
            continue
        fields = memoryview(data).cast("q")
        # A process that a worker forked holds that worker's slot too.
        if fields[slot.FORMAT] == slot.VERSION and fields[slot.PID] == pid:
            in_item = fields[slot.PHASE] == slot.WORKING
            first = fields[slot.FIRST_ITEM]
            return WorkerStatus(
                job=slot.JOBS[fields[slot.JOB]],
                owner=fields[slot.OWNER],
                phase=slot.PHASES[fields[slot.PHASE]],
                item=first + max(0, slot.offset_in_task(fields))
                if in_item and first >= 0
                else None,
                items_done=max(0, fields[slot.TICKS] - in_item),
                job_done=fields[slot.JOB_DONE],
                job_total=fields[slot.JOB_TOTAL] or None,
            )
    return None
