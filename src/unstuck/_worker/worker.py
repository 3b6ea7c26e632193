"""The worker's side: becomes a multiprocessing child, then serves the parent's requests."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from multiprocessing import util
from types import FrameType
from typing import Any, NoReturn, Protocol, cast

from unstuck._ipc import slot
from unstuck._ipc.definitions import Received
from unstuck._ipc.failure import Failure
from unstuck._ipc.link import TRIM_EVERY, Link
from unstuck._ipc.packer import Packer, Peer
from unstuck._ipc.payload import Delivery
from unstuck._ipc.protocol import Finish, Identity, Message, Ready, Shipment, StartFailed
from unstuck._ipc.slot import Slot
from unstuck._os import limits
from unstuck._os.native import memory, processes
from unstuck._os.stacks import origin
from unstuck._worker import own_stack
from unstuck._worker.faults import frame_line, prepare_for_faults, stack_text
from unstuck._worker.handlers import publish_handlers

# An idle process exits after this many seconds. The parent stops using it a little sooner.
IDLE_LIFE = 62.0


class Program(Protocol):
    def serve(self, parent_link: ParentLink) -> None:
        """Call parent_link.ready(), then answer parent_link.requests() until they end."""


class ParentLink:
    """A program's view of the parent."""

    def __init__(self, link: Link, slot_handle: int, read: Iterable[Message] = ()) -> None:
        self.link = link
        self.slot = Slot(slot_handle, publish=True)
        self.fields = self.slot.fields
        self.fields.pid = os.getpid()
        publish_handlers(self.slot)
        self.log = memory.as_descriptor(slot_handle)
        self.packer = Packer(Peer(), copy_tensors=True)
        self.definitions = Received()
        self.on_interrupt: Callable[[], None] = lambda: None
        self.while_idle: Callable[[], AbstractContextManager[None]] = contextlib.nullcontext
        self.may_stay = False  # whether the parent could use this interpreter again
        self._waiting: deque[Message] = deque(read)

    def receive(self) -> Message:
        while not self._waiting:
            if self.link.pipe.wait(0):
                messages = self.link.read()
            else:
                with self.while_idle():
                    while self.link.holds_blocks() and not self.link.pipe.wait(TRIM_EVERY):
                        self.link.trim()
                    messages = self.link.read()
            if messages is None:
                return Finish()
            self._waiting += messages
        return self._waiting.popleft()

    def requests(self) -> Iterator[Message]:
        fields, waiting = self.fields, self._waiting
        while True:
            fields.phase = slot.IDLE
            if not waiting:
                waiting.appendleft(self.receive())
            # No variable may keep the message alive, since it may be large.
            kind = type(waiting[0])
            if kind is Finish:
                self.may_stay = cast(Finish, waiting.popleft()).may_stay
                return
            if kind is Shipment:
                self.definitions.add(cast(Shipment, waiting.popleft()))
            elif fields.stop:
                waiting.popleft()
            else:
                yield waiting.popleft()

    def pause(self, seconds: float) -> bool:
        """Wait in the middle of a request. Returns False as soon as there is another."""
        fields, began = self.fields, time.perf_counter_ns()
        if self._waiting or fields.stop:
            return False
        phase, fields.phase = fields.phase, slot.IDLE
        has_news = self.link.pipe.wait(seconds)
        fields.phase = phase
        fields.pause_ns += time.perf_counter_ns() - began
        return not has_news

    def ready(self) -> None:
        self.link.send(Ready())

    def fail_to_start(self, error: BaseException, in_initializer: bool = False) -> NoReturn:
        self.link.send(StartFailed(Failure.of(error, self.packer), in_initializer))
        raise SystemExit(1)

    def load_program(self) -> Program:
        while isinstance(message := self.receive(), Shipment) and message.label is not None:
            self.definitions.add(message)
        if not isinstance(message, Shipment):
            raise SystemExit(0)
        try:
            self.definitions.apply()
            program: Program = Delivery(message).load()
        except BaseException as error:
            self.fail_to_start(error)
        return program


def run_as_child(parent_link: ParentLink, sentinel: int, work: Callable[[], None]) -> int:
    """Receive an identity, run `work` as multiprocessing runs a target, and return the code."""
    if not isinstance(identity := parent_link.receive(), Identity):
        return 0

    def run() -> None:
        prepare_for_faults(parent_link.log, identity.parent_pid)
        processes.dump_stack_on(signal.SIGTERM, parent_link.log)
        own_stack.answer_requests(parent_link.slot, parent_link.log)
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            processes.handle_interrupt(lambda: parent_link.on_interrupt(), restart_calls=False)
        work()

    context: Any = multiprocessing.get_context(identity.method)
    process = context.Process(target=run)
    identity.apply(process)
    if identity.method == "spawn":
        # The after-fork hooks would clear the finalizers that the imports have just registered.
        process._after_fork = lambda: None
    try:
        return int(process._bootstrap(sentinel))
    finally:  # Newer Pythons leave this to atexit, which runs after the threads that end executors.
        util._exit_function()  # type: ignore[attr-defined]


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


@contextlib.contextmanager
def noting_lines(worker_slot: Slot) -> Iterator[None]:
    """Record each line of the user's in the slot, where it survives even SIGKILL."""

    def trace(frame: FrameType, event: str, _: object) -> Any:
        if origin(frame.f_code.co_filename) != "user":
            return None
        if event == "line":
            worker_slot.note_line(stack_text([frame_line(frame.f_code, frame.f_lineno)]))
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(before)
        worker_slot.note_line("")


class MemoryCap:
    """Checks a worker against `max_memory`, cheaply enough to do so after every task.

    Only private memory counts, and not the pages that the worker shares with its parent. That is
    slow to measure, so it is measured when it may have reached the limit, and now and then.
    """

    def __init__(self, limit: int) -> None:
        self._limit, self._at_start = limit, limits.resident_memory(os.getpid()) or 0
        self._resident = self._faulted = self._private = self._room = 0  # as last measured
        self._churn = 1  # Faults count this many times less, while what they bring is freed again.
        self._next_resident_check = self._next_private_check = 0.0

    def excess(self) -> int | None:
        """The worker's private memory if that is over the limit, or else None."""
        now = time.monotonic()
        if now < self._next_resident_check:
            return None
        self._next_resident_check = now + 0.001
        resident = limits.resident_memory(os.getpid()) or 0
        if resident <= self._limit:
            return None
        # A copy of an inherited page adds nothing resident, and a huge page takes only one fault.
        faults = limits.faulted_memory() - self._faulted
        may_be_over = max(0, resident - self._resident) + faults / self._churn >= self._room
        if not may_be_over and now < self._next_private_check:
            return None
        # Where private memory is unknown, only growth is sure to be the worker's own.
        private = limits.private_memory(os.getpid()) or resident - self._at_start
        if may_be_over and self._room:
            self._churn = 1 if private - self._private > faults / 4 else min(2 * self._churn, 1024)
        self._resident, self._faulted, self._private = resident, self._faulted + faults, private
        self._room = max(self._limit - private, self._limit // 50)
        self._next_private_check = now + 100 * (time.monotonic() - now)
        return private if private > self._limit else None
