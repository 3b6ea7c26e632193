"""The whole job's position: its levels from the main thread down to the workers, and the time."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from unstuck._core.frames import Frame
from unstuck._diagnose import known
from unstuck._diagnose.judge import paces, progress
from unstuck._diagnose.judge.graph import Chain, Graph
from unstuck._diagnose.judge.job import Node
from unstuck._diagnose.judge.paces import Age, Inside, Point, Series, Span, Stage
from unstuck._diagnose.snapshot import Count, Level, Mark

_WAITS = ("wait", "wait for item")
_QUICK = 1.0  # seconds; what lies inside such a step is not worth telling
_EXIT = 0.5  # the seconds that an exit takes
_FREEING = 4e8  # the bytes that it frees in one more
_DEEPEST = 4


@dataclass(frozen=True)
class JobPosition:
    stages: tuple[Stage, ...]  # outermost first
    seconds_left: Span | None = None  # of the whole job
    at_least: float = 0.0
    top: Stage | None = None  # the outermost, told or not; None if the job stands
    is_a_task: bool = False  # It is a worker's, and ends with its task.
    is_elsewhere: bool = False  # Its levels are those of a thread that the job waits for.
    stood: float | None = None  # seconds since its last step

    @property
    def timed(self) -> Stage | None:
        """The outermost that has a time."""
        return next((stage for stage in self.stages if stage.has_a_time), None)

    @property
    def moving(self) -> Stage:
        """The outermost that was seen to move."""
        return next((s for s in self.stages if s.rate and s.done is not None), self.stages[-1])


class _Nest(NamedTuple):
    stages: tuple[Stage, ...] = ()
    inside: Inside = Inside()  # for the level around it
    is_a_task: bool = False

    @property
    def has_an_end(self) -> bool:
        return any(stage.left is not None for stage in self.stages)


def position_of(graph: Graph, chain: Chain, of_a_loop: Stage | None) -> JobPosition | None:
    """`of_a_loop` is whatever count showed that the job works, such as the offset in a file."""
    nest, is_elsewhere = _nest(graph, chain.hops[0].node, 0), False
    if not nest.has_an_end:  # What the job waits for may have one, though that is not the job's.
        others = (_nest(graph, hop.node, 1) for hop in chain.hops[:0:-1] if hop.node.member.in_job)
        inner = next((other.stages for other in others if other.has_an_end), ())
        inner = inner or ((of_a_loop,) if of_a_loop and of_a_loop.total else ())
        nest, is_elsewhere = nest._replace(stages=(*nest.stages, *inner)), not nest.stages
    if not (stages := _worth_telling(nest.stages)):
        return None
    top, last = nest.stages[0], stages[-1]
    stood = last.stood and last.stood.low
    is_overdue = bool(stood and stood > 3 * last.pace.high + 5)
    if chain.verdict != "working" and (
        is_overdue or not (_goes_on(chain, last) or _is_in_step(last, chain.hops[0].node))
    ):
        return JobPosition(tuple(replace(s, seconds_left=Span()) for s in stages), stood=stood)
    is_whole = top.has_a_time and not (is_elsewhere or nest.is_a_task or top.level.after)
    exit = _EXIT + min(chain.hops[0].node.member.process.memory / _FREEING, 3)
    high = top.seconds_left.high + exit + (top.pace.high if top.level.is_repeated else 0.0)
    return JobPosition(
        stages,
        Span(0.0 if top.level.early else top.seconds_left.low, high) if is_whole else None,
        max(0.0 if stage.level.early else stage.seconds_left.low for stage in (top, *stages)),
        top,
        nest.is_a_task,
        is_elsewhere,
        stood,
    )


def _is_in_step(stage: Stage, node: Node) -> bool:
    """Whether a wait has lasted no longer than the loop's steps usually do."""
    age = node.job.snapshot.time - (node.member.process.started or 0.0)
    # A pace that comes from the job's age says nothing if most of that went on this very wait.
    longest = min(1.5 * stage.pace.high, 0.7 * age) if stage.pace.is_bounded else 0.0
    return stage.stood is not None and stage.stood.high < longest


def _goes_on(chain: Chain, stage: Stage) -> bool:
    """Whether nothing shows that the job stands, though a step may be too slow to be seen."""
    if chain.verdict not in ("busy", "waiting", "starved") or chain.end.edge.kind == "halted":
        return False
    standing, wait = progress.standing(chain.end.node), chain.end.node.wait
    if standing.loop is not None and known.is_users(standing.loop.header):
        return False
    now = chain.end.node.job.snapshot.time
    nap = wait.until - now if wait and wait.kind == "sleep" and wait.until else math.inf
    return chain.verdict != "waiting" or nap < stage.pace.high


