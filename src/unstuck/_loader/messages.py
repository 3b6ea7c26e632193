"""Sentences about a loader's lanes, datasets and items."""

from __future__ import annotations

import signal
import sys

from unstuck._core.events import Death
from unstuck._core.frames import Frame
from unstuck._report.text import duration, location, place, plural, size
from unstuck._supervisor import messages
from unstuck._wrong_data import messages as common
from unstuck._wrong_data.evidence import Drew

_SEEDING = "draw randomness from torch, random or numpy.random, or seed from get_worker_info().seed"
_STATE = "keep no state between items, or use StatefulDataLoader and the dataset's state_dict()"
_NO_REPLAY = (
    "pass seed_per_item=True if items keep no state, or use StatefulDataLoader and give the"
    " dataset state_dict() and load_state_dict()"
)


def process_name(lanes: list[int]) -> str:
    return f"worker {lanes[0]}" if len(lanes) == 1 else f"workers {'+'.join(map(str, lanes))}"


def replaced(name: str, death: Death, doing: str) -> list[str]:
    where = f" ({location(death.where)})" if death.where else ""
    return [f"{messages.died(name, death, doing)}{where}; a replacement takes over where it was"]


def in_torchs_words(death: Death) -> str:
    """Scripts and log alerts match the sentence that torch raises."""
    worker = f"DataLoader worker (pid {death.pid})"
    if death.code < 0 and sys.platform != "win32":
        return f"{worker} is killed by signal: {signal.strsignal(-death.code)}."
    return f"{worker} exited unexpectedly with exit code {death.code}."


def kept_dying(name: str, death: Death, doing: str, times: int, index: str | None) -> list[str]:
    lines = [
        messages.died(name, death, doing, times),
        messages.place_of(death),
        in_torchs_words(death),
    ]
    if index and not death.out_of_memory:
        lines.append(
            f'help: run dataset[{index}] on its own to reproduce it, or pass on_error="skip"'
        )
    elif not (advice := messages.cause_advice(death)):
        lines.append("help: num_workers=0 runs the same code in this process, under a debugger")
    else:
        lines.append(advice)
    return lines


def crash_cause(death: Death, timeout: float | None) -> str:
    return (
        f"timed out after {timeout:g} s"
        if timeout
        else f"its worker {messages.how_it_ended(death)}"
    )


def stream_differs(lane: int, position: int, error: str | None = None) -> list[str]:
    if error:
        return [
            f"worker {lane} cannot be restored: read again, its batch {position} raised {error}"
        ]
    return [
        f"worker {lane} cannot be restored: read again, its stream gave other data at its batch"
        f" {position}, so going on would lose some samples and repeat others",
        f"help: make the stream repeatable: {_SEEDING}",
    ]


def history_gone(lane: int) -> list[str]:
    return [
        f"worker {lane} cannot be restored: the record of its stream no longer reaches its start",
        "help: use StatefulDataLoader, and give the dataset state_dict() and load_state_dict()",
    ]


def dataset_differs(
    lane: int, position: int, only_state: bool, error: str | None = None
) -> list[str]:
    found = (
        "its dataset holds state that could not be restored"
        if only_state
        else f"read again, its batch {position} raised {error}"
        if error
        else f"read again, its batch {position} differs, so this dataset does not repeat itself"
    )
    return [
        f"worker {lane} could not be restored exactly: {found}",
        "the epoch goes on with each index once, but its values may differ from an undisturbed run",
        "" if error else f"help: for exact recovery, {_STATE if only_state else _SEEDING}",
    ]


def unchecked(who: str, what: str) -> list[str]:
    return [
        f"{who} may not have been restored exactly: {what}",
        "all that can be seen is as it was; if that part changes as items are read, values may"
        " differ from an undisturbed run",
        f"help: {_NO_REPLAY}",
    ]


def replaying(who: str, done: int, total: int, seconds_left: float, what: str) -> list[str]:
    left = duration(seconds_left)
    return [
        f"restoring {who}: {done:,} of {total:,} batches read again, about {left} left",
        what and f"a shortcut would not be sure to give the same batches: {what}",
        what and f"help: {_NO_REPLAY}",
    ]


def lanes_share(lanes: int, processes: int) -> list[str]:
    return [
        f"{lanes} workers share {plural(processes, 'process')}, as UNSTUCK_MAX_WORKERS asks",
        "each has its own dataset and random streams. Native state and that of installed libraries"
        " is shared and unchecked; so is large data that your code only seems to read",
    ]


def recycled(name: str, memory: int, limit: int) -> list[str]:
    return [f"{name} holds {size(memory)}, over max_memory ({size(limit)}), and is recycled"]


