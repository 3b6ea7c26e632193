"""The one judge of whether a thread gets anywhere. CPU time and waking up do not show that."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, takewhile
from typing import Literal

from unstuck._diagnose import known
from unstuck._diagnose.judge import loops
from unstuck._diagnose.judge.job import Member, Node, line_in, once
from unstuck._diagnose.judge.loops import newest
from unstuck._diagnose.judge.paces import Stage, stage_of
from unstuck._diagnose.snapshot import Loop, Sighting, Tally, ThreadSample, Track, Unit
from unstuck._os.stacks import users_frame

_MORE_THAN_A_LOG = 1 << 14  # bytes
_BUSY_CORES = 0.25
_GIL_TIMEOUT = 0.02  # A wait for the GIL has one of 5 ms.
UNITS: dict[str, Unit] = {"DataLoader": "batch", "map": "item"}

Sign = Literal[
    "loop",  # An iterator moves, or what an exit depends on.
    "beats",  # The same, in a loop that only logs and sleeps.
    "tasks",  # A pool's or an event loop's tasks finish.
    "items",  # Items pass through a queue.
    "input",  # It keeps getting what it waits for, or reads through a file.
    "output",
    "pages",
    "children",  # It runs one program after another.
]


@dataclass(frozen=True)
class Advance:
    sign: Sign
    at: float
    position: Stage | None = None
    usual_gap: float = 0.0
    steps: int = 0  # that were seen, where they can be counted


@dataclass(frozen=True)
class Standing:
    """How a thread that does not advance spends its time."""

    kind: Literal["blocked", "sleep", "clock", "poll", "retry", "unsure"]
    loop: Loop | None = None


@once
def advances(node: Node) -> list[Advance]:
    """Every sign of progress, old ones too. The most telling comes first."""
    found = [*_of_workers(node), *_of_loops(node), *_of_files(node)]
    if not is_in_vain(node):
        gauges = ((track.part, track) for track in node.strand.tracks)
        found += (_of_track(part, t) for part, t in gauges if part == "tasks" or part == "items")
        found.append(_of_a_bar(node))
        found += () if runs_tasks(node) else [*_of_traffic(node), *_of_arrivals(node)]
    found.sort(key=lambda a: (not a.position, not (a.position and a.position.total)))
    return [advance for advance in found if advance.at]


def runs_tasks(node: Node) -> bool:
    """Whether it is an event loop's thread. What that receives may be for any task's heartbeat."""
    is_host = not node.is_task and node.awaited is not None and node.awaited.kind == "tasks"
    return is_host and not node.calls("callback")


def is_current(node: Node, advance: Advance) -> bool:
    """Slow steps are progress between two steps too."""
    return advance.at > min(node.job.since, node.job.snapshot.time - 3 * advance.usual_gap)


def went_on_at(node: Node) -> float:
    """When it last came to a new line outside all loops. That does not show that it still does."""
    return max((newest(t) for t in node.strand.tracks if t.part == "place"), default=0.0)


def _of_tally(sign: Sign, tally: Tally) -> Advance:
    is_shown = tally.unit != "step" and loops.is_established(tally)
    gap = (tally.moved_at - tally.since) / tally.moved
    return Advance(sign, tally.moved_at, stage_of(tally) if is_shown else None, gap, tally.moved)


def _of_loops(node: Node) -> Iterator[Advance]:
    for tally, loop in loops.moving_tallies(node):
        only_beats = loop and tally.counts_turns and loops.only_polls(loop) and not loop.uses_count
        yield _of_tally("beats" if only_beats else "loop", tally)
    for loop in node.loops:
        tracks = loops.deciding_tracks(node, loop)
        found = (_of_track("loop", track, loop.since) for track in tracks)
        yield from sorted(found, key=lambda advance: advance.at)[-1:]


def _of_track(sign: Sign, track: Track, since: float = 0.0) -> Advance:
    news = takewhile(lambda pair: pair[0] == pair[1][1], enumerate(track.seen))
    return Advance(sign, newest(track, since), steps=len(list(news)) - 1)


def _of_workers(node: Node) -> Iterator[Advance]:
    """Workers that keep a slot count their own items, and those of the whole job."""
    if not node.is_main:
        return
    for member in node.job.by_owner[node.member.pid]:
        statuses = member.process.statuses
        if at := _last_rise([(time, status.job_done) for time, status in statuses]):
            (start, first), (end, last) = statuses[0], statuses[-1]
            left = None if last.job_total is None else max(last.job_total - last.job_done, 0)
            tally = Tally(start, end, last.job_done, left, UNITS.get(last.job, "task"))
            tally = replace(tally, moved=max(last.job_done - first.job_done, 1))
            if node.calls("workers") or not node.frames:
                yield Advance("tasks", at, stage_of(tally), steps=tally.moved)
    if node.member.in_job:
        own = [(time, status.items_done) for time, status in node.member.process.statuses]
        yield Advance("tasks", _last_rise(own))


def _of_a_bar(node: Node) -> Advance:
    """A bar that is updated by hand, or a trainer's count, is the job's own word for progress."""
    bars = [
        (mark.time, count.done or 0)
        for mark in node.strand.marks[-loops.READINGS_NEEDED * 3 :]
        for count in mark.counts
        if count.left and count.level.kind == "flat"
        if count.level.unit == "batch" or (count.began and count is mark.counts[0])
    ]
    return Advance("beats", _last_rise(bars), steps=len({done for _, done in bars}) - 1)


def _last_rise(counts: Sequence[tuple[float, int]], least: int = 1) -> float:
    return max((time for (_, a), (time, b) in pairwise(counts) if b - a >= least), default=0.0)


@once
def is_in_vain(node: Node) -> bool:
    """Whether it is seen to poll or to retry, so that what arrives is only one more answer."""
    asleep = {time for time, thread in node.samples if thread.wait and thread.wait.kind == "sleep"}

    def is_a_pause(seen: Sighting) -> bool:
        sleeps = seen.time in asleep or (node.is_task and known.find(seen.frames[:1], "pause"))
        # A library may sleep while it waits for its workers.
        return bool(sleeps) and not known.find(known.below_user(seen.frames), "workers")

    for loop in loops.goes_round(node):
        inside = {
            seen: line for seen in node.strand.sightings if (line := line_in(loop, seen.frames))
        }
        has_paused = loop.pauses and not loop.by_the_clock and any(map(is_a_pause, inside))
        has_failed = loop.retries and any(
            loops.is_within(loop.handlers, n) for n in inside.values()
        )
        asks_again = loops.has_answer(loop) and line_in(loop, node.frames) in loop.asks
        if has_paused or has_failed or (asks_again and known.is_users(loop.header)):
            return True
    return node.calls("retries", "proxy call") is not None


def _traffic(node: Node) -> list[tuple[float, int, int]]:
    """The bytes that it has read and written, with those of the threads that do its work."""
    wait = node.wait
    if node.frames and not (wait and wait.kind == "lock" and not node.awaited):
        return [(time, thread.read, thread.written) for time, thread in node.samples]
    own = {time: (thread.read, thread.written) for time, thread in node.samples}
    return [
        (time, read + own.get(time, (0, 0))[0], written + own.get(time, (0, 0))[1])
        for time, read, written in _native_traffic(node.member)
    ]


@once
def _native_traffic(member: Member) -> list[tuple[float, int, int]]:
    python = {node.strand.thread for node in member.threads}
    rows = ((s.time, [t for t in s.threads if t.id not in python]) for s in member.process.samples)
    return [(time, sum(t.read for t in own), sum(t.written for t in own)) for time, own in rows]


def _of_files(node: Node) -> Iterator[Advance]:
    reads = len({read for _, read, _ in _traffic(node)}) > 1
    if reads and not any(loop.in_generator for loop in node.loops):
        files = (f for f in node.member.process.files if f.moved and loops.is_established(f))
        yield from (_of_tally("input", tally) for tally in files)


def _of_traffic(node: Node) -> Iterator[Advance]:
    """One long call, or a program that is no Python, advances while it moves data."""
    wait, traffic = node.wait, _traffic(node)
    is_in_a_loop = loops.goes_round(node) or any(loop.in_generator for loop in node.loops)
    if is_in_a_loop or node.calls("workers") or (node.frames and pauses(node)):
        return
    # A program that waits for its standard input may be passing on a heartbeat's lines.
    passes_on = wait is not None and wait.kind == "pipe" and not node.frames
    recent = [row for row in traffic if row[0] >= node.job.since]
    columns: dict[Sign, list[tuple[float, int]]] = {
        "input": [(time, read // 8) for time, read, _ in recent],
        "output": [(time, written // (8 if passes_on else 1)) for time, _, written in recent],
    }
    for sign, counts in columns.items():
        rises = sum(b > a for (_, a), (_, b) in pairwise(counts))
        if rises > 1 and counts[-1][1] - counts[0][1] >= _MORE_THAN_A_LOG:
            yield Advance(sign, _last_rise(counts))


def _of_arrivals(node: Node) -> Iterator[Advance]:
    wait, member = node.wait, node.member
    own = [loop for loop in node.loops if known.is_users(loop.header)]
    if wait is None or any(loops.takes_the_same(node, loop) for loop in own[-1:]):
        return
    if node.is_task:
        catches = any(loops.is_attempting(node, x) for x in loops.goes_round(node)[-1:])
        if wait.kind == "await" and not (wait.timed or catches):  # Else it may only time out.
            yield Advance("items" if node.calls("task wait") else "input", _resumed_at(node))
    elif wait.kind == "child" or (node.calls("program") and wait.kind != "lock"):
        born = (
            b.time for a, b in pairwise(member.process.samples) if {*b.children} - {*a.children}
        )
        yield Advance("children", 0.0 if naps(member) else max(born, default=0.0))
    if wait.kind in ("socket", "pipe", "file", "disk") and (node.frames or wait.kind != "pipe"):
        yield Advance("pages" if wait.kind == "disk" else "input", served_at(node.samples, member))
    elif "lock" in wait.kind and (
        row := node.calls("queue", "shared queue", "future", "futures", "pool result")
    ):
        yield Advance("items" if "queue" in row.role else "tasks", served_at(node.samples, member))


def _resumed_at(node: Node) -> float:
    return _last_rise([(seen.time, seen.resumed) for seen in node.strand.sightings])


def naps(member: Member) -> bool:
    """Whether it is a shell that sleeps through a child."""
    commands = [
        *(exit.command for exit in member.exits),
        *(c.process.command for c in member.children()),
    ]
    return not member.main.frames and any(known.find(known.program(c), "nap") for c in commands)


def served_at(samples: Sequence[tuple[float, ThreadSample]], member: Member) -> float:
    """When a wait of the thread's last ended before its timeout."""
    # An alarm ends waits too, but under pytest it is most often a time limit, which rings once.
    if any("SIGCHLD" not in w for w in member.activity.wakers) and not member.main.runs("test"):
        return 0.0
    latest = 0.0
    wakes: list[tuple[float, float]] = []
    for (start, before), (end, after) in pairwise(samples):
        count, wait = (after.wakeups or 0) - (before.wakeups or 0), before.wait
        if count <= 0 or wait is None or wait.kind in ("sleep", "signal"):
            continue
        timeout = wait.timeout or 0.0
        # One timeout may show as two wake-ups in a row, and wakes for the GIL a few more times.
        earlier = next((began for began, ended in reversed(wakes) if ended < start), -float("inf"))
        is_early = end - earlier < timeout or count * timeout > 8 * (timeout + end - start)
        # A timeout that is far longer than we have watched is unlikely to come just now.
        is_early = is_early or timeout > 100 * (end - samples[0][0])
        if wait.timed is False or (is_early and timeout > _GIL_TIMEOUT):
            latest = end
        wakes.append((start, end))
    return latest


