"""The few Win32 calls that `_winapi` lacks."""

from __future__ import annotations

import ctypes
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
CreateJobObject = _call("CreateJobObjectW", HANDLE, POINTER, wintypes.LPCWSTR)
SetInformationJobObject = _call(
    "SetInformationJobObject", wintypes.BOOL, HANDLE, ctypes.c_int, POINTER, DWORD
)
AssignProcessToJobObject = _call("AssignProcessToJobObject", wintypes.BOOL, HANDLE, HANDLE)


def create_job(breakaway: int) -> int:
    """Never closed: the system does that when we end, and then kills every member."""
    job = CreateJobObject(None, None)
    limits = (ctypes.c_uint32 * 36)()  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION, on 64 bits
    limits[4] = _KILL_ON_JOB_CLOSE | breakaway  # LimitFlags
    SetInformationJobObject(job, 9, limits, ctypes.sizeof(limits))
    return int(job)
