"""Looks a socket up in the kernel's tables, in the network namespace of the process that has it."""

from __future__ import annotations

import contextlib
import ctypes
import ipaddress
import os
import socket
import struct
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace

from unstuck._diagnose.collect.paths import read_proc

assert sys.platform == "linux"

_LISTEN = 10
_SOCK_DIAG, _BY_FAMILY, _DUMP, _DONE = 4, 20, 0x301, 3
_NAME, _PEER, _PENDING = 0, 2, 3  # Each attribute is asked for by the bit of its number.

Address = tuple[ipaddress.IPv4Address | ipaddress.IPv6Address, int]


@dataclass(frozen=True)
class OtherEnd:
    address: str = ""  # for a listener, its own
    inode: int = 0  # 0 if it is not on this machine
    listening: bool = False
    unaccepted: bool = False  # then `inode` is the listener's
    twins: tuple[int, ...] = ()  # the other sockets that are connected to that address


@dataclass(frozen=True)
class _Row:
    local: Address
    remote: Address
    state: int
    inode: int


def other_end(pid: int, inode: int) -> OtherEnd:
    for protocol in ("tcp", "udp"):
        rows = list(_rows(pid, protocol))
        if own := next((row for row in rows if row.inode == inode), None):
            twins = (row.inode for row in rows if row is not own and row.remote == own.remote)
            return replace(_of_row(own, rows), twins=tuple(twins) if own.remote[1] else ())
    from concurrent.futures import ThreadPoolExecutor  # It would add to every watchdog's memory.

    with contextlib.suppress(OSError, RuntimeError), ThreadPoolExecutor(1) as thread:
        # Only the thread that enters another namespace is changed by that.
        return thread.submit(_of_unix_socket, pid, inode).result()
    return OtherEnd()


def _of_row(own: _Row, rows: list[_Row]) -> OtherEnd:
    if own.state == _LISTEN or not own.remote[1]:
        return OtherEnd(_text(own.local), listening=True)
    host, port = own.remote
    back = next((row for row in rows if (row.local, row.remote) == (own.remote, own.local)), None)
    if back and back.inode:
        return OtherEnd(_text(own.remote), back.inode)
    for row in rows if back or host.is_loopback else ():
        takes_it = row.local[1] == port and (row.local[0] == host or row.local[0].is_unspecified)
        if takes_it and not row.remote[1]:
            return OtherEnd(_text(own.remote), row.inode, unaccepted=row.state == _LISTEN)
    return OtherEnd(_text(own.remote))


def _rows(pid: int, protocol: str) -> Iterator[_Row]:
    for table in (protocol, f"{protocol}6"):
        for line in read_proc(f"/proc/{pid}/net/{table}").splitlines()[1:]:
            _, local, remote, state, *rest = line.split()
            yield _Row(_address(local), _address(remote), int(state, 16), int(rest[5]))


def _address(field: str) -> Address:
    digits, port = field.split(":")
    words = [int(digits[i : i + 8], 16) for i in range(0, len(digits), 8)]
    host = ipaddress.ip_address(struct.pack(f"{len(words)}I", *words))
    return getattr(host, "ipv4_mapped", None) or host, int(port, 16)


def _text(address: Address) -> str:
    host, port = address
    return f"{host}:{port}" if host.version == 4 else f"[{host}]:{port}"


def _of_unix_socket(pid: int, inode: int) -> OtherEnd:
    """/proc does not show the peers of these, so ask the kernel as `ss` does."""
    if os.readlink(namespace := f"/proc/{pid}/ns/net") != os.readlink("/proc/thread-self/ns/net"):
        with open(namespace) as file:
            ctypes.CDLL(None).setns(file.fileno(), 0)  # Without the right, the peer stays unknown.
    table = {number: (state, facts) for number, state, facts in _unix_sockets()}
    state, own = table.get(inode, (0, {}))
    if state == _LISTEN:
        return OtherEnd(_path(own), listening=True)
    for number, (_, facts) in table.items():
        if inode in memoryview(facts.get(_PENDING, b"")).cast("I"):
            return OtherEnd(_path(facts), number, unaccepted=True)
    (peer,) = struct.unpack("I", own.get(_PEER, bytes(4)))
    return OtherEnd(_path(table.get(peer, (0, {}))[1]), peer)


def _path(facts: dict[int, bytes]) -> str:
    return os.fsdecode(facts.get(_NAME, b"").rstrip(b"\0").replace(b"\0", b"@"))


def _unix_sockets() -> Iterator[tuple[int, int, dict[int, bytes]]]:
    wanted = sum(1 << attribute for attribute in (_NAME, _PEER, _PENDING))
    request = struct.pack("B3xiII8x", socket.AF_UNIX, -1, 0, wanted)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _SOCK_DIAG) as kernel:
        kernel.settimeout(2)
        kernel.send(struct.pack("IHH8x", 16 + len(request), _BY_FAMILY, _DUMP) + request)
        while True:
            for kind, message in _records(kernel.recv(1 << 16), "IH10x"):
                if kind <= _DONE:  # The list has ended, or this kernel cannot give it.
                    return
                state, inode = struct.unpack_from("2xBxI", message)
                yield inode, state, dict(_records(message[16:], "HH"))


def _records(data: bytes, header: str) -> Iterator[tuple[int, bytes]]:
    offset = 0
    while offset < len(data):
        length, kind = struct.unpack_from(header, data, offset)
        yield kind, data[offset + struct.calcsize(header) : offset + length]
        offset += (length + 3) // 4 * 4