def computes(node: Node) -> bool:
    activity, wait = node.member.activity, node.wait
    if node.is_task:
        return False
    if not activity.wakeups:
        # Without thread states, a little CPU time is the only sign of one that competes for a core.
        is_active = activity.busy or (not activity.quiet and (wait is None or wait.kind == "lock"))
        return (
            is_active
            and not (node.awaited and node.awaited.kind != "tasks")
            and (node.is_main or activity.computes(node.strand.thread or 0))
        )
    if activity.computes(node.strand.thread or 0):
        return True
    # A native call may leave its work to threads that run no Python.
    is_native = not node.frames or bool(wait and wait.kind == "lock" and not node.awaited)
    return is_native and any(map(activity.computes, node.member.native_threads))


def is_starved(node: Node) -> bool:
    """More cores would not help a loop that is seen to get nowhere."""
    cause, loop = node.member.activity.starvation, standing(node).loop
    is_in_vain = loop is not None and (loop.retries or loop.draws or loops.is_read(loop))
    return cause is not None and not (cause == "crowded" and is_in_vain)


def pauses(node: Node) -> bool:
    """Whether it only lets time pass, by a sleep or by an event's timeout."""
    wait = node.wait
    if wait is None or wait.kind == "sleep":
        return wait is not None
    on_event = known.find(node.called[-1:], "pause") is not None and wait.timed is not False
    return on_event and any(loop.pauses for loop in node.loops[-1:])


