"""The loader's program in a worker process: hosts lanes, and answers requests in order."""

from __future__ import annotations

import contextlib
import functools
import pickle
import signal
import time
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from unstuck._ipc import blame, parcel, slot
from unstuck._ipc.failure import Failure
from unstuck._ipc.parcel import Packed
from unstuck._ipc.protocol import Batch, Fetch, Message
from unstuck._loader import private, protocol, wrong_data
from unstuck._loader.config import IN_PICKLING, LaneConfig, Order
from unstuck._loader.protocol import DETAILED, FLAT, REPLAY, SAMPLED, TRACE, NoBatch
from unstuck._loader.worker.checkpoints import Checkpointer
from unstuck._loader.worker.collation import collating_into
from unstuck._loader.worker.lane import Exhausted, Lane, seed_lane
from unstuck._loader.worker.lane_switcher import LaneSwitcher
from unstuck._loader.worker.looks import ChangeDetector, walk_lane
from unstuck._loader.worker.shared_data import Written
from unstuck._loader.worker.traced import TracedLane
from unstuck._os.scheduling import Unhurried
from unstuck._worker.faults import record_exit
from unstuck._worker.sampler import sampling
from unstuck._worker.worker import MemoryCap, ParentLink, noting_lines
from unstuck.errors import NotRepeatable


@dataclass
class LoaderProgram(LaneConfig):
    forked: bool = False

    def serve(self, parent_link: ParentLink) -> None:
        # As in torch's workers: the user's handler, which may save a checkpoint, is not theirs.
        if signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        private.name_worker_process()
        torch.set_num_threads(1)
        parent_link.fields.first_item = -1
        parent_link.link.outbox.pause = parent_link.pause
        parent_link.while_idle = Unhurried
        parent_link.on_interrupt = functools.partial(_interrupt_item, parent_link.fields)
        parent_link.ready()
        with collating_into(parent_link.link.outbox), contextlib.ExitStack() as stack:
            if self.profile:
                stack.enter_context(sampling(parent_link.fields, parent_link.slot.samples(), True))
            try:
                (_TracedServer if self.trace else _Server)(self, parent_link).serve()
            except BaseException as error:  # This ends the worker, as it does in torch.
                record_exit(parent_link.log, f"exit: {_call_that_raised(error)}", error)
                code = error.code if isinstance(error, SystemExit) else 1
                raise SystemExit(code if isinstance(code, int) else int(code is not None)) from None
        if parent_link.may_stay:
            parent_link.link.outbox.pause = None
            parent_link.on_interrupt = lambda: None
            private.set_worker_info(None)


def _interrupt_item(fields: slot.Fields) -> None:
    """Ctrl-C and interrupt_main() reach the user's code, as in torch. An idle worker lives on."""
    if fields.phase in (slot.WORKING, slot.COLLATING):
        raise KeyboardInterrupt


