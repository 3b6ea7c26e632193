"""The loader's program in a worker process: hosts lanes, and answers requests in order."""

from __future__ import annotations

import contextlib
import pickle
import signal
import time
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from unstuck._ipc import blame, frames, parcel, slot
from unstuck._ipc.failure import Failure
from unstuck._loader import private, wrong_data
from unstuck._loader.config import (
    DETAILED,
    FLAT,
    IN_PICKLING,
    IN_SHARED_DATA,
    IN_SHARING,
    REPLAY,
    TRACE,
    LaneConfig,
    Order,
)
from unstuck._loader.worker.checkpoints import ChangeDetector, Checkpointer, walk_lane
from unstuck._loader.worker.collation import collating_into
from unstuck._loader.worker.lane import Exhausted, Lane, seed_lane
from unstuck._loader.worker.lane_switcher import LaneSwitcher
from unstuck._loader.worker.shared_data import Written
from unstuck._worker.memory_cap import MemoryCap
from unstuck._worker.worker import ParentLink, noting_lines
from unstuck.errors import NotRepeatable


@dataclass
class LoaderProgram(LaneConfig):
    forked: bool = False

    def serve(self, port: ParentLink) -> None:
        # As in torch's workers: the user's handler, which may save a checkpoint, is not theirs.
        if signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        private.name_worker_process()
        torch.set_num_threads(1)
        port.fields[slot.FIRST_ITEM] = -1
        port.ready()
        with collating_into(port.link.outbox):
            try:
                _Server(self, port).serve()
            except BaseException as error:  # in torch, too, this ends the worker
                call = f"sys.exit({error.code!r})" if isinstance(error, SystemExit) else repr(error)
                port.record_exit(f"exit: {call}", error)
                code = error.code if isinstance(error, SystemExit) else 1
                raise SystemExit(code if isinstance(code, int) else int(code is not None)) from None
        if port.may_stay:
            private.set_worker_info(None)


