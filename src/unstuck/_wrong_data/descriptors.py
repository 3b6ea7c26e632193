"""Watches the files and connections that a worker has inherited, and that its code can reach.

The kernel shows that a descriptor was used, and not by which process. So use counts only if the
worker's code has a line that could be the cause.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import io
import os
import re
import select
import socket
import stat
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any

from unstuck._core.frames import Frame
from unstuck._core.per_type import per_type
from unstuck._inspect import kinds
from unstuck._inspect.fingerprint import beneath, raw_file
from unstuck._inspect.walk import FILE, ObjectWalk, Reference, family
from unstuck._wrong_data.code import WorkerCode
from unstuck._wrong_data.evidence import Shared, Watch

_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
# These attributes of a file or connection neither read from it nor write to it.
_PASSIVE = {"name", "filename", "close", "closed", "host", "port", "dsn", "getpeername", "fileno"}
_FILE_LOCKS = {"flock", "lockf", "FileLock", "SoftFileLock"}
_WORKER_IDS = {"get_worker_info", "current_process"}
_CACHES = (type(functools.cache(id)), threading.local)
_TRIES = 8
_READS = {"recv", "recv_into", "recvmsg", "makefile", "read", "readline"}


def open_files(walk: ObjectWalk) -> list[tuple[Reference, io.FileIO]]:
    """Regular files, whose offset a fork would share."""
    found = {}
    for ref in reversed(walk.references):
        if issubclass(type(ref.value), FILE) and (file := raw_file(ref.value)):
            with contextlib.suppress(OSError, ValueError):
                if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                    found[id(file)] = ref, file
    return list(found.values())


def inherited(walk: ObjectWalk, code: WorkerCode) -> list[Watch]:
    """In a forked worker. Only Linux shows which descriptors its parent has."""
    found: list[Watch] = []
    if sys.platform == "linux":
        found += [
            _OffsetWatch(ref, code, file.fileno(), str(file.name))
            for ref, file in open_files(walk)
            if _parent_has(file.fileno()) and _is_positioned(ref, file, code)
        ]
        found += _under_hdf5(walk, code)
        found += _bare_descriptors(walk, code)
        found += _connections(walk, code)
    return [] if found and _takes_a_lock(walk, code) else found


def _is_positioned(ref: Reference, file: io.FileIO, code: WorkerCode) -> bool:
    """Workers that only add to a file, as to a log, do well to share its offset."""
    if not file.writable():
        return True
    if "a" in file.mode and not file.readable():
        return False
    name = code.name_of(ref.path) or ""
    return any(use.after(name) in ("seek", *_READS) for use in code.uses(name.__eq__))


def _takes_a_lock(walk: ObjectWalk, code: WorkerCode) -> bool:
    """Workers that take turns can share a descriptor. A thread's lock does not make them."""
    for kind in (type(ref.value) for ref in walk.references):
        is_shared = family(kind) == "handle" or kinds.package_of(kind) in (
            "filelock",
            "multiprocess",
        )
        if is_shared and any(w in kinds.name_of(kind) for w in ("Lock", "Semaphore", "Acquirer")):
            return True
    is_given_one = "lock" in code.words() - code.names
    return is_given_one or not _FILE_LOCKS.isdisjoint(code.names)


def _identity(descriptor: int | str) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        status = os.stat(descriptor)
        return status.st_dev, status.st_ino
    return None


def _parent_has(descriptor: int) -> bool:
    theirs = _identity(f"/proc/{os.getppid()}/fd/{descriptor}")
    return theirs is not None and theirs == _identity(descriptor)