@once
def standing(node: Node) -> Standing:
    rounds = loops.goes_round(node)
    # A pause within an attempt is part of the work of whichever loop has asked for it.
    rounds = [x for x in rounds if not x.retries or loops.fails(node, x)]
    loop = next((x for x in reversed(rounds) if not x.by_the_clock), rounds[-1] if rounds else None)
    woke = node.wakeups != 0 and (node.wakeups is not None or loop is not None)
    if node.wait and node.wait.kind == "file lock":
        return Standing("blocked")
    if not pauses(node):
        # Its own line may use a timeout to pace work, unless the timeout raises and skips that.
        is_own = not (node.is_in_a_library or node.calls("workers"))
        times_out = is_own and woke and node.wait and node.wait.timed
        paces = times_out and loop and loop.acts and not loops.is_attempting(node, loop)
        return Standing("unsure" if paces else "blocked", loop)
    if loop is None:
        return Standing("unsure" if _went_round(node) else "sleep")
    if loop.by_the_clock:
        return Standing("clock", loop)
    if loop.retries:
        return Standing("unsure" if loops.is_attempting(node, loop) else "retry", loop)
    if loops.only_polls(loop) and loops.is_read(loop) and not loop.uses_count:
        return Standing("poll", loop)
    return Standing("unsure" if loop.has_woken else "sleep", loop)


