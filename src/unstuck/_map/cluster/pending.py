"""The chunks that are out on the cluster. Each gets exactly one outcome, whoever decides it.

Unpickling, saving and the user's callbacks run in a thread of ours, so that they cannot hold up the
client's event loop.
"""

from __future__ import annotations

import asyncio
import contextlib
import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass

from unstuck._core.map_scheduler import Chunk, Fault, Outcome
from unstuck._os import threads


@dataclass
class PendingChunk:
    chunk: Chunk
    due: float  # the age of its claim at which it deserves a notice
    task: asyncio.Task[None] | None = None
    examined: bool = False  # at this moment
    timed_out: bool = False  # which makes the death that follows expected


class PendingChunks:
    """Any thread may call these."""

    def __init__(self, deliver: Callable[[Outcome], None]) -> None:
        self._deliver = deliver
        # Popping is atomic, so only the thread that pops a chunk delivers its outcome.
        self._out: dict[str, PendingChunk] = {}
        self.broken: BaseException | None = None
        # A ThreadPoolExecutor would take no more work once the main thread has ended.
        self._calls = queue.SimpleQueue[Callable[[], object] | None]()
        threads.start(threading.Thread(target=self._run_calls, name="unstuck-cluster", daemon=True))

    def __bool__(self) -> bool:
        return bool(self._out)

    def get(self, key: str) -> PendingChunk | None:
        return self._out.get(key)

    def add(self, key: str, sent: PendingChunk) -> None:
        self._out[key] = sent
        if self.broken is not None:
            self.fail_all(self.broken)

    def complete(self, key: str, unpack: Callable[[Chunk], Outcome]) -> None:
        def call(chunk: Chunk) -> None:
            try:
                self._deliver(unpack(chunk))
            except BaseException as error:
                self._deliver(Outcome(chunk, fault=Fault("fatal", error)))

        if sent := self._out.pop(key, None):
            self.later(lambda: call(sent.chunk))

    def fail(self, key: str, fault: Fault) -> None:
        if sent := self._out.pop(key, None):
            self.later(lambda: self._deliver(Outcome(sent.chunk, fault=fault)))
            if sent.task:
                # The loop refuses calls once the client has been closed.
                with contextlib.suppress(RuntimeError):
                    sent.task.get_loop().call_soon_threadsafe(sent.task.cancel)

    def fail_all(self, error: BaseException) -> None:
        if self.broken is None:
            self.broken = error
        for key in list(self._out):
            self.fail(key, Fault("fatal", self.broken))

    def later(self, call: Callable[[], object]) -> None:
        self._calls.put(call)

    def close(self) -> None:
        self._out.clear()
        self._calls.put(None)

    def _run_calls(self) -> None:
        while call := self._calls.get():
            try:
                call()
            except BaseException as error:
                self.fail_all(error)
            # The call holds a chunk's items and results, which must not wait for the next.
            del call
