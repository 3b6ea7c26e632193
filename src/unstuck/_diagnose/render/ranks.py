"""Words a wait between ranks. It fits one screen, however many ranks there are."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence

from unstuck._diagnose.collectives import RENDEZVOUS, is_guess, only_waits, runs
from unstuck._diagnose.judge.job import grouped
from unstuck._diagnose.judge.ranks import RankWait
from unstuck._diagnose.render import rank_advice
from unstuck._diagnose.snapshot import Call, Rank
from unstuck._report.text import duration, file_and_line, location, place, plural

# Each of these says why nothing is known of some ranks.
NOT_HERE = "not seen on this machine: on another one, or ended"
ASKED = "no answer through the store: the host is gone, or nothing runs there under `unstuck run`"
STORE_GONE = "the job's store does not answer, so no other machine could be asked"
NO_STORE = "the job has no TCPStore within reach, so no other machine could be asked"
NO_JUDGE = "the machine that gathered the answers has fallen silent"

NO_RANK_YET = "torchrun waits at the rendezvous for a machine that has not joined; no rank runs yet"
START_THE_OTHERS = (
    "start it on as many machines as --nnodes says, each with its own --node-rank, and check that"
    " all can reach the same --master-addr or --rdzv-endpoint"
)

_UNITS = {"s": "seconds", "min": "minutes", "h": "hours"}
_MOST_GROUPS = 4
_MOST_PARTS = 8
_MOST_HOPS = 8


def lines(wait: RankWait, why_silent: str = NOT_HERE) -> list[str]:
    helps = [f"help: {line}" for line in advice(wait, why_silent)]
    return [summary(wait), *details(wait, why_silent), *helps]


def summary(wait: RankWait) -> str:
    first = _headed(wait)
    waits = f"{_do(first, 'waits', 'wait')} in {_call(first[0].call)}"
    match wait.kind:
        case "late":
            return f"{waits} for {named(wait.late)}{_fate(wait)}"
        case "silent":
            return f"{waits}, and nothing is known of {named(wait.silent)}"
        case "behind":
            what = _call(wait.behind[0].call) if len(wait.behind) == 1 else "a collective"
            return f"{_do(wait.behind, 'has', 'have')} not ended {what} that the others are past"
        case "together" if call := next(filter(only_waits, wait.calls[:1]), None):
            at = f" ({file_and_line(call.where)})" if call.where else ""
            return f"{_do(first, 'waits', 'wait')} for work begun earlier{at}, and no rank is late"
        case "together":
            return f"{waits}, and no rank is missing from it"
        case "shapes":
            return f"ranks call {_operation(first[0].call)} with different shapes"
        case "receive":
            return f"{named(wait.waiting)} each wait to receive, and none sends"
        case "send":
            return f"{named(wait.waiting)} each wait to send, and none receives"
        case "different" if wait.raised and all(map(rank_advice.is_leaving, wait.raised)):
            return f"{_do(wait.raised, 'is', 'are')} on the way out, and a collective holds that up"
        case "different" if wait.raised:
            return (
                f"{_do(wait.raised, 'has', 'have')} raised, and a collective holds the error back"
            )
        case "different" if wait.uneven:
            return "the ranks have different numbers of batches"
        case "different" if wait.skipped:
            return f"{named(wait.skipped)} skipped a backward pass that others wait in"
        case "different" if any(map(only_waits, wait.calls)):
            return "ranks wait for one another in different places"
        case "different":
            return "ranks are in different collectives"


def details(wait: RankWait, why_silent: str = NOT_HERE) -> list[str]:
    found = []
    for group in _alike(wait.raised, lambda rank: (rank.error, rank.raised_at))[:2]:
        at = f" at {location(group[0].raised_at)}" if group[0].raised_at else ""
        found.append(f"{named(group)} raised {group[0].error}{at}")
    late = _alike(wait.late, lambda rank: (rank.state, rank.verdict, rank.where))
    for group in late[:_MOST_GROUPS]:
        found += _late(group, in_full=group is late[0])
    found += _more(late)
    told = set(map(id, _headed(wait))) if wait.kind in ("late", "silent", "together") else set()
    rest = (rank for rank in wait.waiting if id(rank) not in told)
    waiting = _alike(rest, _shape_key if wait.kind == "shapes" else _call_key)
    waiting.sort(key=len)  # The odd one out comes first, so it is never cut off.
    if len(waiting) > _MOST_GROUPS:
        waiting.insert(_MOST_GROUPS - 1, waiting.pop())
    for group in waiting[:_MOST_GROUPS]:
        call = group[0].call
        shapes = f" with {call.shapes}" if call and wait.kind == "shapes" else ""
        up = ", in its clean-up," if group[0].error and wait.raised else ""
        verb = "waits" if len(group) == 1 else "wait"
        found.append(f"{_located(group)} {verb}{up} in {_call(call)}{shapes}")
    found += _more(waiting)
    for group in _alike(wait.passed, _shape_key)[:2]:
        shapes = f" with {group[0].call.shapes}" if group[0].call and wait.kind == "shapes" else ""
        found.append(f"{_located(group)} made {_call(group[0].call)}{shapes}, and went on")
    if wait.parted and not (wait.raised or wait.uneven or wait.skipped):
        odd, *_, usual = sorted(_alike(wait.parted, _call_key), key=len)
        made = (f"{named(group)} made {_call(group[0].call)}" for group in (odd, usual))
        found.append(f"their paths had parted before: {', where '.join(made)}")
    if wait.silent:
        found.append(f"{_do(wait.silent, 'is', 'are')} silent ({why_silent})")
    if wait.is_doubtful and not wait.proven:
        found.append(
            "a rank need not be waiting for its unfinished work: a busy GPU looks the same"
        )
    if reason := next((rank.unrecorded for rank in wait.waiting if rank.unrecorded), ""):
        found.append(f"{reason}, so this goes by the stacks alone")
    return found + _batches(wait)


def advice(wait: RankWait, why_silent: str = NOT_HERE) -> list[str]:
    return [_deadline(wait), *rank_advice.fixes(wait, from_outside=why_silent == NOT_HERE)]


def named(ranks: Iterable[Rank | int]) -> str:
    numbers = sorted({rank if isinstance(rank, int) else rank.number for rank in ranks})
    spans = [range(*run) for run in runs(numbers)]
    parts = [part for span in spans for part in _span(span)]
    if len(parts) > _MOST_PARTS:
        return f"{len(numbers):,} ranks ({', '.join(parts[:3])}, ...)"
    return f"rank {numbers[0]}" if len(numbers) == 1 else f"ranks {_listed(parts)}"


def _span(span: range) -> list[str]:
    return [f"{span[0]}-{span[-1]}"] if span.step == 1 and len(span) > 3 else list(map(str, span))


def _listed(parts: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))


def _do(ranks: Sequence[Rank] | Sequence[int], one: str, several: str) -> str:
    return f"{named(ranks)} {one if len(ranks) == 1 else several}"


def _located(group: Sequence[Rank]) -> str:
    hosts = list(dict.fromkeys(rank.host for rank in group))
    where = _listed(hosts) if len(hosts) <= 2 else f"{hosts[0]} and {len(hosts) - 1:,} more hosts"
    pid = f", pid {group[0].pid}" if len(group) == 1 and group[0].pid else ""
    return f"{named(group)} ({where}{pid})".replace(", ...) (", ", ...; ")


def _alike(ranks: Iterable[Rank], key: Callable[[Rank], Hashable]) -> list[list[Rank]]:
    return list(grouped(ranks, key).values())


def _headed(wait: RankWait) -> list[Rank]:
    """The waiting ranks that the summary names."""
    return _alike(wait.waiting, lambda rank: (_call_key(rank), rank.call and rank.call.group))[0]


def _call_key(rank: Rank) -> Hashable:
    call = rank.call
    return call and (call.operation, call.where, call.number, call.peer, rank.error)


def _shape_key(rank: Rank) -> Hashable:
    return _call_key(rank), rank.call and rank.call.shapes


def _more(groups: list[list[Rank]]) -> list[str]:
    rest = [rank for group in groups[_MOST_GROUPS:] for rank in group]
    return [f"and so on, for {named(rest)}"] if rest else []


def _operation(call: Call | None) -> str:
    assert call
    return f"{call.operation} #{call.number}" if call.number else call.operation


def _call(call: Call | None) -> str:
    assert call
    text = _operation(call)
    if call.peer is not None:
        text += f" {'to' if text.startswith('send') else 'from'} rank {call.peer}"
    if call.inside:
        text += f" inside {call.inside}"
    notes = [file_and_line(call.where)] if call.where else []
    notes += ["going by its stack"] * (is_guess(call) and not call.inside)
    return f"{text} ({', '.join(notes)})" if notes else text


def _fate(wait: RankWait) -> str:
    has, states = "has" if len(wait.late) == 1 else "have", {rank.state for rank in wait.late}
    if states <= {"finished", "left"} and wait.calls[0].operation != RENDEZVOUS:
        return f", which {has} finished"
    if states == {"dead"}:
        return f", which {has} died"
    call, needs = wait.first_to_time_out, wait.slowest and wait.slowest.seconds_left
    if call and needs and needs[0] > (call.time_left or 0):
        return ", and the timeout will come first"
    return f", which {has} not joined" if wait.calls[0].operation == RENDEZVOUS else ""


def _late(group: Sequence[Rank], in_full: bool) -> list[str]:
    rank, who = group[0], _located(group[:1])
    alike = [f"{_located(group[1:])}: the same"] if group[1:] else []
    at = [place(rank.where, rank.source)] if rank.where else []
    if rank.state == "dead":
        last = f", last seen {at[0]}" if at else ""
        return [f"{_located(group)} died: killed, crashed or gone through os._exit{last}"]
    if rank.state == "finished":
        return [f"{_located(group)} came to the end of the program, and exited"]
    left = "has left the process group, and " if rank.state == "left" else ""
    plain = "is stopped" if rank.state == "stopped" else "has not come to it"
    first, *rest = rank.account or [plain, *at]
    if not in_full:
        line = f" ({file_and_line(rank.where)})" if rank.where else ""
        return [f"{_located(group)}: {first}{line}"]
    return [f"{who} {left}{first}", *rest[:_MOST_HOPS], *alike]


def _batches(wait: RankWait) -> list[str]:
    if not (uneven := wait.uneven):
        return []
    counts = sorted(grouped(uneven, uneven.__getitem__).items())
    parts = (
        f"{_do(ranks, 'has', 'have')} {'' if ended else 'at least '}{plural(count, 'batch')}"
        for (count, ended), ranks in (counts[:2] + counts[2:][-2:])
    )
    return [f"in an epoch, {'; '.join(parts)}"]


def _deadline(wait: RankWait) -> str:
    call = wait.first_to_time_out
    name = (call or wait.calls[0]).operation.removeprefix("a ")
    ending = f"the {name} fails at its timeout (by default 10 min with NCCL, 30 with gloo)"
    if call and call.time_left is not None:
        ending = f"the {name} times out in {duration(call.time_left)}"
    slowest = wait.slowest
    if slowest and slowest.seconds_left:
        need = math.sqrt(slowest.seconds_left[0] * slowest.seconds_left[1])
        amount, unit = duration(max(need, 1)).split()
        return f"rank {slowest.number} needs about {amount} more {_UNITS[unit]}; {ending}"
    return ending
