"""Keeps what the watchdog has seen of the job's position, for `why` and for the job's last words.

`why` asks through the watchdog's inbox, and gets a snapshot in a pipe of its own. Linux only.
"""

from __future__ import annotations

import contextlib
import os
import select
import threading
import time
from collections import deque

from unstuck._diagnose import codec
from unstuck._diagnose.history import counts_alone
from unstuck._diagnose.judge.position import JobPosition
from unstuck._diagnose.judge.report import judge
from unstuck._diagnose.snapshot import Snapshot
from unstuck._ipc import watchdog
from unstuck._watchdog import relay

_PATIENCE = 2.0
_UNWINDING = 6.0  # seconds before its end in which a job may have left its loops


class History:
    """The watchdog's side."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._snapshots: deque[Snapshot] = deque(maxlen=3)

    @property
    def age(self) -> float:
        return time.monotonic() - self._began

    def see(self, snapshot: Snapshot | None) -> None:
        self._snapshots += [snapshot] if snapshot else []

    def last_position(self) -> JobPosition | None:
        with contextlib.suppress(Exception):  # A fault of ours must not cost the job its watchdog.
            latest = self._snapshots[-1].time
            recent = (s for s in reversed(self._snapshots) if s.time >= latest - _UNWINDING)
            return next(filter(None, (judge(snapshot).position for snapshot in recent)), None)
        return None

    def send(self, asker: int, descriptor: str) -> None:
        snapshot = self._snapshots[-1] if self._snapshots else Snapshot(())

        def write() -> None:
            with contextlib.suppress(OSError, ValueError), relay.pipe_of(asker, descriptor) as pipe:
                pipe.write(codec.dumps(counts_alone(snapshot)).encode() + b"\n")

        with contextlib.suppress(RuntimeError):  # The asker may be slow to read.
            threading.Thread(target=write, daemon=True).start()


def ask(pid: int) -> Snapshot | None:
    """What the process's watchdog has seen, if it has one that answers."""
    if not (address := relay.address_of(pid)):
        return None
    (ours, theirs), text = os.pipe(), b""
    try:
        is_sent = watchdog.send("history", theirs, address)
        while is_sent and not text.endswith(b"\n") and select.select([ours], [], [], _PATIENCE)[0]:
            text += os.read(ours, 1 << 20)
        snapshot = codec.loads(text.decode())
        return snapshot if snapshot.processes else None
    except (ValueError, TypeError):  # It is stopped, or of another release.
        return None
    finally:
        os.close(ours)
        os.close(theirs)
