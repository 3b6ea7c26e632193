"""A client for the job's own TCPStore, in the protocol that torch has used since 2.2.

Torch's client would need torch in the watchdog. It also retries until the job's timeout when the
store is gone, and prints a C++ backtrace each time.

The server looks up each new connection's name on its one thread, which holds up the whole job where
DNS is slow. So a machine's watchdogs share one connection, and none gives it up for being slow.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import socket
import struct
import threading

_VALIDATE, _SET, _GET, _ADD, _CHECK, _DELETE, _APPEND = 0, 1, 3, 4, 5, 8, 9
# The parts of each query and of its reply: a byte, a number, or data with its size before it.
_SHAPES = {
    _SET: ("dd", ""),
    _GET: ("d", "d"),
    _ADD: ("dn", "n"),
    _CHECK: ("nd", "b"),
    _DELETE: ("d", "n"),
    _APPEND: ("dd", ""),
}
_GREETING = struct.pack("=BI", _VALIDATE, 0x3C85F7CE)
_LARGEST_VALUE = 1 << 28


class Store:
    """Any method may raise OSError. Unless that is a TimeoutError, the connection is then gone."""

    def __init__(self, connection: socket.socket, timeout: float) -> None:
        self._wire, self._timeout = _Wire(connection), timeout
        self._overdue = ""  # the shape of a reply that did not come in time

    def close(self) -> None:
        self._wire.socket.close()

    def set(self, key: str, value: bytes) -> None:
        self._ask(_SET, _sized(key.encode()), _sized(value))

    def append(self, key: str, value: bytes) -> None:
        self._ask(_APPEND, _sized(key.encode()), _sized(value))

    def add(self, key: str, amount: int) -> int:
        reply = self._ask(_ADD, _sized(key.encode()), struct.pack("=q", amount))
        return int(struct.unpack("=q", reply)[0])

    def has(self, key: str) -> bool:
        return self._ask(_CHECK, struct.pack("=Q", 1), _sized(key.encode())) == b"\0"

    def get(self, key: str) -> bytes | None:
        # Some servers hang up when asked for a key that they lack.
        return self._ask(_GET, _sized(key.encode()))[8:] if self.has(key) else None

    def delete(self, key: str) -> None:
        self._ask(_DELETE, _sized(key.encode()))

    def _ask(self, query: int, *parts: bytes) -> bytes:
        self._wire.socket.settimeout(min(self._timeout, 0.01))
        self._wire.read(self._overdue)
        self._wire.socket.settimeout(self._timeout)
        try:
            self._wire.socket.sendall(b"".join([bytes([query]), *parts]))
        except TimeoutError as error:
            raise ConnectionError("half a query was sent") from error
        self._overdue = _SHAPES[query][1]
        reply, self._overdue = self._wire.read(self._overdue), ""
        return reply


class _Wire:
    def __init__(self, connection: socket.socket) -> None:
        self.socket, self._data = connection, bytearray()

    def read(self, shape: str) -> bytes:
        """After a timeout it may be called again."""
        end = 0
        for part in shape:
            self._fill(end := end + (1 if part == "b" else 8))
            if part == "d":
                self._fill(end := end + struct.unpack_from("=Q", self._data, end - 8)[0])
        data = bytes(self._data[:end])
        del self._data[:end]
        return data

    def _fill(self, size: int) -> None:
        while len(self._data) < size:
            if size > _LARGEST_VALUE or not (part := self.socket.recv(1 << 16)):
                raise ConnectionError("the other end has hung up")
            self._data += part


def _sized(data: bytes) -> bytes:
    return struct.pack("=Q", len(data)) + data


def connect(host: str, port: int, timeout: float | None = None) -> socket.socket:
    connection = socket.create_connection((host, port), timeout)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.sendall(_GREETING)
    return connection


def shared_connection(host: str, port: int, timeout: float) -> socket.socket:
    """The first watchdog of a machine to ask holds the connection, and passes on all queries."""
    digest = hashlib.sha256(ascii((os.getuid(), host, port)).encode()).hexdigest()
    name = f"\0unstuck-store-{digest}"  # Such a name leaves no file behind.
    listener, client = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
    try:
        listener.bind(name)
        listener.listen(socket.SOMAXCONN)
        threading.Thread(target=_share, args=(listener, host, port), daemon=True).start()
    except OSError:
        listener.close()
    try:
        client.settimeout(timeout)
        client.connect(name)
        if _is_ours(client):
            return client
    except OSError:
        client.close()
        raise
    client.close()
    return connect(host, port, timeout)


def _is_ours(connection: socket.socket) -> bool:
    """Any user may take such a name, or connect to it."""
    peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return bool(struct.unpack("=iII", peer)[1] == os.getuid())


def _share(listener: socket.socket, host: str, port: int) -> None:
    turn = threading.Lock()

    def serve(client: _Wire, server: _Wire) -> None:
        with client.socket, contextlib.suppress(OSError, KeyError):
            while True:
                query = client.read("b")
                asked, answered = _SHAPES[query[0]]
                query += client.read(asked)
                with turn:
                    try:
                        server.socket.sendall(query)
                        reply = server.read(answered)
                    except OSError:
                        listener.shutdown(socket.SHUT_RDWR)  # The next to ask connects anew.
                        raise
                client.socket.sendall(reply)

    with listener, contextlib.suppress(OSError), connect(host, port) as connection:
        server = _Wire(connection)
        while True:
            if _is_ours(client := listener.accept()[0]):
                threading.Thread(target=serve, args=(_Wire(client), server), daemon=True).start()
            else:
                client.close()
