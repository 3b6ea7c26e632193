"""Adds what a watchdog has seen of a job to a short look at it."""

from __future__ import annotations

from dataclasses import replace

from unstuck._diagnose.snapshot import Process, Snapshot, Strand, Tally


def counts_alone(snapshot: Snapshot) -> Snapshot:
    """The part of a snapshot that `with_history` uses."""

    def strands(process: Process) -> tuple[Strand, ...]:
        return tuple(Strand(s.id, tallies=s.tallies, marks=s.marks) for s in process.strands)

    return Snapshot(tuple(Process(p.pid, strands=strands(p)) for p in snapshot.processes))


def with_history(snapshot: Snapshot, earlier: Snapshot) -> Snapshot:
    before = {process.pid: process for process in earlier.processes}
    processes = (_process(each, before.get(each.pid)) for each in snapshot.processes)
    return replace(snapshot, processes=tuple(processes))


def _process(process: Process, earlier: Process | None) -> Process:
    before = {strand.id: strand for strand in earlier.strands} if earlier else {}
    strands = (
        _strand(each, before[each.id]) if each.id in before else each for each in process.strands
    )
    return replace(process, strands=tuple(strands))


def _strand(strand: Strand, earlier: Strand) -> Strand:
    first = strand.marks[0].time if strand.marks else 0.0
    marks = (*(mark for mark in earlier.marks if mark.time < first), *strand.marks)
    before = {_run(tally): tally for tally in earlier.tallies if tally.done is not None}
    tallies = (_tally(tally, before.get(_run(tally))) for tally in strand.tallies)
    return replace(strand, marks=marks, tallies=tuple(tallies))


def _run(tally: Tally) -> object:
    total = None if tally.left is None else (tally.done or 0) + tally.left
    return tally.file, tally.function, tally.depth, tally.line, tally.unit, total


def _tally(tally: Tally, earlier: Tally | None) -> Tally:
    """One run of a count, as both have seen it. A variable's rise starts anew with each watch."""
    if not earlier or tally.done is None or tally.unit == "step" or tally.restarted:
        return tally
    if (step := tally.done - (earlier.done or 0)) < 0 or earlier.until > tally.until:
        return tally
    return replace(
        tally,
        since=earlier.since,
        moved=earlier.moved + step,
        moved_at=tally.moved_at or (tally.since if step else earlier.moved_at),
        readings=earlier.readings + tally.readings,
        restarted=earlier.restarted,
    )
