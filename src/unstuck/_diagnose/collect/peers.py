"""Finds the processes at the other end of a pipe, socket or file lock, on Linux."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from unstuck._diagnose.collect import linux_waits, paths, process_tree, sockets
from unstuck._diagnose.collect.paths import read_proc
from unstuck._diagnose.snapshot import Wait, WaitKind

_FRESH_SECONDS = 2
_MOST_DESCRIPTORS = 4096
_EPOLLOUT = 4
_STREAMS = (2, "stderr"), (1, "stdout")
# Each connection in WAL mode holds this byte for as long as it lives.
_SQLITE_ALWAYS_HELD = ("128",)
_latest: tuple[float, dict[str, list[tuple[int, str]]]] = 0.0, {}


def with_peers(pid: int, wait: Wait) -> Wait:
    if wait.kind == "events":
        return _of_several(pid, wait)
    if wait.target.startswith("socket:"):
        return _of_socket(pid, wait)
    if wait.kind == "file lock":
        return replace(wait, peers=_lock_holders(pid, wait.target))
    if wait.kind == "pipe" and wait.target:
        opposite = os.O_RDONLY if wait.writing else os.O_WRONLY
        ends = [(p, _flags(p, number) & os.O_ACCMODE) for p, number in _open()[wait.target]]
        others = _unique(p for p, mode in ends if mode in (opposite, os.O_RDWR))
        streams = (name for n, name in _STREAMS if paths.link(f"/proc/{pid}/fd/{n}") == wait.target)
        return replace(wait, peers=others, stream=next(streams, ""))
    return wait


def polled_lock(pid: int, wait: Wait, path: str) -> Wait | None:
    """The wait of a thread that polls this lock file, or None if there is no such file."""
    real, mount = paths.resolve(pid, path)
    if (file := paths.examine(pid, real, most=16)) is None:
        return None
    # Where the file itself is the lock, its maker keeps it open or has written its pid in it.
    holders = _lock_holders(pid, real) or _unique(p for p, _ in _open()[real] if p != pid)
    if not holders and (signed := re.match(rb"\d{1,7}\b", file.data)):
        # A later process may have been given the same pid.
        is_maker = process_tree.started_at(int(signed[0])) <= file.modified + 3
        holders = (int(signed[0]),) if is_maker and process_tree.is_alive(int(signed[0])) else ()
    unowned = not holders
    return replace(wait, kind="file lock", target=real, peers=holders, unowned=unowned, mount=mount)


def contended_file(pid: int, wait: Wait, sqlite: bool) -> Wait | None:
    """The wait of a thread that polls while another process has locked one of its open files."""
    if not sqlite and not read_proc("/proc/locks"):
        return None
    files = [path for path, users in list(_open().items()) if path[0] == "/" and pid in dict(users)]
    # SQLite waits for a writer, or for readers, or for another connection of the same process.
    for kinds, own in (("WRITE", False), ("READ", False), ("WRITE", True))[: 3 if sqlite else 1]:
        for path in sorted(files, reverse=True):
            lockers = [p for p, number in _open()[path] if _locks(p, number, kinds)]
            lockers += _listed_holders(pid, path, kinds) if sqlite else ()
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
    names = "kind", "target", "writing", "descriptor", "unowned", "twins"
    facts = {name: getattr(first, name) for name in names}
    return replace(wait, **facts, peers=peers or first.peers)


def _of_socket(pid: int, wait: Wait) -> Wait:
    other = sockets.other_end(pid, int(wait.target[len("socket:[") : -1]))
    peers = _unique(p for p, _ in _open()[f"socket:[{other.inode}]"])
    kind: WaitKind = "listener" if other.listening or wait.kind == "listener" else "socket"
    twins = sum(pid in dict(_open().get(f"socket:[{twin}]", ())) for twin in other.twins)
    wait = replace(wait, kind=kind, target=other.address, peers=peers)
    return replace(wait, unowned=other.unaccepted, twins=twins)


def _lock_holders(pid: int, path: str) -> tuple[int, ...]:
    # Descriptors show the holder even where the process that took the lock has ended.
    if holders := _unique(p for p, number in _open()[path] if _locks(p, number, "READ|WRITE")):
        return holders
    return _listed_holders(pid, path, "READ|WRITE")


def _listed_holders(pid: int, path: str, kinds: str) -> tuple[int, ...]:
    """Another user's descriptors cannot be read, and another container's show other paths."""
    if not (listed := read_proc("/proc/locks")) or (file := paths.examine(pid, path)) is None:
        return ()
    held = rf"(?m)^\d+: \w+ +\w+ +(?:{kinds}) +([1-9]\d*) \w+:\w+:{file.inode} (\d+)"
    locks = re.findall(held, listed)
    return _unique(int(holder) for holder, start in locks if start not in _SQLITE_ALWAYS_HELD)


def _locks(pid: int, number: str, kinds: str) -> bool:
    starts = re.findall(
        rf"(?m)^lock:\s+\d+: \w+ +\w+ +(?:{kinds}) +\S+ +\S+ (\d+)", _info(pid, number)
    )
    return any(start not in _SQLITE_ALWAYS_HELD for start in starts)


def _open() -> dict[str, list[tuple[int, str]]]:
    """Who has what open, on the whole machine. One search serves all the processes of a job."""
    global _latest
    if time.monotonic() < _latest[0]:
        return _latest[1]
    found, start = defaultdict(list), time.monotonic()
    for pid in (int(name) for name in os.listdir("/proc") if name.isdigit()):
        if pid == os.getpid() or not process_tree.is_observer(pid):
            for number, target in descriptors(pid):
                found[target].append((pid, number))
    # On a crowded machine the search is slow, and would else be repeated within one look.
    now = time.monotonic()
    _latest = now + max(_FRESH_SECONDS, 5 * (now - start)), found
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
    return read_proc(f"/proc/{pid}/fdinfo/{number}")


def _unique(pids: Iterator[int]) -> tuple[int, ...]:
    return tuple(dict.fromkeys(pids))
