"""Finds the ranks of a distributed job among a machine's processes, and what each waits in."""

from __future__ import annotations

import contextlib
import os
import socket
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import psutil

from unstuck._core import launch
from unstuck._core.frames import Frame
from unstuck._diagnose import collectives, known
from unstuck._diagnose.collect import paths, process_tree, published, pyspy, rank_memory
from unstuck._diagnose.collect.process import Recorder
from unstuck._diagnose.snapshot import Call, Process, Rank
from unstuck._os import cgroups
from unstuck._os.stacks import users_frame

Lines = Callable[[int, Frame], str]
_BRIEF = 2.0
_DUMP_TIMEOUT = 5.0


def peers(pid: int) -> list[int]:
    """If the process is a rank, the processes whose trees hold the job's other ranks."""
    environment = process_tree.environment(pid)
    if launch.rank_and_size(environment) and (job := _job_name(pid, environment)):
        others = ((other, process_tree.environment(other)) for other in psutil.pids())
        ranks = (p for p, its in others if launch.rank_and_size(its) and _job_name(p, its) == job)
        found = [other for other in ranks if other != pid and process_tree.is_python(other)]
        return [other for other in found if process_tree.parent(other) not in found]
    if not (_has_torch(pid) and process_tree.is_python(parent := process_tree.parent(pid))):
        return []
    if "LOCAL_RANK" in environment or _backends(pid):  # Under Lightning, rank 0 starts the others.
        return [parent]
    dump = pyspy.dump(parent, _DUMP_TIMEOUT)
    threads = () if isinstance(dump, str) else dump.threads
    return [parent] * any(known.find(thread[3], "spawned rank") for thread in threads)


def past_launcher(pid: int) -> int:
    """A launcher such as mpirun is not Python, so one of its ranks stands for it."""
    for member in [] if process_tree.is_python(pid) else process_tree.family(pid):
        is_a_rank = launch.rank_and_size(process_tree.environment(member))
        if is_a_rank and process_tree.is_python(member):
            return member
    return pid


def read(
    processes: Sequence[Process], recorders: Mapping[int, Recorder], since: float, lines: Lines
) -> tuple[Rank, ...]:
    """The ranks of one distributed job."""
    members = [p for p in processes if p.in_job and not _is_a_loaders(p)]
    parents = {member.pid: member.parent for member in members}

    def depth(pid: int) -> int:
        return 1 + depth(parents[pid]) if pid in parents and parents[pid] != pid else 0

    members.sort(key=lambda member: depth(member.pid))
    if not any(_has_torch(member.pid) for member in members):
        return ()
    jobs: dict[object, dict[int, Rank]] = defaultdict(dict)
    job_of: dict[int, object] = {}
    guesses: list[tuple[object, Rank]] = []
    for member in (member for member in members if member.obstacle != "not python"):
        environment = process_tree.environment(member.pid)
        rank, is_sure = _rank(member, recorders[member.pid], environment, since, lines)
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
    job = job_of.get(processes[0].pid) or max(
        jobs, key=lambda job: any(rank.call for rank in jobs[job].values()), default=None
    )
    found = jobs[job]
    size = max([0, *(max(rank.size, rank.number + 1) for rank in found.values())])
    for rank in list(found.values())[:1]:
        for number in _started_beside(rank):
            found.setdefault(number, Rank(number, size, host=rank.host, state="finished"))
    return tuple(replace(rank, size=size) for rank in found.values()) if size > 1 else ()


def _is_a_loaders(process: Process) -> bool:
    frames = [frame for sighting in process.strands[0].sightings[-1:] for frame in sighting.frames]
    row = known.find(frames, "work loop")
    return row is not None and row.words == "loader worker"


