"""Feeds a loader's meter from torch's own iterators, for `--stats`, `--profile` and `--trace`."""

from __future__ import annotations

import contextlib
import threading
import time
import weakref
from typing import TYPE_CHECKING, Any

from unstuck._core.per_object import PerObject
from unstuck._ipc import slot
from unstuck._ipc.samples import Table
from unstuck._loader import private
from unstuck._loader.iterator import context_of
from unstuck._loader.meter import Meter
from unstuck._loader.options import options_of
from unstuck._loader.summary import Summary
from unstuck._watch import messages
from unstuck._watch.note import WorkNote
from unstuck._watch.shield import shielded
from unstuck._watch.worker.batches import BatchNotes
from unstuck._worker.sampler import sampling

if TYPE_CHECKING:
    from unstuck._loader.stats import Stats
    from unstuck._watch.group import Member

_clock = time.perf_counter
_meters = PerObject[Meter]()


class LoaderStats:
    """Measures the epochs of one iterator. `names_engine` adds what `--engine` would save."""

    def __init__(self, loader: Any, names_engine: bool) -> None:
        self.meter = _meters.setdefault(loader, Meter())
        self._options = options_of(loader, own=False)
        self._summary = Summary(self.meter, self._options, _engine_help if names_engine else None)
        self._starting: list[Member] = []
        self._is_first, self._is_open = True, False
        self._started = self._cpu = self._drawing = self._last = 0.0
        self.begin_epoch(loader)

    def begin_epoch(self, loader: Any) -> None:
        meter = self.meter
        self._summary.give(compares_ranks=True)  # A break may have ended the last epoch.
        self._began = meter.begin_epoch(loader, self._options, context_of(loader), on_engine=False)
        meter.workers, self._number = loader.num_workers, 0
        self._summary.expect()

    def begin_loop(self, new_members: list[Member]) -> None:
        meter, self._is_open = self.meter, True
        for member in new_members:
            meter.running[member.name] = member.popen.pid, member.fields
            meter.tables[id(member.fields)] = member.slot.samples()
        self._starting = new_members.copy()
        meter.add_wait(self._began, "start_up" if self._is_first else "pause")
        self._last = _clock()
        meter.begin_loop(self._last)

    def begin_wait(self) -> None:
        self._started, self._cpu, self._drawing = _clock(), time.thread_time(), 0.0

    def drawn(self, indices: Any, seconds: float) -> Any:
        """Returns what torch is to get in the place of the sampler's `indices`."""
        self._drawing += seconds
        self.meter.add_draw(seconds)
        return indices

    def delivered(self) -> None:
        meter, started, now = self.meter, self._started, _clock()
        if self._starting:
            ready = [member.note.ready_at for member in self._starting]
            # A batch that was awaited before its worker was ready has waited for the start.
            until = max((at for at in ready if at < now), default=0.0)
            if until > started:
                meter.book("start_up", until - started, started, until)
            self._starting = [m for m in self._starting if not 0 < m.note.ready_at < now]
        if meter.workers:  # What this thread computed meanwhile was to receive the batch.
            meter.unpacking += max(0.0, time.thread_time() - self._cpu - self._drawing)
        meter.first_waits += (now - started) * self._is_first
        meter.batches += 1
        meter.waiting += now - started
        meter.looping += now - self._last
        if meter.track:
            meter.trace_step(self._last, started, now, batch=self._number)
        self._last, self._is_first, self._number = now, False, self._number + 1

    def end_epoch(self) -> None:
        if self._is_open:
            self._is_open = False
            self.meter.looping += self._started - self._last
            self.meter.whole_epochs += 1
            self.meter.add_wait(self._started, "pause")
        self._summary.give(compares_ranks=True)

    def shut_down(self) -> None:
        # Within next(), torch shuts its workers down just before it ends the epoch.
        if self._started < self._last or not self._started:
            self._summary.give()


def _engine_help(stats: Stats) -> str:
    cost = sum(stats.account[part] for part in ("start_up", "transfer", "pause"))
    return messages.engine_for_loaders(min(1.0, cost / (stats.elapsed or 1.0)))


class InlineStats(LoaderStats):
    """For a loader with no workers, which reads on the loop's own thread."""

    def __init__(self, loader: Any, iterator: Any) -> None:
        super().__init__(loader, names_engine=False)
        meter, self._fields = self.meter, slot.Fields(phase=slot.IDLE)
        self._notes = BatchNotes(self._fields, WorkNote(), meter.track, is_timed=True)
        self._notes.learn(
            loader.dataset, private.is_iterable_kind(loader), iterator._auto_collation
        )
        meter.running["thread 0"] = 0, self._fields
        self._at_end, self._target = contextlib.ExitStack(), None
        self._at_end.callback(meter.retire, self._fields)
        if self._options.profile:
            table = meter.tables[id(self._fields)] = Table()
            self._target = self._at_end.enter_context(sampling(self._fields, table))
        self.begin_loop([])
        weakref.finalize(iterator, self._close).atexit = False

    @property
    def stats(self) -> LoaderStats:
        return self

    def drawn(self, indices: Any, seconds: float) -> Any:
        super().drawn(indices, seconds)
        if self._target and self._target.ident != threading.get_ident():
            self._target.follow()
        return self._notes.begin(self._number, indices)

    def delivered(self) -> None:
        self._notes.end()
        while self._notes.slow:
            self.meter.note_slow(*self._notes.slow.pop())
        super().delivered()

    def explain(self, error: BaseException) -> None:
        self._fields.phase = slot.IDLE
        if isinstance(error, StopIteration):
            self._at_end.close()
            self.end_epoch()

    def _close(self) -> None:
        with shielded:
            self._at_end.close()
            self._summary.give()
