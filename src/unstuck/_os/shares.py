"""Tells which file system a path lies on, where that is not a local disk."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path

_LOCAL = re.compile(r"(?i)ext\d|xfs|btrfs|zfs|f2fs|tmpfs|overlay|apfs|hfs|ntfs|refs|(ex|v)?fat\d*")


def share_of(path: str) -> str | None:
    """Such as "9p at /mnt/c". `path` has been through realpath, which makes a mapped drive UNC."""
    import psutil

    if (drive := Path(path).drive).startswith("\\\\"):
        return f"the network share {drive}"
    with contextlib.suppress(OSError, ValueError, psutil.Error):
        mounts = reversed(psutil.disk_partitions(all=True))  # A later mount hides an earlier one.
        above = (mount for mount in mounts if Path(path).is_relative_to(mount.mountpoint))
        mount = max(above, key=lambda mount: len(mount.mountpoint))
        return None if _LOCAL.fullmatch(mount.fstype) else f"{mount.fstype} at {mount.mountpoint}"
    return None
