"""The parent's record of one worker."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, Protocol

from unstuck._core.events import Death
from unstuck._core.stalls import Stall
from unstuck._ipc import slot
from unstuck._ipc.link import Link
from unstuck._ipc.protocol import Identity, StartFailed
from unstuck._ipc.slot import Slot
from unstuck._os import threads
from unstuck._os.native import processes
from unstuck._os.stacks import STACK_SIGNAL
from unstuck._supervisor.deaths import read_death


class Process(Protocol):
    @property
    def pid(self) -> int: ...

    def exit_code(self) -> int | None: ...

    def wait(self, timeout: float | None) -> int | None: ...

    def release(self) -> None: ...


def let_go(process: Process) -> None:
    """Release a process that was ended. If it is still dying, a thread reaps it later.

    Even a killed process can take long: it has much memory to free, or gets no turn on a core.
    """
    process.release()
    if process.exit_code() is None:
        with contextlib.suppress(RuntimeError):  # The interpreter is exiting.
            threads.start(threading.Thread(None, process.wait, "unstuck-reap", [None], daemon=True))


class Forked:
    """A keeper's child. The keeper writes what is known of it into its slot."""

    def __init__(self, worker_slot: Slot) -> None:
        self._fields = worker_slot.fields

    @property
    def pid(self) -> int:
        return self._fields.pid

    def exit_code(self) -> int | None:
        return self._fields.exit_code if self._fields.ended else None

    def wait(self, timeout: float | None) -> int | None:
        return self.exit_code()  # The keeper writes the code before it closes the pipe.

    def release(self) -> None:
        pass


class Worker:
    name: str
    stall: Stall

    def __init__(self, link: Link, worker_slot: Slot, process: Process) -> None:
        self.link, self.slot, self.process = link, worker_slot, process
        self.fields = worker_slot.fields
        self.ready = False
        self.identity: Identity | None = None  # A keeper that is starting has none.
        self.killed_by_us = False  # whether we have killed it on purpose
        self.terminated = False  # whether it was sent SIGTERM, which it may handle
        self.kill_error: BaseException | None = None  # what to raise, if we killed it for a fault
        self.failed: StartFailed | None = None
        self.definitions = 0  # how many it has been sent
        self.oom_kills_before: int | None = None
        self._log_seen = 0

    @property
    def pid(self) -> int:
        return self.process.pid

    def has_started(self) -> bool:
        """Unlike `ready`, this does not wait for the parent to read the worker's message."""
        return self.ready or self.fields.phase != slot.STARTING

    def progress(self) -> tuple[int, ...]:
        fields = self.fields
        return fields.task, fields.ticks, fields.phase, fields.pause_ns

    def kill(self) -> None:
        """Kill it. If it has no pid yet, the group repeats the call until it has been forked."""
        self.killed_by_us = True
        self.fields.stop = 1
        if self.pid and self.process.exit_code() is None:
            processes.kill_tree(self.pid)

    def terminate(self) -> None:
        if self.pid and self.process.exit_code() is None:
            self.terminated = True
            processes.kill(self.pid, gently=True)

    def list_as_child(self) -> None:
        """Have `multiprocessing.active_children()` list it."""
        _children().add(WorkerHandle(self))

    def unlist(self) -> None:
        if self.identity:
            _children().discard(WorkerHandle(self))

    @functools.cached_property
    def sentinel(self) -> Any:
        """A connection that becomes readable when it has ended."""
        reader, writer = multiprocessing.Pipe(duplex=False)

        def tell() -> None:
            with writer:
                _Popen(self).wait()
                writer.send_bytes(b"")  # A later fork may hold this end open.

        threads.start(threading.Thread(None, tell, "unstuck-sentinel", daemon=True))
        return reader

    def discard(self) -> None:
        """Kill and reap a worker that belongs to no group."""
        self.link.close()
        if self.pid and self.process.exit_code() is None:
            processes.kill(self.pid)
        self.process.wait(5.0)
        let_go(self.process)

    @contextlib.contextmanager
    def ended_on_failure(self) -> Iterator[None]:
        """Discard the worker if the block raises."""
        try:
            yield
        except BaseException:
            self.discard()
            raise

    def ask_stack(self) -> str:
        """Get the stack by a signal, if py-spy is refused. This works even under a held GIL."""
        before = len(self.slot.log())
        if STACK_SIGNAL and self.process.exit_code() is None:
            os.kill(self.pid, STACK_SIGNAL)
            # A dump has no last line, and half of one may show only another thread.
            length = before
            for _ in range(10):
                time.sleep(0.2)
                last, length = length, len(self.slot.log())
                if length == last:
                    break
        return self._log_from(before)

    def ask_stack_thread(self) -> str | None:
        """None if it has no such thread, and empty if that cannot get the GIL."""
        if not self.slot.stack_request():
            return None
        before, deadline = len(self.slot.log()), time.monotonic() + 1.0
        self.slot.set_stack_request(slot.ASKED)
        while self.slot.stack_request() == slot.ASKED and time.monotonic() < deadline:
            time.sleep(0.02)
        self.slot.set_stack_request(slot.MAY_ASK)
        return self._log_from(before)

    def _log_from(self, before: int) -> str:
        log = self.slot.log()
        self._log_seen = len(log)
        return log[before:]

    def death(self, code: int, oom_kills: int | None) -> Death:
        if self.ready and not code and self.fields.phase == slot.IDLE and self.fields.stop:
            return Death(self.pid, code)  # It was told to finish, which spares reading its log.
        return read_death(
            self.pid,
            code,
            self.slot,
            self._log_seen,
            may_be_oom=(oom_kills or 0) > (self.oom_kills_before or 0) and not self.killed_by_us,
        )


