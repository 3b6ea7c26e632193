"""A private two-way pipe for each worker, which also carries descriptors."""

from __future__ import annotations

import array
import contextlib
import errno
import fcntl
import os
import resource
import select
import socket
import sys
import termios
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence

assert sys.platform != "win32"

_READ_SIZE = 120_000  # below malloc's threshold for a mapping of its own
_LARGEST_WRITE = 1 << 30  # macOS refuses 2 GiB.
_MOST_HANDLES = 200  # Linux takes 253 in one call.
_HANDLE_SPACE = socket.CMSG_SPACE(_MOST_HANDLES * 4)
_CLOSE_ON_EXEC = int(getattr(socket, "MSG_CMSG_CLOEXEC", 0))
_NO_SIGPIPE = int(getattr(socket, "MSG_NOSIGNAL", 0))  # The user may have restored SIGPIPE.
_TRUNCATED = int(socket.MSG_CTRUNC)
# Descriptors cannot go until some are read: Linux counts all that a user has in flight, and
# macOS does not wait for room in a full buffer.
_NO_ROOM_FOR_HANDLES = (errno.ETOOMANYREFS, errno.EMSGSIZE)
_LONGEST_REFUSAL = 10.0  # seconds
_DROPS_SOCKETS_IN_FLIGHT = sys.platform == "darwin"

_open_pipes: weakref.WeakSet[Pipe] = weakref.WeakSet()


def _close_inherited() -> None:
    """A forked child that kept these ends would hide the death of its parent."""
    for pipe in list(_open_pipes):
        pipe.close()


os.register_at_fork(after_in_child=_close_inherited)


@contextlib.contextmanager
def _leaving_room(highest_handle: int) -> Iterator[None]:
    """Have Linux refuse descriptors once half of what this user may have in flight is taken.

    Unread results would otherwise use it all, and no process of this user could start a worker. The
    count is not shown anywhere, but it is checked against the sender's limit on open files.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    lower = max(soft // 2, highest_handle + 128)  # Other threads must still be able to open files.
    if sys.platform != "linux" or lower >= soft:
        yield
        return
    resource.setrlimit(resource.RLIMIT_NOFILE, (lower, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def _rights(handles: Sequence[int]) -> list[tuple[int, int, array.array[int]]]:
    return [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", handles))]


class Pipe:
    """One end. A blocking end sends everything at once; the other kind sends what fits."""

    def __init__(self, handle: int, blocking: bool) -> None:
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, fileno=handle)
        self._socket.setblocking(blocking)
        self._socket.set_inheritable(False)
        self.handle = handle
        self._readable = select.poll()
        self._readable.register(handle, select.POLLIN)
        self.unsent: deque[memoryview | bytes] = deque()
        self._outgoing: list[int] = []
        self._incoming: deque[int] = deque()
        self._spare: int | None = None
        self._refused_since: float | None = None
        self._has_sent_handles = False
        _open_pipes.add(self)

    def hold_far_end(self, handle: int) -> None:
        """Call before sending it away. macOS shuts a socket that only a message refers to."""
        if _DROPS_SOCKETS_IN_FLIGHT:
            self._spare = os.dup(handle)

    def _close_spare(self) -> None:
        if self._spare is not None:
            os.close(self._spare)
            self._spare = None

    def export(self, handles: Sequence[int]) -> list[int]:
        """Send copies with the next bytes, all or none. Returns what the peer gives to claim()."""
        with contextlib.ExitStack() as on_failure:
            copies = []
            for handle in handles:
                copies.append(os.dup(handle))
                on_failure.callback(os.close, copies[-1])
            on_failure.pop_all()
        self._outgoing += copies
        return [0] * len(copies)

    def claim(self, handle_id: int) -> int:
        if not self._incoming:
            raise ValueError("a message names a descriptor that did not arrive")
        return self._incoming.popleft()

    def send(self, data: bytes) -> None:
        sent = 0
        if not (self.unsent or self._outgoing):
            try:
                sent = self._socket.send(data, _NO_SIGPIPE)
            except OSError:  # flush() meets it again, and knows what to do.
                sent = 0
            if sent == len(data):
                return
        self.unsent.append(memoryview(data)[sent:])
        self.flush()

    def send_at_once(self, handles: Sequence[int], frame: Callable[[list[int]], bytes]) -> bool:
        """Send `frame(handle_ids)` with the handles, or send nothing and return False."""
        if self.unsent or self._outgoing or len(handles) > _MOST_HANDLES:
            return False
        data, is_worker = frame([0] * len(handles)), self._socket.getblocking()
        flags = _NO_SIGPIPE | socket.MSG_DONTWAIT
        while True:
            try:
                with _leaving_room(max(handles)) if is_worker else contextlib.nullcontext():
                    sent = self._socket.sendmsg([data], _rights(handles), flags)
                break
            except OSError as error:
                if not (is_worker and isinstance(error, BlockingIOError)):
                    return False
                writable = select.poll()
                writable.register(self.handle, select.POLLOUT)
                writable.poll()
        self._has_sent_handles = True
        if sent < len(data):
            self.send(data[sent:])
        return True

    def await_reader(self) -> None:
        """At a blocking end, wait until the descriptors that were sent have made room for more."""
        while self._socket.getblocking() and self._is_unread():
            time.sleep(0.002)

    def flush(self) -> None:
        unsent = self.unsent
        try:
            while unsent:
                data = unsent[0]
                if self._outgoing:
                    sent = self._send_with_handles(data[:_LARGEST_WRITE])
                else:
                    sent = self._socket.send(data[:_LARGEST_WRITE], _NO_SIGPIPE)
                if sent == len(data):
                    unsent.popleft()
                else:
                    unsent[0] = memoryview(data)[sent:]
        except BlockingIOError:
            pass
        except OSError as error:
            # macOS says ENOTCONN if the peer leaves during the call.
            if not isinstance(error, ConnectionError) and error.errno != errno.ENOTCONN:
                raise
            unsent.clear()  # The peer is gone, which receive() reports.

    def _send_with_handles(self, data: memoryview | bytes) -> int:
        handles = self._outgoing[:_MOST_HANDLES]
        if len(self._outgoing) > _MOST_HANDLES:
            data = data[:1]  # All of them must arrive before their message is complete.
        try:
            sent = self._socket.sendmsg([data], _rights(handles), _NO_SIGPIPE)
        except OSError as error:
            if error.errno not in _NO_ROOM_FOR_HANDLES:
                raise
            if error.errno == errno.ETOOMANYREFS:
                self._limit_refusals()
            time.sleep(0.002)  # On Linux poll() says that there is room, and callers would spin.
            if self._socket.getblocking():
                return 0
            raise BlockingIOError from None
        self._refused_since, self._has_sent_handles = None, True
        del self._outgoing[:_MOST_HANDLES]
        for handle in handles:
            os.close(handle)
        return sent

    def _limit_refusals(self) -> None:
        """Room will come while our own descriptors are unread. Those of others may never be."""
        now = time.monotonic()
        if self._refused_since is None or any(pipe._is_unread() for pipe in list(_open_pipes)):
            self._refused_since = now
        elif now - self._refused_since > _LONGEST_REFUSAL:
            self._drop_unsent()
            limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
            raise OSError(
                errno.ETOOMANYREFS,
                f"cannot start a worker: this user's processes have sent over {limit} file"
                " descriptors that nobody has received yet, and the system takes no more."
                " Raise the limit with `ulimit -n`",
            )

    def _is_unread(self) -> bool:
        with contextlib.suppress(OSError, ValueError):
            unread = fcntl.ioctl(self._socket, termios.TIOCOUTQ, bytes(4))
            return self._has_sent_handles and any(unread)
        return False

    def receive(self) -> bytes | None:
        """Return some bytes, empty bytes at the end, or None if nothing has come."""
        try:
            data, rights, flags, _ = self._socket.recvmsg(_READ_SIZE, _HANDLE_SPACE, _CLOSE_ON_EXEC)
        except BlockingIOError:
            return None
        except ConnectionError:
            return b""
        except OSError as error:
            if error.errno != errno.EMSGSIZE:  # macOS says this if descriptors do not fit.
                raise
            data, rights, flags = b"", [], _TRUNCATED
        if self._spare is not None:
            self._close_spare()
        for _, _, packed in rights:
            for handle in array.array("i", packed):
                if not _CLOSE_ON_EXEC:
                    os.set_inheritable(handle, False)
                self._incoming.append(handle)
        if flags & _TRUNCATED:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        return data

    def wait(self, timeout: float) -> bool:
        """Whether receive() has something to say within `timeout`."""
        return bool(self._readable.poll(timeout * 1000))

    def hang_up(self) -> None:
        """Close so that the peer sees it, even if a stray process holds a copy of this end."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self.close()

    def close(self) -> None:
        _open_pipes.discard(self)
        self._socket.close()
        self._close_spare()
        self._drop_unsent()
        while self._incoming:
            os.close(self._incoming.pop())

    def _drop_unsent(self) -> None:
        self.unsent.clear()
        while self._outgoing:
            os.close(self._outgoing.pop())