def _worth_telling(stages: Sequence[Stage]) -> tuple[Stage, ...]:
    found: list[Stage] = []
    for stage in stages:
        is_a_librarys = stage.level.after == stage.level.where
        is_brief = not stage.rate or stage.pace.times(stage.total or 0).high < 5
        # A worker's loop is no part of the position, unless its task is long.
        is_in_a_task = found and found[-1].level.kind == "pool" and stage.seconds_left.high < 30
        is_brief &= bool(found) or not (stage.has_a_time and stage.seconds_left.high >= 5)
        if is_a_librarys and is_brief and not found:
            continue
        if (is_a_librarys and is_brief) or is_in_a_task:
            break
        is_bare = stage.left is None and not stage.done
        # A pool with a task for each worker is told by the workers' loops.
        is_single = stage.left is not None and (stage.done or 0) + stage.left <= stage.width
        if not (is_bare or (is_single and stage is not stages[-1])):
            found.append(stage)
            if stage.pace.high < _QUICK and stage.left is not None:
                break
    return tuple(found)


def _site(count: Count) -> object:
    """What stays the same while a level runs. A file's level has the file's name."""
    level = count.level
    return level.where, level.unit, level.kind, level.before, level.after, count.left is None


def _series(marks: Sequence[Mark]) -> list[Series]:
    """Those of the levels that the thread is in. A single reading may be wrong, or by the way."""
    found: list[Series] = []
    latest = marks[-3:]
    for depth in range(max((len(mark.counts) for mark in latest), default=0)):
        votes = Counter(_site(m.counts[depth]) for m in reversed(latest) if m.counts[depth:])
        if not votes or (best := votes.most_common(1)[0])[1] < min(2, len(marks)):
            break
        latest, marks = (
            [m for m in each if m.counts[depth:] and _site(m.counts[depth]) == best[0]]
            for each in (latest, marks)
        )
        points = [Point(m.time, _run(m, depth), m.counts[depth]) for m in marks]
        # Under a loop with no count, only its own fall shows that a level has started over.
        around = [s.count for s in found if (s.count.done, s.count.left) != (0, 1)][-1:]
        found.append(Series(points, any(c.done is None and c.left is None for c in around)))
    return found


def _run(mark: Mark, depth: int) -> object:
    return tuple((count.done, count.left) for count in mark.counts[:depth])


def _published(node: Node, wait: Series | None) -> Series | None:
    """Our own pools and loaders publish their counts, which needs no right to read the job."""
    for member in node.job.by_owner[node.member.pid] if node.is_main else ():
        if member.status and member.status.job_total:
            unit = progress.UNITS.get(member.status.job, "task")
            level = wait.level if wait else Level(node.where or Frame("", 0, ""))
            level = replace(level, name=unit, unit=unit, kind="flat" if unit == "batch" else "pool")  # type: ignore[arg-type]
            statuses = ((t, s.job_done, s.job_total or 0) for t, s in member.process.statuses)
            counts = ((t, Count(level, done, max(total - done, 0))) for t, done, total in statuses)
            return Series([Point(time, 0, count) for time, count in counts], starts_over=True)
    return None


def _workers(graph: Graph, node: Node, are_pooled: bool) -> tuple[list[Node], int]:
    """Those that the thread waits for and that were read, and how many there are in all."""
    member, hop = node.member, graph.hops.get(node.key)
    children = [child.main for child in member.children() if not child.is_idle]
    unread = len(member.child_pids()) - len(member.children())
    threads = [thread for thread in node.siblings() if thread.runs_users_code]
    if are_pooled:
        found = [each for each in (*children, *threads) if (t := _top(each)) and t.kind == "task"]
        return found, len(found) + unread
    keys = (*hop.edge.targets, *hop.edge.bystanders) if hop else ()
    keys += tuple((member.pid, id) for id in node.awaited.strands) if node.awaited else ()
    waited = [each for key in keys if key != node.key and (each := node.job.node(key))] or children
    tops = {_top(each) for each in waited} - {None}
    found = list({*waited, *(each for each in (*children, *threads) if _top(each) in tops)})
    return found, len(found) + unread


def _is_in_a_task(node: Node, level: Level) -> bool:
    for seen in node.strand.sightings[-3:]:
        ends = (i for i, frame in enumerate(seen.frames) if known.plays(frame, "callback"))
        inner = seen.frames[: next(ends, 0)]
        if any((f.file, f.function) == (level.where.file, level.where.function) for f in inner):
            return True
    return False