class _Server:
    def __init__(self, program: LoaderProgram, port: ParentLink) -> None:
        self._program, self._port, self._link = program, port, port.link
        self._lanes: dict[int, Lane] = {}
        self._checkpointers: dict[int, Checkpointer] = {}
        self._probes: dict[int, wrong_data.LaneProbe] = {}
        self._switcher: LaneSwitcher | None = None
        self._steps: Counter[int] = Counter()
        self._changes: ChangeDetector | None = None
        self._cap = MemoryCap(program.max_memory) if program.max_memory else None

    def serve(self) -> None:
        port, fields = self._port, self._port.fields
        for kind, number, flags, body in port.requests():
            fields[slot.TASK] += 1
            fields[slot.TASK_TICKS], fields[slot.PHASE] = fields[slot.TICKS], slot.WORKING
            try:
                if kind == frames.OPEN:
                    self._open(*parcel.Parcel(body).load())
                else:
                    self._answer(kind, self._lanes[number], flags, body)
            except (NotRepeatable, Written) as error:
                place = IN_SHARED_DATA if isinstance(error, Written) else IN_SHARING
                port.post_failure(frames.ERROR, place, 0, error)
                fields[slot.STOP] = 1
            self._link.flush()

    def _open(
        self, starts: dict[int, dict[str, Any] | None], may_recycle: bool, written: set[str]
    ) -> None:
        program = self._program
        self._cap = self._cap if may_recycle else None
        if len(starts) > 1:
            self._switcher = LaneSwitcher(program, list(starts), written)
        for number, saved in starts.items():
            config = self._switcher.configs[number] if self._switcher else program
            if self._switcher:
                self._switcher.switch_to(number, None)
            lane = self._lanes[number] = Lane(number, config, self._port.fields)
            with self._watching(lane, None):
                self._open_lane(lane, saved)
        self._link.post(frames.RESULT)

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
        walk = walk_lane(lane)
        inherited = wrong_data.open_files(walk) if self._program.forked else []
        seed_lane(lane.config.base_seed, lane.number)
        lane.become_worker(private.set_worker_info)
        if lane.config.worker_init_fn is not None:
            walk = walk_lane(lane)
        if not lane.config.seed_per_item:  # else nothing carries over, so nothing needs restoring
            self._checkpointers[lane.number] = Checkpointer(lane, walk)
        elif lane.config.may_go_inline and "get_worker_info" not in walk.names:
            self._changes = ChangeDetector(lane)
        if saved:
            # A state that will not load gives other digests, and the parent tries another way.
            with contextlib.suppress(Exception):
                self._checkpointers[lane.number].restore(saved)
            return
        if lane.config.lanes > 1:
            self._probes[lane.number] = wrong_data.LaneProbe(lane, walk, inherited)
        lane.begin_epoch()

    def _answer(self, kind: int, lane: Lane, flags: int, body: bytes) -> None:
        if self._switcher:
            self._switcher.switch_to(lane.number, lane.info)
        checkpointer = self._checkpointers.get(lane.number)
        if kind == frames.CHECK:
            assert checkpointer
            checkpoint = checkpointer.take()
            self._link.post(frames.RESULT, checkpoint.core, checkpoint.whole)
        elif kind == frames.NEW_EPOCH:
            if checkpointer and not flags & REPLAY:
                lane.notes["checkpoint"] = checkpointer.take(boundary=True)
                self._post_notes(lane)
            lane.begin_epoch(pickle.loads(body))
            self._link.post(frames.RESULT)
        elif flags & TRACE:
            with noting_lines(self._port.slot):
                self._fetch(lane, checkpointer, flags, body)
        else:
            self._fetch(lane, checkpointer, flags, body)

    def _fetch(
        self, lane: Lane, checkpointer: Checkpointer | None, flags: int, body: bytes
    ) -> None:
        port, fields = self._port, self._port.fields
        kind, place, packed, failure, parts = frames.RESULT, 0, None, None, None
        try:
            if port.definitions.pending:
                port.definitions.apply()
            order = parcel.Parcel(body).load() if flags & FLAT else pickle.loads(body)
            order = Order(*order) if flags & DETAILED else Order(order)
            if self._switcher:
                with self._watching(lane, order.indices):
                    batch = lane.fetch(order)
            else:
                batch = lane.fetch(order)
            fields[slot.PHASE], started = slot.SENDING, time.perf_counter_ns()
            try:
                packed = port.packer.pack(batch)
            except blame.REFUSALS as error:
                raise blame.refusal(error, batch, "batch") from error
            del batch  # or what it holds in the arena would have to be copied
            parts = packed.digests()
            digest = hash(tuple(parts))
        except Exhausted:
            kind, digest = frames.END, 0
        except Exception as error:
            if self._switcher and isinstance(error, (NotRepeatable, Written)):
                raise
            place = IN_PICKLING if fields[slot.PHASE] == slot.SENDING else lane.place_of_error()
            kind, failure = frames.ERROR, Failure.of(error, port.packer)
            digest = zlib.crc32(failure.name.encode())
        if lane.config.iterable and lane.number in self._probes and not failure:
            self._probes[lane.number].see_stream(parts)
        if flags & REPLAY:
            lane.notes.clear()
            self._link.post(frames.RESULT, 0, digest, pickle.dumps(failure) if failure else b"")
            return
        if checkpointer and (checkpointer.is_due() or kind == frames.END):
            lane.notes["checkpoint"] = checkpointer.take(boundary=kind == frames.END)
        if self._changes and kind == frames.RESULT:
            lane.notes["fits_inline"], self._changes = not self._changes.has_changed(), None
        if self._cap and (excess := self._cap.excess()):
            lane.notes["outgrown"] = excess
            fields[slot.STOP] = 1
        if lane.notes:
            self._post_notes(lane)
        if packed:
            self._link.post_packed(kind, 0, digest, packed)
            fields[slot.SEND_NS] += time.perf_counter_ns() - started
        else:
            self._link.post(kind, place, digest, pickle.dumps(failure))

    def _post_notes(self, lane: Lane) -> None:
        packer = self._port.packer
        notes = lane.take_notes(lambda error: Failure.of(error, packer))
        self._link.post(frames.NOTE, body=parcel.lay_out(packer.pack(notes), None)[0])
