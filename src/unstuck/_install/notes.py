"""Tells, under `--verbose`, what was taken over and what was not."""

from __future__ import annotations

import sys
import traceback

from unstuck import _settings as settings
from unstuck._core.frames import Frame
from unstuck._install import messages
from unstuck._os.stacks import users_frame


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
        "takeover", messages.decision(name, where, obstacle), name=name, obstacle=obstacle
    )
