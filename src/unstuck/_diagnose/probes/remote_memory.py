"""Reads another process's memory, without stopping it and with no right to write."""

from __future__ import annotations

import ctypes
import os
import struct
import sys


class Memory:
    """Use in a `with` block. Every failure, a wild address included, is an OSError."""

    def __init__(self, pid: int) -> None:
        self._handle = _open(pid)

    def __enter__(self) -> Memory:
        return self

    def __exit__(self, *_: object) -> None:
        _close(self._handle)

    def read(self, address: int, size: int) -> bytes:
        if not 0 < address < 1 << 62 or size < 0:
            raise OSError(f"nothing at {address:#x}")
        data = _read(self._handle, address, size)
        if len(data) != size:
            raise OSError(f"short read at {address:#x}")
        return data

    def unpack(self, layout: str, address: int) -> tuple[int, ...]:
        return struct.unpack(layout, self.read(address, struct.calcsize(layout)))

    def word(self, address: int) -> int:
        return self.unpack("q", address)[0]

    def c_string(self, address: int, longest: int) -> str:
        # The next page may not be mapped.
        data = self.read(address, min(longest, 4096 - address % 4096))
        if b"\0" not in data and len(data) < longest:
            data += self.read(address + len(data), longest - len(data))
        return data.partition(b"\0")[0].decode(errors="replace")


if sys.platform == "win32":
    _PROCESS_VM_READ = 0x10
    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel.OpenProcess.restype = ctypes.c_void_p

    def _open(pid: int) -> int:
        if not (handle := _kernel.OpenProcess(_PROCESS_VM_READ, False, pid)):
            raise ctypes.WinError(ctypes.get_last_error())
        return int(handle)

    def _read(handle: int, address: int, size: int) -> bytes:
        buffer = ctypes.create_string_buffer(size)
        where = ctypes.c_void_p(handle), ctypes.c_void_p(address)
        if not _kernel.ReadProcessMemory(*where, buffer, ctypes.c_size_t(size), None):
            raise ctypes.WinError(ctypes.get_last_error())
        return buffer.raw

    def _close(handle: int) -> None:
        _kernel.CloseHandle(ctypes.c_void_p(handle))

elif sys.platform == "darwin":
    _system = ctypes.CDLL(None)
    _own_task = ctypes.c_uint.in_dll(_system, "mach_task_self_")

    def _open(pid: int) -> int:
        task = ctypes.c_uint()
        if _system.task_for_pid(_own_task, pid, ctypes.byref(task)):
            raise PermissionError(f"task_for_pid({pid}) needs root")
        return task.value

    def _read(handle: int, address: int, size: int) -> bytes:
        buffer, count = ctypes.create_string_buffer(size), ctypes.c_uint64()
        span = ctypes.c_uint64(address), ctypes.c_uint64(size)
        if _system.mach_vm_read_overwrite(handle, *span, buffer, ctypes.byref(count)):
            raise OSError(f"nothing at {address:#x}")
        return buffer.raw[: count.value]

    def _close(handle: int) -> None:
        _system.mach_port_deallocate(_own_task, handle)

else:

    def _open(pid: int) -> int:
        return os.open(f"/proc/{pid}/mem", os.O_RDONLY)

    def _read(handle: int, address: int, size: int) -> bytes:
        return os.pread(handle, size, address)

    def _close(handle: int) -> None:
        os.close(handle)
