"""A private two-way named pipe for each worker, read and written without blocking."""

from __future__ import annotations

import contextlib
import math
import os
import sys
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

assert sys.platform == "win32"

import _overlapped  # type: ignore[import-not-found]
import _winapi

_BUFFER = 1 << 18
_LARGEST_WRITE = 1 << 24
_REJECT_REMOTE_CLIENTS = 0x8
_ANY_NUMBER_OF_THREADS = 1 << 30
_ALARM = 1  # No handle can equal this completion key, since handles are multiples of 4.


class Pipe:
    """One end. A blocking end waits for its writes; the other kind leaves them to the system."""

    def __init__(self, handle: int, blocking: bool) -> None:
        self.handle = handle
        self.peer = 0  # a handle on the process at the other end
        self.unsent: tuple[()] = ()  # Writes go on without us, so nothing ever backs up here.
        self._blocking = blocking
        self._writes: deque[Any] = deque()
        self._read: Any = None
        self._ended = False
        self.spare: int | None = None  # our copy of the far end, until the child has taken its own
        # When a thread ends its writes are cancelled, unless they report to a port and no event.
        self._port = 0
        if not blocking:
            self._port = _overlapped.CreateIoCompletionPort(handle, 0, 0, _ANY_NUMBER_OF_THREADS)

    def export(self, handles: Sequence[int]) -> list[int]:
        """Give the peer copies. Returns what the peer gives to claim()."""
        me, access = _winapi.GetCurrentProcess(), _winapi.DUPLICATE_SAME_ACCESS
        try:
            return [_winapi.DuplicateHandle(me, h, self.peer, 0, False, access) for h in handles]
        except PermissionError:  # The peer is ending, which receive() reports.
            return [0] * len(handles)

    def claim(self, handle_id: int) -> int:
        return handle_id

    def send(self, data: bytes) -> None:
        with contextlib.suppress(BrokenPipeError):  # receive() reports it.
            for start in range(0, len(data), _LARGEST_WRITE):
                self._write(data[start : start + _LARGEST_WRITE])
        self.flush()

    def send_at_once(self, handles: Sequence[int], frame: Callable[[list[int]], bytes]) -> bool:
        """Send `frame(handle_ids)` with the handles, or send nothing and return False."""
        try:
            handle_ids = self.export(handles)
        except OSError:
            return False
        self.send(frame(handle_ids))
        return True

    def await_reader(self) -> None:
        """Windows has no limit on the handles that are on their way."""

    def _write(self, data: bytes) -> None:
        if self._blocking:
            write = _winapi.WriteFile(self.handle, data, overlapped=True)[0]
            with contextlib.suppress(OSError):
                write.GetOverlappedResult(True)
        else:
            operation = _overlapped.Overlapped(0)  # with no event
            operation.WriteFile(self.handle, data)
            self._writes.append(operation)

    def flush(self) -> None:
        """Let go of the writes that have ended. Their buffers must live until then."""
        while self._port and _overlapped.GetQueuedCompletionStatus(self._port, 0):
            pass  # Every read and write leaves a note there.
        while self._writes and not self._writes[0].pending:
            self._writes.popleft()

    def receive(self) -> bytes | None:
        """Return some bytes, empty bytes at the end, or None if nothing has come."""
        if not self.wait(math.inf if self._blocking else 0):
            return None
        if self._ended:
            return b""
        read, self._read = self._read, None
        try:
            read.GetOverlappedResult(True)
        except OSError:
            self._ended = True
            return b""
        self.flush()
        self._close_spare()
        return bytes(read.getbuffer()) or None

    def wait(self, timeout: float) -> bool:
        """Whether receive() has something to say within `timeout`."""
        if self._read is None and not self._ended:
            try:
                self._read = _winapi.ReadFile(self.handle, _BUFFER, overlapped=True)[0]
            except OSError:
                self._ended = True
        return self._ended or _ended(self._read, timeout)

    def _close_spare(self) -> None:
        if self.spare is not None:
            _winapi.CloseHandle(self.spare)
            self.spare = None

    def close(self) -> None:
        if self.handle:
            if self._read:
                with contextlib.suppress(OSError):
                    self._read.cancel()
                    self._read.GetOverlappedResult(True)
            for write in self._writes:
                with contextlib.suppress(OSError):
                    write.cancel()
                while write.pending:
                    _overlapped.GetQueuedCompletionStatus(self._port, 10)
            self._read, self._ended = None, True
            self._writes.clear()
            self._close_spare()
            _winapi.CloseHandle(self.handle)
            if self._port:
                _winapi.CloseHandle(self._port)
            self.handle = self._port = 0


