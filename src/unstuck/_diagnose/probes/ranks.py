"""Finds the ranks of a distributed job among a machine's processes, and what each waits in."""

from __future__ import annotations

import contextlib
import os
import socket
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import psutil

from unstuck._core import launch
from unstuck._diagnose.probes import process_tree, pyspy, rank_memory, rank_notes
from unstuck._diagnose.probes.cpython import Interpreter
from unstuck._diagnose.rules import collectives
from unstuck._diagnose.rules.activity import PROOF_SECONDS
from unstuck._diagnose.rules.collectives import Call, Rank
from unstuck._diagnose.rules.job import Job
from unstuck._diagnose.rules.verdict import Finding
from unstuck._os import cgroups
from unstuck._os.stacks import source_line

_DUMP_TIMEOUT = 5.0
# These poll, so a thread that wakes may still be waiting in them.
_POLLING = (collectives.RENDEZVOUS, "new_group")


def peers(pid: int) -> list[int]:
    """If the process is a rank, the processes whose trees hold the job's other ranks."""
    environment = _environment(pid)
    with contextlib.suppress(psutil.Error, OSError):
        parent = psutil.Process(pid).ppid()
        if launch.rank_and_size(environment) and (job := _job_name(pid, environment)):
            others = ((other, _environment(other)) for other in psutil.pids() if other != pid)
            found = {
                other: entry.parent
                for other, its in others
                if launch.rank_and_size(its)
                and _job_name(other, its) == job
                and process_tree.is_python(other)
                for entry in process_tree.entries(other)[:1]
            }
            return [other for other, its_parent in found.items() if its_parent not in found]
        if _has_torch(pid) and process_tree.is_python(parent):
            # Under Lightning, rank 0 starts the others.
            if "LOCAL_RANK" in environment or _backends(pid):
                return [parent]
            dump = pyspy.dump(parent, [], _DUMP_TIMEOUT)
            stacks = () if isinstance(dump, str) else dump.stacks
            return [parent] * any(s.runs("torch/multiprocessing/spawn.py") for s in stacks)
    return []


def past_launcher(pid: int) -> int:
    """A launcher such as mpirun is not Python, so one of its ranks stands for it."""
    for entry in [] if process_tree.is_python(pid) else process_tree.entries(pid):
        if launch.rank_and_size(_environment(entry.pid)) and process_tree.is_python(entry.pid):
            return entry.pid
    return pid


def read(watched: Job, interpreters: Mapping[int, Interpreter | None]) -> tuple[Rank, ...]:
    """The ranks of one distributed job."""
    members = [member for member in watched.members if member.role != "loader worker"]
    members.sort(key=lambda member: len(list(watched.ancestors(member))))
    if not any(_has_torch(member.pid) for member in members):
        return ()
    jobs: dict[object, dict[int, Rank]] = defaultdict(dict)
    job_of: dict[int, object] = {}
    guesses: list[tuple[object, Rank]] = []
    for member in (member for member in members if member.finding.obstacle != "not python"):
        environment = _environment(member.pid)
        rank, is_sure = _rank(member.finding, interpreters.get(member.pid), environment)
        job = job_of.get(member.parent) or _job_name(member.pid, environment) or member.parent
        if rank and is_sure:
            job_of[member.pid] = job
            jobs[job].setdefault(rank.number, rank)  # A fork of a rank has its number too.
        elif rank:
            guesses += [(job, rank), (member.parent, rank)]
    launchers = {member.parent for member in members if member.pid in job_of}
    for job, rank in guesses:
        if job in jobs and rank.pid not in launchers:
            jobs[job].setdefault(rank.number, rank)
    # A sweep may run several jobs at once, and one whose ranks wait is of the most interest.
    job = job_of.get(watched.root.pid) or max(
        jobs, key=lambda job: any(rank.call for rank in jobs[job].values()), default=None
    )
    found = jobs[job]
    size = max([0, *(max(rank.size, rank.number + 1) for rank in found.values())])
    for rank in list(found.values())[:1]:
        for number in _started_beside(rank):
            found.setdefault(number, Rank(number, size, host=rank.host, state="finished"))
    return tuple(replace(rank, size=size) for rank in found.values()) if size > 1 else ()


