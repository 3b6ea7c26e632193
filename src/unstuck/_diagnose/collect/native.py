"""Names the native code that a sleeping Linux thread is in, without pausing it.

Unwinding needs the thread's registers, and so a pause. Instead this looks through the top of its
stack for return addresses. Old ones may lie there too, so only the nearest are believed.
"""

from __future__ import annotations

import bisect
import contextlib
import itertools
import mmap
import os
import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from unstuck._diagnose.collect import linux_waits, paths
from unstuck._diagnose.collect.remote_memory import Memory

_STACK_PAGES = 3
_PAGE = 4096
_SYSTEM = re.compile(r"(libc|libpthread|librt|ld|libstdc\+\+|libc\+\+|libgcc_s)[.-]|\[")
_PYTHON = re.compile(r"/(lib)?python[\d.]*\w?(\.so[\d.]*)?$|/lib-dynload/(?!_sqlite)|/libffi")
_FUNCTION, _DYNAMIC_SYMBOLS, _LOADED = 2, 11, 1


class Region(NamedTuple):
    start: int
    end: int
    executable: bool
    offset: int
    inode: int
    file: str


def regions(pid: int | str) -> list[Region]:
    found = []
    for line in paths.read_proc(f"/proc/{pid}/maps").splitlines():
        span, rights, offset, _, inode, *file = line.split(maxsplit=5)
        (start, end), path = span.split("-"), "".join(file).removesuffix(" (deleted)")
        numbers = int(start, 16), int(end, 16), "x" in rights, int(offset, 16), int(inode)
        found.append(Region(*numbers, path))
    return found


class AddressSpace:
    def __init__(self, pid: int) -> None:
        self._pid, self._regions = pid, regions(pid)
        self._starts = [region.start for region in self._regions]
        kinds = paths.mounts(pid).items()
        self._remote = {f"{p}/": f"{p} ({k})" for p, k in kinds if paths.is_remote(k) and p != "/"}

    def mount_of(self, file: str) -> str:
        """The remote mount that a real path is on, if any."""
        return self._remote.get(max(filter(file.startswith, self._remote), key=len, default=""), "")

    def remote_files(self) -> list[str]:
        """The mapped data files whose pages come from a server."""
        code = {region.file for region in self._regions if region.executable}
        files = dict.fromkeys(region.file for region in self._regions)
        return [file for file in files if file not in code and self.mount_of(file)]

    def inode_at(self, address: int) -> int:
        region = self._region(address)
        return region.inode if region else 0

    def callers(self, instruction: int, stack: int) -> tuple[tuple[str, ...], str]:
        """The libraries between Python and the system call, innermost first, and a function."""
        libraries: dict[str, None] = {}
        places = []
        with contextlib.suppress(OSError), Memory(self._pid) as memory:
            for address in itertools.chain([instruction], self._returns(memory, stack)):
                if (region := self._region(address)) is None or _PYTHON.search(region.file):
                    break
                if region.file and not _SYSTEM.match(name := os.path.basename(region.file)):
                    libraries[name] = None
                    places.append((region, address))
        own = [address for region, address in places if region is places[0][0]]
        return tuple(libraries), self._function(places[0][0], own[:4]) if places else ""

    def _region(self, address: int) -> Region | None:
        index = bisect.bisect(self._starts, address) - 1
        return self._regions[index] if index >= 0 and address < self._regions[index].end else None

    def _returns(self, memory: Memory, stack: int) -> Iterator[int]:
        for _ in range(_STACK_PAGES):
            size = _PAGE - stack % _PAGE
            for word in memory.unpack(f"{size // 8}Q", stack):
                if not ((region := self._region(word)) and region.executable):
                    continue
                # Reading a page that is not in memory would wait for the file's server.
                if self.mount_of(region.file) or _is_call(memory.read(word - 8, 8)):
                    yield word
            stack += size

    def _function(self, region: Region, addresses: list[int]) -> str:
        """The first exported function that holds one of the addresses."""
        if self.mount_of(region.file):
            return ""
        with (
            contextlib.suppress(OSError, ValueError, struct.error),
            open(f"/proc/{self._pid}/root{region.file}", "rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as elf,
        ):
            shift = _load_shift(elf, region)
            found = dict(_symbols_at(elf, [address - shift for address in addresses]))
            return _demangled(found[min(found)]) if found else ""
        return ""


def _is_call(before: bytes) -> bool:
    """Whether these bytes end with a call instruction."""
    if linux_waits.MACHINE == "aarch64":
        (code,) = struct.unpack("<4xI", before)
        return bool(code >> 26 == 0b100101 or code & 0xFFFFFC1F == 0xD63F0000)
    indirect = (before[-n] == 0xFF and before[1 - n] & 0x38 == 0x10 for n in (2, 3, 4, 6, 7))
    return before[-5] == 0xE8 or any(indirect)


def _load_shift(elf: mmap.mmap, region: Region) -> int:
    table, width, count = struct.unpack_from("<32xQ14xHH", elf)
    for index in range(count):
        kind, rights, offset, address = struct.unpack_from("<IIQQ", elf, table + index * width)
        if kind == _LOADED and rights & 1:
            return int(region.start - region.offset + offset - address)
    raise ValueError("no code")


def _symbols_at(elf: mmap.mmap, addresses: list[int]) -> Iterator[tuple[int, str]]:
    """The index of each address that is in an exported function, and that function's name."""
    table, width, count = struct.unpack_from("<40xQ10xHH", elf)
    sections = [struct.unpack_from("<4xI16xQQI", elf, table + i * width) for i in range(count)]
    for kind, offset, size, link in sections:
        if kind == _DYNAMIC_SYMBOLS:
            for name, info, start, length in struct.iter_unpack(
                "<IB3xQQ", elf[offset : offset + size]
            ):
                for index, address in enumerate(addresses):
                    if start <= address < start + length and info & 15 == _FUNCTION:
                        at = sections[link][1] + name
                        yield index, elf[at : elf.find(b"\0", at)].decode(errors="replace")


def _demangled(symbol: str) -> str:
    """The scopes and name of a C++ function, without its arguments."""
    parts, rest = [], re.sub(r"^_ZN?K?", "", symbol)
    while symbol.startswith("_Z") and (length := re.match(r"\d+", rest)):
        end = length.end() + int(length[0])
        parts.append(rest[length.end() : end])
        rest = rest[end:]
    return "::".join(parts) or symbol
