"""A pool's program in a worker process."""

from __future__ import annotations

import contextlib
import logging
import math
import multiprocessing
import pickle
import signal
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from unstuck._ipc import blame, parcel, slot
from unstuck._ipc.failure import Failure
from unstuck._ipc.parcel import Packed
from unstuck._ipc.protocol import (
    Finish,
    Outgrown,
    Shipment,
    Stage,
    TaskDone,
    TaskFailed,
    TaskWanted,
    UseRing,
)
from unstuck._ipc.task_ring import RingReader
from unstuck._report.trace import Trace, Track
from unstuck._worker.sampler import sampling
from unstuck._worker.worker import MemoryCap, ParentLink
from unstuck._wrong_data.pools import TaskProbes, well_known

RECEIVING, RUNNING, SENDING = Stage  # A lookup in the enum would slow each task.
CHUNK_SECONDS = 0.25  # After this, a chunk's other items are handed back for any worker to take.
_READ_EVERY = 64  # tasks, after which a worker that never runs out of them looks at its pipe
_MOST_UNREAD = 1 << 20  # bytes of results, after which it waits until the parent has read them
# Either value in `revoked` keeps a worker from taking tasks. The second also says that the pool was
# terminated without signalling this idle worker.
BARRED, TERMINATED = 1, 1 << 62

_fields = slot.Fields()  # the slot of this worker, once it serves
_probes: TaskProbes | None = None  # likewise


def run_all(
    function: Callable[..., Any], rows: Iterable[Any], spread: bool, first: int
) -> list[Any]:
    """Run one of stock's chunks. Its progress shows, and StopIteration does not cut it short."""
    fields = _fields
    fields.first_item = first
    if _probes and function is not _probes.settled:
        rows = _probes.between(function, rows)
    numbered, ticks = enumerate(rows, fields.ticks), fields.ticks_view()
    if spread:
        return [function(*row) for ticks[0], row in numbered]
    return [function(row) for ticks[0], row in numbered]


def run_some(
    function: Callable[[Any], Any], items: Iterable[Any], fields: slot.Fields
) -> tuple[list[Any], BaseException | None]:
    """Run one of map's chunks, up to an error, a stop or the end of its time."""
    results: list[Any] = []
    keep, clock, ticks = results.append, time.perf_counter, fields.ticks_view()
    deadline = clock() + CHUNK_SECONDS
    try:
        for ticks[0], item in enumerate(items, fields.task_ticks + 1):
            keep(function(item))
            if clock() > deadline or fields.stop:
                break
    except BaseException as error:
        return results, error
    return results, None


def _raise_interrupt() -> None:
    raise KeyboardInterrupt


@dataclass
class PoolProgram:
    initializer: Callable[..., object] | None = None
    initargs: Any = ()
    fn: Callable[[Any], Any] | None = None  # map's function
    max_memory: int | None = None
    max_tasks: int | None = None
    is_executor: bool = False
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
        parent_link.on_interrupt = _raise_interrupt
        try:
            if self.initializer is not None:
                self.initializer(*self.initargs)
        except BaseException as error:
            if self.is_executor:  # Stock's logs it too.
                logger = logging.getLogger("concurrent.futures")
                logger.critical("Exception in initializer:", exc_info=True)
            parent_link.fail_to_start(error, in_initializer=True)
        parent_link.on_interrupt = lambda: None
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
        self._interruptible = self._was_interrupted = False
        self._function_name = b""  # If this is set, calls leave their function out.
        self._function: Any = None
        self._definitions = 0  # how many it is sure to have received
        self._quota = program.max_tasks or math.inf
        self._cap = MemoryCap(program.max_memory) if program.max_memory else None
        parent_link.on_interrupt = self._interrupt

    def _interrupt(self) -> None:
        if self._interruptible:
            self._interruptible, self._was_interrupted = False, not self._program.is_executor
            raise KeyboardInterrupt

    def serve(self) -> None:
        ring = None
        for message in self._parent_link.requests():
            if isinstance(message, UseRing):
                ring = RingReader(message)
            if ring and not self._run_waiting(ring):
                return

    def _run_waiting(self, ring: RingReader) -> bool:
        """Run tasks until it has to wait for the parent. False means that it must exit.

        The parent rouses it again once it has read its answers, if any task is left.
        """
        fence, clock, cap = slot.Fence(), time.perf_counter_ns, self._cap
        link, fields, probes = self._parent_link.link, self._parent_link.fields, self._probes
        self._function = None  # Its name may stand for another function by now.
        count = unread = 0
        while self._quota and unread < _MOST_UNREAD:
            # The parent writes `revoked` and then reads `phase`, so one sees the other's word.
            fields.phase = slot.IDLE
            fence()
            if fields.stop or fields.revoked or not (entry := ring.take()):
                break
            body: Any
            serial, first_item, definitions, is_call, name, body = entry
            fields.task, fields.task_ticks, fields.first_item = serial, fields.ticks, first_item
            fields.phase = slot.WORKING
            self._quota -= 1
            if name != self._function_name:
                self._function_name, self._function = name, None
            if not body or definitions > self._definitions:
                if (body := self._ask_for(serial)) is None:
                    return False
                self._definitions = definitions
            started = clock()
            answer = self._run(is_call, body)
            del body
            if probes.current:
                probes.after(not isinstance(answer, Packed))
            if cap and (excess := cap.excess()):
                link.post(Outgrown(excess))
                fields.stop = 1
            if isinstance(answer, Packed):
                # The pipe holds back small results by itself, but shared memory never fills.
                if answer.spans or len(answer.stream) > parcel.INLINE_LIMIT:
                    unread += answer.size()
                link.post_packed(TaskDone, serial, clock() - started, answer)
            else:
                link.post(TaskFailed(serial, clock() - started, *answer))
            del answer
            link.flush()
            if self._was_interrupted:
                self._wait_for_stop()
            count += 1
            if (count % _READ_EVERY == 0 or link.inbox.blocks) and link.pipe.wait(0):
                break
        return True

    def _wait_for_stop(self) -> None:
        """After Ctrl-C a Pool or a map is about to end, so this is no time to begin a task."""
        fields, deadline = self._parent_link.fields, time.monotonic() + 1.0
        fields.phase, self._was_interrupted = slot.IDLE, False
        while not fields.stop and time.monotonic() < deadline:
            time.sleep(0.005)

    def _ask_for(self, serial: int) -> Any:
        """Get the task's pickle through the pipe, or None if the pool ends first."""
        parent_link = self._parent_link
        parent_link.link.send(TaskWanted(serial))
        while not isinstance(message := parent_link.receive(), Finish):
            if isinstance(message, tuple):
                return message[2]
            if isinstance(message, Shipment):
                parent_link.definitions.add(message)
        return None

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
