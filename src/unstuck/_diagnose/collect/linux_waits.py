"""Works out what a sleeping Linux thread waits for, from the system call that it is in."""

from __future__ import annotations

import contextlib
import os
import re
import time
from dataclasses import replace

from unstuck._diagnose.collect.remote_memory import Memory
from unstuck._diagnose.snapshot import Wait, WaitKind

# Calls that wait in the same way share a name.
_NUMBERS = {
    "x86_64": {
        "read": (0, 3, 5, 16, 17, 19, 42, 45, 47, 217),  # also close, fstat, connect and recv
        "write": (1, 18, 20, 44, 46, 74, 75),  # also the send family and fsync
        "accept": (43, 288),
        "path": (2, 4, 6, 21, 80, 82, 83, 87, 89, 137),  # open, stat, access and their like
        "path at": (257, 258, 262, 263, 264, 267, 269, 316, 332, 437, 439),
        "flock": (72, 73),  # also fcntl
        "poll": (7,),
        "ppoll": (271,),
        "select": (23,),
        "pselect": (270,),
        "epoll": (232, 281),
        "epoll_pwait2": (441,),
        "futex": (202,),
        "nanosleep": (35,),
        "clock_nanosleep": (230,),
        "pause": (34, 128, 130),
        "wait4": (61,),
        "waitid": (247,),
    },
    "aarch64": {
        "read": (29, 57, 61, 80, 63, 65, 67, 203, 207, 212),
        "write": (64, 66, 68, 82, 83, 206, 211),
        "accept": (202, 242),
        "path": (43, 49),
        "path at": (34, 35, 38, 48, 56, 78, 79, 276, 291, 437, 439),
        "flock": (25, 32),
        "ppoll": (73,),
        "pselect": (72,),
        "epoll": (22,),
        "epoll_pwait2": (441,),
        "futex": (98,),
        "nanosleep": (101,),
        "clock_nanosleep": (115,),
        "pause": (133, 137),
        "wait4": (260,),
        "waitid": (95,),
    },
}
MACHINE = os.uname().machine if hasattr(os, "uname") else ""
_NAMES = {n: name for name, numbers in _NUMBERS.get(MACHINE, {}).items() for n in numbers}

_FUTEX_PRIVATE, _FUTEX_REALTIME = 128, 256
_MONOTONIC = 1
_FUTEX_WAITS = (0, 6, 9)  # WAIT, LOCK_PI, WAIT_BITSET
_TIMER_ABSTIME = 1
_POLLOUT = 4
_MOST_DESCRIPTORS = 1024

# The name of the kernel function that a thread sleeps in is the fallback, since it can be read
# without the right to read the system call.
_BY_KERNEL_FUNCTION: dict[str, Wait] = {
    "futex": Wait("lock", resumes=True),
    "nanosleep": Wait("sleep", timed=True),
    "pipe_write": Wait("pipe", writing=True),
    "pipe_|wait_for_partner": Wait("pipe"),
    "do_wait": Wait("child"),
    "accept": Wait("listener"),
    "sk_wait|sock_|unix_|skb_": Wait("socket"),
    "poll|select": Wait("events"),
    "lock_inode_wait|locks_": Wait("file lock"),
    "sigsuspend|sigtimedwait|pause": Wait("signal"),
}


def decode(pid: int, syscall: str, wchan: str) -> Wait | None:
    """`syscall` and `wchan` are the thread's files of those names, empty if unreadable."""
    fields = syscall.split()
    if len(fields) == 9 and (name := _NAMES.get(int(fields[0]))):
        *arguments, stack, caller = (int(field, 16) for field in fields[1:])
        with contextlib.suppress(OSError):
            if wait := _decode_call(pid, name, arguments):
                return replace(wait, caller=caller, stack=stack)
    return next((w for known, w in _BY_KERNEL_FUNCTION.items() if re.search(known, wchan)), None)


