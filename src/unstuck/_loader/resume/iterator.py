"""The iterator of a StatefulDataLoader: keeps a position, and can start from one."""

from __future__ import annotations

import gc
import sys
import time
import weakref
import zlib
from collections import deque
from dataclasses import dataclass
from typing import Any

from unstuck._core.rotation import Rotation
from unstuck._inspect.digests import digest_of
from unstuck._inspect.walk import ObjectWalk
from unstuck._loader import draws as foresight
from unstuck._loader import private
from unstuck._loader import restore_messages as messages
from unstuck._loader.backends.local import InlineLanes
from unstuck._loader.backends.processes import ProcessLanes
from unstuck._loader.backends.threads import ThreadLanes
from unstuck._loader.config import Order
from unstuck._loader.draws import Draws
from unstuck._loader.history import LoaderHistory
from unstuck._loader.iterator import LoaderIterator
from unstuck._loader.options import Options
from unstuck._loader.request import BatchRequest, Lanes
from unstuck._loader.resume.doubts import Judge
from unstuck._loader.resume.epoch_position import REACH, EpochPosition, LanePosition, RequestLogs
from unstuck._loader.resume.inline_state import InlineState
from unstuck._loader.resume.sampler_state import SamplerState
from unstuck._loader.resume.sampling import Sampling
from unstuck._loader.resume.thread_state import ThreadState
from unstuck._loader.worker.lane import Lane
from unstuck._report.output import paragraph
from unstuck.errors import ResumeError


@dataclass
class LoaderPosition:
    """Where a loader stands. Its iterators keep this up to date."""

    position: EpochPosition | None = None
    inline: InlineState | None = None
    threads: ThreadState | None = None
    samplers: SamplerState | None = None
    loaded: dict[str, Any] | None = None  # takes effect at the next iter()
    has_warned: bool = False

    def __reduce__(self) -> Any:
        return LoaderPosition, ()  # A copy of a loader starts afresh.

    def sampler_state(self, loader: Any) -> SamplerState:
        self.samplers = self.samplers or SamplerState(loader)
        return self.samplers

    def inline_state(self, lane: Lane, judge: Judge) -> InlineState:
        self.inline = self.inline or InlineState(lane, judge)
        self.inline.judge = judge
        return self.inline


class _OtherIndices(ResumeError):
    pass


class _Recorder:
    """Leaves on each request what it takes to draw on from there, and checks a resumed epoch."""

    def __init__(self, sampling: Sampling, position: EpochPosition, draws: Draws) -> None:
        self._sampling, self._position, self._draws = sampling, position, draws
        self.checksum = 0
        self.expected: dict[int, int] = {}

    def __call__(self, request: BatchRequest) -> None:
        draws = self._draws
        self.checksum = zlib.crc32(digest_of(request.order.indices), self.checksum)
        if self.expected.pop(draws.count, self.checksum) != self.checksum:
            raise _OtherIndices(paragraph(messages.sampler_differs()))
        self._position.drawn = draws.count, self.checksum
        request.cursor = {
            "count": draws.count,
            "checksum": self.checksum,
            "items": draws.items,
            # Stand-ins that are not plain numbers could not be stored safely.
            "own": all(type(i) in (int, str) for i in draws.spare)
            and self._sampling.own_state(draws.indices),
            "spare": tuple(index for index in draws.spare if type(index) in (int, str)),
        }


