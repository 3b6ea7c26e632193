"""A pool's program in a worker process."""

from __future__ import annotations

import contextlib
import itertools
import multiprocessing
import pickle
import signal
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from unstuck._ipc import blame, parcel, slot
from unstuck._ipc.failure import Failure
from unstuck._ipc.names import is_builtin
from unstuck._ipc.parcel import Packed
from unstuck._ipc.protocol import (
    Call,
    Declined,
    Outgrown,
    Stage,
    TaskDone,
    TaskFailed,
    UseFunction,
    Wake,
    make,
)
from unstuck._report.trace import Trace, Track
from unstuck._worker.sampler import sampling
from unstuck._worker.worker import MemoryCap, ParentLink
from unstuck._wrong_data.pools import TaskProbes, well_known

RECEIVING, RUNNING, SENDING = Stage  # A lookup in the enum would slow each task.
CHUNK_SECONDS = 0.25  # After this, a chunk's other items are handed back for any worker to take.
_TRIAL, _TINY_CALL = 1024, 2e-7  # items, and seconds for each
LARGE_TASK = 2 << 20  # bytes
# In `revoked`, this says that the pool was terminated without signalling this idle worker.
TERMINATED = 1 << 62

_fields = slot.Fields()  # the slot of this worker, once it serves
_probes: TaskProbes | None = None  # likewise


def run_all(
    function: Callable[..., Any], rows: Iterable[Any], spread: bool, first: int
) -> list[Any]:
    """Run one of stock's chunks. Its progress shows, and StopIteration does not cut it short."""
    fields = _fields
    fields.first_item = first
    if not spread and is_builtin(function) and isinstance(rows, Sequence) and len(rows) > _TRIAL:
        return _run_builtin(function, rows, fields)
    if _probes and function is not _probes.settled:
        rows = _probes.between(function, rows)
    numbered, ticks = enumerate(rows, fields.ticks), fields.ticks_view()
    if spread:
        return [function(*row) for ticks[0], row in numbered]
    return [function(row) for ticks[0], row in numbered]


def _run_builtin(function: Any, rows: Sequence[Any], fields: slot.Fields) -> list[Any]:
    """Where noting an item would cost more than its call, a report names the whole chunk."""
    rest, ticks, began = iter(rows), fields.ticks_view(), time.perf_counter()
    numbered = enumerate(rest, fields.ticks)
    results = [function(row) for ticks[0], row in itertools.islice(numbered, _TRIAL)]
    if time.perf_counter() - began > _TRIAL * _TINY_CALL:
        return results + [function(row) for ticks[0], row in numbered]
    fields.task_ticks, fields.first_item = fields.ticks, -1
    results += map(function, rest)
    if len(results) < len(rows):  # map() has taken the function's error for its own end.
        raise StopIteration
    return results


def run_some(
    function: Callable[[Any], Any], items: Iterable[Any], fields: slot.Fields
) -> tuple[list[Any], BaseException | None]:
    """Run one of map's chunks, up to an error or until its time is up."""
    results: list[Any] = []
    keep, clock, ticks = results.append, time.perf_counter, fields.ticks_view()
    deadline = clock() + CHUNK_SECONDS
    try:
        for ticks[0], item in enumerate(items, fields.task_ticks + 1):
            keep(function(item))
            if clock() > deadline:
                break
    except BaseException as error:
        return results, error
    return results, None


@dataclass
class PoolProgram:
    initializer: Callable[..., object] | None = None
    initargs: Any = ()
    fn: Callable[[Any], Any] | None = None  # map's function
    max_memory: int | None = None
    forked: bool = False
    examined: frozenset[str] = field(default_factory=well_known)
    profile: bool = False
    trace: Trace | None = None

    def serve(self, parent_link: ParentLink) -> None:
        with contextlib.ExitStack() as stack:
            if self.profile:
                stack.enter_context(sampling(parent_link.fields, parent_link.slot.samples(), True))
            self._serve(parent_link)

    def _serve(self, parent_link: ParentLink) -> None:
        global _fields, _probes
        _fields, began = parent_link.fields, time.perf_counter()
        _probes = probes = TaskProbes(parent_link.link, self.forked, self.examined)
        try:
            if self.initializer is not None:
                self.initializer(*self.initargs)
        except BaseException as error:
            parent_link.fail_to_start(error, in_initializer=True)
        parent_link.ready()
        if self.trace:
            track = self.trace.track(multiprocessing.current_process().name, is_process=True)
            track.write(track.span("start-up", began, time.perf_counter()))
            _TracedRunner(track, self, parent_link, probes).serve()
        else:
            _Runner(self, parent_link, probes).serve()
        # With no handler to run, an orderly exit is better: it flushes what was printed.
        is_handled = signal.getsignal(signal.SIGTERM) not in (signal.SIG_DFL, signal.SIG_IGN)
        if parent_link.fields.revoked == TERMINATED and is_handled and sys.platform != "win32":
            parent_link.fields.phase = slot.WORKING
            signal.raise_signal(signal.SIGTERM)


