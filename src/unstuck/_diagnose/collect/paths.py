"""Every call on a path of the job's, each with a deadline, since its mount may be dead.

A thread is not enough there. Once a FUSE server has taken a request, not even SIGKILL ends the
wait, and our process could not exit. So a child that holds none of our streams makes the call.
"""

from __future__ import annotations

import contextlib
import os
import re
import stat
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_DEADLINE = 2.0
_GIVEN_UP = 120.0  # A mount that has missed a deadline is left alone for so many seconds.
_LARGEST = 1 << 22
_LOCAL = re.compile(r"ext\d|xfs|btrfs|zfs|f2fs|overlay|\w*tmpfs|rootfs|squashfs|proc|sysfs|devpts")
_IN_A_CHILD = """
import os, stat, sys
s, most = os.stat(sys.argv[1]), int(sys.argv[2])
data = open(sys.argv[1], "rb").read(most) if most and stat.S_ISREG(s.st_mode) else b""
sys.stdout.buffer.write(b"%d %d %d " % (s.st_ino, s.st_size, s.st_mtime) + data)
"""
_silent: dict[str, float] = {}


class File(NamedTuple):
    inode: int
    size: int
    modified: int
    data: bytes


def read_proc(path: str) -> str:
    """A file of /proc, or "" if it cannot be read."""
    try:
        file = os.open(path, os.O_RDONLY)  # This takes half the time of `open`.
        try:
            return os.fsdecode(b"".join(iter(lambda: os.read(file, 1 << 16), b"")))
        finally:
            os.close(file)
    except OSError:
        return ""


def link(path: str) -> str:
    try:
        return os.readlink(path)
    except OSError:
        return ""


def mounts(pid: int) -> dict[str, str]:
    """The type of each of the process's mounts."""
    found = {}
    for line in read_proc(f"/proc/{pid}/mountinfo").splitlines() if sys.platform == "linux" else ():
        before, _, after = line.partition(" - ")
        point = re.sub(r"\\([0-7]{3})", lambda m: chr(int(m[1], 8)), before.split(" ")[4])
        found[point] = after.partition(" ")[0]
    return found


def resolve(pid: int, path: str) -> tuple[str, str]:
    """The real path as far as local disks tell it, and the mount that it leads into, if remote."""
    if sys.platform != "linux":
        return path, ""
    table, real, links = mounts(pid), "/", 0
    parts = os.path.join(link(f"/proc/{pid}/cwd"), path).split("/")
    while parts:
        step = os.path.normpath(os.path.join(real, parts.pop(0)))
        if is_remote(table.get(step, "tmpfs")) and step != "/":
            whole = os.path.normpath(os.path.join(step, *parts))
            point = max((p for p in table if f"{whole}/".startswith(f"{p}/")), key=len)
            return whole, f"{point} ({table[point]})"
        if links < 40 and (target := link(f"/proc/{pid}/root{step}")):
            parts, real, links = target.split("/") + parts, real, links + 1
            step = "/" if target.startswith("/") else real
        real = step
    return real, ""


def is_remote(kind: str) -> bool:
    return not _LOCAL.fullmatch(kind)


def examine(pid: int, path: str, most: int = 0) -> File | None:
    """A file as the process sees it, with its first bytes. None if it is absent or too slow."""
    found: list[File] = []
    suspect = [os.path.dirname(path)]

    def call() -> None:
        real, mount = resolve(pid, path)
        if sys.platform == "linux" and link(f"/proc/{pid}/root"):
            real = f"/proc/{pid}/root{real}"
        suspect[0] = mount or suspect[0]
        if _silent.get(suspect[0], 0) < time.monotonic():
            with contextlib.suppress(OSError, ValueError):
                found.append((_in_a_child if mount else _here)(real, min(most, _LARGEST)))

    thread, start = threading.Thread(target=call, daemon=True), time.monotonic()
    with contextlib.suppress(RuntimeError):  # No more threads can be started.
        thread.start()
        thread.join(_DEADLINE + 0.5)
    if not found and time.monotonic() - start >= _DEADLINE:
        _silent[suspect[0]] = time.monotonic() + _GIVEN_UP
    return found[0] if found else None


def _here(path: str, most: int) -> File:
    status, data = os.stat(path), b""
    if most and stat.S_ISREG(status.st_mode):  # Opening a FIFO would block.
        with open(path, "rb") as file:
            data = file.read(most)
    return File(status.st_ino, status.st_size, int(status.st_mtime), data)


def _in_a_child(path: str, most: int) -> File:
    if getattr(sys, "frozen", False):  # Its executable would start the program anew.
        raise OSError("no interpreter")
    output = run([sys.executable, "-I", "-S", "-c", _IN_A_CHILD, path, str(most)], _DEADLINE)
    inode, size, modified, data = output.split(b" ", 3)
    return File(int(inode), int(size), int(modified), data)


def run(command: Sequence[str], timeout: float, env: Mapping[str, str] | None = None) -> bytes:
    """Both outputs of a program. At the timeout it is killed, and not waited for."""
    child = subprocess.Popen(
        command,
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
    )
    try:
        return child.communicate(timeout=timeout)[0]
    except subprocess.TimeoutExpired:
        child.kill()
        threading.Thread(target=child.communicate, daemon=True).start()
        raise TimeoutError from None
