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
    condemned: bool = False  # it has timed out, and the death that follows is no news


class PendingChunks:
    """Any thread may call these."""

    def __init__(self, deliver: Callable[[Outcome], None]) -> None:
        self._deliver = deliver
        self._out: dict[str, PendingChunk] = {}  # whoever pops one answers for it
        self.broken: BaseException | None = None
        # Not a ThreadPoolExecutor, which takes no more work once the main thread has ended.
        self._errands = queue.SimpleQueue[Callable[[], object] | None]()
        threads.start(
            threading.Thread(target=self._run_errands, name="unstuck-cluster", daemon=True)
        )

    def __bool__(self) -> bool:
        return bool(self._out)

    def get(self, key: str) -> PendingChunk | None:
        return self._out.get(key)

    def add(self, key: str, sent: PendingChunk) -> None:
        self._out[key] = sent
        if self.broken is not None:
            self.fail_all(self.broken)

    def land(self, key: str, unpack: Callable[[Chunk], Outcome]) -> None:
        def errand(chunk: Chunk) -> None:
            try:
                self._deliver(unpack(chunk))
            except BaseException as error:
                self._deliver(Outcome(chunk, fault=Fault("fatal", error)))

        if sent := self._out.pop(key, None):
            self.later(lambda: errand(sent.chunk))

    def fail(self, key: str, fault: Fault) -> None:
        if sent := self._out.pop(key, None):
            self.later(lambda: self._deliver(Outcome(sent.chunk, fault=fault)))
            if sent.task:
                with contextlib.suppress(RuntimeError):  # the client has been closed
                    sent.task.get_loop().call_soon_threadsafe(sent.task.cancel)

    def fail_all(self, error: BaseException) -> None:
        if self.broken is None:
            self.broken = error
        for key in list(self._out):
            self.fail(key, Fault("fatal", self.broken))

    def later(self, errand: Callable[[], object]) -> None:
        self._errands.put(errand)

    def close(self) -> None:
        self._out.clear()
        self._errands.put(None)

    def _run_errands(self) -> None:
        while errand := self._errands.get():
            try:
                errand()
            except BaseException as error:
                self.fail_all(error)
            del errand  # it holds a chunk's items and results
