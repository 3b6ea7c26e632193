"""map's progress: a bar on a terminal or in a notebook, an occasional line in a log."""

from __future__ import annotations

import sys
import time
from typing import Any

from unstuck._report.output import Reporter
from unstuck._report.text import duration

_BAR_AFTER = 2.0
_LONGEST_GAP = 600.0


def _is_watched() -> bool:
    try:
        return sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel")
    except (AttributeError, ValueError):
        return False


class Progress:
    """If `wanted` is None, progress is shown unless the reporter is quiet."""

    def __init__(
        self, name: str, total: int | None, wanted: bool | None, reporter: Reporter, gap: float
    ) -> None:
        self._name, self._total, self._reporter = name, total, reporter
        self._shown = not reporter.quiet if wanted is None else wanted
        self._as_bar = self._shown and _is_watched()
        self._gap = min(gap, _BAR_AFTER) if wanted else gap
        self._started = time.monotonic()
        self._next_line = self._started + self._gap
        self._bar: Any = None

    def show(self, done: int, restored: int) -> None:
        now = time.monotonic()
        if self._as_bar and now - self._started >= _BAR_AFTER:
            self._draw(done)
        if now >= self._next_line:
            self._gap = min(2 * self._gap, _LONGEST_GAP)
            self._next_line = now + self._gap
            text = progress_text(done, self._total, now - self._started, done - restored)
            self._reporter.say(
                "progress",
                [f"{self._name}: {text}"],
                shown=self._shown and not self._as_bar,
                done=done,
                total=self._total,
            )

    def _draw(self, done: int) -> None:
        if self._bar is None:
            # Use the text bar in notebooks too, since the widget warns if ipywidgets is missing.
            from tqdm import tqdm

            self._bar = tqdm(
                desc=self._name,
                total=self._total,
                initial=done,
                unit=" items",
                smoothing=0.05,
                miniters=0,
            )
        self._bar.update(done - self._bar.n)

    def close(self, done: int) -> None:
        if self._bar is not None:
            self._draw(done)
            self._bar.close()
            self._bar, self._as_bar, self._shown = None, False, False


def progress_text(done: int, total: int | None, seconds: float, fresh: int | None = None) -> str:
    """`fresh` is how many of `done` were computed in `seconds`; the others were restored."""
    rate = (done if fresh is None else fresh) / seconds
    pace = f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}"
    text = f"item {done:,}" + (f" of {total:,}" if total else "") + f", {pace} a second"
    if total and rate and total >= done:
        text += f", about {duration((total - done) / rate)} left"
    return text
