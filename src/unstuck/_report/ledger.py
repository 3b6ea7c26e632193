"""Why map's resume file cannot be used: each is a finding and what to do about it."""

from __future__ import annotations

from unstuck._report.output import paragraph

Trouble = tuple[str, str]

_START_OVER = "pass another path, or delete this file to start over"
FOREIGN = "is not a resume file of unstuck.map", "pass another path"
USED_HERE = "is in use by another map in this program", "finish or close that one"
USED_ELSEWHERE = "is in use by another run", "wait for it, or end it"
NO_MEMORY = (
    "could not be read or written: SQLite could not allocate memory",
    f"free some memory. If there is plenty, the file is damaged: {_START_OVER}",
)


def refusal(path: str, trouble: Trouble) -> str:
    return paragraph([f"{path} {trouble[0]}", f"help: {trouble[1]}"])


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
