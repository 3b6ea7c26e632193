"""What is said about running stock's classes on our engine."""

from __future__ import annotations

import os

from unstuck._core.frames import Frame


def decision(name: str, where: Frame | None, obstacle: str | None) -> list[str]:
    place = f" at {os.path.basename(where.file)}:{where.line}" if where else ""
    if obstacle:
        return [f"left to stock: {name}{place}: {obstacle}"]
    return [f"taken over: {name}{place}"]


def unknown_torch(version: str, missing: str) -> list[str]:
    return [
        f"torch {version} has no {missing}, so loaders run on torch's own workers, unguarded",
        "help: use a newer unstuck, or a version of torch that its docs/run.md lists",
    ]


def not_provided(kind: str, name: str) -> str:
    return (
        f"{kind!r} object has no attribute {name!r}. It runs on unstuck's engine; if this is one of"
        " stock's private parts, call unstuck.uninstall() before making it"
    )
