"""The Win32 calls that `_winapi` lacks, for shared memory, jobs and the commit limit."""

from __future__ import annotations

import ctypes
import functools
import os
import shutil
import sys
from ctypes import wintypes
from typing import Any

assert sys.platform == "win32"

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
HANDLE, DWORD, POINTER = wintypes.HANDLE, wintypes.DWORD, ctypes.c_void_p
BREAKAWAY_OK, SILENT_BREAKAWAY_OK, _KILL_ON_JOB_CLOSE = 0x800, 0x1000, 0x2000


def _call(name: str, result: Any, *arguments: Any) -> Any:
    def check(value: Any, *_: object) -> Any:
        if not value:
            raise ctypes.WinError(ctypes.get_last_error())
        return value

    function = getattr(_kernel32, name)
    function.restype, function.argtypes, function.errcheck = result, arguments, check
    return function


CreateFileMapping = _call(
    "CreateFileMappingW", HANDLE, HANDLE, POINTER, DWORD, DWORD, DWORD, wintypes.LPCWSTR
)
OpenFileMapping = _call("OpenFileMappingW", HANDLE, DWORD, wintypes.BOOL, wintypes.LPCWSTR)
MapViewOfFile = _call("MapViewOfFile", POINTER, HANDLE, DWORD, DWORD, DWORD, ctypes.c_size_t)
UnmapViewOfFile = _call("UnmapViewOfFile", wintypes.BOOL, POINTER)
CreateMutex = _call("CreateMutexW", HANDLE, POINTER, wintypes.BOOL, wintypes.LPCWSTR)
ReleaseMutex = _call("ReleaseMutex", wintypes.BOOL, HANDLE)
CreateJobObject = _call("CreateJobObjectW", HANDLE, POINTER, wintypes.LPCWSTR)
SetInformationJobObject = _call(
    "SetInformationJobObject", wintypes.BOOL, HANDLE, ctypes.c_int, POINTER, DWORD
)
GlobalMemoryStatusEx = _call("GlobalMemoryStatusEx", wintypes.BOOL, POINTER)
AssignProcessToJobObject = _call("AssignProcessToJobObject", wintypes.BOOL, HANDLE, HANDLE)


def create_job(breakaway: int) -> int:
    """Create a job that kills its members when this process ends. Its handle must stay open."""
    job = CreateJobObject(None, None)
    limits = (ctypes.c_uint32 * 36)()  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION, on 64 bits
    limits[4] = _KILL_ON_JOB_CLOSE | breakaway  # LimitFlags
    SetInformationJobObject(job, 9, limits, ctypes.sizeof(limits))
    return int(job)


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


def commit_room() -> tuple[int, int]:
    """The bytes that can still be committed, and the limit, which is memory plus page files.

    Windows charges memory against this limit when it is allocated, not when it is first used.
    """
    status = _MemoryStatus(length=ctypes.sizeof(_MemoryStatus))
    GlobalMemoryStatusEx(ctypes.byref(status))
    return status.commit_available, status.commit_limit


def page_file_may_grow() -> bool:
    import winreg

    try:
        with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, _SETTINGS) as key:
            entries, _ = winreg.QueryValueEx(key, "PagingFiles")
    except OSError:
        return True  # This is the default setting, and it does not limit the number of workers.
    return any(entry_may_grow(entry) for entry in entries if entry.strip())


def entry_may_grow(entry: str) -> bool:
    """An entry is a path, then initial and maximum MB. With none or zeros, Windows chooses."""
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
