"""Finds the processes at the other end of a pipe, socket or file lock, on Linux."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from unstuck._diagnose.probes import linux_waits, process_tree, sockets
from unstuck._diagnose.rules.activity import Wait, WaitKind
from unstuck._os import cgroups

_FRESH_SECONDS = 2
_MOST_DESCRIPTORS = 4096
_EPOLLOUT = 4
_SQLITE_ALWAYS_HELD = (
    "128",
)  # Each connection in WAL mode holds this byte for as long as it lives.


def with_peers(pid: int, wait: Wait) -> Wait:
    if wait.kind == "events":
        return _of_several(pid, wait)
    if wait.kind == "child" and not process_tree.is_python(pid):
        # A shell sleeps and polls through a child.
        children = (entry.pid for entry in process_tree.entries(pid)[1:])
        sleeps = {_read(f"/proc/{child}/comm").strip() for child in children} == {"sleep"}
        return Wait("sleep", timed=True) if sleeps else wait
    if wait.target.startswith("socket:"):
        return _of_socket(pid, wait)
    if wait.kind == "file lock":
        return replace(wait, peers=_lock_holders(wait.target, f"/proc/{pid}/fd/{wait.descriptor}"))
    if wait.kind == "pipe" and wait.target:
        opposite = os.O_RDONLY if wait.writing else os.O_WRONLY
        ends = [(p, _flags(p, number) & os.O_ACCMODE) for p, number in _open()[wait.target]]
        return replace(wait, peers=_unique(p for p, mode in ends if mode in (opposite, os.O_RDWR)))
    return wait


def polled_lock(pid: int, wait: Wait, path: str) -> Wait | None:
    """The wait of a thread that polls this lock file, or None if there is no such file."""
    with contextlib.suppress(OSError):
        path = os.path.normpath(os.path.join(os.readlink(f"/proc/{pid}/cwd"), path))
        inside = f"/proc/{pid}/root{path}"
        handle = os.open(inside, os.O_PATH)  # This gives the real path, as descriptors show it.
        try:
            real = os.readlink(f"/proc/self/fd/{handle}")
        finally:
            os.close(handle)
        # Where the file itself is the lock, its maker keeps it open or has written its pid in it.
        holders = _lock_holders(real, inside) or _unique(p for p, _ in _open()[real] if p != pid)
        holders = holders or _written_pid(inside)
        return replace(wait, kind="file lock", target=path, peers=holders, unowned=not holders)
    return None


def contended_file(pid: int, wait: Wait) -> Wait | None:
    """The wait of a thread that polls while another process has locked one of its open files."""
    sqlite = any("sqlite" in library for library in wait.libraries)
    if not sqlite and not _read("/proc/locks"):
        return None
    files = [path for path, users in list(_open().items()) if path[0] == "/" and pid in dict(users)]
    # SQLite waits for a writer, or for readers, or for another connection of the same process.
    for kinds, own in (("WRITE", False), ("READ", False), ("WRITE", True))[: 3 if sqlite else 1]:
        for path in sorted(files, reverse=True):
            lockers = [p for p, number in _open()[path] if _locks(p, number, kinds)]
            lockers += _listed_holders(f"/proc/{pid}/root{path}", kinds) if sqlite else ()
            holders = _unique(p for p in lockers if own or p != pid)
            # A lock that this process holds too was inherited, and is no obstacle.
            if holders and (sqlite or pid not in lockers):
                target = path.removesuffix("-shm") if sqlite else path
                return replace(wait, kind="file lock", target=target, peers=holders)
    return None


def _of_several(pid: int, wait: Wait) -> Wait:
    ends = wait.ends
    if wait.descriptor >= 0:
        listed = re.findall(r"tfd:\s+(\d+) events:\s+(\w+)", _info(pid, wait.descriptor))
        ends = tuple((int(number), bool(int(mask, 16) & _EPOLLOUT)) for number, mask in listed)
    found = []
    for number, writing in ends[:256]:
        with contextlib.suppress(OSError):
            end = replace(linux_waits.on_descriptor(pid, number), writing=writing)
            # An event loop wakes itself through a pair of sockets.
            if end.kind != "events" and (
                (end := with_peers(pid, end)).target or end.peers != (pid,)
            ):
                found.append(end)
    order = ("listener", "terminal", "socket", "pipe")
    found = [end for kind in order for end in found if end.kind == kind]
    if not found:
        return wait
    peers = _unique(peer for end in found for peer in end.peers if peer != pid)
    first = found[0]
    facts = {name: getattr(first, name) for name in ("kind", "target", "writing", "descriptor")}
    return replace(wait, **facts, unowned=first.unowned, peers=peers or first.peers)


def _of_socket(pid: int, wait: Wait) -> Wait:
    other = sockets.other_end(pid, int(wait.target[len("socket:[") : -1]))
    peers = _unique(p for p, _ in _open()[f"socket:[{other.inode}]"])
    kind: WaitKind = "listener" if other.listening or wait.kind == "listener" else "socket"
    return replace(wait, kind=kind, target=other.address, peers=peers, unowned=other.unaccepted)


def _lock_holders(path: str, reachable: str) -> tuple[int, ...]:
    # Descriptors show the holder even where the process that took the lock has ended.
    if holders := _unique(p for p, number in _open()[path] if _locks(p, number, "READ|WRITE")):
        return holders
    return _listed_holders(reachable, "READ|WRITE")


def _listed_holders(path: str, kinds: str) -> tuple[int, ...]:
    """Another user's descriptors cannot be read, and another container's show other paths."""
    with contextlib.suppress(OSError):
        held = rf"(?m)^\d+: \w+ +\w+ +(?:{kinds}) +([1-9]\d*) \w+:\w+:{os.stat(path).st_ino} (\d+)"
        locks = re.findall(held, _read("/proc/locks"))
        return _unique(int(pid) for pid, start in locks if start not in _SQLITE_ALWAYS_HELD)
    return ()


def _locks(pid: int, number: str, kinds: str) -> bool:
    starts = re.findall(
        rf"(?m)^lock:\s+\d+: \w+ +\w+ +(?:{kinds}) +\S+ +\S+ (\d+)", _info(pid, number)
    )
    return any(start not in _SQLITE_ALWAYS_HELD for start in starts)


def _written_pid(path: str) -> tuple[int, ...]:
    if os.path.isfile(path) and os.path.getsize(path) < 1000:
        written = re.match(r"\d{1,7}\b", _read(path))
        if written and process_tree.started_before(int(written[0]), os.path.getmtime(path)):
            return (int(written[0]),)
    return ()


def _open() -> dict[str, list[tuple[int, str]]]:
    """Who has what open, on the whole machine. One search serves all the processes of a job."""
    return _search(int(time.monotonic()) // _FRESH_SECONDS)


@functools.lru_cache(maxsize=1)
def _search(_period: int) -> defaultdict[str, list[tuple[int, str]]]:
    found = defaultdict(list)
    for pid in (int(name) for name in os.listdir("/proc") if name.isdigit()):
        if pid == os.getpid() or not process_tree.is_observer(pid):
            for number, target in descriptors(pid):
                found[target].append((pid, number))
    return found


def descriptors(pid: int) -> Iterator[tuple[str, str]]:
    with contextlib.suppress(OSError):
        for number in os.listdir(f"/proc/{pid}/fd")[:_MOST_DESCRIPTORS]:
            with contextlib.suppress(OSError):
                yield number, os.readlink(f"/proc/{pid}/fd/{number}")


def _flags(pid: int, number: str) -> int:
    flags = re.search(r"flags:\s+(\d+)", _info(pid, number))
    return int(flags[1], 8) if flags else -1


def _info(pid: int, number: int | str) -> str:
    return _read(f"/proc/{pid}/fdinfo/{number}")


def _read(path: str) -> str:
    return cgroups.read(Path(path))


def _unique(pids: Iterator[int]) -> tuple[int, ...]:
    return tuple(dict.fromkeys(pids))