class ResumableIterator(LoaderIterator):
    stateful = True
    _rolling_over: weakref.ref[Any] | None = None

    def __init__(
        self, loader: Any, options: Options, history: LoaderHistory, loader_position: LoaderPosition
    ) -> None:
        self._loader_position, self._sampling = loader_position, Sampling(loader)
        self._position: EpochPosition | None = None
        self._judge = Judge(loader.exact, options.reporter)
        self._samplers = loader_position.sampler_state(loader)
        self._tracks_lanes = bool(loader.num_workers) and not (
            options.seed_per_item or options.threads
        )
        super().__init__(loader, options, history)

    def _open(self, loader: Any) -> None:
        loaded, self._loader_position.loaded, self._position = (
            self._loader_position.loaded,
            None,
            None,
        )
        self._note_start()
        saved = loaded and loaded["epoch"]
        self._judge.has_told = bool(loaded and loaded["doubt"])
        if saved and (self._persistent or not saved["finished"]):
            assert loaded
            self._resume(loader, saved, loaded)
        else:
            super()._open(loader)

    def _note_start(self) -> None:
        sampling = self._sampling
        self._sampler_start: dict[str, Any] = {
            "random": sampling.random_state(),
            "own": sampling.own_state(),
            "epochs": sampling.epochs(),
            "first_draw": None,
            "changes": self._samplers.save(),
        }

    def _restart_sampler(self, loader: Any) -> None:
        self._note_start()
        super()._restart_sampler(loader)

    @property
    def _inline_state(self) -> InlineState | None:
        is_tracked = self._inline and not self._options.seed_per_item
        return self._loader_position.inline if is_tracked else None

    def _make_lanes(self, loader: Any) -> Lanes:
        lanes = super()._make_lanes(loader)
        for lane in lanes.lane_states if isinstance(lanes, ProcessLanes) else ():
            lane.exact = self._judge.exact
            # A stream that differs would lose samples, so that is never let pass.
            lane.may_differ = self._tracks_lanes and not (lane.exact or self.is_iterable)
        return lanes

    def _start_lanes(self, lanes: Lanes) -> None:
        kept = self._loader_position
        if isinstance(lanes, InlineLanes) and not self._options.seed_per_item:
            kept.inline_state(lanes.lanes[0], self._judge).begin(lanes.lanes[0])
        elif isinstance(lanes, ThreadLanes):
            kept.threads = ThreadState(lanes.lanes, kept.threads)
        lanes.start()

    def _new_position(self, lanes: list[LanePosition]) -> EpochPosition:
        position = EpochPosition(
            self.base_seed, self.shared_seed, self._epoch, self._sampler_start, lanes
        )
        self._position = self._loader_position.position = position
        return position

    def _recorded_draws(self, position: EpochPosition) -> tuple[Draws, _Recorder]:
        draws = Draws(self._sampling.reachable(self.indices), self._config, self.base_seed)
        recorder = _Recorder(self._sampling, position, draws)
        draws.after_draw = None if self.is_iterable else recorder
        return draws, recorder

    def _new_draws(self) -> Draws:
        self._history.skips_this_epoch = 0
        fresh = [LanePosition() for _ in range(self._config.lanes * self._tracks_lanes)]
        return self._recorded_draws(
            self._new_position(self._position.lanes if self._position else fresh)
        )[0]

    def _order(self) -> bool:
        # Training may have drawn random numbers since iter().
        if self._inline and not self._draws.count:
            self._sampler_start["first_draw"] = self._sampling.random_state()
        is_first = not self._draws.count
        has_ordered = super()._order()
        if is_first:
            self._samplers.note_first_draw()
        if has_ordered and isinstance(self._lanes, InlineLanes) and (inline := self._inline_state):
            assert self._position
            inline.before_batch(self._lanes.lanes[0], self._position.count)
        return has_ordered

    def _begin_epoch(self, draws: Draws, rotation: Rotation | None = None) -> None:
        if threads := self._loader_position.threads:
            threads.watch(draws, foresight.is_predictable(self.index_sampler))
        if draws.count:
            self._samplers.note_first_draw()
        super()._begin_epoch(draws, rotation)
        # Only while the program waits can a move of the global generators be laid to the threads.
        if threads and self._lanes and self._pending:
            self._await(self._lanes, time.perf_counter())
            threads.after_first_batch()

    def _delivered(self, request: BatchRequest) -> None:
        assert self._position
        self._position.note(request)
        # A peek through another iterator may have put its own position there.
        self._loader_position.position = self._position
        if (inline := self._inline_state) and request.outcome != "end":
            inline.note(request.answer if request.outcome == "batch" else None)

    def _end_epoch(self, now: float) -> None:
        if self._lanes and self._position:
            self._position.finished = True
            if self._loader_position.threads:
                self._loader_position.threads.doubt()
        super()._end_epoch(now)

    def supersede(self) -> None:
        self._fail(ResumeError(paragraph(messages.loaded_after_iter())))

    def _resume(self, loader: Any, saved: dict[str, Any], loaded: dict[str, Any]) -> None:
        sampling, given = self._sampling, self._sampler_start
        self.open(loader)
        self.adopt_seeds(saved["base_seed"], saved["shared_seed"])
        self._epoch, self._sampler_start = saved["epoch"], saved["start"]
        sampling.set_epochs(saved["start"]["epochs"])
        lanes = self._make_lanes(loader)
        position = self._new_position([LanePosition.from_data(lane) for lane in saved["lanes"]])
        position.count, position.dropped = saved["count"], saved["dropped"]
        self._history.skips_this_epoch = saved["skips"]
        # A dataset that was saved at its epoch's last batch has been restored at the load.
        replays_here = bool(saved["inline"]) and "end" not in saved["inline"]
        is_near = all(lane.needs_only_recent_history() for lane in position.lanes)
        orders: list[Order] = []
        cursors = [
            c
            for c in saved["cursors"][:1]
            if c["own"] and c["count"] < saved["count"] - REACH * len(position.lanes)
        ]
        try:
            cursor = cursors[0] if cursors and is_near and not replays_here else None
            draws = self._draw_again(loader, lanes, saved, cursor, orders if replays_here else None)
        except _OtherIndices:
            if cursor is None:
                raise
            # Its state holds no position.
            draws = self._draw_again(loader, lanes, saved, None, None)
        if replays_here and isinstance(lanes, InlineLanes):
            inline = self._loader_position.inline_state(lanes.lanes[0], self._judge)
            stream = self._stream_order()
            order_at = (lambda _: stream) if self.is_iterable else orders.__getitem__
            restore: Any = InlineState.restore
            if "format" in saved["inline"]:
                from unstuck._loader.resume.format_1 import restore_inline as restore
            restore(inline, lanes.lanes[0], saved["inline"], saved["count"], order_at)
        else:
            self._start_lanes(lanes)
        position.next_lane = saved["next_lane"] % self._config.lanes
        rotation = Rotation(self._config.lanes, first=position.next_lane)
        for number in [number for number, lane in enumerate(position.lanes) if lane.ended]:
            rotation.end(number)
        self.yielded = saved["count"]
        self._begin_epoch(draws, rotation)
        sampling.set_random_state(loaded["random"])
        pairs = zip(given["epochs"], saved["start"]["epochs"], strict=False)
        is_later = any((now or 0) > (then or 0) for now, then in pairs)
        # Whoever has set a later epoch, or finished this one, wants the next.
        is_at_end = self.yielded == length_of(loader)
        if saved["finished"] or (is_later and is_at_end):
            if saved["finished"]:
                self._samplers.restore(loaded["sampler_changes"])
            sampling.set_epochs(given["epochs"])
            if saved["finished"]:  # A state from between epochs took effect when it was loaded.
                sampling.set_random_state(given["random"])
                sampling.load_samplers(given["own"])
            self._go_on(loader)
        elif is_at_end and _is_driven_by_trainer(loader):
            # A for loop that was saved at its last batch goes on in that epoch, and finds it empty.
            # Lightning counts it as done, and would take the empty rest for the whole next epoch.
            # The next epoch begins at the first next(), after Lightning has called set_epoch().
            self._rolling_over = weakref.ref(loader)

    def next_batch(self) -> Any:
        if self._rolling_over and (loader := self._rolling_over()) is not None:
            self._go_on(loader)
        return super().next_batch()

    def next_epoch(self, loader: Any) -> None:
        self._rolling_over = None
        super().next_epoch(loader)

    def _go_on(self, loader: Any) -> None:
        if not self._persistent:
            self.shut_down()
        self.next_epoch(loader)

    def _stream_order(self) -> Order:
        return Order([None] * self.index_sampler.batch_size if self.is_batched else None)

    def _draw_again(
        self,
        loader: Any,
        lanes: Lanes,
        saved: dict[str, Any],
        cursor: dict[str, Any] | None,
        orders: list[Order] | None,
    ) -> Draws:
        """Draw what was delivered, from `cursor` or the start, and rebuild the lanes' histories."""
        sampling, start, position = self._sampling, saved["start"], self._position
        assert position
        self._samplers.restore(start["changes"])
        sampling.set_random_state(start["random"])
        sampling.load_samplers(cursor["own"] if cursor else start["own"])
        self.restart_sampler(loader)
        self.adopt_seeds(saved["base_seed"], saved["shared_seed"])
        sampling.set_random_state(start["first_draw"] or {})
        draws, recorder = self._recorded_draws(position)
        recorder.expected = {c["count"]: c["checksum"] for c in saved["cursors"]} | dict(
            [saved["drawn"]]
        )
        if cursor:
            sampling.load_iterator(cursor["own"], draws.indices)
            draws.count, draws.items, draws.spare = (
                cursor["count"],
                cursor["items"],
                cursor["spare"],
            )
            recorder.checksum = cursor["checksum"]
        position.cursors = deque([cursor] if cursor else [], REACH * len(position.lanes) + 2)
        rebuilder = RequestLogs(lanes, position, draws.count) if position.lanes else None
        if self.is_iterable:
            draws.count = saved["count"]
            if rebuilder:
                rebuilder.add_streams(self._stream_order(), self._persistent)
            return draws
        for number in range(draws.count, saved["count"]):
            if (request := draws.take()) is None:
                raise _OtherIndices(paragraph(messages.sampler_differs()))
            dropped, singly = saved["dropped"].get(number, ((), False))
            request.order = request.order._replace(dropped=frozenset(dropped), singly=singly)
            position.cursors.append(request.cursor)
            if rebuilder:
                rebuilder.add(number % len(position.lanes), request)
            if orders is not None:
                orders.append(request.order)
        return draws


def length_of(loader: Any) -> int | None:
    try:
        return None if private.is_iterable_kind(loader) else len(loader)
    except (TypeError, NotImplementedError):
        return None


_LIGHTNING_MODULES = ("lightning.pytorch.utilities", "pytorch_lightning.utilities")


def _is_driven_by_trainer(loader: object) -> bool:
    """A Trainer keeps its loaders in a CombinedLoader. Fabric leaves the loop to the user."""
    modules = [sys.modules[name] for name in _LIGHTNING_MODULES if name in sys.modules]
    kinds = tuple(module.CombinedLoader for module in modules if hasattr(module, "CombinedLoader"))
    if not kinds:
        return False
    holders = [thing for thing in gc.get_objects() if issubclass(type(thing), kinds)]
    held = ObjectWalk({"loaders": [getattr(holder, "flattened", None) for holder in holders]})
    return any(ref.value is loader for ref in held.references)
