"""The warnings of wrong data. `stock` names what does the same."""

from __future__ import annotations

from unstuck._core.frames import Frame
from unstuck._core.paths import without_keys
from unstuck._os.stacks import with_its_file
from unstuck._report.text import place, plural
from unstuck._wrong_data.evidence import Drew, Shared


def line(where: Frame | None) -> str:
    return place(with_its_file(where)) if where else ""


def generator(drew: Drew, user: str) -> str:
    if drew.type_name:
        return f"{without_keys(drew.path)}, a {drew.type_name} used by {user},"
    return f"{drew.path}'s global generator, used by {user},"


def shared(used: Shared, user: str, stock: str, set_up: str) -> list[str]:
    opening = f"help: open it in {set_up} or at first use in the worker"
    path = without_keys(used.path)
    if used.kind == "shared_offset":
        return [
            f"{path} ({used.target}), used by {user}, was opened before the fork, so all"
            f" workers share one file offset and can read each other's data (as with {stock})",
            line(used.where),
            f"{opening}, or read with os.pread",
        ]
    return [
        f"{path}, a connection to {used.target} used by {user}, was opened before the fork, so"
        f" all workers talk through it and can get each other's answers (as with {stock})",
        line(used.where),
        opening,
    ]


def same_draws_in_pool(drew: Drew, function: str) -> list[str]:
    return [
        f"{generator(drew, function)} draws the same random numbers in every worker, so tasks"
        " repeat each other (as with Python's own pools)",
        line(drew.where),
        "help: give each task a seed of its own, and draw from numpy.random.default_rng(seed)",
    ]


def not_sharded(dataset: str, lanes: int) -> list[str]:
    return [
        f"the IterableDataset {dataset} is not sharded: all {lanes} workers yield the same samples,"
        f" so each comes {lanes} times (as with torch's loader)",
        "help: in __iter__, keep every nth sample or file, going by get_worker_info()",
    ]


def repeated_generator(drew: Drew, dataset: str) -> list[str]:
    return [
        f"{generator(drew, dataset)} draws the same random numbers in every worker, and"
        " repeats them each epoch (as with torch's loader)",
        line(drew.where),
        _seeding_help(drew),
    ]


def repeated_epoch(drew: Drew, dataset: str) -> list[str]:
    cause = "it moves only in workers" if drew.type_name else "worker_init_fn seeds it the same way"
    return [
        f"{generator(drew, dataset)} draws the same random numbers in every epoch: {cause},"
        " and each epoch starts new ones (as with torch's loader)",
        line(drew.where),
        _seeding_help(drew),
    ]


def _seeding_help(drew: Drew) -> str:
    other = "use the global generators" if drew.type_name else "leave it as torch has seeded it"
    return f"help: seed it in worker_init_fn from get_worker_info().seed, or {other}"


def same_order(sampler: str, loop: Frame | None) -> list[str]:
    return [
        f"a shuffling {sampler} is never told the epoch, so every epoch has the same order, and"
        " each rank the same samples (as with torch's loader)",
        line(loop),
        "help: call sampler.set_epoch(epoch) before each epoch, or make it with shuffle=False",
    ]


def stale_attribute(path: str, dataset: str, where: Frame, has_changed: bool = True) -> list[str]:
    change = "has changed" if has_changed else "is changed by set_epoch()"
    return [
        f"{without_keys(path)} {change}, but persistent workers keep the copy of {dataset} that"
        " they started with, and read the old value (as with torch's loader)",
        place(where),
        "help: pass persistent_workers=False, or keep the value in a multiprocessing.Value or in a"
        " tensor after share_memory_()",
    ]


def idle_workers(loaders: int, workers: int, made: Frame | None) -> list[str]:
    return [
        f"{loaders} earlier loaders from one line still hold {plural(workers, 'idle worker')}:"
        " persistent workers last for as long as anything refers to their loader (as in torch)",
        line(made),
        "help: make the loader once and reuse it, drop the old ones, or pass"
        " persistent_workers=False",
    ]


def stop_iteration(doing: str, where: Frame | None) -> list[str]:
    return [
        f"StopIteration was raised {doing}; a for loop takes it for the end of the epoch, and drops"
        " the remaining batches (as with torch's loader)",
        line(where),
        "help: give next() a default in __getitem__, or raise another exception",
    ]
