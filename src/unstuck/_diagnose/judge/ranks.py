"""Which ranks the others wait for, and why. The work is linear in the number of ranks."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from unstuck._core.stalls import Fate
from unstuck._diagnose.collectives import RENDEZVOUS, UNNAMED
from unstuck._diagnose.known import BACKWARD, FORWARD
from unstuck._diagnose.snapshot import Call, Rank

# So long must ranks have waited before their facts, read at different moments, are compared.
SETTLED_SECONDS = 5.0
_NEED_EQUAL_SHAPES = ("all_reduce", "reduce", "broadcast", "all_gather")
_GONE = ("dead", "finished", "left")
_AT_WORK = ("busy", "working")
_WORST_FIRST = (*_GONE, "stopped", "deadlocked", "starved", "waiting", "unknown", *_AT_WORK)

Kind = Literal["late", "silent", "behind", "different", "shapes", "receive", "send", "together"]


@dataclass(frozen=True)
class RankWait:
    """Some ranks wait for others."""

    kind: Kind
    size: int
    waiting: tuple[Rank, ...]  # those that wait for the late ones come first
    late: tuple[Rank, ...] = ()  # the worst first
    silent: tuple[int, ...] = ()  # awaited ranks of which nothing is known
    proven: bool = False  # It can end only in the timeout.
    passed: tuple[Rank, ...] = ()  # with the call that they made in place of the awaited one
    parted: tuple[Rank, ...] = ()  # with an earlier call, which they made from different lines
    raised: tuple[Rank, ...] = ()  # ranks that left the others' path through an exception
    uneven: Mapping[int, tuple[int, bool]] | None = None  # batches, and whether that was all
    skipped: tuple[Rank, ...] = ()  # ranks that are past a batch whose backward pass others wait in
    likely_uneven: bool = False  # It looks like one of those two, but there are no counts.
    others_work: bool = False  # Some rank that is in no collective is not seen to stand.
    is_doubtful: bool = False  # Some rank that seems to wait may be at work.
    behind: tuple[Rank, ...] = ()  # in a collective that the rest of its group has ended

    @property
    def calls(self) -> list[Call]:
        return [rank.call for rank in self.waiting if rank.call]

    @property
    def waited(self) -> float:
        return max(call.waited or 0.0 for call in self.calls)

    @property
    def first_to_time_out(self) -> Call | None:
        timed = (call for call in self.calls if call.timeout)
        return min(timed, key=lambda call: call.time_left or 0.0, default=None)

    @property
    def verdict(self) -> str:
        if self.proven:
            return "deadlocked"
        if self.late and self.late[0].state == "stopped":
            return "starved"
        if not self.late and (self.is_doubtful or all(c.operation == UNNAMED for c in self.calls)):
            return "unknown"  # A GPU that is at work looks the same.
        seen = self.late and self.late[0].state == "running" and self.late[0].verdict != "unknown"
        return self.late[0].verdict if seen else "waiting"

    @property
    def fate(self) -> Fate:
        """A rank of which nothing is known may be at work, and so may the network."""
        if self.proven or self.verdict == "deadlocked":
            return "dead"
        if self.verdict != "waiting" or self.others_work or self.is_doubtful:
            return "open"
        if self.late and self.late[0].state in ("running", "dead"):
            return (
                "stuck"
                if self.late[0].state == "dead" or self.late[0].verdict == "waiting"
                else "open"
            )
        # What a GPU waits for may have been sent already, and lie behind a long computation.
        if any(call.on_gpu and call.certainty != "sure" for call in self.calls):
            return "open"
        is_named = all(call.operation != UNNAMED for call in self.calls)
        is_cycle = is_named and self.kind in ("different", "receive", "send")
        return "stuck" if self.late or is_cycle else "open"

    @property
    def culprits(self) -> list[int]:
        ranks = self.raised or self.skipped or self.late or self.behind
        return [rank.number for rank in ranks] or list(self.silent)

    @property
    def ends_in_time(self) -> bool:
        """Whether the slowest rank's loop should end well before the timeout."""
        call, needs = self.first_to_time_out, self.slowest and self.slowest.seconds_left
        return bool(call and needs and needs[1] < (call.time_left or 0) / 2)

    @property
    def slowest(self) -> Rank | None:
        """The late rank that needs longest, if all of them are seen to advance."""
        if self.verdict != "working":
            return None
        return max(self.late, key=lambda rank: (rank.seconds_left or (math.inf,))[0])


