"""The watched workers of one of torch's iterators: their deaths, wrong data and slow starts."""

from __future__ import annotations

import os
import re
import sys
import time
from typing import TYPE_CHECKING, Any

from unstuck import _settings as settings
from unstuck._core.frames import Frame
from unstuck._ipc import slot
from unstuck._loader import epochs, persistent, slow_starts
from unstuck._loader.wrong_data import DuplicateDetector
from unstuck._os.stacks import users_frame
from unstuck._report.output import paragraph
from unstuck._watch import messages
from unstuck._watch.group import Group, Member
from unstuck._watch.note import doing
from unstuck._watch.worker.batches import lane_config
from unstuck._wrong_data.messages import stop_iteration

if TYPE_CHECKING:
    from unstuck._watch.loader_stats import LoaderStats

_CUT_OFF = ConnectionError, EOFError, FileNotFoundError
_FRAME = re.compile(r'(?m)^  File "(.*)", line (\d+), in (.*)$')


class LoaderGroup(Group):
    """`arguments` are those of torch's work loop, and `began` is when `iter()` was called."""

    def __init__(
        self, loader: Any, arguments: dict[str, Any], began: float, has_engine: bool
    ) -> None:
        super().__init__("DataLoader", has_engine)
        self.has_begun, self._pid = False, os.getpid()
        self._began: float | None = began  # until the time of the start has been counted
        self._batches, self._last, self._ready_at = 0, float("inf"), 0.0
        self._is_spawned = False
        self._dataset_watch: persistent.DatasetWatch | None = None
        config = lane_config(arguments)
        self._detector = DuplicateDetector(self.reporter, config, loader)
        self.stats: LoaderStats | None = None
        if self.is_sampled or settings.setting("trace"):
            from unstuck._watch.loader_stats import LoaderStats

            self.stats = LoaderStats(loader, has_engine)

    def add(self, is_forked: bool) -> tuple[Member, int]:
        member, handle = super().add(is_forked)
        member.note.is_examined, self._is_spawned = self._detector.examines, not is_forked
        return member, handle

    def begin_epoch(self, loader: Any) -> None:
        """Call when `iter()` is about to return."""
        is_first, self.has_begun = not self.has_begun, True
        if self.stats:
            self.stats.begin_loop(self.members if is_first else [])
        epochs.check_sampler(loader, self.reporter)
        if is_first and loader.persistent_workers:
            self._dataset_watch = persistent.DatasetWatch(loader.dataset)
            persistent.count_in(self, loader, self.reporter)

    def prepare_next_epoch(self, loader: Any) -> None:
        if self._dataset_watch:
            self._dataset_watch.compare(loader.dataset, self.reporter)
        if self.stats:
            self.stats.begin_epoch(loader)

    def workers_idle_since(self, moment: float) -> int:
        """How many it has, if it gave its last batch before that moment."""
        return len(self.members) if self._last < moment and self._pid == os.getpid() else 0

    def delivered(self) -> None:
        self._batches, self._last = self._batches + 1, time.perf_counter()
        if self._batches <= 2:
            self._detector.count_batches(self._batches)
        if self.has_news():
            self.read_news()
        if self.stats:
            self.stats.delivered()

    def hear(self, member: Member, message: Any) -> None:
        if type(message) is list:
            self._detector.compare(member.note.number, message)
        elif self.stats:
            self.stats.meter.note_slow(*message)

    def retire(self, member: Member, has_died: bool = False) -> None:
        super().retire(member)
        self._ready_at = max(self._ready_at, member.note.ready_at)
        if self.stats:
            self.stats.meter.retire(member.fields)

    def explain(self, error: BaseException) -> None:
        """Add what we know to an error that torch raises."""
        if self._pid != os.getpid() or not isinstance(error, Exception):
            return
        if isinstance(error, StopIteration):
            self._at_stop(error)
            return
        text = str(error) if type(error) is RuntimeError else ""
        named = text.startswith("DataLoader worker (pid") and re.findall(
            r"\d+", text.partition("\n")[0]
        )
        # A dying worker's connection may fail before torch has seen the death. An error that a
        # worker has sent has only a text, and no errno.
        if isinstance(error, _CUT_OFF) and (getattr(error, "errno", None) or not error.args):
            self.await_death(is_sure=True)
        losses = self.new_losses()
        if named:  # It may be another loader's worker.
            losses = [loss for loss in self.losses if str(loss.facts["pid"]) in named]
        if losses:
            from unstuck._watch import deaths

            for loss in losses:
                loss.tell(self.reporter, shown=not deaths.SHOWS_NOTES)
            deaths.add_notes(error, losses)
        elif text.startswith("DataLoader timed out"):
            busy = [member for member in self.members if member.fields.phase != slot.IDLE]
            if lines := [
                f"{m.name} (pid {m.popen.pid}) is {doing(m.fields, m.note)}" for m in busy
            ]:
                vars(error).setdefault("__notes__", []).append(f"unstuck: {paragraph(lines)}")

    def _at_stop(self, error: StopIteration) -> None:
        self.read_news()
        if error.args:  # Torch has raised a dataset's StopIteration again.
            frames = [Frame(f, int(n), name) for f, n, name in _FRAME.findall(error.args[0])]
            lines = stop_iteration(f"in batch {self._batches}", users_frame(frames[::-1]))
            self.reporter.warn_once("stop_iteration", lines)
        if self.stats:
            self.stats.end_epoch()

    def before_shutdown(self) -> None:
        if self.stats and self.members and self._pid == os.getpid():
            self.stats.meter.measure_memory()

    def end(self) -> None:
        if self._pid != os.getpid() or sys.is_finalizing():
            return
        super().end()
        began, self._began = self._began, None
        if began and self._is_spawned and self._ready_at:
            advice = messages.ENGINE_FOR_STARTS if self.has_engine else ""
            slow_starts.count(self._ready_at - began, self.reporter, advice)
        if self.stats:
            self.stats.shut_down()