def may_act(node: Node) -> bool:
    """Whether it pauses in a loop that does more than can be seen."""
    found = standing(node)
    return found.kind in ("unsure", "clock") and (found.loop is None or bool(found.loop.acts))


def _went_round(node: Node) -> bool:
    """Whether it has woken, and come back to the same line."""
    there = [seen for seen in node.strand.sightings if users_frame(seen.frames) == node.where]
    times = {seen.time for seen in there} if node.frames else {time for time, _ in node.samples}
    asleep = {
        t.wakeups for time, t in node.samples if time in times and t.wait and t.wait.kind == "sleep"
    }
    return len(asleep) > 1 or len({seen.resumed for seen in there}) > 1


@once
def stirred_at(node: Node) -> float:
    """When it last did something that is no sign of progress, but may be work all the same."""
    member, wait, kind = node.member, node.wait, standing(node).kind
    times = [advance.at for advance in advances(node)]
    times += (loops.stirred_at(loop) for loop in node.loops if known.is_users(loop.header))
    times += (loop.since for loop in node.loops if loop.since > node.strand.since)
    if node.is_task:
        is_served = kind == "blocked" and not (wait and wait.timed)
        return max([*times, _resumed_at(node) * is_served])
    used = [(time, thread.cpu) for time, thread in node.samples]
    used = used if node.frames else [(sample.time, sample.cpu) for sample in member.process.samples]
    times += (
        end
        for (start, a), (end, b) in pairwise(used)
        if b - a > max(_BUSY_CORES * (end - start), 0.05)
    )
    traffic = _traffic(node)
    least = _MORE_THAN_A_LOG if node.frames else 1
    times.append(_last_rise([(time, written) for time, _, written in traffic], least))
    if kind == "blocked" and wait and wait.kind != "file lock" and not node.calls("proxy call"):
        times.append(served_at(node.samples, member))
        if wait.timed is not False and wait.timeout is None:  # Any run may be an arrival.
            runs = [(time, (thread.wakeups, thread.cpu)) for time, thread in node.samples]
            times += (end for (_, a), (end, b) in pairwise(runs) if a != b)
    if not node.frames or (wait and wait.kind == "lock" and not node.awaited):
        for id in node.member.native_threads:
            times.append(served_at(member.samples[id], member))
    return max(times)


def is_working(node: Node) -> bool:
    return any(is_current(node, advance) for advance in advances(node))
