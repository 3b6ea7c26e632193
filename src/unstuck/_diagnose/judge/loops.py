"""Judges loops. One advances while what its exits depend on takes values that it has not had."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from unstuck._diagnose.judge.job import Node, line_in, once
from unstuck._diagnose.snapshot import Loop, Tally, Track
from unstuck._os.stacks import origin

# Eight readings of a loop that keeps starting over come in rising order once in 40,320 times.
READINGS_NEEDED = 8
_TRUST_AFTER_RESTART = 5.0  # seconds
_SHORT_ROUND = 7.0  # seconds
_MOSTLY = 0.8


def is_established(tally: Tally) -> bool:
    """Whether the run is more than one round of an endless loop around it."""
    if tally.moved and tally.left is not None and (tally.done or tally.moved) + tally.left < 10:
        rest = tally.left * (tally.until - tally.since) / (tally.moved + 1)
        if rest < _SHORT_ROUND:
            return False
    has_lasted = not tally.restarted or tally.until - tally.since >= _TRUST_AFTER_RESTART
    return has_lasted and tally.readings >= READINGS_NEEDED


def newest(track: Track, since: float = 0.0) -> float:
    """When it last took a value that it had not had before, and went on from there. Else 0."""
    news: list[float] = []
    highest = 0
    for time, ordinal in track.seen[1:]:
        # A loop is now and then caught in the middle of a turn. Such a value leads back.
        news = [*news, *[time] * (time > since)] if ordinal > highest else []
        highest = max(highest, ordinal)
    is_held = news[1:] or track.part in ("tasks", "items") or track.until > max(news, default=0)
    return news[-1] if news and is_held else 0.0


def exit_tracks(loop: Loop) -> Iterator[Track]:
    """What goes into a call counts only if the answer says too little by itself."""
    parts = ("exit", "answer", "item", *(() if has_answer(loop) else ("behind",)))
    return (track for track in loop.tracks if track.part in parts)


def has_answer(loop: Loop) -> bool:
    """Whether each turn fetches more than a flag or a number, and that can be read."""
    return any(track.part == "answer" and track.sort == "rich" for track in loop.tracks)


def is_read(loop: Loop) -> bool:
    """Whether all that its exits depend on was seen."""
    fetches = any(track.part == "answer" for track in loop.tracks)
    hidden = any(track.part == "exit" and track.sort == "opaque" for track in loop.tracks)
    return not (loop.unread or hidden) and (has_answer(loop) or not fetches)


def stirred_at(loop: Loop) -> float:
    """When any of its variables last did something that may be work."""
    tracks = [track for track in loop.tracks if track.part != "failure"]
    times = [track.drifted_at for track in tracks]
    for track in tracks:
        firsts = {ordinal: time for time, ordinal in reversed(track.seen[1:]) if ordinal}
        times += firsts.values() if len(firsts) > 1 else [newest(track)]
    return max((time for time in times if time > loop.since), default=0.0)


def is_within(lines: Iterable[tuple[int, int]], line: int) -> bool:
    return any(first <= line <= last for first, last in lines)


def is_attempting(node: Node, loop: Loop) -> bool:
    return is_within(loop.attempts, line_in(loop, node.frames))


def fails(node: Node, loop: Loop) -> bool:
    """Whether its turns end in an `except`."""
    lines = [line for seen in node.strand.sightings if (line := line_in(loop, seen.frames))]
    caught = sum(is_within(loop.handlers, line) for line in lines)
    if loop.retries:  # Its first attempt may be a long one, which is no failure.
        is_quick = not loop.pauses and node.member.activity.busy and node.loops[-1:] == [loop]
        is_quick = is_quick and len(set(lines)) > 1
        return bool(caught) or not is_attempting(node, loop) or is_quick or _tries_anew(node, loop)
    return caught > 1 and caught >= _MOSTLY * len(lines)


def _tries_anew(node: Node, loop: Loop) -> bool:
    """Whether it is seen to go round, while its caller is on one item."""
    is_direct = node.loops[-1:] == [loop] and loop.depth == len(node.frames) - 1
    sleeps = is_direct and node.wait and node.wait.kind == "sleep" and (node.wakeups or 0) > 3
    is_handled = any(t.part in ("handled", "failure") and len(t.seen) > 3 for t in loop.tracks)
    outer = [t for t in node.strand.tallies if t.depth < loop.depth and t.left is not None]
    nearest = max(outer, key=lambda tally: (tally.depth, tally.line), default=None)
    between = (x for x in node.loops[:-1] if nearest and x.depth > nearest.depth)
    is_one_call = nearest and not (nearest.moved or nearest.restarted or any(between))
    return bool(is_one_call and (sleeps or is_handled))


def counts_in_vain(node: Node, loop: Loop) -> bool:
    """Whether its count of turns is only a limit on its tries."""
    if loop.retries or loop.uses_count or not loop.pauses:
        return loop.retries
    only_asks = loop.asks and not loop.acts and (has_answer(loop) or not stirred_at(loop))
    only_asks = only_asks or (loop.acts in (loop.header.line, *loop.asks) and has_answer(loop))
    # If the failures are those of an inner loop, each turn of this one has got past them.
    inner = (x for x in node.strand.loops if loop.header.line < x.header.line <= loop.last_line)
    has_failed = fails(node, loop) and not any(x.handlers and x.depth == loop.depth for x in inner)
    return bool(only_asks) or origin(loop.header.file) == "library" or has_failed


def tallies_of(node: Node, loop: Loop) -> list[Tally]:
    return [t for t in node.strand.tallies if (t.depth, t.line) == (loop.depth, loop.header.line)]


def is_finite(node: Node, loop: Loop) -> bool:
    """Whether it is a `for` loop that is sure to run out."""
    return loop.is_for and any(t.left is not None and not t.endless for t in tallies_of(node, loop))


@once
def goes_round(node: Node) -> list[Loop]:
    """The loops around its line that their iterators do not bring to an end, outermost first."""

    def is_plain(loop: Loop) -> bool:
        over_items = any(not tally.counts_turns for tally in tallies_of(node, loop))
        return loop.is_for and (over_items or not counts_in_vain(node, loop))

    return [loop for loop in node.loops if not is_plain(loop)]


def only_polls(loop: Loop) -> bool:
    """Whether a turn does nothing but ask, log and pause."""
    return loop.pauses and not loop.acts and not loop.retries


def moving_tallies(node: Node) -> Iterator[tuple[Tally, Loop | None]]:
    """The thread's counts that show progress, with their loops, outermost first."""
    rounds = goes_round(node)
    for tally in sorted(node.strand.tallies, key=lambda t: (t.left is None, t.depth, t.line)):
        site = tally.depth, tally.line or float("inf")
        loop = next((x for x in node.strand.loops if (x.depth, x.header.line) == site), None)
        only_tries = loop is not None and tally.counts_turns and counts_in_vain(node, loop)
        if not tally.moved or tally.endless or only_tries:
            continue
        outer = [x for x in node.loops if (x.depth, x.header.line) < site]
        polls = (x for x in outer if x in rounds and only_polls(x) and x.asks and x.has_woken)
        if tally.restarted and not all(map(stirred_at, polls)):
            continue
        is_known = loop in node.loops and node.strand.has_source
        runs_once = is_known and all(x not in rounds and is_finite(node, x) for x in outer)
        # A variable that falls may have been read wrongly.
        if is_established(tally) or (runs_once and not (tally.restarted and tally.unit == "step")):
            yield tally, loop


def deciding_tracks(node: Node, loop: Loop) -> list[Track]:
    """Those whose new values are progress."""
    only_tries = loop.is_for and loop in goes_round(node)
    is_void = loop.in_generator or loop.retries or tests_nan(loop)
    return [t for t in exit_tracks(loop) if not is_void and (t.part == "answer" or not only_tries)]


def tests_nan(loop: Loop) -> bool:
    """A comparison with NaN has one outcome, whatever its other side does."""
    return any(track.sort == "nan" and track.part in ("exit", "answer") for track in loop.tracks)


def takes_the_same(node: Node, loop: Loop) -> bool:
    """Whether it waits for the next item of a stream whose last ones were nothing new."""
    items = [track for track in loop.tracks if track.part == "item" and track.sort == "rich"]
    is_fetching = loop.is_for and line_in(loop, node.frames) == loop.header.line
    return is_fetching and bool(items) and not any(newest(t) > node.job.since for t in items)
