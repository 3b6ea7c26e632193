"""Sentences about map's resume file. A trouble is a finding and what to do about it."""

from __future__ import annotations

import os

from unstuck._map.resume.states import Read
from unstuck._report.output import paragraph
from unstuck._report.text import plural, some

Trouble = tuple[str, str]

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


def other_function(path: str, name: str) -> list[str]:
    return [
        f"{path} holds results of other code than {name} has now, or of another resume_key, so this"
        " run starts from the beginning; the old results stay in the file"
    ]


def doubt(changed: list[str], unknown: list[str]) -> str:
    """Why saved results cannot simply be used; empty if they can."""
    if changed:
        return f"{some(list(map(_source, changed)))} {'have' if changed[1:] else 'has'} changed"
    return f"the function holds what cannot be compared ({some(unknown)})" if unknown else ""


def _source(entry: str) -> str:
    name, _, kind = entry.rpartition(":")
    wordings = {"values": f"a value in {name}", "cache": f"the cache of {name}"}
    return wordings.get(kind, os.path.basename(entry))


def touched(file: str) -> str:
    return f"{os.path.basename(file)} has another time of change, and its content was not compared"


def undecided(path: str, cause: str, saved: int) -> str:
    return paragraph(
        [
            f"{path}: {cause}, so its {plural(saved, 'saved result')} may be out of date",
            'help: pass on_change="keep" if the function still gives the same results, or'
            ' on_change="recompute" to compute them again; nothing has been lost',
        ]
    )


def decided(path: str, cause: str, keeps: bool) -> list[str]:
    sequel = "the saved results are kept" if keeps else "this run starts from the beginning"
    return [f"{path}: {cause}; {sequel}, as on_change says"]


def input_changed(path: str, read: Read) -> list[str]:
    name = os.path.basename(os.path.normpath(read.name))
    what = f"the variable {read.name}" if read.kind == "variable" else name
    cause = f"{what} has changed" if read.name else "not all that the function read is known"
    return [f"{path}: {cause}, so the results that may depend on that are computed again"]


def going_on(path: str, saved: int, total: int | None) -> list[str]:
    return [f"{_saved(path, saved, total)}; going on from there"]


def left(path: str, saved: int, total: int | None) -> list[str]:
    return [f"{_saved(path, saved, total)}; the same call goes on from there"]


def _saved(path: str, saved: int, total: int | None) -> str:
    count = f"{saved:,} of {total:,} results" if total else plural(saved, "result")
    return f"{count} {'is' if saved == 1 else 'are'} saved in {path}"


def unknown_item(path: str, kind: str) -> list[str]:
    return [
        f"{path}: an item holds what cannot be compared ({kind}), so a later run computes its chunk"
        " again"
    ]
