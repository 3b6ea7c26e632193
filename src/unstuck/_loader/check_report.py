"""What `unstuck.check` found, for a terminal or a notebook."""

from __future__ import annotations

import html
from dataclasses import dataclass, field
from typing import Any

from unstuck._core.paths import without_keys
from unstuck._report.text import duration, escape_controls, plural, size, without_text

_MOST_LISTED = 20


@dataclass(frozen=True)
class Problem:
    kind: str
    text: str
    fix: str


@dataclass(repr=False)
class Report:
    """Print it. A figure is None where the trial did not get far enough to measure it."""

    dataset: str
    findings: list[Problem] = field(default_factory=list)
    works_under_spawn: bool = True
    payload_bytes: int | None = None
    seconds_per_item: float | None = None
    memory_per_worker: int | None = None
    memory_growth: float | None = None  # bytes for each item
    workers: int | None = None  # the count to use
    items_read: int = 0
    bad_items: list[Any] = field(default_factory=list)  # each has an `index` and a `cause`

    @property
    def ok(self) -> bool:
        return not self.findings

    def add(self, kind: str, lines: list[str]) -> None:
        """The lines are those of a notice, of which the last is the help."""
        text = "\n".join(map(escape_controls, filter(None, lines))).rpartition("help: ")
        found = Problem(kind, (text[0] or text[2]).strip(), text[2] if text[0] else _NO_FIX)
        if found not in self.findings:
            self.findings.append(found)

    def _rows(self) -> list[tuple[str, str]]:
        spawn = "works" if self.works_under_spawn else "fails"
        if self.payload_bytes is not None:
            spawn += f"; {size(self.payload_bytes)} goes to the workers"
        rows = [("under spawn", spawn)]
        if self.seconds_per_item is not None:
            rows.append(("time per item", duration(self.seconds_per_item)))
        if self.memory_per_worker is not None:
            growth = self.memory_growth or 0.0
            trend = f"growing by {size(1000 * growth)} per 1,000 items" if growth else "steady"
            rows.append(("memory per worker", f"{size(self.memory_per_worker)}, {trend}"))
        if self.workers is not None:
            rows.append(("workers to use", f"num_workers={self.workers}"))
        return rows

    def _title(self) -> str:
        verdict = plural(len(self.findings), "finding") if self.findings else "nothing wrong found"
        return f"unstuck.check of {self.dataset}: {verdict}, in {plural(self.items_read, 'item')}"

    def __repr__(self) -> str:
        lines = [self._title(), *(f"  {name:18} {value}" for name, value in self._rows())]
        for number, finding in enumerate(self.findings, 1):
            first, *rest = (line.strip() for line in finding.text.split("\n"))
            lines += ["", f"{number}. {first}", *(f"   {line}" for line in rest)]
            lines.append(f"   help: {finding.fix}")
        return "\n".join(map(escape_controls, lines))

    def _repr_html_(self) -> str:
        def safe(text: str) -> str:
            return "<br>".join(html.escape(escape_controls(line)) for line in text.split("\n"))

        rows = "".join(
            f"<tr><th>{name}</th><td>{safe(value)}</td></tr>" for name, value in self._rows()
        )
        items = "".join(
            f"<li>{safe(f.text)}<br><b>help:</b> {safe(f.fix)}</li>" for f in self.findings
        )
        return f"<p><b>{safe(self._title())}</b></p><table>{rows}</table><ol>{items}</ol>"


_NO_FIX = "run the dataset with num_workers=0 to reproduce it"


def needs_by_value(names: list[str]) -> list[str]:
    return [
        f"torch's loader fails under spawn, as pickle cannot name {', '.join(names)}",
        "help: use unstuck.DataLoader, which sends them by value, or define them in a module",
    ]


def unguarded() -> list[str]:
    return [
        "this call has no main guard, so torch's spawned workers would run the script again",
        'help: use unstuck.DataLoader, or put the program under `if __name__ == "__main__":`',
    ]


def heavy_payload(count: int) -> list[str]:
    return [
        f"{size(count)} of Python objects are unpickled by every spawned worker, and copied bit by"
        " bit into every forked one",
        "help: keep the rows in unstuck.SharedList, or in a numpy array",
    ]


def open_file(path: str, name: str) -> list[str]:
    return [
        f"{without_keys(path)} is an open file ({name}): forked workers would share its offset",
        "help: open it in worker_init_fn or at first use in the worker, or read with os.pread",
    ]


def threads(names: list[str]) -> list[str]:
    return [
        f"a fork would copy these threads' locks, and not the threads: {', '.join(names)}",
        "help: keep their locks away from the dataset, or pass multiprocessing_context='spawn'",
    ]


def growing(per_item: float) -> list[str]:
    return [
        f"each worker's memory grows by {size(1000 * per_item)} per 1,000 items",
        "help: bound any cache, keep large lists in unstuck.SharedList, or pass max_memory=",
    ]


def bad_items(items: list[tuple[str, str]]) -> list[str]:
    more = len(items) - _MOST_LISTED
    return [
        f"{plural(len(items), 'item')} cannot be read:",
        *(f"item {index}: {without_text(cause)}" for index, cause in items[:_MOST_LISTED]),
        f"and {more:,} more, all in `bad_items`" if more > 0 else "",
        'help: mend or remove them, or pass on_error="skip"',
    ]
