"""Every use of a name that torch keeps private.

It can be imported whatever torch lacks. `MISSING` then names that, and nothing else here is used.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import os
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import DataLoader, dataloader

_missing: list[str] = []


def _find(path: str, otherwise: Any = None) -> Any:
    """`path` is below torch: a module, a colon, and the attributes to follow from there."""
    module, _, attributes = path.partition(":")
    try:
        found = importlib.import_module(f"torch.{module}".rstrip("."))
        return functools.reduce(getattr, filter(None, attributes.split(".")), found)
    except (ImportError, AttributeError):
        _missing.append(attributes or module)
        return otherwise


def _expect(path: str, names: str) -> None:
    """Attributes of instances cannot be looked up, but the code that sets them names them."""
    code = getattr(inspect.unwrap(_find(path)), "__code__", None)
    _missing.extend(name for name in names.split() if not code or name not in code.co_names)


_Base: Any = _find("utils.data.dataloader:_BaseDataLoaderIter")
_WithWorkers: Any = _find("utils.data.dataloader:_MultiProcessingDataLoaderIter", object)
_stock_get_iterator: Any = _find("utils.data:DataLoader._get_iterator")
IterDataPipe, MapDataPipe = _find("utils.data:IterDataPipe"), _find("utils.data:MapDataPipe")
graph_settings = _find("utils.data.graph_settings")
pin_memory, worker = _find("utils.data._utils.pin_memory"), _find("utils.data._utils.worker")
collate_functions: dict[Any, Callable[..., Any]] = _find(
    "utils.data._utils.collate:default_collate_fn_map", {}
)
stock_stack: Callable[..., Any] = _find("utils.data._utils.collate:collate_tensor_fn")
is_profiling: Callable[[], bool] = _find("autograd:_profiler_enabled")
for _path in (
    ":UntypedStorage._new_shared",
    "_utils:KeyErrorMessage",
    "utils.data:DataLoader._index_sampler",
    "utils.data.dataloader:_DatasetKind.Iterable",
    "utils.data.dataloader:_sharding_worker_init_fn",
    "utils.data.graph_settings:apply_random_seed",
    "utils.data.graph_settings:apply_sharding",
    "utils.data._utils.pin_memory:pin_memory",
    "utils.data._utils.worker:WorkerInfo",
    "utils.data._utils.worker:_worker_info",
    "utils.data.dataloader:_DatasetKind.create_fetcher",
):
    _find(_path)
_expect(
    "utils.data.dataloader:_BaseDataLoaderIter.__init__",
    "_IterableDataset_len_called _auto_collation _base_seed _collate_fn _dataset _dataset_kind"
    " _drop_last _index_sampler _num_yielded _pin_memory _pin_memory_device _rank _sampler_iter"
    " _shared_seed _world_size",
)
_expect("utils.data.dataloader:_BaseDataLoaderIter._reset", "_sampler_iter _num_yielded")
_expect("utils.data.dataloader:_BaseDataLoaderIter.__next__", "_next_data")
MISSING = _missing[0] if _missing else None
_thread = threading.local()


def warn_of_unknown_torch() -> None:
    from unstuck import _settings as settings

    lines = _unknown_torch(torch.__version__, str(MISSING))
    settings.reporter("DataLoader", None, None).warn_once("unknown_torch", lines)


class StockIterator(_WithWorkers):  # type: ignore[misc]
    """The frame of torch's iterator: its seeds, its sampler, and what frameworks call on it.

    They look for this base class before they shut workers down. None of its machinery runs.
    """

    def open(self, loader: Any) -> None:
        """Draws the epoch's seeds, as torch does."""
        _Base.__init__(self, loader)
        self.dataset, self.collate_fn = self._dataset, self._collate_fn
        self.is_iterable = self._dataset_kind == dataloader._DatasetKind.Iterable
        self.is_batched, self.drops_last = self._auto_collation, self._drop_last
        self.index_sampler, self.base_seed = self._index_sampler, self._base_seed
        self.pins = self._pin_memory
        self.worker_init_fn = loader.worker_init_fn
        if isinstance(self.dataset, (IterDataPipe, MapDataPipe)):
            self.worker_init_fn = functools.partial(
                dataloader._sharding_worker_init_fn,
                loader.worker_init_fn,
                self._world_size,
                self._rank,
            )

    def shard_in_process(self) -> None:
        if isinstance(self.dataset, (IterDataPipe, MapDataPipe)):
            graph_settings.apply_sharding(self.dataset, self._world_size, self._rank)

    def restart_sampler(self, loader: Any) -> None:
        _Base._reset(self, loader)

    @property
    def indices(self) -> Iterator[Any]:
        return self._sampler_iter  # type: ignore[no-any-return]

    @property
    def shared_seed(self) -> int | None:
        return self._shared_seed

    def adopt_seeds(self, base_seed: int, shared_seed: int | None) -> None:
        """Take the seeds of an epoch that is being resumed."""
        self.base_seed = self._base_seed = base_seed
        self._shared_seed = shared_seed
        seed_datapipe(self.dataset, shared_seed)

    @property
    def yielded(self) -> int:
        return self._num_yielded

    @yielded.setter
    def yielded(self, count: int) -> None:
        self._num_yielded: int = count

    def __next__(self) -> Any:
        # torch's own __next__ costs a tenth of a small batch. It matters to a profiler, and to a
        # stream that outruns its length.
        if is_profiling() or self._IterableDataset_len_called is not None:
            return _Base.__next__(self)
        batch = self.next_batch()
        self._num_yielded += 1
        return batch

    def _next_data(self) -> Any:
        return self.next_batch()

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        self.next_epoch(loader)

    def _shutdown_workers(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # torch's __del__ may call this after every module's globals are gone.
        if not is_finalizing():
            self.shut_down()

    @property
    def _workers(self) -> list[Any]:
        return self.worker_handles()

    def pin(self, batch: Any) -> Any:
        return pin_memory.pin_memory(batch, self._pin_memory_device)

    def next_batch(self) -> Any:
        raise NotImplementedError

    def next_epoch(self, loader: Any) -> None:
        raise NotImplementedError

    def shut_down(self) -> None:
        raise NotImplementedError

    def worker_handles(self) -> list[Any]:
        raise NotImplementedError


class HookedLoader:
    """Gives a public name to the method through which every iterator is made."""

    def make_iterator(self) -> Any:
        raise NotImplementedError

    if not MISSING:

        def _get_iterator(self) -> Any:
            return self.make_iterator()

    elif not TYPE_CHECKING:

        def __iter__(self):
            warn_of_unknown_torch()
            return super().__iter__()

    def forget_iterator(self) -> None:
        """Make a persistent loader start new workers at its next epoch."""
        self._iterator: Any = None


def warn_of_worker_count(loader: Any) -> None:
    """Warn as torch does in each epoch: from its module, by which programs filter warnings."""

    def check(loader: Any) -> None:
        loader.check_worker_number_rationality()

    if loader.num_workers and isinstance(loader, DataLoader):
        types.FunctionType(check.__code__, vars(dataloader))(loader)


def stock_iterator(loader: Any) -> Any:
    return _stock_get_iterator(loader)


_KNOWN_ARGUMENTS = {
    *("dataset", "batch_size", "shuffle", "sampler", "batch_sampler", "num_workers", "collate_fn"),
    *("pin_memory", "drop_last", "timeout", "worker_init_fn", "multiprocessing_context"),
    *("generator", "prefetch_factor", "persistent_workers", "pin_memory_device", "in_order"),
}
# The code of torch's that our engine replaces, by its path below torch.utils.data
_FETCHERS = (
    "_utils.fetch._MapDatasetFetcher",
    "_utils.fetch._IterableDatasetFetcher",
    "dataloader._DatasetKind",
)
_REPLACED = (
    *_FETCHERS,
    "_utils.worker._worker_loop",
    "_utils.worker._generate_state",
    "_utils.worker.ExceptionWrapper",
    "_utils.worker.ManagerWatchdog",
    "_utils.signal_handling._set_worker_signal_handlers",
    "_utils.pin_memory._pin_memory_loop",
    "dataloader._SingleProcessDataLoaderIter",
    "dataloader._MultiProcessingDataLoaderIter",
)
_HOMES = tuple(
    os.path.dirname(file) + os.sep for file in (torch.__file__, os.path.dirname(__file__))
)


def unknown_argument(loader: Any) -> str | None:
    """Name an argument of a newer torch, if this loader may have been given it."""
    constructor: Any = DataLoader.__init__ if isinstance(loader, DataLoader) else None
    while type(constructor) is types.FunctionType:
        signature = inspect.signature(constructor, follow_wrapped=False)
        for name, parameter in list(signature.parameters.items())[1:]:
            is_named = parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            is_default = vars(loader).get(name, parameter) is parameter.default
            if is_named and not is_default and name not in _KNOWN_ARGUMENTS:
                return name
        constructor = getattr(constructor, "__wrapped__", None)
    return None


def patched_part(paths: tuple[str, ...] = _REPLACED) -> str | None:
    """Name a part of torch's loader that the program has changed, and that we would not run."""
    for path in paths:
        with contextlib.suppress(AttributeError):  # This torch has no such part.
            if not _is_unchanged(functools.reduce(getattr, path.split("."), torch.utils.data)):
                return path.rpartition(".")[2]
    return None


def _is_unchanged(part: Any) -> bool:
    part = part.__func__ if type(part) in (staticmethod, classmethod) else part
    if type(part) is types.FunctionType:
        return part.__code__.co_filename.startswith(_HOMES)
    if isinstance(part, type):
        members = [m for base in part.__mro__[:-1] for m in vars(base).values()]
        return part.__module__.startswith("torch.") and all(map(_is_unchanged, members))
    is_code = callable(part) or type(part) is functools.partialmethod
    return type(part) is types.BuiltinFunctionType or not is_code


def patched_fetcher(iterable: bool, *arguments: Any) -> Any:
    """Make torch's fetcher if the program has changed it, as it may in worker_init_fn too."""
    if not patched_part(_FETCHERS):
        return None
    kinds: Any = dataloader._DatasetKind
    return kinds.create_fetcher(kinds.Iterable if iterable else kinds.Map, *arguments)


def route_iterators(
    patch: Callable[[Any, str, Any], None], make: Callable[[Callable[[Any], Any], Any], Any]
) -> None:
    """Have `make(stock's way, loader)` make the iterator of every loader that has no own way."""
    before = DataLoader._get_iterator
    patch(DataLoader, "_get_iterator", functools.wraps(before)(lambda self: make(before, self)))


def index_sampler(loader: Any) -> Any:
    return loader._index_sampler


def kept_iterator(loader: Any) -> Any:
    """That of a persistent loader that has been iterated, or else None."""
    return getattr(loader, "_iterator", None)


def is_iterable_kind(loader: Any) -> bool:
    if MISSING:
        return isinstance(loader.dataset, torch.utils.data.IterableDataset)
    return bool(loader._dataset_kind == dataloader._DatasetKind.Iterable)


def seed_datapipe(dataset: Any, seed: int | None) -> Any:
    # The seed first: asking an abstract class writes to all its subclasses, which a fork copies.
    if seed is None or not isinstance(dataset, IterDataPipe):
        return dataset
    return graph_settings.apply_random_seed(dataset, torch.Generator().manual_seed(seed))


def name_worker_process() -> None:
    if name := getattr(torch.multiprocessing, "_set_thread_name", None):
        name("pt_data_worker")


def worker_info(lane: int, lanes: int, seed: int, dataset: Any) -> Any:
    return worker.WorkerInfo(id=lane, num_workers=lanes, seed=seed, dataset=dataset)


def set_worker_info(info: Any) -> None:
    worker._worker_info = info


class _WhileThreadsNeedIt:
    """A change to torch, which is taken back when the last thread that asked for it has ended."""

    def __init__(self, make: Callable[[], Callable[[], None]]) -> None:
        """`make` makes the change, and returns what undoes it."""
        self._make = make
        self._mine, self._lock, self._threads = threading.local(), threading.RLock(), 0
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._lock._at_fork_reinit)  # type: ignore[attr-defined]

    def ask(self) -> None:
        if not hasattr(self._mine, "token"):
            with self._lock:
                if not self._threads:
                    self._undo = self._make()
                self._threads += 1
            # Any object serves as the token, since it only has to die with the thread.
            self._mine.token = token = threading.Event()
            weakref.finalize(token, self._leave, os.getpid()).atexit = False

    def _leave(self, pid: int) -> None:
        # A fork ends the other threads too, perhaps while one of them holds the lock.
        if pid == os.getpid():
            with self._lock:
                self._threads -= 1
                if not self._threads:
                    self._undo()