def _children() -> set[Any]:
    return multiprocessing.process._children  # type: ignore[attr-defined,no-any-return]


def has_other_children() -> bool:
    """Whether the program has started a process of multiprocessing's by itself."""
    return any(not isinstance(child, WorkerHandle) for child in _children().copy())


class _Popen:
    """What a `multiprocessing.Process` asks about the process that it stands for."""

    def __init__(self, worker: Worker) -> None:
        self.worker, self.terminate, self.kill = worker, worker.terminate, worker.kill

    @property
    def pid(self) -> int:
        deadline = time.monotonic() + 2.0
        while not self.worker.pid and self.poll() is None and time.monotonic() < deadline:
            time.sleep(0.001)  # The keeper or the server is about to fork it.
        return self.worker.pid

    def poll(self) -> int | None:
        process = self.worker.process
        if self.worker.fields.owner != os.getpid():  # Only its parent can ask.
            return None
        if isinstance(process, Forked) and process.pid and process.exit_code() is None:
            import psutil

            if not psutil.pid_exists(process.pid):
                time.sleep(0.05)  # A keeper that lives is about to write the code.
                return -9 if (code := process.exit_code()) is None else code
        return process.exit_code()

    def wait(self, timeout: float | None = None) -> int | None:
        began = time.monotonic()
        while (code := self.poll()) is None:
            waited = time.monotonic() - began
            if timeout is not None and waited >= timeout:
                break
            time.sleep(min(0.02, 0.001 + waited / 10))
        return code

    def close(self) -> None:
        """Nothing to do: the worker's group owns its descriptors."""


class WorkerHandle(multiprocessing.Process):
    """A worker as the program sees it. All handles of one worker are equal."""

    def __init__(self, worker: Worker) -> None:
        # The base class would take the number of the program's next process.
        assert worker.identity
        worker.identity.apply(self)
        self._worker, self._popen, self._closed, self._sentinel = worker, _Popen(worker), False, 0

    @property
    def pid(self) -> int:
        return _Popen(self._worker).pid

    @property
    def sentinel(self) -> Any:
        reader = self._worker.sentinel
        return reader if sys.platform == "win32" else reader.fileno()

    def terminate(self) -> None:
        if self.pid:
            self._worker.terminate()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, WorkerHandle) and other._worker is self._worker

    def __hash__(self) -> int:
        return hash(self._worker)
