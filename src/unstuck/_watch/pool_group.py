"""The watched workers of one pool: their evidence of wrong data, and their statistics."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from unstuck import _settings as settings
from unstuck._watch.group import Group, Member

if TYPE_CHECKING:
    from unstuck._pools.meter import PoolMeter
    from unstuck._wrong_data.pools import PoolJudge


class PoolGroup(Group):
    def __init__(self, job: str, has_engine: bool, has_initializer: bool) -> None:
        super().__init__(job, has_engine)
        self._has_initializer, self._most_workers = has_initializer, 0
        self._judge: PoolJudge | None = None
        self._meter: PoolMeter | None = None
        self.is_sampled = bool(settings.setting("stats"))
        if self.is_sampled:
            from unstuck._pools.meter import PoolMeter

            self._meter = PoolMeter(self.reporter, "task")

    def add(self, is_forked: bool) -> tuple[Member, int]:
        # A fork then has these, and need not import them while another thread does.
        import unstuck._watch.worker.tasks

        if is_forked:
            import unstuck._wrong_data.pools  # noqa: F401

        member, handle = super().add(is_forked)
        working = sum(not each.note.has_finished for each in self.members)
        self._most_workers = max(self._most_workers, working)
        if self._meter:
            self._meter.add_worker(member, member.slot.samples())
        return member, handle

    def hear(self, member: Member, message: Any) -> None:
        from unstuck._wrong_data.pools import PoolJudge

        self._judge = self._judge or PoolJudge(self.reporter, self._has_initializer)
        self._judge.hear(member.name, message, self._most_workers)

    def retire(self, member: Member, has_died: bool = False) -> None:
        super().retire(member)
        if meter := self._meter:
            fields, note = member.fields, member.note
            if note.ready_at:
                meter.note_ready(note.ready_at)
            if note.last_ended:
                span = note.first_began, note.last_ended
                meter.add(member, fields.task, fields.read_ns / 1e9, note.longest, span)
            meter.retire(member, has_died)

    def end(self) -> None:
        from unstuck._ipc.slot import WORKING
        from unstuck._watch.messages import ENGINE_FOR_POOLS

        is_cut_short = any(member.fields.phase == WORKING for member in self.members)
        super().end()
        meter, self._meter = self._meter, None
        if meter:
            meter.report(self._most_workers, is_cut_short, [ENGINE_FOR_POOLS] * self.has_engine)
