"""Facts that only a process itself can know, kept where the watchdog and `why` can read them.

A note is JSON in a nameless file that the process holds open. Another process of the same user
opens it through /proc, which needs no ptrace rights and no answer from the job. Linux only.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
from typing import Any

from unstuck._os.native import memory

_NAME = "unstuck-note-"
_VERSION = 1
_files: dict[str, tuple[int, int]] = {}  # each topic's descriptor and inode


def post(topic: str, facts: object) -> None:
    """Replace this process's note on the topic."""
    if sys.platform == "linux":
        note = json.dumps({"version": _VERSION, "pid": os.getpid(), "facts": facts})
        with contextlib.suppress(OSError):
            new = memory.memfd(_NAME + topic)
            os.write(new, note.encode())
            old, inode = _files.get(topic, (new, 0))
            _files[topic] = new, os.fstat(new).st_ino
            # The program may have closed our descriptor, and its number may be another file's now.
            if os.fstat(old).st_ino == inode:
                os.close(old)


def read(pid: int) -> dict[str, Any]:
    """The notes of a process, by topic."""
    found = {}
    if sys.platform == "linux":
        for topic, data in memory.read_memfds_of(pid, _NAME):
            with contextlib.suppress(ValueError):  # The note is being written.
                note = json.loads(data)
                # A forked child holds its parent's notes too.
                if note["version"] == _VERSION and note["pid"] == pid:
                    found[topic] = note["facts"]
    return found