def judge(ranks: Sequence[Rank]) -> RankWait | None:
    """None if no rank waits for another."""
    meetings: dict[object, list[Rank]] = defaultdict(list)
    for rank in sorted(ranks, key=lambda rank: rank.number):
        for call in (rank.call, *rank.queued) if rank.call else ():
            meetings[_meeting(rank.number, call)].append(replace(rank, call=call))
    if not meetings:
        return None
    size = max(rank.size for rank in ranks)
    # Two watchdogs may report one rank, as after a restart.
    known = {rank.number: rank for rank in sorted(ranks, key=lambda rank: bool(rank.call))}
    free = (r for r in ranks if not r.call and r.state in ("running", "left"))
    others_work = any(rank.verdict not in ("waiting", "deadlocked") for rank in free)
    wait = _wait(list(meetings.values()), known, size)
    is_doubtful = any(rank.call and rank.call.certainty == "possible" for rank in ranks)
    return _with_cause(replace(wait, others_work=others_work, is_doubtful=is_doubtful))


def _meeting(number: int, call: Call) -> object:
    """The same for calls that pair with each other."""
    if call.peer is not None:
        return (number, call.peer) if call.operation.startswith("send") else (call.peer, number)
    return call.group, call.number or call.operation


def _wait(meetings: list[list[Rank]], known: Mapping[int, Rank], size: int) -> RankWait:
    waiting = tuple(rank for _, rank in sorted(known.items()) if rank.call)
    for meeting in meetings:
        if mismatch := _mismatch(meeting, known, size):
            return replace(mismatch, waiting=_first(meeting, waiting))
    late: dict[int, Rank] = {}
    silent: set[int] = set()
    direct: list[Rank] = []
    full: list[list[Rank]] = []
    proven = False
    for meeting in meetings:
        call = meeting[0].call
        assert call
        awaited = _awaited(call, {rank.number for rank in meeting}, known, size)
        silent.update(number for number in awaited if number not in known)
        absent = [known[number] for number in awaited if number in known and not known[number].call]
        if call.number or call.peer is not None:
            proven = proven or any(_will_never_come(rank, call) for rank in absent)
        elif call.operation != RENDEZVOUS:
            # The group is unknown, and a rank that is done may simply not belong to it.
            absent = [rank for rank in absent if rank.state not in ("finished", "left")] or absent
        late.update((rank.number, rank) for rank in absent)
        direct += meeting if absent else []
        full += [] if awaited else [meeting]
    if late:
        direct.sort(key=lambda rank: bool(rank.call and rank.call.certainty == "possible"))
        worst = tuple(sorted(late.values(), key=_badness))
        return RankWait("late", size, _first(direct, waiting), worst, tuple(sorted(silent)), proven)
    if silent:
        return RankWait("silent", size, waiting, silent=tuple(sorted(silent)))
    if behind := _behind(meetings, size):
        return RankWait("behind", size, _first(behind, waiting), behind=behind)
    calls = [rank.call for rank in waiting if rank.call]
    is_sure = not full and all(call.certainty == "sure" for call in calls)
    operations = {call.operation.partition("_")[0] for call in calls}
    if operations in ({"recv"}, {"send"}) and not full:
        return RankWait(
            "send" if "send" in operations else "receive", size, waiting, proven=is_sure
        )
    # Until each rank has read its recorder, some give a call's number and some do not.
    is_alike = len({(call.operation, call.where) for call in calls}) == 1
    if is_alike and (full or not all(call.number for call in calls)):
        return RankWait("together", size, waiting)
    # Data may be moving between some ranks, while the rest wait for those.
    if full and (call := full[0][0].call) and (call.group or call.peer is not None):
        return RankWait("together", size, _first(full[0], waiting))
    is_exact = all(call.number or call.peer is not None for call in calls)
    return RankWait("different", size, waiting, proven=is_sure and is_exact)