def cannot_recycle(name: str, memory: int, limit: int) -> list[str]:
    return [
        f"{name} holds {size(memory)} as soon as it is restored, over max_memory ({size(limit)});"
        " it is no longer recycled, since that cannot help without changing results",
        "help: raise max_memory, or pass seed_per_item=True, which leaves nothing to restore",
    ]


def cannot_share(reason: str) -> list[str]:
    return [
        f"these workers cannot share a process without changing results: {reason}",
        "help: allow a process for each (see UNSTUCK_MAX_WORKERS and memory), or lower num_workers",
    ]


def not_sharded(dataset: str, lanes: int) -> list[str]:
    return [
        f"the IterableDataset {dataset} is not sharded: all {lanes} workers yield the same samples,"
        f" so each comes {lanes} times (as with torch's loader)",
        "help: in __iter__, keep every nth sample or file, going by get_worker_info()",
    ]


def repeated_generator(drew: Drew, dataset: str) -> list[str]:
    return [
        f"{common.generator(drew, dataset)} draws the same random numbers in every worker, and"
        " repeats them each epoch (as with torch's loader)",
        common.line(drew.where),
        _seeding_help(drew),
    ]


def repeated_epoch(drew: Drew, dataset: str) -> list[str]:
    cause = "it moves only in workers" if drew.type_name else "worker_init_fn seeds it the same way"
    return [
        f"{common.generator(drew, dataset)} draws the same random numbers in every epoch: {cause},"
        " and each epoch starts new ones (as with torch's loader)",
        common.line(drew.where),
        _seeding_help(drew),
    ]


def _seeding_help(drew: Drew) -> str:
    other = "use the global generators" if drew.type_name else "leave it as torch has seeded it"
    return f"help: seed it in worker_init_fn from get_worker_info().seed, or {other}"


def same_order(sampler: str, loop: Frame | None) -> list[str]:
    return [
        f"a shuffling {sampler} is never told the epoch, so every epoch has the same order, and"
        " each rank the same samples (as with torch's loader)",
        common.line(loop),
        "help: call sampler.set_epoch(epoch) before each epoch, or make it with shuffle=False",
    ]


def stale_attribute(path: str, dataset: str, where: Frame, has_changed: bool = True) -> list[str]:
    change = "has changed" if has_changed else "is changed by set_epoch()"
    return [
        f"{path} {change}, but persistent workers keep the copy of {dataset} that they started"
        " with, and read the old value (as with torch's loader)",
        place(where),
        "help: pass persistent_workers=False, or keep the value in a multiprocessing.Value or in a"
        " tensor after share_memory_()",
    ]


def idle_workers(loaders: int, workers: int, made: Frame | None) -> list[str]:
    return [
        f"{loaders} earlier loaders from one line still hold {plural(workers, 'idle worker')}:"
        " persistent workers last for as long as anything refers to their loader (as in torch)",
        common.line(made),
        "help: make the loader once and reuse it, drop the old ones, or pass"
        " persistent_workers=False",
    ]


def stop_iteration(doing: str, where: Frame | None) -> list[str]:
    return [
        f"StopIteration was raised {doing}; a for loop takes it for the end of the epoch, and drops"
        " the remaining batches (as with torch's loader)",
        place(where) if where else "",
        "help: give next() a default in __getitem__, or raise another exception",
    ]


def retried(index: str, cause: str) -> list[str]:
    return [f"read item {index} again after {cause}"]


def stood_in(batch: int, index: str) -> list[str]:
    return [f"batch {batch} has no good item, so it holds item {index} of another batch instead"]


def stream_unverified() -> list[str]:
    return [
        "the stream was read again up to where it was saved, but that could not be checked: it"
        " draws from the random generators that training draws from too",
        "help: use workers, or give the dataset state_dict() and load_state_dict()",
    ]


def sampler_differs() -> list[str]:
    return [
        "this epoch cannot be resumed: the sampler gives other indices than in the saved run",
        "help: build it as it was (same seed, rank and count of ranks); if it keeps state, or"
        " draws from a generator that training uses, give it state_dict() and load_state_dict()",
    ]


def loaded_after_iter() -> list[str]:
    return [
        "load_state_dict() was called after this iterator was made",
        "help: call iter(loader) again, or start a new for loop, to go on from the loaded state",
    ]


def slow_starts(seconds: float, of: float) -> list[str]:
    return [
        f"starting DataLoader workers has taken {seconds:.0f} s, {seconds / of:.0%} of this run:"
        " each new worker imports your modules again",
        "help: keep a loader's workers with persistent_workers=True, or let them serve later epochs"
        " and loaders with reuse_workers=True (--reuse-workers), if what they cache stays valid",
    ]
