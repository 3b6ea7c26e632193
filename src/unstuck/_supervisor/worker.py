"""The parent's record of one worker."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Iterator
from typing import Protocol

from unstuck._core.events import Death
from unstuck._core.stalls import Stall
from unstuck._ipc import slot
from unstuck._ipc.link import Link
from unstuck._ipc.protocol import StartFailed
from unstuck._ipc.slot import Slot
from unstuck._os.native import processes
from unstuck._os.stacks import STACK_SIGNAL, parse_faulthandler, users_frame

_DUMP = re.compile(r"(?m)^(Fatal Python error|Windows fatal exception|exit: |Stack \(|Current thr)")


class Process(Protocol):
    @property
    def pid(self) -> int: ...

    def exit_code(self) -> int | None: ...

    def wait(self, timeout: float | None) -> int | None: ...

    def release(self) -> None: ...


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
        self.daemon = False  # what its own `current_process().daemon` is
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

    def discard(self) -> None:
        """Kill and reap a worker that belongs to no group."""
        self.link.close()
        if self.pid and self.process.exit_code() is None:
            processes.kill(self.pid)
        self.process.wait(5.0)
        self.process.release()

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
            time.sleep(0.2)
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
        log = self.slot.log()[self._log_seen :]
        signal = processes.exit_name(code)
        call = re.findall(r"(?m)^exit: (.*)$", log)
        stack = parse_faulthandler(log) or parse_faulthandler(self.slot.noted_line())
        counted = oom_kills is not None and oom_kills > (self.oom_kills_before or 0)
        return Death(
            self.pid,
            code,
            signal,
            call=call[0].strip() if call else None,
            out_of_memory=signal == "SIGKILL" and counted and not self.killed_by_us,
            where=users_frame(stack),
            log="" if self.ready else _DUMP.split(log)[0],
        )


class WorkerHandle:
    """The part of `multiprocessing.Process` that programs use on a pool's workers."""

    def __init__(self, worker: Worker) -> None:
        self._worker, self.pid, self.name = worker, worker.pid, worker.name
        self.daemon = worker.daemon

    @property
    def exitcode(self) -> int | None:
        return self._worker.process.exit_code()

    def is_alive(self) -> bool:
        import psutil

        return self.exitcode is None and psutil.pid_exists(self.pid)

    def terminate(self) -> None:
        self._worker.terminate()

    def kill(self) -> None:
        self._worker.kill()

    def join(self, timeout: float | None = None) -> None:
        started = time.monotonic()
        while self.is_alive() and (timeout is None or time.monotonic() - started < timeout):
            time.sleep(0.005)
