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
from collections.abc import Iterable
from dataclasses import asdict, replace
from datetime import timedelta
from types import FrameType
from typing import Any
from urllib.parse import urlparse

from unstuck import _settings as settings
from unstuck._core import launch
from unstuck._core.frames import Frame, Stack
from unstuck._diagnose.rules import collectives
from unstuck._diagnose.rules.collectives import RENDEZVOUS, UNNAMED, Call, Rank, State
from unstuck._ipc import notes, watchdog
from unstuck._os.stacks import own_frames, source_line, users_frame
from unstuck._watchdog.ranks import batches
from unstuck._watchdog.ranks.recorder import Recorder, Recording, timeout_of

_LONGEST_TICK = 0.5
_FIRST_PATIENCE, _LONGEST_PATIENCE = 1.5, 30.0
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


def _stop(state: State) -> None:
    with contextlib.suppress(Exception):
        if _helper:
            _helper.stop(state)


class Helper:
    def __init__(self, c10d: Any, given: dict[str, Any]) -> None:
        self._c10d, self._thread = c10d, _thread.get_ident()
        self._recorder = Recorder(c10d, time.time())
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
        self._made, self._status, self._since = -1, list[bytes](), time.time()
        self._recording: Recording | None = None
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
            batches.start()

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

    def stop(self, state: State) -> None:
        self.pause()
        self._stopped.set()
        self.resume()
        if self._is_started:
            error = sys.exc_info()[1] or getattr(sys, "last_value", None)
            self._rank = _with_error(self._rank, error) if error else self._rank
            self._post(replace(self._rank, state=state, loaders=batches.counts()), announce=True)

    def _run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        with contextlib.suppress(Exception):  # Without the helper, the stacks still tell.
            while not self._stopped.wait(max(0.01, min(_LONGEST_TICK, self._timeout / 20))):
                with self._working:
                    if not self._stopped.is_set():
                        self._check()

    def _check(self) -> None:
        now, made = time.time(), self._recorder.calls_made()
        if (timeout := self._recorder.shortest_timeout()) and timeout != self._timeout:
            self._timeout = timeout
            self._post(self._rank, announce=True)
        status = self._recorder.status() if made == self._made else []
        if made != self._made or (self._status and status != self._status):
            stood, self._made, self._since = now - self._since, made, now
            if self._recording:
                # Reading the recorder was in vain, so let pauses like this one pass.
                self._recording = None
                self._patience = min(max(self._patience, 2 * stood), _LONGEST_PATIENCE)
                self._post(_with_error(self._rank, self._handled_error()))
        self._status = status
        if now - self._since < min(self._patience, self._timeout / 8, self._limit / 4):
            return
        self._recording = recording = self._recording or self._recorder.read()
        frame, stack = _calling_frame(self._thread)
        rank = replace(
            self._rank,
            call=self._call(frame, stack, recording, now),
            where=users_frame(stack.frames),
            counts=recording.counts,
            recent=recording.recent,
            loaders=batches.counts(),
        )
        del frame  # It would keep the program's variables alive.
        self._post(_with_error(rank, self._handled_error()), standing=True)
        timeout = (rank.call and rank.call.timeout) or self._timeout
        if rank.call and now - self._since >= min(3.0, timeout / 10, self._limit / 2):
            watchdog.send("rank", json.dumps([self._job, None]))

    def _call(
        self, frame: FrameType, stack: Stack, recording: Recording, now: float
    ) -> Call | None:
        seen = collectives.call_in(stack, source_line(stack.frames[0]))
        if self._is_joining:
            seen = Call(RENDEZVOUS, users_frame(stack.frames))
        is_between_two = seen is not None and seen.operation.startswith(("send", "recv"))
        if (pending := recording.pending) and (recording.on_gpu or (seen and not is_between_two)):
            # The stack knows all_gather_object, where the recorder has only its parts.
            is_same = seen and seen.where == pending.where and not collectives.is_guess(seen)
            return replace(
                pending,
                operation=seen.operation if seen and is_same else pending.operation,
                where=pending.where or users_frame(stack.frames),
                waited=now - recording.since,
                timeout=_own_timeout(frame) or pending.timeout,
            )
        if seen is None or (recording.counts and seen.inside and collectives.is_guess(seen)):
            return None
        peer = _peer(frame) if is_between_two else None
        # Only torch's own waits are sure to be for other ranks.
        timeout = None if seen.operation == UNNAMED and not seen.inside else self._timeout
        if not self._is_joining and stack.is_at(collectives.C10D):
            group = frame.f_locals.get("group") or self._c10d.GroupMember.WORLD
            timeout = _own_timeout(frame) or timeout_of(group) or timeout
        return replace(seen, peer=peer, waited=now - self._since, timeout=timeout)

    def _handled_error(self) -> BaseException | None:
        found: Any = sys._current_exceptions().get(self._thread)
        return found[1] if isinstance(found, tuple) else found  # type: ignore[no-any-return]

    def _post(self, rank: Rank, standing: bool = False, announce: bool = False) -> None:
        note = {
            "rank": asdict(rank),
            "standing_at": time.time() if standing else None,
            "made": self._made,
            "joined": not self._is_joining,
            "timeout": self._timeout,
            "store": self._store,
        }
        notes.post("rank", note)
        if announce:  # The watchdog keeps this, since a note ends with its process.
            watchdog.send("rank", json.dumps([self._job, note]))


def _calling_frame(thread: int) -> tuple[FrameType, Stack]:
    """Of the thread that joined the group, or of one that makes a collective for it."""
    frames = sys._current_frames()
    del frames[_thread.get_ident()]  # It would make a cycle, which keeps all the others alive.
    frame = frames.get(thread) or frames[threading.main_thread().ident or 0]
    stack = Stack(_frames(traceback.walk_stack(frame)))
    others = (Stack(_frames(traceback.walk_stack(f)), ident=ident) for ident, f in frames.items())
    other = collectives.awaited_thread(stack, others)
    return (frames[other.ident], other) if other else (frame, stack)


def _frames(walk: Iterable[tuple[FrameType, int]]) -> tuple[Frame, ...]:
    return own_frames(Frame(f.f_code.co_filename, line or 0, f.f_code.co_name) for f, line in walk)


def _with_error(rank: Rank, error: BaseException | None) -> Rank:
    if error is None:
        return rank
    first = next(iter(error.args), "")
    text = collectives.error_text(type(error).__name__, first if type(first) is str else "")
    frames = _frames(list(traceback.walk_tb(error.__traceback__))[::-1])
    return replace(rank, error=text, raised_at=users_frame(frames)) if text else rank


def _peer(frame: FrameType) -> int | None:
    """The other rank of torch's send or recv, which gloo does not record."""
    if frame.f_code.co_name not in ("send", "recv"):
        return None
    peer = frame.f_locals.get("src", frame.f_locals.get("dst"))
    return peer if type(peer) is int else None


def _own_timeout(frame: FrameType) -> float | None:
    """The `timeout=` of torch's barriers, which replaces that of the group."""
    if frame.f_code.co_name not in ("barrier", "monitored_barrier"):
        return None
    timeout = frame.f_locals.get("timeout")
    return timeout.total_seconds() if type(timeout) is timedelta else None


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