def _rank(
    finding: Finding, interpreter: Interpreter | None, environment: Mapping[str, str]
) -> tuple[Rank | None, bool]:
    """Also says whether it has begun to join a process group, or is only expected to."""
    pid, stack = finding.pid, finding.stack
    note = rank_notes.read(pid)
    noted = note and rank_notes.rank_now(note)
    if noted and noted.where:
        # Ranks that are in step wait for one another too, but not for as long as we have looked.
        is_brief = noted.call and (noted.call.waited or 0) < PROOF_SECONDS
        return replace(noted, call=None) if is_brief else noted, True
    insides = rank_memory.Insides()
    if stack and _has_torch(pid):
        insides = rank_memory.read(pid, interpreter, stack.ident)
    backends = _backends(pid)
    call = _call(finding, on_gpu="nccl" in backends)
    if call and note and "nccl" in backends and collectives.is_guess(call):
        call = None  # A GPU at work looks the same, and the helper has seen no long wait.
    call = call and replace(call, peer=insides.peer)
    local = environment.get("LOCAL_RANK", "")
    given, size = launch.rank_and_size(environment) or (
        int(local) if local.isdecimal() else None,
        0,
    )
    numbers = (noted.number if noted else None, insides.number, insides.spawned_as, given)
    if (number := next((n for n in numbers if n is not None), None)) is None:
        return None, False
    rank = noted or Rank(number, insides.size or size, pid, socket.gethostname())
    if finding.activity.starvation in ("stopped", "frozen"):
        rank, call = replace(rank, state="stopped"), None
    elif insides.has_left and not call:
        rank = replace(rank, state="left")
    is_sure = bool(noted or backends or insides.size or (call and not collectives.is_guess(call)))
    return replace(rank, call=call, where=finding.where, error=insides.error), is_sure


def _call(finding: Finding, on_gpu: bool) -> Call | None:
    stack, (hits, dumps) = finding.stack, finding.hits
    if stack is None or not stack.frames or finding.verdict == "working" or hits < dumps:
        return None
    stack = collectives.awaited_thread(stack, finding.stacks) or stack
    call = collectives.call_in(stack, source_line(stack.frames[0]), on_gpu)
    # A rank that is in step with the others wakes, if only to enter the next collective.
    stands = not finding.activity.busy and not finding.wakeups_of(stack)
    return call if call and (stands or on_gpu or call.operation in _POLLING) else None


def _started_beside(rank: Rank) -> range:
    """The ranks that torchrun started on this machine. It ends them all if one fails."""
    environment = _environment(rank.pid)
    with contextlib.suppress(KeyError, ValueError):
        first = rank.number - int(environment["LOCAL_RANK"])
        if "TORCHELASTIC_RUN_ID" in environment and int(environment["RANK"]) == rank.number:
            return range(first, first + int(environment["LOCAL_WORLD_SIZE"]))
    return range(0)


def _environment(pid: int) -> dict[str, str]:
    """As it was at the process's start."""
    try:
        return psutil.Process(pid).environ()
    except (psutil.Error, OSError):
        return {}


def _job_name(pid: int, environment: Mapping[str, str]) -> str | None:
    name = launch.job_name(environment)
    with contextlib.suppress(OSError):  # Each container has its own 127.0.0.1.
        name = name and f"{name} {os.readlink(cgroups.PROC / str(pid) / 'ns/net')}"
    return name


def _has_torch(pid: int) -> bool:
    maps = cgroups.read(cgroups.PROC / str(pid) / "maps")
    return "/libtorch" in maps or not cgroups.PROC.exists()


def _backends(pid: int) -> set[str]:
    """By the names of their threads, which a fork does not copy."""
    threads = (cgroups.PROC / str(pid) / "task").glob("*/comm")
    with contextlib.suppress(OSError):
        names = " ".join(map(cgroups.read, threads))
        return {backend for backend in ("gloo", "nccl") if f"pt_{backend}_" in names}
    return set()