def pair() -> tuple[Pipe, int]:
    """Our end, and the handle of the child's."""
    ours, theirs = socket.socketpair()
    for end in (ours, theirs):  # macOS takes no options once the peer has gone.
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
        if sys.platform == "darwin":
            end.setsockopt(socket.SOL_SOCKET, 0x1022, 1)  # SO_NOSIGPIPE
    return Pipe(ours.detach(), blocking=False), theirs.detach()


class Poller:
    """Waits on many pipes. poll() has no limit on descriptors and no state to share at a fork."""

    def __init__(self, wakeable: bool) -> None:
        self._poll = select.poll()
        self._pipes: dict[int, Pipe] = {}
        self._alarm: tuple[Pipe, Pipe] | None = None
        if wakeable:
            listener, ringer = pair()
            self._alarm = listener, Pipe(ringer, blocking=False)
            self._poll.register(listener.handle, select.POLLIN)

    def add(self, pipe: Pipe) -> None:
        self._pipes[pipe.handle] = pipe
        self._poll.register(pipe.handle, select.POLLIN)

    def remove(self, pipe: Pipe) -> None:
        if self._pipes.pop(pipe.handle, None):
            self._poll.unregister(pipe.handle)

    def wait(self, timeout: float | None, backed_up: list[Pipe]) -> list[Pipe]:
        """The pipes that may have something to receive, or room for what is `backed_up`."""
        for pipe in backed_up:
            self._poll.modify(pipe.handle, select.POLLIN | select.POLLOUT)
        try:
            events = self._poll.poll(None if timeout is None else timeout * 1000)
        finally:
            for pipe in backed_up:
                self._poll.modify(pipe.handle, select.POLLIN)
        ready = []
        for handle, _ in events:
            if handle in self._pipes:
                ready.append(self._pipes[handle])
            elif self._alarm:
                self._alarm[0].receive()
        return ready

    def wake(self) -> None:
        """Safe from any thread, from a finalizer, and after close()."""
        if self._alarm:
            with contextlib.suppress(OSError):
                self._alarm[1]._socket.send(b".", _NO_SIGPIPE)

    def close(self) -> None:
        for pipe in self._alarm or ():
            pipe.close()
