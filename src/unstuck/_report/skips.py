"""Keeps the list of skipped items, reports each, and raises when there are too many."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from unstuck._core.frames import Frame
from unstuck._report.output import Reporter, paragraph
from unstuck._report.text import location
from unstuck.errors import TooManyErrors


@dataclass(frozen=True)
class Skip:
    """An item that was left out."""

    index: Any
    cause: str


def record_skip(
    skips: list[Skip], skip: Skip, label: str, where: Frame | None, reporter: Reporter
) -> None:
    skips.append(skip)
    reporter.say("skip", _skipped(label, skip.cause, where), index=skip.index, cause=skip.cause)


def check_skips(count: int, limit: int | None, last: str) -> None:
    if limit is not None and count > limit:
        raise TooManyErrors(paragraph(_too_many_skips(count, limit, last)))


def _skipped(index: str, cause: str, where: Frame | None) -> list[str]:
    return [f"skipped item {index}: {cause}" + (f" ({location(where)})" if where else "")]


def _too_many_skips(count: int, limit: int, last: str) -> list[str]:
    return [
        f"{count} items have failed, more than max_errors={limit}; the last: {last}",
        "help: `skipped` lists them; mend the data, or raise max_errors",
    ]
