"""Prints to stderr."""

from __future__ import annotations

import contextlib
import sys

from unstuck._report.ranks import own_rank


def tell(message: str) -> None:
    """Print a message under our name, and in a distributed job under this process's rank."""
    rank = own_rank()
    write(f"unstuck: {'' if rank is None else f'[rank {rank}] '}{message}\n")


def write(text: str) -> None:
    """Write to stderr, above any progress bars. There may be no stderr, or a closed one."""
    bars = getattr(sys.modules.get("tqdm.std"), "tqdm", None)
    with contextlib.suppress(OSError, ValueError, AttributeError), contextlib.ExitStack() as stack:
        if bars and bars._instances:
            # Workers share tqdm's lock, and the one that we report may have died with it.
            stack.enter_context(bars.external_write_mode(sys.stderr, nolock=True))
        encoding = getattr(sys.stderr, "encoding", None) or "utf-8"
        sys.stderr.write(text.encode(encoding, "backslashreplace").decode(encoding))
        sys.stderr.flush()