def _behind(meetings: list[list[Rank]], size: int) -> tuple[Rank, ...]:
    """The ranks whose oldest unfinished collective all others of the group are past."""
    of_group: dict[str, list[tuple[Call, list[Rank]]]] = defaultdict(list)
    for meeting in meetings:
        if (call := meeting[0].call) and call.number:
            of_group[call.group].append((call, meeting))
    found = []
    for stages in of_group.values():
        call, last = min(stages, key=lambda stage: stage[0].number or 0)
        seen = {rank.number for _, meeting in stages for rank in meeting}
        if len(stages) > 1 and len(last) == 1 and seen.issuperset(_members(call, size)):
            found += last
    return _first(found, ())


def _mismatch(meeting: list[Rank], known: Mapping[int, Rank], size: int) -> RankWait | None:
    """Compares what the members of a group made as their collective of this number."""
    first, present = meeting[0].call, {rank.number for rank in meeting}
    if not (first and first.number):
        return None
    absent = [number for number in _members(first, size) if number not in present]
    # A rank that sent less than the others expect may have ended the collective, and gone on.
    passed = tuple(
        replace(known[number], call=call)
        for number in absent
        for call in (known[number].recent if number in known else ())
        if (call.group, call.number) == (first.group, first.number)
    )
    calls = [rank.call for rank in (*meeting, *passed) if rank.call]
    if len({call.recorded_as for call in calls}) > 1:
        parted = _parting([*meeting, *passed], first.group, first.number)
        return RankWait("different", size, (), passed=passed, parted=parted, proven=True)
    is_compared = first.recorded_as in _NEED_EQUAL_SHAPES and len(passed) == len(absent)
    if is_compared and len({_amounts(call.shapes) for call in calls}) > 1:
        return RankWait("shapes", size, (), passed=passed, proven=True)
    return None


def _amounts(shapes: str) -> tuple[tuple[str, int], ...]:
    """Each tensor's type and number of elements, which is all that has to agree."""
    tensors = re.findall(r"(\w*)\[([\d, ]*)\]", shapes)
    return tuple((kind, math.prod(map(int, re.findall(r"\d+", sizes)))) for kind, sizes in tensors)


def _parting(ranks: Sequence[Rank], group: str, number: int) -> tuple[Rank, ...]:
    """A stray collective pairs with any of its kind, and the ranks hang only in a later one."""
    earlier: dict[int, list[Rank]] = defaultdict(list)
    for rank in ranks:
        for call in rank.recent:
            if call.group == group and call.number and call.number < number and call.where:
                earlier[call.number].append(replace(rank, call=call))
    for _, made in sorted(earlier.items()):
        if len({rank.call and rank.call.where for rank in made}) > 1:
            return tuple(made)
    return ()


def _members(call: Call, size: int) -> Iterable[int]:
    return (number for run in call.members or [(0, size, 1)] for number in range(*run))


def _awaited(call: Call, present: set[int], known: Mapping[int, Rank], size: int) -> list[int]:
    members = _members(call, size) if call.peer is None else [call.peer]
    absent = [number for number in members if number not in present]
    # A collective that does not block lets a rank enter it and go on.
    return [n for n in absent if n not in known or not _has_entered(known[n], call)] or absent


def _will_never_come(rank: Rank, call: Call) -> bool:
    if rank.state not in _GONE or _has_entered(rank, call):
        return False
    if not call.on_gpu:
        return True
    # A send returns at once, so a rank may leave before its data has been taken.
    is_counted = call.group.partition(":")[0] in (rank.counts or {})
    return bool(call.number) and (is_counted or rank.state == "dead")


def _has_entered(rank: Rank, call: Call) -> bool:
    counts = rank.counts or {}
    made = counts.get(call.group, counts.get(call.group.partition(":")[0], 0))
    return bool(call.number and made >= call.number)