class _Server:
    def __init__(self, program: LoaderProgram, parent_link: ParentLink) -> None:
        self._program, self._parent_link, self._link = program, parent_link, parent_link.link
        self._lanes: dict[int, Lane] = {}
        self._checkpointers: dict[int, Checkpointer] = {}
        self._probes: dict[int, wrong_data.LaneProbe] = {}
        self._switcher: LaneSwitcher | None = None
        self._steps: Counter[int] = Counter()
        self._changes: ChangeDetector | None = None
        self._cap = MemoryCap(program.max_memory) if program.max_memory else None

    def serve(self) -> None:
        parent_link, fields = self._parent_link, self._parent_link.fields
        for message in parent_link.requests():
            fields.task += 1
            fields.task_ticks, fields.phase = fields.ticks, slot.WORKING
            try:
                self._answer(message)
            except NotRepeatable as error:
                self._link.post(protocol.CannotShare(str(error)))
                fields.stop = 1
            except Written as error:
                self._link.post(protocol.WroteSharedData(str(error)))
                fields.stop = 1
            self._link.flush()
        self._drop_streams()

    def _drop_streams(self) -> None:
        """As in torch, a stream's `finally` runs, and its files are closed, as the worker ends."""
        self._checkpointers.clear()
        self._probes.clear()
        for lane in self._lanes.values():
            if self._switcher and lane.stream is not None:
                self._switcher.switch_to(lane.number, lane.info)
            lane.drop_stream()

    def _open(self, message: protocol.OpenLanes) -> None:
        program, starts = self._program, parcel.Parcel(message.starts).load()
        # A replay cannot repeat what the loop writes to a lane's tensor, and lanes must stay apart.
        self._link.outbox.shares_kept = not program.replays and len(starts) == 1
        self._cap = self._cap if message.may_recycle else None
        if len(starts) > 1:
            self._switcher = LaneSwitcher(program, list(starts), message.written)
        for number, saved in starts.items():
            config = self._switcher.configs[number] if self._switcher else program
            if self._switcher:
                self._switcher.switch_to(number, None)
            lane = self._lanes[number] = self._new_lane(number, config)
            with self._watching(lane, None):
                self._open_lane(lane, saved)
        self._link.post(protocol.Done())

    def _new_lane(self, number: int, config: LaneConfig) -> Lane:
        return Lane(number, config, self._parent_link.fields)

    @contextlib.contextmanager
    def _watching(self, lane: Lane, indices: Any) -> Iterator[None]:
        """Makes sure that lanes which share this process stay apart."""
        if self._switcher is None:
            yield
            return
        with self._switcher.shared_data.watching(indices):
            yield
        self._steps[lane.number] += 1
        if self._steps[lane.number] <= 2:
            self._switcher.check_opened()

    def _open_lane(self, lane: Lane, saved: dict[str, Any] | None) -> None:
        seed_lane(lane.config.base_seed, lane.number)
        probe = wrong_data.LaneProbe(lane.config, self._program.forked, lane.note_sighting)
        lane.become_worker(private.set_worker_info)
        config = lane.config
        # With a seed for each item nothing carries over, so nothing needs restoring.
        is_restored = config.replays and not config.seed_per_item
        if not (is_restored or config.examines or config.iterable or config.may_go_inline):
            lane.begin_epoch()
            return
        walk = walk_lane(lane)
        if is_restored:
            self._checkpointers[lane.number] = Checkpointer(lane, walk)
        elif config.may_go_inline and "get_worker_info" not in walk.names:
            self._changes = ChangeDetector(lane)
        if saved:
            # A state that will not load gives other digests, and the parent tries another way.
            with contextlib.suppress(Exception):
                self._checkpointers[lane.number].restore(saved)
            return
        self._probes[lane.number] = probe
        lane.after_item = probe.after_item if probe.begin(walk) else None
        del walk  # The dataset's __iter__ may drop objects that this holds.
        lane.begin_epoch()

    def _answer(self, message: Message) -> None:
        if isinstance(message, protocol.OpenLanes):
            self._open(message)
            return
        assert isinstance(message, (Fetch, protocol.BeginEpoch, protocol.CheckState))
        lane, checkpointer = self._lanes[message.lane], self._checkpointers.get(message.lane)
        if self._switcher:
            self._switcher.switch_to(lane.number, lane.info)
        if isinstance(message, protocol.CheckState):
            assert checkpointer
            checkpoint = checkpointer.take()
            self._link.post(protocol.StateChecked(checkpoint.whole, checkpoint.core))
        elif isinstance(message, protocol.BeginEpoch):
            if checkpointer and not message.is_replay:
                lane.note().checkpoint = checkpointer.take(boundary=True)
                self._post_notes(lane)
            lane.begin_epoch(message.shared_seed)
            self._link.post(protocol.Done())
        elif message.flags & TRACE:
            with noting_lines(self._parent_link.slot):
                self._fetch(lane, checkpointer, message)
        else:
            self._fetch(lane, checkpointer, message)

    def _fetch(self, lane: Lane, checkpointer: Checkpointer | None, message: Fetch) -> None:
        parent_link, fields, (_, flags, body) = self._parent_link, self._parent_link.fields, message
        answer: Batch | NoBatch
        packed, has_ended, has_failed = None, False, False
        try:
            if parent_link.definitions.pending:
                parent_link.definitions.apply()
            order = parcel.Parcel(body).load() if flags & FLAT else pickle.loads(body)
            order = Order(*order) if flags & DETAILED else Order(order)
            if self._switcher:
                with self._watching(lane, order.indices):
                    batch = lane.fetch(order)
                self._switcher.shared_data.compare_all()
            else:
                batch = lane.fetch(order)
            fields.phase, started = slot.SENDING, time.perf_counter_ns() - fields.pause_ns
            try:
                packed = parent_link.packer.pack(batch)
            except blame.REFUSALS as error:
                raise blame.refusal(error, batch, "batch") from error
            digest = _digest(batch, packed, flags) if checkpointer else 0
            del batch  # What it holds in the arena would otherwise have to be copied.
            answer = Batch(lane.number, digest, packed)
        except Exhausted:
            answer, has_ended = NoBatch(0, has_ended=True), True
        except Exception as error:
            if self._switcher and isinstance(error, (NotRepeatable, Written)):
                raise
            place = IN_PICKLING if fields.phase == slot.SENDING else lane.place_of_error()
            failure, has_failed = Failure.of(error, parent_link.packer), True
            if lane.number in self._probes:
                self._probes[lane.number].after_item(has_failed=True)
            answer = NoBatch(zlib.crc32(failure.name.encode()), failure, place)
        if (probe := self._probes.get(lane.number)) and probe.wants_stream and not has_failed:
            probe.see_stream(packed.digests(sampled=True) if packed else None)
        if flags & REPLAY:
            lane.notes = None
            self._link.post(answer if isinstance(answer, NoBatch) else NoBatch(answer.digest))
            return
        if checkpointer and (checkpointer.is_due() or has_ended):
            lane.note().checkpoint = checkpointer.take(boundary=has_ended)
        if self._changes and packed:
            lane.note().fits_inline, self._changes = not self._changes.has_changed(), None
        if self._cap and (excess := self._cap.excess()):
            lane.note().outgrown, fields.stop = excess, 1
        if lane.notes:
            self._post_notes(lane)
        if isinstance(answer, NoBatch):
            self._link.post(answer)
        else:
            self._link.post_packed(Batch, *answer)
            fields.send_ns += time.perf_counter_ns() - fields.pause_ns - started

    def _post_notes(self, lane: Lane) -> None:
        packed, lane.notes = self._parent_link.packer.pack(lane.notes), None
        self._link.post(protocol.Noted(parcel.flatten(packed)))


def _digest(batch: object, packed: Packed, flags: int) -> int:
    if flags & SAMPLED:
        from unstuck._ipc.released import released_digests

        return hash(tuple(released_digests(batch)))
    return hash(tuple(packed.digests(sampled=False)))


def _call_that_raised(error: BaseException) -> str:
    """An exception's text is left out, since it may quote the user's data."""
    if not isinstance(error, SystemExit):
        return type(error).__name__
    return f"sys.exit({error.code if isinstance(error.code, int | None) else '...'})"


class _TracedServer(_Server):
    """Writes what it does to the timeline."""

    def _open(self, message: protocol.OpenLanes) -> None:
        assert self._program.trace
        began, self._track = time.perf_counter(), self._program.trace.track(message.name, True)
        super()._open(message)
        self._track.write(self._track.span("start-up", began, time.perf_counter()))

    def _new_lane(self, number: int, config: LaneConfig) -> Lane:
        return TracedLane(number, config, self._parent_link.fields, self._track)

    def _fetch(self, lane: Lane, checkpointer: Checkpointer | None, message: Fetch) -> None:
        assert isinstance(lane, TracedLane)
        with lane.sending("replay" if message.flags & REPLAY else "batch"):
            super()._fetch(lane, checkpointer, message)
