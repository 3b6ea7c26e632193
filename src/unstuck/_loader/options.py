"""A loader's settings for one iterator: its arguments, then the environment, then defaults."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from unstuck import _settings as settings
from unstuck._loader import private
from unstuck._report.output import Reporter
from unstuck._settings import setting
from unstuck.errors import OptionError

_OURS = [
    "notice_after",
    "quiet",
    "on_event",
    "retries",
    "retry_on",
    "on_error",
    "max_errors",
    "item_timeout",
    "max_memory",
    "max_processes",
    "seed_per_item",
    "worker_method",
    "read_ahead",
    "reuse_workers",
    "profile",
]


@dataclass
class Options:
    reporter: Reporter
    notice_after: float
    timeout: float
    prefetch: int
    retries: int
    retry_on: tuple[type[BaseException], ...]
    skip: bool
    max_errors: int
    item_timeout: float | None
    max_memory: int | None
    max_processes: int | str | None  # a count, or settings.AUTO
    seed_per_item: bool
    threads: bool
    auto: bool
    read_ahead: bool
    reuse_workers: bool
    profile: bool

    @property
    def replays(self) -> bool:
        """Whether the user has said that items may be read again."""
        return bool(self.retries or self.skip or self.max_memory)

    @property
    def fits_processes(self) -> bool:
        """Whether memory may decide how many processes run."""
        return self.auto or self.max_processes == settings.AUTO

    def processes_for(self, workers: int) -> int:
        cap = self.max_processes
        return min(workers, cap) if isinstance(cap, int) else workers

    @property
    def needs_a_worker(self) -> bool:
        """These options rely on ending a worker, which the main process cannot be."""
        return bool(self.skip or self.item_timeout or self.max_memory or self.timeout)

    @property
    def act_in_process(self) -> bool:
        """Whether they change anything for a loader with no workers."""
        is_observed = self.profile or self.reporter.trace
        return bool(self.skip or self.seed_per_item or self.retry_on or is_observed)


def options_of(loader: Any, own: bool, auto: bool = False) -> Options:
    """Only a loader that is our `own` has attributes for our options."""
    given = {name: getattr(loader, name, None) if own else None for name in _OURS}
    iterable = private.is_iterable_kind(loader)
    retry_on = given["retry_on"] or ()
    retry_on = tuple(retry_on) if isinstance(retry_on, (tuple, list)) else (retry_on,)
    if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in retry_on):
        raise OptionError(f"retry_on must be exception types, not {given['retry_on']!r}")
    if loader.num_workers > settings.MOST_WORKERS:
        raise OptionError(f"num_workers must be at most {settings.MOST_WORKERS}")
    # A variable is meant for whichever loaders it can apply to; an argument is checked below.
    needs_processes = auto or any(given[n] for n in ("item_timeout", "max_memory", "seed_per_item"))
    method = given["worker_method"] or ("process" if needs_processes else None)
    per_item = given["seed_per_item"]
    per_item = False if per_item is None and method == "thread" and loader.num_workers else per_item
    options = Options(
        settings.reporter("DataLoader", given["quiet"], given["on_event"]),
        settings.notice_after(given["notice_after"]),
        loader.timeout,
        getattr(loader, "prefetch_factor", None) or 2,
        setting("retries", given["retries"], 2 if retry_on else 0),
        retry_on,
        setting("on_error", given["on_error"]) == "skip" and not iterable,
        setting("max_errors", given["max_errors"], 100),
        setting("item_timeout", given["item_timeout"]),
        setting("max_memory", given["max_memory"]),
        _max_processes(given["max_processes"]),
        (auto or setting("seed_per_item", per_item, False)) and not iterable,
        setting("worker_method", method) == "thread" and loader.num_workers > 0,
        auto,
        setting("read_ahead", given["read_ahead"], auto),
        setting("reuse_workers", given["reuse_workers"], False),
        settings.profiles(given["profile"]),
    )
    _refuse_conflicts(given, options, iterable, loader.num_workers)
    return options


def _max_processes(given: object) -> Any:
    if given is None:
        return setting("max_workers")
    return settings.checked("max_workers", given, "max_processes")


def _refuse_conflicts(
    given: dict[str, Any], options: Options, iterable: bool, workers: int
) -> None:
    by_index = {
        'on_error="skip"': given["on_error"] == "skip",
        "retry_on": options.retry_on,
        "seed_per_item": given["seed_per_item"],
        'num_workers="auto"': options.auto,
    }
    for name in [name for name, asked in by_index.items() if asked and iterable]:
        raise OptionError(f"{name} needs a map-style dataset: a stream's items have no index")
    for name in ("item_timeout", "max_memory"):
        if given[name] is not None and (options.threads or not workers):
            raise OptionError(f"{name} needs worker processes, since only a process can be ended")
    if options.threads and options.seed_per_item:
        raise OptionError("seed_per_item needs worker processes: threads share their random state")
