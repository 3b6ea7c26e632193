"""What to do about a wait between ranks."""

from __future__ import annotations

from unstuck._diagnose.collectives import RENDEZVOUS, only_waits
from unstuck._diagnose.judge.ranks import RankWait
from unstuck._diagnose.known import TABLE
from unstuck._diagnose.snapshot import Rank

_EVEN_OUT = (
    "give all ranks the same number of batches (DistributedSampler, or stop all at the smallest"
    " count), or put the loop inside DDP's `with model.join():`"
)
_SAME_ORDER = (
    "all ranks must make the same collectives in one order; look for one under `if rank == 0:`, or"
    " one that depends on the data"
)
_PARTNERS = "check that each isend, irecv and asynchronous collective has its partner"
_LIKELY = (
    "likely uneven batch counts; else a skipped backward pass, or a collective that only some ranks"
    " make"
)
_BY_PLACE = {row.words: row.fix for row in TABLE if row.role == "hides collective" and row.fix}
_ALL_JOIN = "every rank must call init_process_group"
_SLOW_START = "to stay within it, give init_process_group a longer `timeout=`"
_SLOW = f"{_SLOW_START}, share this work among the ranks, or do it before the job"


def is_leaving(rank: Rank) -> bool:
    """`sys.exit` raises too, but that is no error to fix."""
    return rank.error == "SystemExit"


def fixes(wait: RankWait, from_outside: bool) -> list[str]:
    if wait.raised and all(map(is_leaving, wait.raised)):
        return ["let all ranks stop at the same step: agree on it with all_reduce or broadcast"]
    if wait.raised:
        waits = any(rank.call for rank in wait.raised)
        return ["fix that error" + ", and make no collective in `finally` or `except`" * waits]
    if wait.uneven:
        return [_EVEN_OUT]
    if wait.skipped:
        return [
            "call backward() on all ranks or on none: agree on a skip with all_reduce, or multiply"
            " the loss by 0"
        ]
    if wait.likely_uneven:
        counts = "; `unstuck run` counts a loader's batches" * from_outside
        if own := _for_places(wait):
            return [*own, f"if instead the ranks have uneven batch counts: {_EVEN_OUT}"]
        return [f"{_LIKELY}{counts}", _EVEN_OUT, _SAME_ORDER]
    if wait.kind == "late":
        return _for_late(wait)
    if wait.kind == "silent" and wait.calls[0].operation == RENDEZVOUS:
        return [
            f"they have not joined: check that all {wait.size} ranks were started, each with its"
            " own RANK, and can reach the same MASTER_ADDR and MASTER_PORT"
        ]
    if wait.kind == "silent" and from_outside:
        return ["run `unstuck why` on the other machines too, or the job under `unstuck run`"]
    if wait.kind != "silent" and all(map(only_waits, wait.calls)):
        return [f"{_PARTNERS}; if each waits for an irecv, let one side send first"]
    if wait.kind == "together" and from_outside and not wait.calls[0].number:
        return ["likely different shapes or groups, or a slow network; `unstuck run` shows shapes"]
    if wait.kind == "together" and wait.calls[0].operation in ("broadcast", "scatter"):
        return ["all ranks must pass the same `src`; else it is a large transfer, or the network"]
    return {
        "silent": ["look at those ranks' machines and logs"],
        "behind": [
            "look at the GPU and the network there: `nvidia-smi`, and Xid errors in `dmesg`"
        ],
        "together": ["a large transfer, or the network: check GLOO_ or NCCL_SOCKET_IFNAME"],
        "shapes": ["pad the tensors to one shape and type, or use all_gather_object"],
        "receive": ["let one side send first, or use isend and irecv"],
        "send": ["let one side receive first, or use isend and irecv"],
        "different": _for_paths(wait),
    }[wait.kind]


def _for_places(wait: RankWait) -> list[str]:
    places = {rank.call.inside for rank in wait.parted or wait.waiting if rank.call}
    return [fix for place, fix in _BY_PLACE.items() if place in places]


def _for_paths(wait: RankWait) -> list[str]:
    is_unnamed = not wait.late and any(map(only_waits, wait.calls))
    return _for_places(wait) or [_PARTNERS if is_unnamed else _SAME_ORDER]


def _for_late(wait: RankWait) -> list[str]:
    first = wait.late[0]
    if first.state == "dead":
        return ["look in its log, and in `dmesg` for an out-of-memory kill; then restart the job"]
    if first.state == "stopped":
        return [f"`kill -CONT {first.pid}` on {first.host} lets it go on"]
    is_joining = wait.calls[0].operation == RENDEZVOUS
    if first.state != "running":
        return [_ALL_JOIN] if is_joining else _for_paths(wait)
    if wait.ends_in_time:
        return ["let it run"]
    if first.verdict in ("working", "busy"):
        return [_SLOW_START if is_joining else _SLOW]
    own = [first.advice] if first.advice else []
    if len(wait.waiting) < len(wait.late) or not own:
        own += [_ALL_JOIN if is_joining else f"if it skipped that call: {_for_paths(wait)[0]}"]
    return own