@_WhileThreadsNeedIt
def _info_by_thread() -> Callable[[], None]:
    """get_worker_info() reads one global, and users have imported the function by name. So it
    keeps its identity, and gets code that looks at the calling thread first."""
    function = worker.get_worker_info
    code, defaults = function.__code__, function.__defaults__
    function.__defaults__ = (_thread,)
    function.__code__ = eval("lambda thread: getattr(thread, 'info', _worker_info)").__code__

    def undo() -> None:
        function.__code__, function.__defaults__ = code, defaults

    return undo


@_WhileThreadsNeedIt
def _storage_by_thread() -> Callable[[], None]:
    storage: Any = torch.UntypedStorage
    stock, own = storage._new_shared, vars(storage).get("_new_shared")

    def new_shared(cls: type, size: int, *, device: Any = "cpu") -> Any:
        ours = getattr(_thread, "allocate", None)
        return ours(size) if ours and str(device) == "cpu" else stock(size, device=device)

    def undo() -> None:
        if own is None:
            del storage._new_shared
        else:
            storage._new_shared = own

    storage._new_shared = classmethod(new_shared)
    return undo


def set_thread_worker_info(info: Any) -> None:
    _thread.info = info
    _info_by_thread.ask()


def allocate_batches_with(allocate: Callable[[int], Any] | None) -> None:
    """In this thread, replace the storage in /dev/shm that collation asks for in a worker."""
    _thread.allocate = allocate
    _storage_by_thread.ask()


def job_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def count_of_collectives() -> int:
    world: Any = torch.distributed.group.WORLD
    return int(world._get_sequence_number_for_group())


def key_error_text(text: str) -> str:
    """KeyError shows the repr of its argument, which would make a traceback one long line."""
    return torch._utils.KeyErrorMessage(text)


def _unknown_torch(version: str, missing: str) -> list[str]:
    return [
        f"torch {version} has no {missing}, so loaders run on torch's own workers, unguarded",
        "help: use a newer unstuck, or a version of torch that its docs/platforms.md lists",
    ]
