"""The Windows commit limit: memory plus page files, charged when allocated, not when used."""

from __future__ import annotations

import ctypes
import functools
import os
import shutil
import sys

assert sys.platform == "win32"

_SETTINGS = r"SYSTEM\CurrentControlSet\Control\Session Manager\Memory Management"
_DISK_NEEDED_TO_GROW = 1 << 30


class _MemoryStatus(ctypes.Structure):  # MEMORYSTATUSEX
    _fields_ = (
        ("length", ctypes.c_uint32),
        ("load", ctypes.c_uint32),
        ("physical", ctypes.c_uint64 * 2),
        ("commit_limit", ctypes.c_uint64),
        ("commit_available", ctypes.c_uint64),
        ("virtual", ctypes.c_uint64 * 3),
    )


def room() -> tuple[int, int]:
    """The bytes that can still be committed, and the limit."""
    status = _MemoryStatus(length=ctypes.sizeof(_MemoryStatus))
    if not ctypes.WinDLL("kernel32", use_last_error=True).GlobalMemoryStatusEx(
        ctypes.byref(status)
    ):
        raise ctypes.WinError(ctypes.get_last_error())
    return status.commit_available, status.commit_limit


def page_file_may_grow() -> bool:
    import winreg

    try:
        with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, _SETTINGS) as key:
            entries, _ = winreg.QueryValueEx(key, "PagingFiles")
    except OSError:
        return True  # the default setting, and the answer that holds no worker back
    return any(entry_may_grow(entry) for entry in entries if entry.strip())


def entry_may_grow(entry: str) -> bool:
    """An entry is a path, then first and largest size in MB; none or zeros let Windows choose."""
    path, *sizes = entry.split()
    drive = os.environ.get("SYSTEMDRIVE", "C:") if path.startswith("?") else path[:2]
    try:
        if shutil.disk_usage(drive + "\\").free < _DISK_NEEDED_TO_GROW:
            return False
    except OSError:
        return False
    if len(sizes) != 2 or not all(size.isdigit() for size in sizes):
        return True
    first, largest = (int(size) << 20 for size in sizes)
    try:
        current = os.stat(path).st_size
    except OSError:
        current = first
    return largest == 0 or current < largest


@functools.cache
def under_wine() -> bool:
    return hasattr(ctypes.WinDLL("ntdll"), "wine_get_version")
