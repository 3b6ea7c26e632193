"""The thread in each rank that notes which collective the rank waits in.

It makes no collective and never touches the store: the watchdog reads its note, and does the rest.
"""

from __future__ import annotations

import _thread
import atexit
import contextlib
import functools
import inspect
import json
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any
from urllib.parse import urlparse

from unstuck import _settings as settings
from unstuck._core import launch
from unstuck._diagnose import collectives
from unstuck._diagnose.collect.flight_recorder import FlightRecorder
from unstuck._diagnose.snapshot import Rank, RankState
from unstuck._ipc import notes, watchdog
from unstuck._os.stacks import users_frame
from unstuck._watchdog.ranks import batches, standing
from unstuck._watchdog.ranks.standing import LONGEST_PATIENCE, Standing
from unstuck._watchdog.ranks.streams import Streams

_LONGEST_TICK = 0.5
_FIRST_PATIENCE = 1.5
_MOST_GROUPS = 32  # whose counts fit in a message to the watchdog
_STOP_WAIT = 2.0
_helper: Helper | None = None


def patch(c10d: Any) -> None:
    """Called once torch.distributed.distributed_c10d is imported, before others copy its names."""
    join, leave = c10d.init_process_group, c10d.destroy_process_group

    @functools.wraps(join)
    def init_process_group(*arguments: Any, **options: Any) -> Any:
        global _helper
        helper = None
        with contextlib.suppress(Exception):
            if not c10d.is_initialized():
                _stop("left")
                given = inspect.signature(join).bind(*arguments, **options).arguments
                helper = _helper = Helper(c10d, given)
        try:
            return join(*arguments, **options)
        finally:
            if helper:
                with contextlib.suppress(Exception):
                    helper.joined()

    @functools.wraps(leave)
    def destroy_process_group(group: Any = None, *arguments: Any, **options: Any) -> Any:
        if group is None or group is c10d.GroupMember.WORLD:
            _stop("left")
        return leave(group, *arguments, **options)

    c10d.init_process_group, c10d.destroy_process_group = init_process_group, destroy_process_group
    # This is registered early, so that it runs after the program's hooks, which may make a barrier.
    atexit.register(_stop, "finished")
    os.register_at_fork(
        before=lambda: _helper.pause() if _helper else None,
        after_in_parent=lambda: _helper.resume() if _helper else None,
        after_in_child=lambda: globals().update(_helper=None),
    )


def _watch_captures(graph: Any) -> None:
    """Reading the recorder queries CUDA events, which would spoil another thread's capture."""

    def telling(stock: Callable[..., Any], begins: bool) -> Callable[..., Any]:
        @functools.wraps(stock)
        def method(*arguments: Any, **options: Any) -> Any:
            if _helper and begins:
                _helper.note_capture(True)
            try:
                return stock(*arguments, **options)
            finally:
                if _helper and not begins:
                    _helper.note_capture(False)

        method.tells_captures = True  # type: ignore[attr-defined]
        return method

    for name in ("capture_begin", "capture_end", "capture_end_post"):
        if (stock := vars(graph).get(name)) and not hasattr(stock, "tells_captures"):
            setattr(graph, name, telling(stock, name == "capture_begin"))


def _stop(state: RankState) -> None:
    with contextlib.suppress(Exception):
        if _helper:
            _helper.stop(state)