def _decode_call(pid: int, name: str, arguments: list[int]) -> Wait | None:
    first, second, third, fourth, fifth, _ = arguments
    match name:
        case "futex" if second & 0x7F in _FUTEX_WAITS:
            kind: WaitKind = "lock" if second & _FUTEX_PRIVATE else "shared lock"
            wait = Wait(kind, timed=fourth != 0, resumes=True, address=first)
            clock = time.time if second & _FUTEX_REALTIME else time.monotonic
            now = clock() if second & 0x7F else 0  # Only a plain wait is given a duration.
            return replace(wait, timeout=_seconds(pid, fourth) - now) if fourth else wait
        case "clock_nanosleep" | "nanosleep":
            # Python sleeps until a deadline, and goes back to sleep after a signal. C's usleep
            # and sleep give a duration, and return early.
            until = name == "clock_nanosleep" and second == _TIMER_ABSTIME
            end = _seconds(pid, third) if until and first == _MONOTONIC else None
            length = None if until else _seconds(pid, first if name == "nanosleep" else third)
            return Wait("sleep", timed=True, resumes=until, timeout=length, until=end)
        case "pause":
            return Wait("signal")
        case "wait4" | "waitid":
            child = _int32(first if name == "wait4" else second)
            return Wait("child", str(child) if child > 0 else "", timed=False)
        case "read" | "write":
            return replace(on_descriptor(pid, first), writing=name == "write", timed=False)
        case "accept":
            return replace(on_descriptor(pid, first), kind="listener")
        case "flock":
            return replace(on_descriptor(pid, first), kind="file lock", timed=False)
        case "path" | "path at":
            with Memory(pid) as memory:
                path = memory.c_string(first if name == "path" else second, 1024)
            if name == "path at" and _int32(first) >= 0:
                path = os.path.join(os.readlink(f"/proc/{pid}/fd/{_int32(first)}"), path)
            return Wait("file", path, timed=False)
        case "poll":
            return _one_of(pid, _polled(pid, first, _int32(second)), _milliseconds(third))
        case "ppoll":
            return _one_of(pid, _polled(pid, first, _int32(second)), _timeout(pid, third))
        case "select" | "pselect":
            timeout = _timeout(pid, fifth, 1e6 if name == "select" else 1e9)
            # Before Python 3.11, time.sleep() calls select with no descriptors.
            wait = _one_of(pid, _selected(pid, _int32(first), second, third), timeout)
            return replace(wait, resumes=wait.kind == "sleep")
        case "epoll" | "epoll_pwait2":
            timeout = _milliseconds(fourth) if name == "epoll" else _timeout(pid, fourth)
            timed = timeout is not None
            return Wait("events", timed=timed, timeout=timeout, descriptor=_int32(first))
    return None


def _seconds(pid: int, address: int, parts: float = 1e9) -> float:
    with Memory(pid) as memory:
        seconds, fraction = memory.unpack("qq", address)
    return seconds + fraction / parts


def _timeout(pid: int, address: int, parts: float = 1e9) -> float | None:
    return _seconds(pid, address, parts) if address else None


def _milliseconds(register: int) -> float | None:
    return _int32(register) / 1000 if _int32(register) >= 0 else None


def _polled(pid: int, array: int, count: int) -> list[tuple[int, bool]]:
    if count <= 0:
        return []
    with Memory(pid) as memory:
        fields = memory.unpack("ihh" * min(count, _MOST_DESCRIPTORS), array)
    return [(fields[i], bool(fields[i + 1] & _POLLOUT)) for i in range(0, len(fields), 3)]


def _selected(pid: int, count: int, readers: int, writers: int) -> list[tuple[int, bool]]:
    count = min(count, _MOST_DESCRIPTORS)
    found = []
    with Memory(pid) as memory:
        for address, writing in ((readers, False), (writers, True)):
            if address:
                bits = int.from_bytes(memory.read(address, (count + 7) // 8), "little")
                found += [(number, writing) for number in range(count) if bits >> number & 1]
    return found


def _one_of(pid: int, descriptors: list[tuple[int, bool]], timeout: float | None) -> Wait:
    wait = Wait("events" if descriptors else "sleep", ends=tuple(descriptors))
    if len(descriptors) == 1:
        wait = replace(on_descriptor(pid, descriptors[0][0]), writing=descriptors[0][1])
    return replace(wait, timed=timeout is not None, timeout=timeout)


def on_descriptor(pid: int, number: int) -> Wait:
    wait = _on_file(f"/proc/{pid}/fd/{_int32(number)}")
    return wait if wait.kind == "events" else replace(wait, descriptor=_int32(number))


def _on_file(link: str) -> Wait:
    target = os.readlink(link)
    # Go by the name, since stat() on a dead network mount would hang this process.
    if target.startswith("pipe:"):
        return Wait("pipe", target)
    if target.startswith("socket:"):
        return Wait("socket", target)
    if target.startswith(("/dev/pts/", "/dev/tty", "/dev/console")):
        return Wait("terminal", target)
    if target.startswith("/dev/") and not target.startswith("/dev/shm/"):
        return Wait("device", target)
    return Wait("events") if target.startswith("anon_inode:") else Wait("file", target)


def _int32(register: int) -> int:
    return (register + 2**31) % 2**32 - 2**31
