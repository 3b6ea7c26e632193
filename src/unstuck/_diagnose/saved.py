"""The file of `why --save`: a snapshot as JSON, under a version. Loading runs no code.

Its keys are the fields of `snapshot.py`, and one that has its default is left out. Releases have
written such files, so `tests/released/test_snapshot.py` pins those names and defaults.
"""

from __future__ import annotations

import dataclasses
import json
import os
import sys
from typing import Any

from unstuck._diagnose import codec
from unstuck._diagnose.snapshot import Snapshot

FORMAT = "unstuck snapshot"
VERSION = 1
_RELEASE = sys.modules["unstuck"].__version__  # An import would point up the layers.
_LARGEST = 200_000_000
_FOREIGN = "is no file of `unstuck why --save`"

Document = dict[str, Any]


class Unusable(Exception):
    """Its text follows the file's name, and says why."""


def document(snapshot: Snapshot) -> Document:
    # No answer names a file that is merely open.
    processes = (
        dataclasses.replace(process, files=tuple(file for file in process.files if file.moved))
        for process in snapshot.processes
    )
    data = json.loads(codec.dumps(dataclasses.replace(snapshot, processes=tuple(processes))))
    del data["version"]
    return {"format": FORMAT, "version": VERSION, "unstuck": _RELEASE, "snapshot": data}


def check_target(path: str) -> None:
    """Raises Unusable now, rather than after a long look. It leaves the file as it is."""
    try:
        if os.path.isfile(path):
            with open(path, "r+b") as file:
                if (head := file.read(100)) and FORMAT.encode() not in head:
                    raise Unusable("holds something other than a snapshot: name another file")
        elif os.path.isdir(path):
            raise Unusable("is a folder: name a file")
        elif not os.path.lexists(path):
            open(path, "x").close()
            os.remove(path)
    except OSError as error:
        raise Unusable(f"cannot be written: {error.strerror}") from None


def save(path: str, data: Document) -> None:
    try:
        with open(path, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(json.dumps(data) + "\n")
    except OSError as error:
        raise Unusable(f"cannot be written: {error.strerror}") from None


def load(path: str) -> Snapshot:
    try:
        with open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
            text = file.read(_LARGEST + 1)
    except OSError as error:
        raise Unusable(f"cannot be read: {error.strerror}") from None
    if len(text) > _LARGEST:
        raise Unusable(f"is too large for a snapshot: it has over {_LARGEST // 10**6} MB")
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        is_ours = FORMAT.encode() in text[:1000]
        raise Unusable(
            f"is damaged: its JSON has an error ({error})" if is_ours else _FOREIGN
        ) from None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise Unusable(_FOREIGN)
    newer = "was saved by a newer release of unstuck: upgrade to open it"
    if type(version := data.get("version")) is not int or version < 1:
        raise Unusable("is damaged: it has no version")
    if version > VERSION:
        raise Unusable(newer)
    try:
        snapshot = codec.build(Snapshot, data.get("snapshot"), "snapshot")
    except codec.Damaged as error:
        is_newer = isinstance(error, codec.UnknownField) and data.get("unstuck") != _RELEASE
        raise Unusable(newer if is_newer else f"is damaged: {error}") from None
    if not snapshot.processes:
        raise Unusable("is damaged: it has no process")
    return snapshot
