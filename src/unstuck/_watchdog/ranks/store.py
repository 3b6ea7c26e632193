"""A client for the job's own TCPStore, in the protocol that torch has used since 2.2.

Torch's client would need torch in the watchdog. It also retries until the job's timeout when the
store is gone, and prints a C++ backtrace each time.
"""

from __future__ import annotations

import socket
import struct

_VALIDATE, _SET, _GET, _ADD, _CHECK, _DELETE, _APPEND = 0, 1, 3, 4, 5, 8, 9
_MAGIC = 0x3C85F7CE
_LARGEST_VALUE = 1 << 28


class Store:
    """Any method may raise OSError, after which the connection is of no use."""

    def __init__(self, host: str, port: int, timeout: float) -> None:
        self._socket = socket.create_connection((host, port), timeout)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket.sendall(struct.pack("=BI", _VALIDATE, _MAGIC))

    def close(self) -> None:
        self._socket.close()

    def set(self, key: str, value: bytes) -> None:
        self._send(_SET, _sized(key.encode()), _sized(value))

    def append(self, key: str, value: bytes) -> None:
        self._send(_APPEND, _sized(key.encode()), _sized(value))

    def add(self, key: str, amount: int) -> int:
        self._send(_ADD, _sized(key.encode()), struct.pack("=q", amount))
        return self._number()

    def has(self, key: str) -> bool:
        self._send(_CHECK, struct.pack("=Q", 1), _sized(key.encode()))
        return self._receive(1) == b"\0"

    def get(self, key: str) -> bytes | None:
        if not self.has(key):  # Some servers hang up when asked for a key that they lack.
            return None
        self._send(_GET, _sized(key.encode()))
        return self._receive(self._number())

    def delete(self, key: str) -> None:
        self._send(_DELETE, _sized(key.encode()))
        self._number()

    def _send(self, query: int, *parts: bytes) -> None:
        self._socket.sendall(b"".join([bytes([query]), *parts]))

    def _number(self) -> int:
        return int(struct.unpack("=q", self._receive(8))[0])

    def _receive(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            if size > _LARGEST_VALUE or not (part := self._socket.recv(size - len(data))):
                raise ConnectionError("the store has hung up")
            data += part
        return bytes(data)


def _sized(data: bytes) -> bytes:
    return struct.pack("=Q", len(data)) + data