def _first(ranks: Iterable[Rank], everyone: Iterable[Rank]) -> tuple[Rank, ...]:
    found: dict[int, Rank] = {}
    for rank in (*ranks, *everyone):
        found.setdefault(rank.number, rank)
    return tuple(found.values())


def _badness(rank: Rank) -> tuple[int, int]:
    return _WORST_FIRST.index(rank.verdict if rank.state == "running" else rank.state), rank.number


def _with_cause(wait: RankWait) -> RankWait:
    """Explains why ranks have taken different paths, where their facts tell."""
    if wait.kind not in ("late", "different"):
        return wait
    parties = [*wait.waiting, *wait.late]
    # A rank that runs on in an `except` block, say to build a missing cache, is only late.
    raised = tuple(r for r in parties if r.error and (r.call or r.verdict not in _AT_WORK))
    # A whole program may run inside an `except`, so an error that all ranks have explains nothing.
    if raised and len({rank.error for rank in parties}) > 1:
        return replace(wait, raised=raised)
    # The waiting ranks' loop is over the loader that they last took a batch from.
    loops = {i for r in wait.waiting for i, b in enumerate(r.loaders) if b.is_latest and b.taken}
    for loader in sorted(loops):
        # A late rank that has batches left is late for some other reason.
        has_more = any(b.taken for rank in wait.late for b in rank.loaders[loader : loader + 1])
        if not has_more and (uneven := _uneven(parties, loader)):
            return replace(wait, uneven=uneven)
    # A late rank that still runs may yet come to its backward pass.
    if any(rank.state not in ("finished", "left") for rank in wait.late):
        return wait
    backward = [rank for rank in parties if rank.call and rank.call.inside == BACKWARD]
    others = [r for r in wait.late or parties if not r.call or r.call.inside != BACKWARD]
    if backward and (skipped := tuple(r for r in others if _is_past(r, backward[0]))):
        return replace(wait, skipped=skipped)
    in_step = any(call.inside in (BACKWARD, FORWARD) for call in wait.calls)
    outside = any(not rank.call or not rank.call.inside for rank in parties)
    return replace(wait, likely_uneven=in_step and outside and not loops)


def _uneven(ranks: Sequence[Rank], loader: int) -> dict[int, tuple[int, bool]] | None:
    """Each rank's batches in an epoch, if they differ and some rank has run out."""
    of_rank = {rank.number: b for rank in ranks for b in rank.loaders[loader : loader + 1]}
    counts = {
        number: (whole, True) if (whole := b.planned or b.length) else (b.taken, False)
        for number, b in of_rank.items()
    }
    ended = (b.length for b in of_rank.values() if b.length)
    shortest = min(ended, default=math.inf)
    return counts if any(count > shortest for count, _ in counts.values()) else None


def _is_past(rank: Rank, in_backward: Rank) -> bool:
    """Whether the rank went on from the batch for whose gradients the other one waits."""
    here, there = (r.call.where if r.call else None for r in (rank, in_backward))
    is_below = here and there and replace(here, line=there.line) == there and here.line > there.line
    for own, other in zip(rank.loaders, in_backward.loaders, strict=False):
        if other.is_latest and other.taken:
            return (own.epochs, own.taken, bool(is_below)) > (other.epochs, other.taken, False)
    return False


def is_due(wait: RankWait, limit: float) -> bool:
    """Whether to speak unasked. `limit` is how long the job may stand still."""
    is_settled = min(call.waited or 0 for call in wait.calls) >= min(limit, SETTLED_SECONDS)
    if wait.verdict == "deadlocked" and is_settled:
        return True
    if wait.verdict != "working" and wait.waited >= limit:
        return True
    call = wait.first_to_time_out
    if call is None or call.timeout is None or call.time_left is None:
        return False
    least, most = (wait.slowest and wait.slowest.seconds_left) or (0.0, math.inf)
    # The estimate is of one loop, and more work may follow it.
    share = 0.25 if most < call.time_left else 0.5
    return least > call.time_left or call.time_left <= call.timeout * share
