"""What is said about running stock's classes on our engine."""

from __future__ import annotations

import os
import sys
import traceback

from unstuck import _settings as settings
from unstuck._core.frames import Frame
from unstuck._os.stacks import users_frame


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


def wanted() -> bool:
    return bool(settings.setting("verbose"))


def tell(job: str, kind: type, obstacle: str | None) -> None:
    """Once for each line of the user's that starts workers."""
    if not wanted():
        return
    where = users_frame(
        Frame(frame.f_code.co_filename, line, frame.f_code.co_name)
        for frame, line in traceback.walk_stack(sys._getframe())
    )
    name = f"{kind.__module__}.{kind.__qualname__}"
    settings.reporter(job, False, None).warn_once(
        "takeover", decision(name, where, obstacle), name=name, obstacle=obstacle
    )