def _ended(operation: Any, timeout: float) -> bool:
    return _winapi.WaitForSingleObject(operation.event, _milliseconds(timeout)) == 0


def _milliseconds(timeout: float | None) -> int:
    return _winapi.INFINITE if timeout in (None, math.inf) else math.ceil((timeout or 0) * 1000)


def pair() -> tuple[Pipe, int]:
    """Our end, and the handle of the child's. With its one instance taken, nobody can connect."""
    name = rf"\\.\pipe\unstuck-{os.urandom(16).hex()}"
    mode = _winapi.PIPE_ACCESS_DUPLEX | _winapi.FILE_FLAG_FIRST_PIPE_INSTANCE
    overlapped = _winapi.FILE_FLAG_OVERLAPPED
    ours = _winapi.CreateNamedPipe(
        name, mode | overlapped, _REJECT_REMOTE_CLIENTS, 1, _BUFFER, _BUFFER, 0, 0
    )
    access = _winapi.GENERIC_READ | _winapi.GENERIC_WRITE
    theirs = _winapi.CreateFile(name, access, 0, 0, _winapi.OPEN_EXISTING, overlapped, 0)
    return Pipe(ours, blocking=False), theirs


class Poller:
    """Waits on many pipes. Past the 63 handles that one wait takes, the system's pool waits."""

    def __init__(self, wakeable: bool) -> None:
        self._pipes: list[Pipe] = []
        self._alarm = _overlapped.CreateEvent(None, True, False, None)

    def add(self, pipe: Pipe) -> None:
        self._pipes.append(pipe)

    def remove(self, pipe: Pipe) -> None:
        if pipe in self._pipes:
            self._pipes.remove(pipe)

    def wait(self, timeout: float | None, backed_up: list[Pipe]) -> list[Pipe]:
        """The pipes that have something to receive."""
        if not any([pipe.wait(0) for pipe in self._pipes]) and timeout != 0:  # noqa: C419 (arm all)
            _wait_for_any([self._alarm, *(pipe._read.event for pipe in self._pipes)], timeout)
        _overlapped.ResetEvent(self._alarm)
        return [pipe for pipe in self._pipes if pipe.wait(0)]

    def wake(self) -> None:
        """Safe from any thread, from a finalizer, and after close()."""
        _overlapped.SetEvent(self._alarm)

    def close(self) -> None:
        self._pipes.clear()

    def __del__(self, close: Any = _winapi.CloseHandle) -> None:
        close(self._alarm)


def _wait_for_any(events: list[int], timeout: float | None) -> None:
    if len(events) <= 62:  # On the main thread Python adds its own event, for Ctrl-C.
        with contextlib.suppress(InterruptedError):  # Its handler has run, and raised nothing.
            _winapi.WaitForMultipleObjects(events, False, _milliseconds(timeout))
        return
    port = _overlapped.CreateIoCompletionPort(_overlapped.INVALID_HANDLE_VALUE, 0, 0, 1)
    waits = [_overlapped.RegisterWaitWithQueue(e, port, _ALARM, _winapi.INFINITE) for e in events]
    try:
        _overlapped.GetQueuedCompletionStatus(port, _milliseconds(timeout))
    finally:
        for wait in waits:  # This waits for the callback, which would post to a closed port.
            _overlapped.UnregisterWaitEx(wait, _overlapped.INVALID_HANDLE_VALUE)
        _winapi.CloseHandle(port)