def _rank(
    process: Process, recorder: Recorder, environment: Mapping[str, str], since: float, lines: Lines
) -> tuple[Rank | None, bool]:
    """Also says whether it has begun to join a process group, or is only expected to."""
    pid = process.pid
    note = published.rank_note(pid)
    noted = note and published.rank_now(note)
    if noted and noted.where:
        # Ranks that are in step wait for one another too, but not for as long as we have looked.
        is_brief = noted.call and (noted.call.waited or 0) < _BRIEF
        return replace(noted, call=None) if is_brief else noted, True
    insides = rank_memory.read(recorder) if _has_torch(pid) else rank_memory.Insides()
    backends = _backends(pid)
    # From torch 2.15 on, NCCL's threads have no names.
    on_gpu = "nccl" in backends or "/dev/nvidia" in paths.read_proc(f"/proc/{pid}/maps")
    call = _call(process, since, lines, on_gpu)
    if call and note and on_gpu and collectives.is_guess(call):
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
    if process.samples[-1].frozen or process.samples[-1].threads[0].state == "stopped":
        rank, call = replace(rank, state="stopped"), None
    elif insides.has_left and not call:
        rank = replace(rank, state="left")
    is_sure = bool(noted or backends or insides.size or (call and not collectives.is_guess(call)))
    where = next((users_frame(seen.frames) for seen in process.strands[0].sightings[-1:]), None)
    source = lines(pid, where) if where else ""
    return replace(rank, call=call, where=where, source=source, error=insides.error), is_sure


def _call(process: Process, since: float, lines: Lines, on_gpu: bool) -> Call | None:
    """The call that the main thread has stood in throughout."""
    main, *others = (s for s in process.strands if s.host is None)
    stacks = [seen.frames for seen in main.sightings if seen.time >= since and seen.frames]
    if len(set(map(users_frame, stacks))) != 1:
        return None
    others = [strand for strand in others if strand.sightings]
    index = collectives.awaited_thread(stacks[-1], [o.sightings[-1].frames for o in others])
    strand = main if index is None else others[index]
    frames = stacks[-1] if index is None else strand.sightings[-1].frames
    call = collectives.call_in(frames, lines(process.pid, frames[0]), on_gpu)
    # A rank that is in step with the others wakes, if only to enter the next collective.
    seen = [
        t for s in process.samples if s.time >= since for t in s.threads if t.id == strand.thread
    ]
    stands = len({thread.wakeups for thread in seen}) == 1 and seen[-1].state != "running"
    advances = any(tally.moved_at >= since for tally in strand.tallies)
    if call and call.certainty == "possible" and stands and not on_gpu:
        call = replace(call, certainty="likely")
    polls = call and call.operation in collectives.POLLING
    return call if not advances and (stands or on_gpu or polls) else None


def _started_beside(rank: Rank) -> range:
    """The ranks that torchrun started on this machine. It ends them all if one fails."""
    environment = process_tree.environment(rank.pid)
    with contextlib.suppress(KeyError, ValueError):
        first = rank.number - int(environment["LOCAL_RANK"])
        if "TORCHELASTIC_RUN_ID" in environment and int(environment["RANK"]) == rank.number:
            return range(first, first + int(environment["LOCAL_WORLD_SIZE"]))
    return range(0)


def _job_name(pid: int, environment: Mapping[str, str]) -> str | None:
    name = launch.job_name(environment)
    with contextlib.suppress(OSError):  # Each container has its own 127.0.0.1.
        name = name and f"{name} {os.readlink(cgroups.PROC / str(pid) / 'ns/net')}"
    return name


def _has_torch(pid: int) -> bool:
    return "/libtorch" in paths.read_proc(f"/proc/{pid}/maps") or not cgroups.PROC.exists()


def _backends(pid: int) -> set[str]:
    """By the names of their threads, which a fork does not copy."""
    threads = (cgroups.PROC / str(pid) / "task").glob("*/comm")
    with contextlib.suppress(OSError):
        names = " ".join(map(cgroups.read, threads))
        return {backend for backend in ("gloo", "nccl") if f"pt_{backend}_" in names}
    return set()
