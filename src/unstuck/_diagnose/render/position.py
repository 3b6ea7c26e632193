"""Says how far the whole job has come, how long it needs, and what that time covers."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from unstuck._diagnose.judge.paces import Stage
from unstuck._diagnose.judge.position import JobPosition
from unstuck._diagnose.render import words
from unstuck._diagnose.render.words import time_range
from unstuck._os.stacks import origin
from unstuck._report.text import duration, file_and_line, short_name

_WORTH_A_FLOOR = 2.0  # seconds


def is_telling(position: JobPosition) -> bool:
    return bool(reached(position)) or position.timed is not None


def reached(position: JobPosition) -> str:
    return ", ".join(filter(None, map(words.reached, position.stages)))


def time_left(position: JobPosition) -> str:
    """Empty if nothing is known of it."""
    whole, timed = position.seconds_left, position.timed
    if whole and position.top and position.top.level.early:
        return f"{words.at_most(whole.high)} left"
    if whole:
        return f"{time_range(*whole)} left"
    if timed and position.at_least <= timed.seconds_left.high:
        left = timed.seconds_left
        time = words.at_most(left.high) if timed.level.early else time_range(*left)
        return f"{time} left in {_name(timed)}" + ", then more" * _has_more(position)
    is_long = position.at_least >= _WORTH_A_FLOOR
    return f"{words.at_least(position.at_least)} left" if is_long else ""


def _has_more(position: JobPosition) -> bool:
    """Whether the user's own code is seen to go on after the loop that has a time."""
    top = position.top
    if top is None or top.level.after == top.level.where:
        return False
    return bool(top.level.after) or (top is not position.timed and (top.left or 0) > top.width)


def headline(position: JobPosition) -> str:
    moving = position.moving
    is_a_count = moving.rate and moving.level.unit not in ("part", "second")
    rate = words.rate(moving.rate, moving.level.unit) if is_a_count else ""
    return "; ".join(filter(None, [reached(position), time_left(position) or rate]))


def of_a_slow_job(position: JobPosition, may_work: bool = False) -> str:
    """For a job that was not seen to take a step."""
    place, left = reached(position), time_left(position)
    if not place:
        return left and f"{_name(position.stages[-1])} has {left}"
    if left and not (position.timed or any(stage.done for stage in position.stages)):
        return f"it is at {place}"  # No step has ended, so it has no pace yet.
    if left:
        return f"it is at {place}; if it keeps its pace so far, {left}"
    stood = f", and has stood there for {duration(position.stood)}" if position.stood else ""
    pace = position.stages[-1].pace
    is_counted = position.stages[-1].level.unit in ("item", "batch")
    if may_work and is_counted and not stood and pace.is_bounded:
        stood = f"; by its age, a step has taken {duration(pace.high)} at most"
    return f"it had got to {place}{stood}"


def covers(position: JobPosition, is_running: bool = True) -> str:
    """What the time is for, or why it is not the job's."""
    top = position.top
    if top is None or position.is_a_task:
        return ""
    level = top.level
    name = _name(top if top in position.stages else position.timed or top)
    if position.seconds_left and level.early:
        return (
            f"unless line {level.early} ends it early, {name} needs {time_range(*top.seconds_left)}"
        )
    if position.seconds_left:
        return f"the time is to the end of {name}"
    if position.is_elsewhere:
        return "what the job does after that cannot be seen"
    if level.after == level.where:
        return (
            f"what {short_name(level.where.file).partition('/')[0]} does after that cannot be seen"
        )
    if level.after:
        return f"more work follows at {file_and_line(level.after)}"
    if top.left is None:
        is_a_wait = level.unit == "task" and level.kind != "loop"
        return (
            "how much more it has queued cannot be seen"
            if is_a_wait
            else f"{_name(top)} has no known end"
        )
    if not is_running:
        return ""
    if top.done == 0:
        return f"the whole time shows once the first {level.name} has ended"
    return "`unstuck why --seconds 60` watches long enough to time slow steps"


def _name(stage: Stage) -> str:
    level, where = stage.level, stage.level.where
    if level.unit == "byte":
        return "that file"
    if origin(where.file) == "stdlib":
        return "the tasks that it waits for"
    if level.kind in ("pool", "wait", "wait for item") and origin(where.file) == "user":
        return f"the tasks at {file_and_line(where)}"
    if origin(where.file) != "user" or not where.line:
        return f"the loop in {where.function} ({short_name(where.file)})"
    return f"the loop at {file_and_line(where)}"


def as_data(position: JobPosition | None) -> dict[str, Any] | None:
    if position is None:
        return None
    return {
        **words.stage_data(position.moving),
        "done": position.moving.done or 0,
        "seconds_left": position.seconds_left and list(position.seconds_left),
        "at_least": position.at_least or None,
        "stood": position.stood,
        "levels": list(map(_stage_data, position.stages)),
    }


def _stage_data(stage: Stage) -> dict[str, Any]:
    return {
        "name": stage.level.name,
        "where": asdict(stage.level.where) if stage.level.where.file else None,
        "left": stage.left,
        **words.stage_data(stage),
    }
