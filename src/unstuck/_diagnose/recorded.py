"""Interprets the dumps of torch's Flight Recorder: what a rank has made, and what it waits for."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from unstuck._core.frames import Frame
from unstuck._diagnose import known
from unstuck._diagnose.collectives import hidden_in, is_guess, is_transfer, runs
from unstuck._diagnose.snapshot import Call, Certainty
from unstuck._os.stacks import users_frame

Dump = dict[str, Any]
Members = Mapping[int, int]  # each rank of a group, with its number in the group
_RECENT = 3
_MOST_WAITS = 8


@dataclass(frozen=True)
class Entry:
    call: Call
    made_at: float  # by time.time()
    has_ended: bool
    is_posted: bool  # It is a transfer that the program may not wait for yet.


def blocks(backend: str) -> bool:
    return backend in known.BLOCKING_BACKENDS


def buffer_size(environment: Mapping[str, str]) -> int:
    """Under `unstuck run`."""
    given = (environment.get(name, "").strip() for name in known.RECORDERS[-1].variables)
    return next((int(n) for n in given if re.fullmatch(r"[-+]?\d{1,9}", n)), known.RECORDER_SIZE)


def has_cpp_stacks(environment: Mapping[str, str]) -> bool:
    return bool(_first_on(known.RECORDER_CPP_STACKS, environment))


def _first_on(switches: Iterable[str], environment: Mapping[str, str]) -> str:
    on = ("1", "y", "yes", "t", "true")
    return next((name for name in switches if environment.get(name, "").lower() in on), "")


def lack(version: str, backends: Iterable[str], environment: Mapping[str, str]) -> str:
    """Why `unstuck run` finds none of these back ends recorded, or "" if it finds some."""
    facts, names = known.recorder_of(version), sorted(backends)
    if not facts.variables:
        return f"torch {version} has no Flight Recorder"
    if facts.backends and not {*facts.backends} & {*names}:
        return f"torch {version} does not record {' or '.join(names) or 'this back end'}"
    if buffer_size(environment) <= 0:
        variable = next(filter(environment.get, known.RECORDERS[-1].variables))
        return f"{variable} turns torch's Flight Recorder off"
    if "nccl" in names and (variable := _first_on(known.RECORDER_SPOILERS, environment)):
        return f"{variable} makes torch's Flight Recorder unsafe to read"
    return ""


def entries(
    dumps: Iterable[Dump],
    facts: known.Recorders,
    groups: Mapping[str, Members],
    mixed: Collection[str] = (),
) -> list[Entry]:
    """Oldest first. The groups in `mixed` have several back ends, which each count apart."""
    found = [entry for dump in dumps for entry in _newest_first(dump, facts, groups, mixed)]
    found.reverse()  # Entries may have the same time.
    return sorted(found, key=lambda entry: entry.made_at)


def _newest_first(
    dump: Dump, facts: known.Recorders, groups: Mapping[str, Members], mixed: Collection[str]
) -> Iterator[Entry]:
    raws = dump.get("entries", [])[::-1]
    of_transfers = {_numbers(raw) for raw in raws if is_transfer(_name(raw))}
    batches: dict[object, bool] = {}  # whether each has ended
    ended: set[str] = set()  # groups in which a later collective has
    newer = 0
    for raw in raws:
        name, numbers = _name(raw), _numbers(raw)
        has_ended = raw["retired"] or raw["state"] == "completed"
        # NCCL gives a batch's members no events, so they never end. An entry without tensors
        # follows them, with their numbers and the state of them all.
        if name.endswith("coalesced") and not raw["input_sizes"]:
            batches[numbers] = has_ended
            if numbers in of_transfers:  # It is no collective, though it has the last one's number.
                continue
        elif numbers in batches:
            has_ended = batches[numbers]
            if not is_transfer(name):
                continue
        group, members = _group(raw, dump, groups)
        group += f":{_backend(raw)}" * (group in mixed)
        # A group's collectives end in order, so one that was overtaken has failed.
        if not is_transfer(name) and (has_ended := has_ended or group in ended):
            ended.add(group)
        number = numbers[1] if facts.numbers_agree else None
        call = Call(name, group=group, number=number, on_gpu=not blocks(_backend(raw)))
        # Only the newest and the unfinished are ever shown, and the details take time.
        if not has_ended or newer < _RECENT:
            call = _in_detail(call, raw, members)
        newer += 1
        frames = _frames(raw) if not has_ended else ()
        yield Entry(
            replace(call, number=None) if is_transfer(name) else call,
            raw["time_created_ns"] / 1e9,
            has_ended,
            is_posted=is_transfer(name) and not known.find(frames, "blocking transfer"),
        )


def _backend(raw: Dump) -> str:
    return str(raw["profiling_name"].partition(":")[0])


def _name(raw: Dump) -> str:
    name: str = raw["profiling_name"].partition(":")[2].partition(" ")[0]
    return name.replace("all_reduce_barrier", "barrier").lstrip("_").lower()


def _numbers(raw: Dump) -> tuple[Any, Any, Any]:
    return (
        raw["pg_id"],
        raw.get("collective_seq_id", raw.get("seq_id", 0)),
        raw.get("p2p_seq_id", 0),
    )


def _frames(raw: Dump) -> list[Frame]:
    return [Frame(f["filename"], f["line"], f["name"]) for f in raw.get("frames", ())]


def _group(raw: Dump, dump: Dump, groups: Mapping[str, Members]) -> tuple[str, Members]:
    if "process_group" in raw:
        return raw["process_group"][0], groups.get(raw["process_group"][0], {})
    # In 2.3 a group has only an id, which other ranks do not share.
    ranks = dump["pg_config"].get(raw["pg_id"], ())
    return str(runs(ranks)), {rank: within for within, rank in enumerate(ranks)}


def _in_detail(call: Call, raw: Dump, members: Members) -> Call:
    frames, is_reduce = _frames(raw), call.operation == "all_reduce"
    # On a GPU, gradients are reduced from autograd's own thread, which runs no Python.
    from_autograd = raw.get("frames") == [] and is_reduce and call.on_gpu
    call = replace(
        call,
        where=users_frame(frames),
        inside=known.BACKWARD if from_autograd else hidden_in(frames),
        members=runs(sorted(members)),
        timeout=raw.get("timeout_ms", 0) / 1000 or None,
    )
    if is_transfer(call.operation):  # Its name is like "nccl:recv 0<-1", in ranks of the group.
        within = re.search(r"(?:<-|->)(\d+)$", raw["profiling_name"])
        peers = (rank for rank, its in members.items() if within and its == int(within[1]))
        return replace(call, peer=next(peers, None))
    types = raw.get("input_dtypes") or [""] * 4
    shapes = (f"{t.lower()}{s}" for t, s in zip(types, raw["input_sizes"][:4], strict=False))
    # An all_gather into a list pairs with one into a tensor.
    kind = call.operation.removesuffix("_base").removesuffix("_single")
    return replace(call, recorded_as=kind, shapes=", ".join(shapes))


def counts(made: Sequence[Entry]) -> dict[str, int]:
    return {entry.call.group: entry.call.number for entry in made if entry.call.number}


def recent(made: Sequence[Entry]) -> tuple[Call, ...]:
    return tuple(replace(entry.call, members=()) for entry in made[-_RECENT:])


def waits(made: Sequence[Entry], seen: Call, since: float, is_native: bool = False) -> list[Call]:
    """What a thread may wait for that has stood `since` in the call that its stack shows.

    The likeliest comes first. `is_native` says that it only spins in some native code.
    """
    unfinished = [entry for entry in made if not entry.has_ended]
    oldest: dict[object, Entry] = {}
    for entry in unfinished:
        oldest.setdefault(_queue(entry.call), entry)
    found: list[tuple[Entry, Certainty]] = []
    if not is_guess(seen):
        own = [e for e in unfinished if _is_made_by(e.call, seen)]
        if not own:
            return []
        first = oldest.pop(_queue(own[-1].call))
        # The stack knows all_gather_object, where the recorder has only its parts.
        if first is own[-1] and not is_transfer(seen.operation):
            first = replace(first, call=replace(first.call, operation=seen.operation))
        found.append((first, "sure"))
    for entry in sorted(oldest.values(), key=lambda entry: entry.is_posted):
        if certainty := _certainty(entry, seen, is_native):
            found.append((entry, certainty))
    return [
        replace(
            entry.call,
            where=entry.call.where or seen.where,
            certainty=certainty,
            timeout=_timeout_from(since, entry),
        )
        for entry, certainty in found[:_MOST_WAITS]
    ]


def _queue(call: Call) -> object:
    """The work of one queue ends in order."""
    return (call.group, call.operation, call.peer) if is_transfer(call.operation) else call.group


def _is_made_by(call: Call, seen: Call) -> bool:
    is_alike = is_transfer(call.operation) == is_transfer(seen.operation)
    # Where torch is a checkout, its own lines pass for the user's.
    is_here = not call.where or call.where == seen.where or known.plays(call.where, "collective")
    return is_alike and is_here


def _certainty(entry: Entry, seen: Call, is_native: bool) -> Certainty | None:
    """Whether work that was begun earlier holds the thread up."""
    if entry.call.on_gpu and is_native:
        return None if entry.is_posted else "possible"
    if entry.call.on_gpu:
        return "possible" if entry.is_posted else "likely"
    is_elsewhere = bool(seen.inside) and is_transfer(entry.call.operation)
    return "likely" if seen.certainty == "likely" and not (is_native or is_elsewhere) else None


def _timeout_from(since: float, entry: Entry) -> float | None:
    """Gloo times a transfer from the wait for it, and all else is timed from its start."""
    if entry.call.timeout is None or (entry.is_posted and not entry.call.on_gpu):
        return entry.call.timeout
    return max(1.0, entry.call.timeout - max(0.0, since - entry.made_at))
