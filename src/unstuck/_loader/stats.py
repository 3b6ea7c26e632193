"""A loader's statistics, and what they suggest."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from unstuck._core import account, advice
from unstuck._core.account import HotLine
from unstuck._core.advice import Epoch, Step
from unstuck._report import hot_lines
from unstuck._report.output import paragraph
from unstuck._report.text import duration, plural, size

_NAMES = {"start_up": "start-up", "pause": "between epochs"}
_CAVEATS = {
    "persistent_workers": "workers then keep their copy of the dataset",
    "reuse_workers": "workers then keep the state of their modules",
    "read_ahead": "unless training changes the sampler or the dataset",
    "threads": "if the dataset is thread-safe",
}
_CURES = {
    "start_up": "start-up costs most: import less, and do less in worker_init_fn",
    "reading": "reading costs most: make it cheaper, or do it once beforehand",
    "collating": "collating costs most: return tensors of one shape, or speed up collate_fn",
    "transfer": "transfer costs most: return fewer and larger tensors",
    "pinning": "pinning costs most: return fewer and smaller tensors",
    "sampler": "the sampler costs most, and runs in the loop: make it cheaper",
    "recovery": "restoring workers after deaths or a resume costs most",
    "pause": "the pause between epochs costs most: make epochs longer, or end workers' threads",
}


@dataclass(frozen=True, repr=False)
class Stats:
    """Where a loader's time has gone, over all its epochs. Times are in seconds."""

    batches: int
    seconds: float  # the loop's whole time, from its first order of a batch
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
    elapsed: float = 0.0  # `seconds`, and the starts and ends of epochs
    account: dict[str, float] = field(default_factory=dict)  # all waits in `elapsed`, by cause
    lines: tuple[HotLine, ...] = ()
    is_profiled: bool = False
    epochs: int = 1
    # The rest serve the advice, and may change.
    open_epochs: int = 0  # those that have not reached their end, so that the last step is untimed
    largest_list: tuple[str, int] = ("", 0)  # of the dataset's: its path and bytes
    for_workers: dict[str, Any] = field(default_factory=dict)  # what num_workers=0 must take back
    conditions: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.account:  # Release 0.1.0 knew no more than this.
            work = {name: getattr(self, name) for name in ("reading", "collating", "transfer")}
            parts = account.divide(self.waiting, {"start_up": self.first_waits}, work)
            vars(self).update(account=parts, elapsed=self.seconds)

    def __setstate__(self, state: dict[str, Any]) -> None:
        Stats.__init__(self, **state)

    @property
    def waiting_share(self) -> float:
        return min(1.0, self.waiting / self.seconds) if self.seconds else 0.0

    @property
    def waited(self) -> float:
        return sum(self.account.values())

    @property
    def waited_share(self) -> float:
        return min(1.0, self.waited / self.elapsed) if self.elapsed else 0.0

    @property
    def advice(self) -> str:
        return self._advise()[0]

    @property
    def suggested(self) -> dict[str, Any]:
        """The loader's arguments that the advice would change."""
        step = self._step()
        if step is None:
            return {}
        method = {"threads": "thread", "processes": "process"}.get(step.kind)
        if method:
            return {"worker_method": method, "num_workers": step.workers}
        if step.kind == "num_workers":
            return {"num_workers": step.workers} | ({} if step.workers else self.for_workers)
        return {step.kind: True}

    @property
    def expected_gain(self) -> float:
        """The share of an epoch's time that `suggested` should save."""
        return self._advise()[1]

    def _slowest_item(self) -> float:
        return max((seconds for _, seconds in self.slowest), default=0.0)

    def _step(self) -> Step | None:
        if self.batches <= self.open_epochs or self.account["recovery"] > self.waited / 2:
            return None
        return advice.next_step(self._epoch())

    def _epoch(self) -> Epoch:
        parts, batches = self.account, self.conditions.get("batches", self.batches)
        scale = batches / self.batches
        flow = self.waited - parts["start_up"] - parts["pause"] - parts["recovery"]
        step = max(0.0, self.elapsed - self.waited) * batches / (self.batches - self.open_epochs)
        work = self.reading + self.collating
        # Without samples, all is taken to need a core. That promises least.
        guesses: dict[str, Any] = {"work": work, "work_cpu": work, "blocked": 0.0, "loop_cpu": step}
        guesses |= {"start_up": parts["start_up"], "imports": 0.0, "receiving": 0.0}
        guesses |= {"batches": batches, "cores": self.cores}
        return Epoch(
            step=step,
            flow=flow * scale,
            drawing=parts["sampler"] * scale,
            busiest=self.busiest * scale,
            slowest=self._slowest_item(),
            workers=self.workers,
            can_read_ahead=self.could_read_ahead,
            **guesses | self.conditions,
        )

    def _advise(self) -> tuple[str, float]:
        if not self.batches:
            return "nothing has been loaded yet", 0.0
        if self.batches <= self.open_epochs:
            text = "no step of the loop has been timed: take more than one batch from an iterator"
            return text, 0.0
        epoch = self._epoch()
        step, largest = self._step(), max(self.account, key=self.account.__getitem__)
        if step:
            change = ", ".join(f"{name}={value!r}" for name, value in self.suggested.items())
            change = change.replace("'", '"')
            caveat = _CAVEATS.get(step.kind)
            if step.workers > self.workers and epoch.blocked > epoch.work_cpu:
                caveat = caveat or "if what the workers wait for can serve that many"
            gain = 1 - step.seconds / epoch.seconds
            text = (
                f"try {change}: an epoch should take {gain:.0%} less time,"
                f" {duration(step.seconds)} instead of {duration(epoch.seconds)}"
            )
            return text + (f" ({caveat})" if caveat else ""), gain
        path, rows = self.largest_list
        if copied := advice.copied_bytes(rows, list(self.memory.values())):
            return f"put {path} in a SharedList: workers should need {size(copied)} less", 0.0
        rest = (epoch.flow + epoch.start_up) / epoch.seconds if epoch.seconds else 0.0
        if largest != "recovery" and rest < advice.SMALLEST_GAIN:
            return f"the loader is not your bottleneck: it costs {rest:.0%} of an epoch", 0.0
        if self.waited_share < advice.SMALLEST_GAIN:
            return f"the loader is not your bottleneck: it costs {self.waited_share:.0%}", 0.0
        cure = _CURES[largest]
        if largest == "reading" and sum(time for _, time in self.slowest) > self.reading / 2:
            cure = "a few items take most of the reading time: look at the slowest"
        share = self.account[largest] / self.elapsed
        return f"{cure}; that is {share:.0%} of the time", 0.0

    def as_dict(self, prefix: str = "loader/") -> dict[str, float]:
        """Numbers for a dashboard, under the same keys at every step."""
        names = "batches epochs workers elapsed waited waited_share expected_gain seconds waiting"
        names += " waiting_share reading collating transfer"
        numbers = {name: getattr(self, name) for name in names.split()}
        numbers |= {f"waited/{part}": seconds for part, seconds in self.account.items()}
        numbers["slowest_item"] = self._slowest_item()
        numbers["memory"] = sum(self.memory.values())
        return {prefix + name: float(number) for name, number in numbers.items()}

    def __repr__(self) -> str:
        work = self.reading + self.collating + self.transfer or 1.0
        parts = sorted(self.account.items(), key=lambda pair: -pair[1])
        shares = [(name, seconds / self.waited) for name, seconds in parts if seconds]
        listed = ", ".join(f"{_NAMES.get(n, n)} {s:.0%}" for n, s in shares if s >= 0.005)
        lines = [
            f"{plural(self.batches, 'batch')} in {duration(self.elapsed)}, of which the loop spent"
            f" {self.waited_share:.0%} waiting for data",
            *hot_lines.shown(self.lines, "that"),
            listed and f"the wait: {listed}",
            f"work: reading {self.reading / work:.0%}, collating {self.collating / work:.0%},"
            f" transfer {self.transfer / work:.0%}" * bool(self.reading),
        ]
        if self.slowest:
            listed = ", ".join(f"{index} ({duration(time)})" for index, time in self.slowest)
            lines.append(f"slowest items: {listed}")
        if self.memory:
            listed = ", ".join(f"{name} {size(memory)}" for name, memory in self.memory.items())
            lines.append(f"memory: {listed}")
        if self.batches or not self.waited:
            lines.append(f"help: {self.advice}")
        if not self.is_profiled and self.waited_share >= advice.SMALLEST_GAIN:
            lines.append(
                "help: profile=True or UNSTUCK_STATS=1 finds the lines, and advises better"
            )
        return paragraph(lines)
