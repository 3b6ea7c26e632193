"""This process's rank in a distributed job, and which rank of a machine prints a common message."""

from __future__ import annotations

import contextlib
import errno
import os
import sys

from unstuck._core import launch


def own_rank() -> int | None:
    """None outside a distributed job."""
    distributed = sys.modules.get("torch.distributed")
    # Under mp.spawn and Lightning only torch knows. It may be half imported, or shutting down.
    with contextlib.suppress(Exception):
        if distributed and distributed.is_initialized() and distributed.get_world_size() > 1:
            return int(distributed.get_rank())
    found = launch.rank_and_size(os.environ)
    return found[0] if found else None


def is_first_on_machine(message: str, job: str | None = None) -> bool:
    """True for only one of the job's processes that ask with this message, while that one lives.

    The claim is the name of an abstract socket that never listens, so it leaves no file behind.
    Only Linux has those. Elsewhere, and on any failure, every process is the first.
    """
    if sys.platform != "linux":
        return True
    import hashlib
    import socket

    job = job or launch.job_name(os.environ) or os.environ.get("_UNSTUCK_RUN") or str(os.getppid())
    digest = hashlib.sha256(ascii((os.getuid(), job, message)).encode()).hexdigest()
    try:
        with socket.socket(socket.AF_UNIX) as claim:
            claim.bind(f"\0unstuck-{digest}")
            claim.detach()
    except OSError as error:
        return error.errno != errno.EADDRINUSE
    return True