class _DescriptorWatch:
    """It holds no object of the program's, which would keep the descriptor open."""

    kind = ""

    def __init__(self, ref: Reference, code: WorkerCode, descriptor: int, target: str) -> None:
        self._path, self._name, self._code = ref.path, code.name_of(ref.path), code
        self._descriptor, self._target = descriptor, target
        self._identity = _identity(descriptor)
        self.is_done = False

    def was_used(self) -> bool:
        raise NotImplementedError

    def look(self) -> Shared | None:
        self.is_done = _identity(self._descriptor) != self._identity
        if self.is_done or not self.was_used():
            return None
        self.is_done, where = True, self._line()
        if where is None and self._name and self._code.codes:
            return None
        return Shared(self.kind, self._path, self._target, self._descriptor, where)

    def _line(self) -> Frame | None:
        name, code = self._name or "", self._code
        passive = _PASSIVE - {"fileno"} if "lseek" in code.names else _PASSIVE
        uses = list(code.uses(name.__eq__))
        # The parent may have opened one for each worker.
        if f"{name}[" in self._path and not _WORKER_IDS.isdisjoint(code.names):
            return None
        # Code that looks at the pid and assigns the name opens one of its own.
        if "getpid" in code.names and any(use.is_store for use in uses):
            return None
        active = [use for use in uses if use.after(name) not in passive]
        return min(active, key=lambda u: (not u.after(name), u.is_store)).where if active else None


class _OffsetWatch(_DescriptorWatch):
    """A file that the worker has opened anew may have the same number, but not the same offset."""

    kind = "shared_offset"

    def __init__(self, ref: Reference, code: WorkerCode, descriptor: int, name: str = "") -> None:
        super().__init__(ref, code, descriptor, name or os.readlink(f"/proc/self/fd/{descriptor}"))
        self._offset = self._parents_offset()

    def _parents_offset(self) -> int:
        with open(f"/proc/{os.getppid()}/fdinfo/{self._descriptor}", "rb") as info:
            return int(info.readline().split()[1])

    def was_used(self) -> bool:
        for _ in range(_TRIES):  # Another worker may move it between two readings.
            if (theirs := self._parents_offset()) == self._offset:
                return False
            if theirs == os.lseek(self._descriptor, 0, os.SEEK_CUR):
                return True
        return False


def _is_inherited_file(descriptor: int) -> bool:
    return _parent_has(descriptor) and stat.S_ISREG(os.fstat(descriptor).st_mode)


@per_type
def _is_hdf5(kind: type) -> bool:
    return "h5py.HLObject" in kinds.lineage(kind)


def _under_hdf5(walk: ObjectWalk, code: WorkerCode) -> Iterator[Watch]:
    """h5py keeps a Python file object where no walk can see it, so it is found by its contents.

    A file that HDF5 has opened by name is read with pread, and its offset stays.
    """
    refs = [ref for ref in walk.references if _is_hdf5(type(ref.value))]
    used = [ref for ref in refs if code.name_of(ref.path) in code.names] or refs
    if used and sys.platform == "linux":
        for number in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):
                if _is_inherited_file(number) and os.pread(number, 8, 0) == _HDF5_SIGNATURE:
                    yield _OffsetWatch(used[0], code, number)


def _bare_descriptors(walk: ObjectWalk, code: WorkerCode) -> Iterator[Watch]:
    for ref in walk.references if "lseek" in code.names else ():
        if type(ref.value) is int and ref.value > 2 and _is_inherited_file(ref.value):
            yield _OffsetWatch(ref, code, ref.value)


def _connections(walk: ObjectWalk, code: WorkerCode) -> Iterator[Watch]:
    seen = set()
    for ref in [*walk.references, *_in_caches(walk, code)]:
        if not _may_be_connection(type(ref.value)):
            continue
        with contextlib.suppress(Exception):  # It is closed, listening, or no connection.
            descriptor = _descriptor_of(ref.value)
            is_new = descriptor not in seen and stat.S_ISSOCK(os.fstat(descriptor).st_mode)
            if is_new and _parent_has(descriptor):
                seen.add(descriptor)
                if _is_asked(ref, code):
                    yield _ConnectionWatch(ref, code, descriptor)


