"""Keeps the list of skipped items, reports each, and raises when there are too many."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from unstuck._core.frames import Frame
from unstuck._report import loader as words
from unstuck._report.output import Reporter, paragraph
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
    reporter.say(
        "skip", words.skipped(label, skip.cause, where), index=skip.index, cause=skip.cause
    )


def check_skips(count: int, limit: int | None, last: str) -> None:
    if limit is not None and count > limit:
        raise TooManyErrors(paragraph(words.too_many_skips(count, limit, last)))
