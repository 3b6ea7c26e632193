"""joblib's backend "unstuck"."""

from __future__ import annotations

import contextlib
import io
import multiprocessing
import os
import pickle
import threading
from collections import ChainMap
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import cloudpickle
from joblib import _memmapping_reducer as memmapping
from joblib import _parallel_backends as backends

from unstuck._os import limits
from unstuck._pools.executor import ProcessPoolExecutor

_Reducers = dict[type, Callable[[Any], Any]]
_MEMMAP_OPTIONS = ("max_nbytes", "mmap_mode")
_IDLE_LIFE = 60.0  # seconds; scikit-learn makes many calls in a row, and a start costs seconds


class Backend(backends.AutoBatchingMixin, backends.ParallelBackendBase):  # type: ignore[misc]
    """Like joblib's default: fresh interpreters, functions by value, large arrays memory-mapped."""

    supports_retrieve_callback = True
    supports_inner_max_num_threads = True
    _executor: ProcessPoolExecutor | None = None
    _files: Any = None

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning: give 1 or more, or -1")
        if n_jobs is None or (self.nesting_level and not self.in_main_thread()):
            return 1
        return n_jobs if n_jobs > 0 else max(1, limits.usable_cores() + 1 + n_jobs)

    def configure(self, n_jobs: int | None = 1, parallel: Any = None, **options: Any) -> int:
        count = self.effective_n_jobs(n_jobs)
        if count == 1:
            raise backends.FallbackToBackend(
                backends.SequentialBackend(nesting_level=self.nesting_level)
            )
        self.parallel, self._count = parallel, count
        options = {**self.backend_kwargs, **options}
        self._initializer = options.get("initializer"), tuple(options.get("initargs", ()))
        self._files = memmapping.TemporaryResourcesManager(options.get("temp_folder"))
        self._reducers = memmapping.get_memmapping_reducers(
            temp_folder_resolver=self._files.resolve_temp_folder_name,
            unlink_on_gc_collect=False,
            **{name: options[name] for name in _MEMMAP_OPTIONS if name in options},
        )[0]
        self._start_workers()
        return count

    def _start_workers(self) -> None:
        threads = self._prepare_worker_env(self._count)
        self._key = self._count, self._initializer, {**os.environ, **threads}, os.getcwd()
        self._executor = _spare.take(self._key)
        if self._executor is None:
            context = multiprocessing.get_context("spawn")  # OpenMP does not survive a fork.
            self._executor = ProcessPoolExecutor(self._count, context, *self._initializer)
            # Libraries size their thread pools as they load.
            self._executor._options.variables = threads

    def submit(self, func: Any, callback: Any = None) -> Future[bytes]:
        assert self._executor
        try:
            future = self._executor.submit(_run_batch, _dump(func, self._reducers))
        except Exception as error:  # On a callback's thread, nobody would see it raised.
            future = Future()
            future.set_exception(error)
        if callback:
            future.add_done_callback(callback)
        return future

    def retrieve_result_callback(self, out: Future[bytes]) -> Any:
        return pickle.loads(out.result())

    def abort_everything(self, ensure_ready: bool = True) -> None:
        executor, self._executor = self._executor, None
        if executor:
            executor.kill_workers()
        if ensure_ready:
            self._start_workers()

    def terminate(self) -> None:
        executor, self._executor = self._executor, None
        if executor:
            _spare.keep(self._key, executor)
        if self._files:
            self._files._clean_temporary_resources(force=True)
            self._files = None
        self.reset_batch_stats()


class _Spare:
    """The last call's workers, kept for a while for a call that would start the same ones."""

    def __init__(self) -> None:
        self._kept: list[tuple[object, ProcessPoolExecutor, threading.Timer]] = []

    def keep(self, key: object, executor: ProcessPoolExecutor) -> None:
        self.discard()
        timer = threading.Timer(_IDLE_LIFE, self.discard)
        timer.name, timer.daemon = "unstuck-joblib", True
        self._kept.append(((os.getpid(), key), executor, timer))
        with contextlib.suppress(RuntimeError):  # No thread starts while the interpreter exits.
            timer.start()

    def take(self, key: object) -> ProcessPoolExecutor | None:
        try:
            kept_key, executor, timer = self._kept.pop()
        except IndexError:
            return None
        timer.cancel()
        with contextlib.suppress(ValueError):  # Arrays in `initargs` cannot be compared.
            if kept_key == (os.getpid(), key) and not executor._broken:
                return executor
        return None  # An executor ends when it is dropped.

    def discard(self) -> None:
        self.take(None)


_spare = _Spare()


def _dump(thing: object, reducers: _Reducers) -> bytes:
    """Pickle by value each time, so that a worker from an earlier call sees today's globals."""
    table = ChainMap(reducers, cloudpickle.Pickler.dispatch_table)

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        dispatch_table = table

    stream = io.BytesIO()
    Pickler(stream, pickle.HIGHEST_PROTOCOL).dump(thing)
    return stream.getvalue()


def _run_batch(batch: bytes) -> bytes:
    results = pickle.loads(batch)()
    return _dump(results, memmapping.get_memmapping_reducers()[1])
