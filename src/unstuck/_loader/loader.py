"""`unstuck.DataLoader`."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from torch.utils import data

from unstuck._loader import persistent, private
from unstuck._loader.history import LoaderHistory
from unstuck._loader.iterator import LoaderIterator, context_of
from unstuck._loader.options import Options, options_of
from unstuck._loader.stats import Stats
from unstuck._os import limits
from unstuck._report.output import Event
from unstuck._report.skips import Skip
from unstuck.errors import OptionError

_Item = TypeVar("_Item", covariant=True)


class DataLoader(private.HookedLoader, data.DataLoader[_Item]):
    """torch's DataLoader: the same batches, and an epoch that finishes or says why not.

    The arguments up to `in_order` are torch's. The rest are described in docs/settings.md; each
    that is left at None is read from its `UNSTUCK_*` variable, if that is set.
    """

    # A loader that an earlier release pickled has no such attributes.
    max_processes: int | Literal["auto"] | None = None
    read_ahead: bool | None = None
    reuse_workers: bool | None = None
    profile: bool | None = None

    def __init__(
        self,
        dataset: data.Dataset[_Item],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: data.Sampler[Any] | Iterable[Any] | None = None,
        batch_sampler: data.Sampler[list[Any]] | Iterable[list[Any]] | None = None,
        num_workers: int | Literal["auto"] = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: multiprocessing.context.BaseContext | str | None = None,
        generator: Any = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        notice_after: float | None = None,
        quiet: bool | None = None,
        on_event: Callable[[Event], object] | None = None,
        retries: int | None = None,
        retry_on: type[Exception] | tuple[type[Exception], ...] = (),
        on_error: Literal["raise", "skip"] | None = None,
        max_errors: int | None = None,
        item_timeout: float | None = None,
        max_memory: int | str | None = None,
        max_processes: int | Literal["auto"] | None = None,
        seed_per_item: bool | None = None,
        worker_method: Literal["process", "thread"] | None = None,
        read_ahead: bool | None = None,
        reuse_workers: bool | None = None,
        profile: bool | None = None,
    ) -> None:
        # Frameworks rebuild a loader from its public attributes, so each is named as its argument,
        # and there are no others.
        self.notice_after, self.quiet, self.on_event = notice_after, quiet, on_event
        self.retries, self.retry_on, self.on_error = retries, retry_on, on_error
        self.max_errors, self.item_timeout, self.max_memory = max_errors, item_timeout, max_memory
        self.seed_per_item, self.worker_method = seed_per_item, worker_method
        self.read_ahead, self.reuse_workers, self.profile = read_ahead, reuse_workers, profile
        self.max_processes = max_processes
        self._history = LoaderHistory()
        self._auto = num_workers == "auto"
        if isinstance(num_workers, str):
            if not self._auto:
                raise OptionError(f'num_workers must be a number or "auto", not {num_workers!r}')
            if seed_per_item is False:
                raise OptionError('num_workers="auto" needs seed_per_item, or results would vary')
            num_workers, self.seed_per_item = limits.usable_cores(), True
        if not hasattr(num_workers, "__index__"):
            raise OptionError(f'num_workers must be a whole number or "auto", not {num_workers!r}')
        # torch before 2.6 does not have this.
        newer: dict[str, Any] = {} if in_order else {"in_order": False}
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            **newer,
        )
        self._options()
        if persistent_workers:
            persistent.note_origin(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_journal" in state:  # Release 0.1.0 pickled the history under this name.
            self._history = vars(self).pop("_journal")

    def _options(self) -> Options:
        return options_of(self, own=True, auto=self._auto)

    def make_iterator(self) -> Any:
        # Our iterator runs even with no workers, so that there are statistics.
        if not self.num_workers:
            return LoaderIterator(self, self._options(), self._history)
        return iterator_for(self, self._options(), self._history)

    def check_worker_number_rationality(self) -> None:
        """torch's warning counts a process for each worker."""
        if self.worker_method != "thread" and self.max_processes is None:
            super().check_worker_number_rationality()

    @property
    def skipped(self) -> list[Skip]:
        """The items that `on_error="skip"` has left out, over all epochs."""
        return self._history.skipped

    def stats(self) -> Stats:
        """Where the time has gone so far. Print it."""
        return self._history.meter.stats()

    if TYPE_CHECKING:

        def __iter__(self) -> Iterator[Any]: ...  # type: ignore[override]


def why_left_to_stock(loader: Any, options: Options) -> str | None:
    if not loader.num_workers:
        return None if options.act_in_process else "it has no workers"
    process = context_of(loader).Process
    if not (isinstance(process, type) and issubclass(process, multiprocessing.process.BaseProcess)):
        return "its multiprocessing_context does not start ordinary processes"
    return None


def iterator_for(loader: Any, options: Options, history: LoaderHistory) -> Any:
    if why_left_to_stock(loader, options):
        return private.stock_iterator(loader)
    return LoaderIterator(loader, options, history)
