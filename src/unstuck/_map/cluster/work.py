"""On a Dask worker: runs one chunk, and says where it is."""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from distributed import Worker, get_worker
from distributed.utils import sync

from unstuck._ipc import blame, slot
from unstuck._ipc.failure import Failure
from unstuck._map.cluster.pickling import dumps, failure_of
from unstuck._worker.tasks import CHUNK_SECONDS, run_some

LAST_START = 1.0  # seconds, after which a chunk hands its other items back
_KEPT_FOR = 60.0  # seconds without a chunk, after which a function is dropped


@dataclass
class Answer:
    """`trouble` names what would not unpickle, if that is what `failure` is about."""

    results: list[Any]
    failure: Failure | None = None
    seconds: float = 0.0
    trouble: str = ""


class _Refused(BaseException):
    """The chunk was begun before, or its map has ended."""


@dataclass
class _Job:
    """What the threads of one worker share."""

    function: Callable[[Any], Any] | None = None
    loading: threading.Lock = field(default_factory=threading.Lock)
    running: dict[str, slot.Fields] = field(default_factory=dict)  # each chunk's progress slot
    finished: deque[str] = field(default_factory=lambda: deque(maxlen=64))
    used: float = 0.0
    _turn: threading.Condition = field(default_factory=threading.Condition)
    _suspects: set[str] = field(default_factory=set)

    @contextlib.contextmanager
    def admit(self, key: str, suspect: bool) -> Iterator[slot.Fields]:
        """A suspect runs alone, or its neighbours would share the blame for the next death."""
        with self._turn:
            if suspect:
                self._suspects.add(key)
            self._turn.wait_for(lambda: not (self.running if suspect else self._suspects))
            fields = self.running[key] = slot.Fields()
        try:
            yield fields
        finally:
            with self._turn:
                self.remove(key)
                self.used = time.monotonic()

    def remove(self, key: str) -> None:
        with self._turn:
            self.running.pop(key, None)
            self._suspects.discard(key)
            self._turn.notify_all()


_jobs: dict[tuple[str, str], _Job] = {}  # by worker too: a process may hold several
_jobs_lock = threading.Lock()


def run_chunk(name: str, key: str, data: bytes, suspect: bool) -> bytes | None:
    """A pickled Answer; None if it may not run. A `suspect` was on a worker that was lost."""
    worker = get_worker()
    with _jobs_lock:
        job = _jobs.setdefault((worker.address, name), _Job())
        job.used = time.monotonic()
    try:
        with job.admit(key, suspect) as fields:
            claim = functools.partial(_claim, worker, name, key, job)
            answer = _pickled(_answer(worker, name, job, data, fields, claim, suspect))
            job.finished.append(key)
            return answer
    except _Refused:
        return None
    finally:
        worker.loop.add_callback(worker.loop.call_later, _KEPT_FOR + 1, _drop_idle_jobs)


def _claim(
    worker: Worker, name: str, key: str, job: _Job, offset: int | None, loading: bool
) -> None:
    facts = {
        "worker": worker.id,
        "address": worker.address,
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "thread": threading.get_ident(),
        "alone": offset is not None or worker.state.nthreads == 1,
        "offset": offset,
        "loading": loading,
    }
    ask = worker.scheduler.unstuck_claim
    if not sync(worker.loop, ask, job=name, key=key, facts=facts, finished=list(job.finished)):
        raise _Refused


def _answer(
    worker: Worker,
    name: str,
    job: _Job,
    data: bytes,
    fields: slot.Fields,
    claim: Callable[[int | None, bool], None],
    suspect: bool,
) -> Answer:
    first, loading = 0 if suspect else None, job.function is None
    claim(first, loading)
    with job.loading:
        if job.function is None:
            _drop_ended_jobs(worker)
            payload = sync(worker.loop, worker.scheduler.unstuck_function, job=name)
            if payload is None:
                raise _Refused
            try:
                job.function = pickle.loads(payload)
            except BaseException as error:
                # Even a SystemExit is caught, since it would end the worker.
                return Answer([], failure_of(error), trouble="function")
    if loading:
        claim(first, False)
    function = job.function
    try:
        items = pickle.loads(data)
    except BaseException as error:
        return Answer([], failure_of(error), trouble="item")

    def claiming_each(item: Any) -> Any:
        if offset := fields.ticks - 1:
            claim(offset, False)
        return function(item)

    results: list[Any] = []
    started, raised = time.perf_counter(), None
    while len(results) < len(items) and raised is None:
        if results and time.perf_counter() - started > LAST_START - CHUNK_SECONDS:
            break
        fields.task_ticks = len(results)
        more, raised = run_some(
            claiming_each if suspect else function, items[len(results) :], fields
        )
        results += more
    if isinstance(raised, _Refused):
        raise raised
    failure = None if raised is None else failure_of(raised)
    return Answer(results, failure, time.perf_counter() - started)


def _pickled(answer: Answer) -> bytes:
    try:
        return dumps(answer)
    except Exception:
        for place, result in enumerate(answer.results):
            try:
                with blame.explaining(result, "result"):
                    dumps(result)
            except Exception as refusal:
                return _pickled(Answer(answer.results[:place], failure_of(refusal), answer.seconds))
        raise


def _drop_idle_jobs() -> None:
    with _jobs_lock:
        for name, job in list(_jobs.items()):
            if not job.running and time.monotonic() - job.used > _KEPT_FOR:
                del _jobs[name]


def _drop_ended_jobs(worker: Worker) -> None:
    """Drops the functions of ended maps, which would pile up when maps follow quickly."""
    with _jobs_lock:
        known = {name for address, name in _jobs if address == worker.address}
    for name in known.difference(sync(worker.loop, worker.scheduler.unstuck_jobs)):
        with _jobs_lock:
            _jobs.pop((worker.address, name), None)


def abandon(address: str, name: str, key: str) -> None:
    """No other chunk is to wait for this one, which may never end."""
    if job := _jobs.get((address, name)):
        job.remove(key)


def offset_of(address: str, name: str, key: str) -> int | None:
    """Which item a chunk is on: -1 before the first, and None if it is not running."""
    job = _jobs.get((address, name))
    fields = job and job.running.get(key)
    return fields.ticks - 1 if fields else None
