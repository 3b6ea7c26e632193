"""What is said about running stock's classes on our engine."""

from __future__ import annotations

import os

from unstuck._core.frames import Frame


def decision(name: str, where: Frame | None, obstacle: str | None) -> list[str]:
    place = f" at {os.path.basename(where.file)}:{where.line}" if where else ""
    if obstacle:
        return [f"left to stock: {name}{place}: {obstacle}"]
    return [f"taken over: {name}{place}"]


def not_provided(kind: str, name: str) -> str:
    return (
        f"{kind!r} object has no attribute {name!r}. It runs on unstuck's engine; if this is one of"
        " stock's private parts, call unstuck.uninstall() before making it"
    )