def _top(node: Node) -> Level | None:
    return next((mark.counts[0].level for mark in node.strand.marks[::-1] if mark.counts), None)


def _nest(graph: Graph, node: Node, depth: int) -> _Nest:
    levels = _series(node.strand.marks)
    is_a_task = bool(levels) and levels[0].level.kind == "task"
    levels = levels[is_a_task:]
    wait = levels.pop() if levels and levels[-1].level.kind in _WAITS else None
    if not (wait or node.is_task) and len(node.member.nodes) > len(node.member.threads) + 1:
        # An event loop's thread shows the loops of whichever task happens to run.
        levels = [series for series in levels if not _is_in_a_task(node, series.level)]
    stages: list[Stage] = []
    inside = Inside()
    if (wait or not node.frames) and (published := _published(node, wait)):
        levels, wait = [*levels, published], None
    if wait or (levels and levels[-1].level.kind == "pool"):
        stages, inside = _of_workers(graph, node, depth, wait, levels[-1] if levels else None)
        if wait and not levels:
            left = paces.with_drift(inside.left)
            stages.insert(0, Stage(wait.level, None, None, 0.0, Span(), left))
    process = node.member.process
    is_a_session = any(frame.file.startswith("<Cell ") for frame in node.frames)
    for series in reversed(levels):
        is_first = series is levels[0] and not is_a_task and process.started is not None
        age = Age(series.now - (process.started or 0.0), process.memory, is_a_session)
        pace = series.pace(inside, age if is_first else None)
        left = series.time_left(inside, pace)
        stages.insert(0, _stage(series, pace, left, inside.width))
        inside = paces.as_a_step(series, inside, pace, left)
    return _Nest(tuple(stages), inside, is_a_task)


def _stage(series: Series, pace: Span, left: Span, width: int) -> Stage:
    done = None if series.is_erratic else series.count.done
    steps = series.count.left if series.has_an_end else None
    is_a_clock = series.level.unit == "second" and steps is not None
    left = Span(max(left.low - 1, 0), left.high) if is_a_clock else paces.with_drift(left)
    return Stage(series.level, done, steps, series.rate, pace, left, series.stood, width)


def _of_workers(
    graph: Graph, node: Node, depth: int, wait: Series | None, around: Series | None
) -> tuple[list[Stage], Inside]:
    """The workers' levels, and what they say about the step of the level `around` them."""
    are_pooled = wait is None or node.calls("future", "futures", "pool result") is not None
    workers, width = _workers(graph, node, are_pooled) if depth < _DEEPEST else ([], 1)
    nests = [_nest(graph, worker, depth + 1) for worker in workers]
    inside = paces.side_by_side([nest.inside for nest in nests], max(width, 1))
    stages = _summed([nest.stages for nest in nests], bool(node.job.snapshot.ranks))
    if around and (wait is None or wait.level.kind == "wait for item"):
        # Results are taken in order, so those that are yet to be taken may be done already.
        roles = {worker.member.role for worker in workers}
        is_idle = any(child.is_idle and child.role in roles for child in node.member.children())
        if (is_idle or not are_pooled) and inside.left.is_bounded and inside.left.low > _QUICK:
            inside = inside._replace(width=(around.count.done or 0) + (around.count.left or 1))
        return stages, inside
    assert wait
    # The running ones are one step together, unless more tasks may be queued.
    level, is_all = wait.level, bool(nests) and not any(nest.is_a_task for nest in nests)
    left = inside.left if is_all and not level.after else Span(inside.left.low)
    step = inside.step.times(width)
    if not is_all or level.before or level.after:
        return stages, Inside(Span(step.low), left=left)
    return stages, Inside(step, inside.part.times(1 / width), left, is_shared=inside.is_shared)


def _summed(nests: Sequence[Sequence[Stage]], are_ranks: bool) -> list[Stage]:
    """The levels of the slowest worker. The outermost is summed over all that are in that loop."""
    nests = [[stage for stage in nest if stage.total != 1] for nest in nests]
    if not (nests := [nest for nest in nests if nest]):
        return []
    top, *inner = max(nests, key=lambda nest: nest[0].seconds_left.low)
    alike = [nest[0] for nest in nests if nest[0].level.where == top.level.where]
    # Ranks all take the same steps, and a sum of epochs would say less than one worker's levels.
    is_shared_out = not are_ranks and not (
        inner and top.pace.high >= _QUICK and inner[0].rate and inner[0].left
    )
    if alike[1:] and is_shared_out and all(stage.total is not None for stage in alike):
        return [paces.together(top, alike)]
    return [top, *inner]
