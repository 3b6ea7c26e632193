"""Sentences about restoring a lane, after a death or from a saved state."""

from __future__ import annotations

from unstuck._core.paths import without_keys
from unstuck._core.replay import DIFFERS
from unstuck._report.text import duration

_SEEDING = "draw randomness from torch, random or numpy.random, or seed from get_worker_info().seed"
_OWN_STATE = (
    "give the dataset state_dict() and load_state_dict(), which StatefulDataLoader takes as your"
    " word; they may save {} if reading leaves nothing behind that matters"
)
_NO_REPLAY = (
    "pass seed_per_item=True if items keep no state, or use StatefulDataLoader and give the"
    " dataset state_dict() and load_state_dict()"
)
_INEXACT = "help: or make the loader with exact=False, to go on with values that may differ"

SHARED_GENERATOR = "the dataset draws from a global random generator that training draws from too"
ON_THREADS = "on threads only the position is saved, and "
DRAWS = "the dataset draws from a global random generator"
MAY_DRAW = "the dataset's code could draw from a global random generator that has been used"
BUILT_OTHERWISE = "the dataset is not built as it was"
SAMPLER_CHANGES = "sampler has a list or an array that changes during an epoch"
PEEKED = "another iterator has read from the dataset during this epoch"
STATE_DIFFERS = "the dataset holds state that did not come back"


def _help(doubt: str) -> str:
    if doubt == SHARED_GENERATOR:
        return "help: use workers, or give the dataset a generator of its own"
    if doubt.startswith(ON_THREADS):
        return 'help: use worker_method="process"'
    if doubt == DIFFERS:
        return f"help: build the dataset as it was, and {_SEEDING}"
    if doubt.startswith("sampler"):
        return "help: give the sampler state_dict() and load_state_dict()"
    return f"help: {_OWN_STATE}"


def refused(doubt: str) -> list[str]:
    return [f"this run cannot be resumed exactly: {without_keys(doubt)}", _help(doubt), _INEXACT]


def will_be_refused(doubt: str) -> list[str]:
    return [
        f"load_state_dict() may refuse this loader's states, now or later in the run: {doubt}",
        _help(doubt),
        _INEXACT,
    ]


def inexact(who: str, doubt: str) -> list[str]:
    more = ", and a stream may lose or repeat samples" * (doubt == SHARED_GENERATOR)
    return [
        f"{who} may not have been restored exactly: {without_keys(doubt)}",
        f"values may differ from those of an undisturbed run{more}",
        _help(doubt),
    ]


def replay_raised(lane: int, position: int, error: str) -> list[str]:
    return [f"worker {lane} cannot be restored: read again, its batch {position} raised {error}"]


def batch_differs(who: str, position: int, iterable: bool) -> list[str]:
    harm = "lose some samples and repeat others" if iterable else "give other values"
    return [
        f"{who} cannot be restored: read again, its batch {position} differs, so going on would"
        f" {harm}",
        f"help: make the dataset repeatable: {_SEEDING}",
        ""
        if iterable
        else "help: or pass seed_per_item=True, with which nothing is replayed; a"
        " StatefulDataLoader goes on with exact=False",
    ]


def state_differs(lane: int) -> list[str]:
    return [
        f"worker {lane} cannot be restored: {STATE_DIFFERS}",
        f"help: {_OWN_STATE}",
        _INEXACT,
    ]


def history_gone(lane: int) -> list[str]:
    return [
        f"worker {lane} cannot be restored: the record of its batches no longer reaches its start",
        f"help: {_NO_REPLAY}",
    ]


def replaying(who: str, done: int, total: int, seconds_left: float, what: str) -> list[str]:
    left = duration(seconds_left)
    return [
        f"restoring {who}: {done:,} of {total:,} batches read again, about {left} left",
        what and f"a shortcut would not be sure to give the same batches: {without_keys(what)}",
        what and f"help: {_NO_REPLAY}",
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
