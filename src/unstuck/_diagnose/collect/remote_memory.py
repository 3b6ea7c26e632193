"""Reads another process's memory, without stopping it and with no right to write."""

from __future__ import annotations

import ctypes
import functools
import os
import struct
import sys

_PAGE = 4096
_layout = functools.lru_cache(maxsize=512)(struct.Struct)


class Memory:
    """Use in a `with` block, for one reading: each page is read once.

    Every failure, a wild address included, is an OSError.
    """

    def __init__(self, pid: int) -> None:
        self._handle = _open(pid)
        self._pages: dict[int, bytes] = {}

    def __enter__(self) -> Memory:
        return self

    def __exit__(self, *_: object) -> None:
        _close(self._handle)
        self.forget()

    def read(self, address: int, size: int) -> bytes:
        if size < 0:
            raise OSError(f"nothing at {address:#x}")
        offset = address % _PAGE
        if offset + size > _PAGE:
            return self.read_anew(address, size)
        return self._page(address - offset)[offset : offset + size]

    def _page(self, start: int) -> bytes:
        if (page := self._pages.get(start)) is None:
            page = self._pages[start] = self.read_anew(start, _PAGE)
        return page

    def forget(self) -> None:
        self._pages.clear()

    def read_anew(self, address: int, size: int) -> bytes:
        data = _read(self._handle, address, size) if _PAGE <= address < 1 << 62 else b""
        if len(data) != size:
            raise OSError(f"short read at {address:#x}")
        return data

    def unpack(self, layout: str, address: int) -> tuple[int, ...]:
        form, offset = _layout(layout), address % _PAGE
        if offset + form.size > _PAGE:
            return form.unpack(self.read_anew(address, form.size))
        return form.unpack_from(self._page(address - offset), offset)

    def word(self, address: int) -> int:
        return self.unpack("q", address)[0]

    def c_string(self, address: int, longest: int) -> str:
        # The next page may not be mapped.
        data = self.read(address, min(longest, _PAGE - address % _PAGE))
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
