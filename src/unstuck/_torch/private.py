"""Every use of a name that torch keeps private."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterDataPipe, MapDataPipe, dataloader, graph_settings
from torch.utils.data._utils import collate, pin_memory, worker

_Base: Any = dataloader._BaseDataLoaderIter
_WithWorkers: Any = dataloader._MultiProcessingDataLoaderIter

collate_functions: dict[Any, Callable[..., Any]] = collate.default_collate_fn_map
stock_stack: Callable[..., Any] = collate.collate_tensor_fn
is_profiling = torch.autograd._profiler_enabled
_thread = threading.local()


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
        return self._shared_seed  # type: ignore[no-any-return]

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

    def _shutdown_workers(self) -> None:
        self.close()

    @property
    def _workers(self) -> list[Any]:
        return self.worker_handles()

    def pin(self, batch: Any) -> Any:
        return pin_memory.pin_memory(batch, self._pin_memory_device)  # type: ignore[no-untyped-call]

    def next_batch(self) -> Any:
        raise NotImplementedError

    def next_epoch(self, loader: Any) -> None:
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    def worker_handles(self) -> list[Any]:
        raise NotImplementedError


class HookedLoader:
    """Gives a public name to the method through which every iterator is made."""

    def make_iterator(self) -> Any:
        raise NotImplementedError

    def _get_iterator(self) -> Any:
        return self.make_iterator()

    def forget_iterator(self) -> None:
        """A persistent loader then starts new workers."""
        self._iterator: Any = None


_stock_get_iterator: Any = getattr(
    DataLoader._get_iterator, "__wrapped__", DataLoader._get_iterator
)


def stock_iterator(loader: Any) -> Any:
    return _stock_get_iterator(loader)


def index_sampler(loader: Any) -> Any:
    return loader._index_sampler


def is_iterable_kind(loader: Any) -> bool:
    return bool(loader._dataset_kind == dataloader._DatasetKind.Iterable)


def seed_datapipe(dataset: Any, seed: int | None) -> Any:
    if not isinstance(dataset, IterDataPipe) or seed is None:
        return dataset
    return graph_settings.apply_random_seed(dataset, torch.Generator().manual_seed(seed))


def name_worker_process() -> None:
    if name := getattr(torch.multiprocessing, "_set_thread_name", None):
        name("pt_data_worker")


def worker_info(lane: int, lanes: int, seed: int, dataset: Any) -> Any:
    return worker.WorkerInfo(id=lane, num_workers=lanes, seed=seed, dataset=dataset)


def set_worker_info(info: Any) -> None:
    worker._worker_info = info


def set_thread_worker_info(info: Any) -> None:
    """get_worker_info() reads one global, and users have imported the function by name. So it
    keeps its identity, and gets code that looks at the calling thread first."""
    _thread.info = info
    if "_unstuck_thread" not in vars(worker):
        vars(worker)["_unstuck_thread"] = _thread
        source = "lambda: getattr(_unstuck_thread, 'info', _worker_info)"
        worker.get_worker_info.__code__ = eval(source).__code__


def allocate_batches_with(allocate: Callable[[int], Any] | None) -> None:
    """In this thread, replace the storage in /dev/shm that collation asks for in a worker."""
    _thread.allocate = allocate
    storage: Any = torch.UntypedStorage
    stock = storage._new_shared
    if stock.__module__ != __name__:

        def new_shared(cls: type, size: int, *, device: Any = "cpu") -> Any:
            ours = getattr(_thread, "allocate", None)
            return ours(size) if ours and str(device) == "cpu" else stock(size, device=device)

        storage._new_shared = classmethod(new_shared)


def key_error_text(text: str) -> str:
    """KeyError shows the repr of its argument, which would make a traceback one long line."""
    return torch._utils.KeyErrorMessage(text)
