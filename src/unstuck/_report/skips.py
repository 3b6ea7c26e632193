"""Keeps the list of skipped items, reports each, and raises when there are too many."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from unstuck._core.frames import Frame
from unstuck._core.indices import numeric
from unstuck._report.output import Reporter, paragraph
from unstuck._report.text import location, without_text
from unstuck.errors import TooManyErrors


@dataclass(frozen=True, repr=False)
class Skip:
    """An item that was left out."""

    index: Any
    cause: str

    def __repr__(self) -> str:
        """People log the list of skips, so only the attributes hold the user's values."""
        index = numeric(self.index)
        shown = f"<{type(self.index).__name__}>" if index is None else repr(index)
        return f"Skip(index={shown}, cause={without_text(self.cause)!r})"


def record_skip(
    skips: list[Skip], skip: Skip, label: str, where: Frame | None, reporter: Reporter
) -> None:
    skips.append(skip)
    # Events reach logs, so only `skips` keeps the user's values.
    cause = without_text(skip.cause)
    reporter.say("skip", _skipped(label, cause, where), index=numeric(skip.index), cause=cause)


def check_skips(count: int, limit: int | None, last: str) -> None:
    if limit is not None and count > limit:
        raise TooManyErrors(paragraph(_too_many_skips(count, limit, last)))


def _skipped(index: str, cause: str, where: Frame | None) -> list[str]:
    at = f" ({location(where)})" if where else ""
    return [f"skipped item {index}: {cause}{at}"]


def _too_many_skips(count: int, limit: int, last: str) -> list[str]:
    return [
        f"{count} items have failed, more than max_errors={limit}; the last: {last}",
        "help: `skipped` lists them; mend the data, or raise max_errors",
    ]