class _Runner:
    def __init__(self, program: PoolProgram, parent_link: ParentLink, probes: TaskProbes) -> None:
        self._program, self._parent_link, self._probes = program, parent_link, probes
        self._interruptible = False
        self._function_name = b""  # If this is set, calls leave their function out.
        self._function: Any = None
        parent_link.on_interrupt = self._interrupt

    def _interrupt(self) -> None:
        if self._interruptible:
            self._interruptible = False
            raise KeyboardInterrupt

    def serve(self) -> None:
        parent_link, fence, clock = self._parent_link, slot.Fence(), time.perf_counter_ns
        link, fields, probes = parent_link.link, parent_link.fields, self._probes
        cap = MemoryCap(self._program.max_memory) if self._program.max_memory else None
        for message in parent_link.requests():
            if isinstance(message, tuple):
                is_call, (serial, first_item, body) = type(message) is Call, message
            else:
                assert isinstance(message, UseFunction)
                self._function_name, self._function = message.pickled, None
                continue
            del message
            # The parent writes `revoked` and then reads `task`, so one of us sees the other's word.
            fields.task = serial
            fence()
            if serial <= fields.revoked:
                del body
                link.send(Declined(serial))
                continue
            if type(body) is not bytes and body.size > LARGE_TASK:
                link.send(Wake())  # The parent drops its pickle when it sees the task begun.
            started = clock()
            fields.task_ticks, fields.first_item = fields.ticks, first_item
            fields.phase = slot.WORKING
            answer = self._run(is_call, body)
            del body
            if probes.current:
                probes.after(not isinstance(answer, Packed))
            if cap and (excess := cap.excess()):
                link.post(Outgrown(excess))
                fields.stop = 1
            if isinstance(answer, Packed):
                link.post_frequent(make(TaskDone, (serial, clock() - started, answer)))
            else:
                link.post(TaskFailed(serial, clock() - started, *answer))
            del answer
            link.flush()

    def _run(self, is_call: bool, body: Any) -> Packed | tuple[Stage, Failure]:
        parent_link, fields = self._parent_link, self._parent_link.fields
        stage = RECEIVING
        try:
            if parent_link.definitions.pending:
                parent_link.definitions.apply()
            request = parcel.load(body)
            if self._function_name:
                self._function = self._function or pickle.loads(self._function_name)
                request = self._function, *request
            stage, self._interruptible = RUNNING, True
            try:
                if is_call:
                    fields.ticks += 1
                    if request[0] is not self._probes.settled and request[0] is not run_all:
                        self._probes.before(request[0])
                    result = request[0](*request[1], **request[2])
                else:
                    assert self._program.fn is not None
                    items = self._probes.between(self._program.fn, request)
                    result = run_some(self._program.fn, items, fields)
            finally:
                self._interruptible = False
            stage, fields.phase = SENDING, slot.SENDING
            return self._pack(result) if is_call else self._pack_some(*result)
        except BaseException as error:
            return stage, Failure.of(error, parent_link.packer)

    def _pack(self, result: object) -> Packed:
        try:
            return self._parent_link.packer.pack(result)
        except blame.REFUSALS as error:
            raise blame.refusal(error, result, "result") from error

    def _pack_some(self, results: list[Any], error: BaseException | None) -> Packed:
        packer = self._parent_link.packer
        try:
            return packer.pack((results, None if error is None else Failure.of(error, packer)))
        except Exception:
            for place, result in enumerate(results):
                try:
                    self._pack(result)
                except Exception as refusal:
                    return packer.pack((results[:place], Failure.of(refusal, packer)))
            raise


class _TracedRunner(_Runner):
    def __init__(self, track: Track, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._track = track

    def _run(self, is_call: bool, body: Any) -> Packed | tuple[Stage, Failure]:
        fields, began = self._parent_link.fields, time.perf_counter()
        answer = super()._run(is_call, body)
        items = {"first": fields.first_item, "items": fields.ticks - fields.task_ticks}
        name = "task" if is_call else "chunk"
        self._track.write(self._track.span(name, began, time.perf_counter(), **items))
        return answer
