"""A loader's statistics, and what they suggest."""

from __future__ import annotations

from dataclasses import dataclass

from unstuck._report.text import duration, escape_controls, plural, size


@dataclass(frozen=True, repr=False)
class Stats:
    """Where a loader's time has gone, over all its epochs. Times are in seconds."""

    batches: int
    seconds: float  # the loop's whole time
    waiting: float  # of which, spent in the loader
    reading: float  # This and the next two are summed over the workers.
    collating: float
    transfer: float
    slowest: list[tuple[str, float]]  # an index as text, and its time; 1 ms or more
    memory: dict[str, int]  # each worker's own bytes
    workers: int
    cores: int
    busiest: float = 0.0  # the working time of the worker that worked longest
    first_waits: float = 0.0  # the part of `waiting` that went to new workers' first batches
    could_read_ahead: bool = False  # whether giving read_ahead=True would take effect

    @property
    def waiting_share(self) -> float:
        return min(1.0, self.waiting / self.seconds) if self.seconds else 0.0

    @property
    def advice(self) -> str:
        work = self.reading + self.collating + self.transfer
        if not self.batches:
            return "nothing has been loaded yet"
        if self.waiting_share < 0.1:
            return "the loader keeps up: more workers would not make this loop faster"
        if self.could_read_ahead and self._has_idle_workers():
            return (
                "the loop waits for one worker while others stand idle: try read_ahead=True,"
                " unless training changes what the sampler or the dataset gives"
            )
        if self.transfer > work / 2:
            return "transfer costs most: return fewer and larger tensors, or use num_workers=0"
        if self.collating > work / 2:
            return "collating costs most: return tensors of one shape, or speed up collate_fn"
        if self.slowest and sum(time for _, time in self.slowest) > self.reading / 2:
            return "a few items take most of the reading time: look at the slowest"
        if self.workers < self.cores:
            return f"reading is the limit: try num_workers={self.cores}"
        return (
            "reading is the limit, on all cores: make __getitem__ cheaper, or if it waits for I/O,"
            ' use more workers or worker_method="thread"'
        )

    def _has_idle_workers(self) -> bool:
        """Deeper reading can only turn the busiest worker's idle time into less waiting."""
        running, waiting = self.seconds - self.first_waits, self.waiting - self.first_waits
        return waiting > max(0.1 * running, 0.05) and self.busiest < 0.75 * running

    def __repr__(self) -> str:
        work = self.reading + self.collating + self.transfer or 1.0
        lines = [
            f"{plural(self.batches, 'batch')} in {duration(self.seconds)}, of which the loop spent"
            f" {self.waiting_share:.0%} waiting for data",
            f"work: reading {self.reading / work:.0%}, collating {self.collating / work:.0%},"
            f" transfer {self.transfer / work:.0%}",
        ]
        if self.slowest:
            listed = ", ".join(f"{index} ({duration(time)})" for index, time in self.slowest)
            lines.append(f"slowest items: {listed}")
        if self.memory:
            listed = ", ".join(f"{name} {size(memory)}" for name, memory in self.memory.items())
            lines.append(f"memory: {listed}")
        return escape_controls("\n  ".join([*lines, f"help: {self.advice}"]))