def _in_caches(walk: ObjectWalk, code: WorkerCode) -> Iterator[Reference]:
    """What an lru_cache or a threading.local holds, under the path of the cache itself."""
    # Code that asks which process it is in keeps an entry for each.
    if not code.names.isdisjoint({"getpid", "cache_clear", *_WORKER_IDS}):
        return
    for ref in (ref for ref in walk.references if issubclass(type(ref.value), _CACHES)):
        held = [each for each in gc.get_referents(ref.value) if not callable(each)]
        contents = ObjectWalk({"": held[:32]}, 300, 0)
        name_of, is_local = WorkerCode(contents).name_of, isinstance(ref.value, threading.local)
        for inner in (r for r in contents.references if _may_be_connection(type(r.value))):
            # The worker's code must name the attributes that lead to it.
            keys = re.findall(r"\['(\w+)'\]", inner.path)[:1] if is_local else []
            if code.names.issuperset(filter(None, [name_of(inner.path), *keys])):
                yield inner._replace(path=ref.path)


def _is_asked(ref: Reference, code: WorkerCode) -> bool:
    """On a Unix socket, a peer that reads looks like one that answers, so the code must tell."""
    if _is_multiprocessings(type(ref.value)):
        return any({"send" + form, "recv" + form} <= code.names for form in ("", "_bytes"))
    is_bare = issubclass(type(ref.value), socket.socket) and not ref.in_library
    return not (is_bare and _READS.isdisjoint(code.names))


def _is_multiprocessings(kind: type) -> bool:
    return "multiprocessing.Connection" in kinds.lineage(kind)


@per_type
def _may_be_connection(kind: type) -> bool:
    if _is_multiprocessings(kind):
        return True
    if issubclass(kind, (socket.socket, io.BufferedReader, io.BufferedRWPair, io.TextIOWrapper)):
        return True
    names = " ".join(kinds.lineage(kind)).lower()
    return ("conn" in names or "cursor" in names) and not family(kind) and kinds.is_native(kind)


def _descriptor_of(thing: Any) -> int:
    """Of a socket, its makefile(), or a database driver's native connection or cursor."""
    if _is_multiprocessings(type(thing)):
        return int(kinds.attributes(thing)["_handle"])
    if (found := beneath(thing, socket.socket)) is not None:
        socket.socket.getpeername(found)
        return socket.socket.fileno(found)
    # Only native members are called, since the user may have overridden the others.
    for base in () if issubclass(type(thing), FILE) else kinds.ancestors(type(thing)):
        members = kinds.members(base)
        if type(method := members.get("fileno")) is types.MethodDescriptorType:
            return int(method(thing))
        if type(getter := members.get("socket")) is types.GetSetDescriptorType:
            return int(getter.__get__(thing))
        if type(member := members.get("connection")) is types.MemberDescriptorType:
            return _descriptor_of(member.__get__(thing))
    raise LookupError


class _ConnectionWatch(_DescriptorWatch):
    """An edge-triggered epoll tells that data has arrived, even once it has been read."""

    kind = "shared_connection"

    def __init__(self, ref: Reference, code: WorkerCode, descriptor: int) -> None:
        super().__init__(ref, code, descriptor, "a Unix socket")
        if sys.platform == "linux":
            self._poll = select.epoll()
            # An edge is reported only if the socket is still ready for something, as for writing.
            events = select.EPOLLIN | select.EPOLLOUT | select.EPOLLRDHUP | select.EPOLLET
            self._poll.register(descriptor, events)
            self._poll.poll(0)

    def was_used(self) -> bool:
        if sys.platform == "linux":
            for _, events in self._poll.poll(0):
                self.is_done = True
                is_open = not events & (select.EPOLLRDHUP | select.EPOLLHUP | select.EPOLLERR)
                return is_open and self._is_the_only_one()
        return False

    def _is_the_only_one(self) -> bool:
        """A client that has noticed the fork has a connection of its own to the same server."""
        import psutil

        process = psutil.Process()
        table = getattr(process, "net_connections", None) or process.connections
        found = {row.fd: row for row in table("all")}
        mine = found.get(self._descriptor)
        if mine is None or mine.type != socket.SOCK_STREAM:
            return False
        if mine.family == socket.AF_UNIX:
            return True
        self._target = f"{mine.raddr.ip}:{mine.raddr.port}"
        return all(_parent_has(fd) for fd, row in found.items() if row.raddr == mine.raddr)