class Helper:
    def __init__(self, c10d: Any, given: dict[str, Any]) -> None:
        self._c10d, self._thread = c10d, _thread.get_ident()
        self._recorder = FlightRecorder()
        self._recorder.turn_on()
        # Earlier entries are of another process group. None forbids reading any.
        self._entries_after: float | None = time.time()
        number, size = launch.rank_and_size(os.environ) or (-1, -1)
        if given.get("rank", -1) >= 0 and given.get("world_size", -1) > 0:
            number, size = int(given["rank"]), int(given["world_size"])
        self._rank = Rank(number, size, os.getpid(), socket.gethostname())
        default = 600.0 if "nccl" in str(given.get("backend")) else 1800.0
        self._timeout = given["timeout"].total_seconds() if given.get("timeout") else default
        self._limit = min(settings.setting(o, None, 300) for o in ("notice_after", "exit_if_stuck"))
        self._store = _address(given.get("store"), given.get("init_method"))
        path = getattr(given.get("store"), "path", None) or given.get("init_method")
        self._job = str(self._store or path or launch.job_name(os.environ))[-200:]
        self._is_joining, self._is_started = True, False
        self._working, self._stopped = threading.RLock(), threading.Event()
        self._made, self._since = -1, time.time()
        self._status: list[tuple[int, int]] | None = None
        self._standing: Standing | None = None
        self._stream: dict[str, Any] | None = None
        self._patience = _FIRST_PATIENCE
        self._start()

    def joined(self) -> None:
        if not self._c10d.is_initialized():
            self.stop("left")
            return
        rank, size = self._c10d.get_rank(), self._c10d.get_world_size()
        self._rank = replace(self._rank, number=rank, size=size)
        self._store = _address(self._c10d._get_default_store(), None)
        self._is_joining, self._made, self._since = False, -1, time.time()
        self._start()
        if self._is_started:
            batches.start(Streams(lambda: sum(self._recorder.counts().values()), self._tell_stream))
            _watch_captures(self._c10d.torch.cuda.CUDAGraph)

    def _tell_stream(self, stream: dict[str, Any]) -> None:
        self._stream = stream
        self._post(self._rank, announce=True)

    def note_capture(self, begins: bool) -> None:
        self.pause()
        # A captured send is recorded and never ends, and its events may be freed. So entries from
        # before are left out, and from now on only a long pause is worth the risk of a reading.
        self._entries_after, self._standing = None if begins else time.time(), None
        self._patience = LONGEST_PATIENCE
        self.resume()

    def _start(self) -> None:
        if self._rank.size > 1:
            self._post(self._rank, announce=True)
            if not self._is_started:
                self._is_started = True
                # Such a thread is not in threading.enumerate(), whose threads programs join.
                _thread.start_new_thread(self._run, ())

    def pause(self) -> None:
        """Wait until the thread is out of torch's code, whose locks a fork would copy."""
        self._working.acquire(timeout=_STOP_WAIT)

    def resume(self) -> None:
        with contextlib.suppress(RuntimeError):
            self._working.release()

    def stop(self, state: RankState) -> None:
        self.pause()
        self._stopped.set()
        self.resume()
        if self._is_started:
            error = sys.exc_info()[1] or getattr(sys, "last_value", None)
            self._rank = _with_error(self._rank, error) if error else self._rank
            # A rank may have done its part of a collective in which others still wait.
            if 0 < len(counts := self._recorder.counts()) <= _MOST_GROUPS:
                self._rank = replace(self._rank, counts=counts)
            self._post(replace(self._rank, state=state, loaders=batches.counts()), announce=True)

    def _run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        with contextlib.suppress(Exception):  # Without the helper, the stacks still tell.
            while not self._stopped.wait(max(0.01, min(_LONGEST_TICK, self._timeout / 20))):
                with self._working:
                    if not self._stopped.is_set():
                        self._check()

    def _check(self) -> None:
        now, counts = time.time(), self._recorder.counts()
        if (timeout := self._recorder.shortest_timeout()) and timeout != self._timeout:
            self._timeout = timeout
            self._post(self._rank, announce=True)
        made, haste = sum(counts.values()), min(self._timeout / 8, self._limit / 4)
        status = self._recorder.status() if made == self._made else None
        if made != self._made or (self._status is not None and status != self._status):
            stood, self._made, self._since = now - self._since, made, now
            if self._standing:
                # Following that pause was in vain, so let others like it pass.
                self._standing = None
                self._patience = min(max(self._patience, 2 * stood), LONGEST_PATIENCE)
                self._post(_with_error(self._rank, self._handled_error()))
        self._status = status
        if now - self._since < min(self._patience, haste):
            return
        rank = replace(self._rank, counts=counts, loaders=batches.counts())
        if self._is_joining:
            rank = standing.joining(rank, self._thread, now - self._since, self._timeout)
        else:
            self._standing = self._standing or Standing(self._recorder, status, self._since)
            rank = self._standing.see(rank, self._thread, self._timeout, haste, self._entries_after)
        self._post(_with_error(rank, self._handled_error()), stands=True)
        timeout = (rank.call and rank.call.timeout) or self._timeout
        if rank.call and (rank.call.waited or 0) >= min(3.0, timeout / 10, self._limit / 2):
            watchdog.send("rank", json.dumps([self._job, None]))

    def _handled_error(self) -> BaseException | None:
        found: Any = sys._current_exceptions().get(self._thread)
        return found[1] if isinstance(found, tuple) else found  # type: ignore[no-any-return]

    def _post(self, rank: Rank, stands: bool = False, announce: bool = False) -> None:
        note = {
            "rank": asdict(rank),
            "standing_at": time.time() if stands else None,
            "made": self._made,
            "joined": not self._is_joining,
            "timeout": self._timeout,
            "store": self._store,
            "stream": self._stream,
        }
        notes.post("rank", note)
        if announce:  # The watchdog keeps this, since a note ends with its process.
            watchdog.send("rank", json.dumps([self._job, note]))


def _with_error(rank: Rank, error: BaseException | None) -> Rank:
    if error is None:
        return rank
    text = collectives.error_text(type(error).__name__)
    frames = standing.frames_of(list(traceback.walk_tb(error.__traceback__))[::-1])
    return replace(rank, error=text, raised_at=users_frame(frames)) if text else rank


def _address(store: Any, method: str | None) -> tuple[str, int] | None:
    """Where the job's TCPStore is, if it has one whose protocol the watchdog speaks."""
    if sys.modules["torch"].__version__.startswith(("1.", "2.0.", "2.1.")):
        return None
    if store is not None:
        while hasattr(store, "underlying_store"):
            store = store.underlying_store
        return (store.host, store.port) if hasattr(store, "port") else None
    url, port = urlparse(method or "env://"), os.environ.get("MASTER_PORT", "")
    if url.scheme == "env" and port.isdecimal() and os.environ.get("MASTER_ADDR"):
        return os.environ["MASTER_ADDR"], int(port)
    return (url.hostname, url.port) if url.scheme == "tcp" and url.hostname and url.port else None
