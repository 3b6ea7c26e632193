"""Sentences about map's resume file. A trouble is a finding and what to do about it."""

from __future__ import annotations

import os
from typing import Literal

from unstuck._report.output import paragraph

Trouble = tuple[str, str]
Verdict = Literal["agree", "vary", "differ"]

_START_OVER = "pass another path to start over"
FOREIGN = "is not a resume file of unstuck.map", "pass another path"
USED_HERE = "is in use by another map in this program", "finish or close that one"
USED_ELSEWHERE = "is in use by another run", "wait for it, or end it"
NO_MEMORY = (
    "could not be read or written: SQLite could not allocate memory",
    f"free some memory. If there is plenty, the file may be damaged: {_START_OVER}",
)


def refusal(path: str, trouble: Trouble, share: str | None = None) -> str:
    lines = [f"{path} {trouble[0]}", f"help: {trouble[1]}"]
    if share:
        lines.append(
            f"help: the cause may be its file system, {share}, since SQLite needs working locks;"
            " if so, copy it to a local disk with its -wal file, if it has one, and resume there"
        )
    return paragraph(lines)


def damaged(sign: object) -> Trouble:
    return f"is damaged ({' '.join(str(sign).split()):.100})", _START_OVER


def newer(version: int, known: int) -> Trouble:
    return (
        f"has the newer format {version}, and this unstuck reads up to {known}",
        "upgrade unstuck",
    )


def not_opened(error: OSError) -> Trouble:
    return f"cannot be opened: {error.strerror}", "check the path"


def not_written(error: Exception) -> Trouble:
    advice = "free some space or allow writing, and run again: what is saved is kept"
    return f"cannot be written: {error}", advice


def doubt(changed: list[str], unknown: list[str]) -> str:
    """Why saved results cannot simply be used; empty if they can."""
    if changed:
        files = [os.path.basename(name) for name in changed if not name.endswith(":values")]
        first = files[0] if files else f"a value in {changed[0].removesuffix(':values')}"
        return f"{first} has changed" + (f", with {len(files) - 1} more" if files[1:] else "")
    return f"the function holds what cannot be compared ({unknown[0]})" if unknown else ""


def sampled(path: str, cause: str, count: int, verdict: Verdict) -> list[str]:
    sample = f"a sample of {count} item{'s' * (count != 1)}"
    kept = "so the saved results are kept; to compute them all again, pass another resume_key"
    afresh = "so this run starts from the beginning; the old results stay in the file"
    finding = {
        "agree": f"{sample} gave the same results again, {kept}",
        "vary": f"on {sample} the function does not repeat itself, {kept}",
        "differ": f"{sample} did not give the saved results, {afresh}",
    }[verdict]
    return [f"{path}: {cause}; {finding if count else f'no sample could be taken, {afresh}'}"]


def unknown_item(path: str, kind: str) -> list[str]:
    return [
        f"{path}: an item holds what cannot be compared ({kind}), so a later run computes its chunk"
        " again"
    ]
