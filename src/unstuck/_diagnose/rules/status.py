"""What a worker publishes about itself, for whoever asks whether to wait."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class WorkerStatus:
    job: str  # "DataLoader", "map", "Pool" or "ProcessPoolExecutor"
    owner: int  # the pid of the process that the worker serves
    phase: str  # "starting", "idle", "working", "collating" or "sending"
    item: int | None  # the index or task number at hand
    items_done: int  # by this worker; two readings give its rate
    job_done: int  # batches, items or tasks of the whole job
    job_total: int | None
