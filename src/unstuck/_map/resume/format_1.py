"""Compares the rows of format 1. It is imported only for a file that may have such rows.

Their `job` is a narrower digest of the function, and their items have another digest.
"""

from __future__ import annotations

import contextlib
from typing import Any

from unstuck._inspect.digests import digest_of
from unstuck._ipc.frozen import thaw


def job_of(call: object) -> bytes | None:
    # A function whose digest fails cannot have been saved in format 1.
    with contextlib.suppress(Exception, SystemExit):
        return digest_of(call)
    return None


def are_same_items(inputs: bytes, drawn: list[Any], sent: list[Any]) -> bool:
    with contextlib.suppress(Exception):
        return inputs == digest_of(drawn) or inputs == digest_of([*map(thaw, sent)])
    return False
