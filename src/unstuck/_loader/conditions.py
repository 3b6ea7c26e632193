"""Which changes a loader is open to, for the advice."""

from __future__ import annotations

import itertools
import multiprocessing
import sys
from typing import Any

from unstuck._core.paths import without_keys
from unstuck._inspect.walk import ObjectWalk
from unstuck._loader import private
from unstuck._loader.options import Options

# Guesses in seconds, for a loader that has never started a worker
_FORK, _SPAWN = 0.03, (0.5 if sys.platform == "linux" else 3.0)
_MANY_ROWS, _ROWS_WEIGHED = 10_000, 20
_spawned_for: set[str] = set()  # the names of the datasets' classes


def choices(loader: Any, options: Options, context: Any, is_new: bool) -> dict[str, Any]:
    """Fields of the advice's `Epoch`. `is_new` says that this is the loader's first epoch."""
    method = _start_method(context)
    restarts = bool(loader.num_workers) and not (loader.persistent_workers or options.threads)
    spawns, kind = restarts and method == "spawn", type(loader.dataset).__qualname__
    is_remade = spawns and is_new and kind in _spawned_for
    _spawned_for.update([kind] * spawns)
    # A stream that has never had two workers may not shard, and more would repeat its items.
    is_fixed = private.is_iterable_kind(loader) and loader.num_workers < 2
    is_capped = options.processes_for(loader.num_workers + 1) <= loader.num_workers
    return {
        "on_threads": options.threads,
        "new_worker": _FORK if method == "fork" else _SPAWN,
        "can_persist": restarts and not is_remade,
        "can_reuse": is_remade and not options.reuse_workers,
        "can_resize": not (options.auto or is_fixed or is_capped),
        "needs_workers": bool(options.needs_a_worker or loader.worker_init_fn),
        "can_use_threads": not (
            options.seed_per_item or options.item_timeout or options.max_memory
        ),
        "restarts": not loader.persistent_workers,
    }


def for_workers(loader: Any) -> dict[str, Any]:
    """The given arguments that torch refuses with no workers, and their defaults."""
    defaults = {"multiprocessing_context": None, "persistent_workers": False}
    given = {name: value for name, value in defaults.items() if getattr(loader, name, None)}
    has_prefetch = getattr(loader, "prefetch_factor", None) not in (None, 2)
    return given | ({"prefetch_factor": None} if has_prefetch else {})


def _start_method(context: Any) -> str:
    if context is not multiprocessing:
        return str(context.get_start_method())
    # Asking outright would fix the method, and set_start_method() would then raise.
    return str(context.get_start_method(allow_none=True) or context.get_all_start_methods()[0])


def largest_list(dataset: Any) -> tuple[str, int]:
    """The attribute that holds most in plain Python objects, and about how many bytes."""
    walk, found = ObjectWalk({"dataset": dataset}, 1000, 0), []
    for path, rows, *_ in walk.sampled:
        if type(rows) in (list, tuple) and len(rows) >= _MANY_ROWS and path.startswith("dataset"):
            few = rows[:: len(rows) // _ROWS_WEIGHED]
            weight = sum(_size(row, 4) for row in few) * len(rows) // len(few)
            found.append((without_keys(path), weight))
    return max(found, key=lambda pair: pair[1], default=("", 0))


def _size(thing: Any, depth: int) -> int:
    """Of the part whose reference counts reading writes to. Small numbers and keys are shared."""
    kind = type(thing)
    if kind in (list, tuple, dict) and depth:
        parts = list(itertools.islice(thing.values() if kind is dict else thing, 20))
        inside = sum(_size(part, depth - 1) for part in parts) * len(thing) // max(1, len(parts))
        return sys.getsizeof(thing) + inside
    is_own = kind in (str, bytes, float) or (kind is int and thing > 256)
    return min(sys.getsizeof(thing), 4096) if is_own else 0
