"""Shared memory that has no name, so that nothing is left however its users end."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import mmap
import os
import sys
import time
from collections.abc import Sequence

from unstuck._os.views import ALL_MEMORY

assert sys.platform != "win32"

# Python's mmap keeps a descriptor for each mapping, and a user may keep thousands of batches.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.mprotect.argtypes = _libc.madvise.argtypes
if sys.platform == "linux":
    _libc.mremap.restype = ctypes.c_ssize_t
    _libc.mremap.argtypes = [ctypes.c_void_p, *[ctypes.c_size_t] * 2, ctypes.c_int, ctypes.c_void_p]
_REMOVE, _POPULATE_READ, _POPULATE_WRITE, _COLLAPSE = 9, 22, 23, 25
_MAY_MOVE, _MOVE_TO = 1, 3  # MREMAP_MAYMOVE, and that with MREMAP_FIXED
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000  # Linux's values
_HUGE_PAGE = 2 << 20
_SLOW_HUGE_PAGE = 0.002  # seconds
_SLOT_NAME = "unstuck-slot"
_CAN_COPY_ON_WRITE = sys.platform != "darwin"  # macOS maps shm_open's objects only as shared.
_MEMFD_SYSCALLS = {"x86_64": 319, "aarch64": 279, "ppc64le": 360, "s390x": 350}
_may_run_out = False  # whether files on a file system of limited size stand in for memfds

close = os.close
duplicate = os.dup


def create(size: int) -> int:
    """A handle on `size` zero bytes. On Linux they do not count against /dev/shm."""
    if sys.platform == "linux":
        return _sized(memfd("unstuck"), size)
    else:  # noqa: RET505 (mypy follows platforms only through else)
        import _posixshmem  # type: ignore[import-not-found]

        name = f"/unstuck{os.urandom(8).hex()}"  # macOS allows 31 characters.
        handle = _posixshmem.shm_open(name, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600)
        _posixshmem.shm_unlink(name)
        return _sized(handle, size)


def write_new(handle: int, at: int, pieces: Sequence[bytes | memoryview], size: int) -> bool:
    """Fill new memory without first having it zeroed. False if it must be done by a mapping."""
    with contextlib.suppress(OSError):  # There may be too many pieces for one call.
        if sys.platform == "linux":
            os.lseek(handle, at, os.SEEK_SET)
            return os.writev(handle, pieces) == size
    return False


def create_slot_file(size: int, position: int) -> int:
    """Like create(), but write() works on it too, from `position` on."""
    if sys.platform == "linux":
        handle = memfd(_SLOT_NAME)
    else:
        import tempfile

        handle, path = tempfile.mkstemp(prefix=_SLOT_NAME)
        os.unlink(path)
    os.lseek(_sized(handle, size), position, os.SEEK_SET)
    return handle


def map_slot_file(handle: int, size: int, publish: bool = False) -> Mapping:
    """A worker's open descriptor is all the publishing that read_slots_of() needs."""
    return Mapping(handle, size)


def as_descriptor(handle: int) -> int:
    return handle


def read_slots_of(pid: int, size: int) -> list[bytes]:
    """The first bytes of each slot file that a process has open. Needs no ptrace rights."""
    return [data for _, data in read_memfds_of(pid, _SLOT_NAME, size)]


def read_memfds_of(pid: int, prefix: str, size: int = -1) -> list[tuple[str, bytes]]:
    """The rest of the name and the bytes of each open memfd whose name starts with `prefix`."""
    found, start = [], f"/memfd:{prefix}"
    with contextlib.suppress(OSError):
        for number in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                link = f"/proc/{pid}/fd/{number}"
                _, is_ours, rest = os.readlink(link).removesuffix(" (deleted)").partition(start)
                if is_ours:
                    with open(link, "rb", buffering=0) as file:
                        found.append((rest, file.read(size)))
    return found


def named_room() -> int | None:
    """The space left for shared memory that has a name, such as torch's, if it is limited."""
    with contextlib.suppress(OSError):
        usage = os.statvfs("/dev/shm")
        return usage.f_bavail * usage.f_frsize
    return None


def return_free_heap() -> None:
    """glibc keeps what is freed, and each fork that reused such a page would copy it."""
    if trim := getattr(_libc, "malloc_trim", None):
        trim(0)


def memfd(name: str) -> int:
    """os.memfd_create is missing from a Python built against glibc before 2.27, as conda's are."""
    flags = ctypes.c_long(1)  # MFD_CLOEXEC
    if wrapper := getattr(_libc, "memfd_create", None):
        handle = int(wrapper(name.encode(), flags))
    elif number := _MEMFD_SYSCALLS.get(os.uname().machine):
        handle = int(_libc.syscall(ctypes.c_long(number), name.encode(), flags))
    else:
        return _unlinked_file(name)
    if handle < 0:
        if ctypes.get_errno() in (errno.ENOSYS, errno.EPERM):  # The kernel is old, or a sandbox.
            return _unlinked_file(name)
        raise _last_error()
    os.fchmod(handle, 0o600)
    return handle


def _unlinked_file(name: str) -> int:
    """It stands in for a memfd, and has the name of one, by which other processes find it."""
    import tempfile

    global _may_run_out
    _may_run_out = True
    place = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with tempfile.TemporaryDirectory(dir=place) as folder:
        return os.open(f"{folder}/memfd:{name}", os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600)


def _sized(handle: int, size: int) -> int:
    try:
        os.ftruncate(handle, size)
        if sys.platform == "linux" and _may_run_out:  # A later write would end in a bus error.
            os.posix_fallocate(handle, 0, size)
    except OSError:
        os.close(handle)
        raise
    return handle


def _last_error() -> OSError:
    code = ctypes.get_errno()
    return OSError(code, os.strerror(code))


def _map(handle: int, size: int, flags: int, at: int | None = None) -> int:
    address: int = _libc.mmap(at, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, handle, 0)
    if address == -1:
        raise _last_error()
    return address


def _map_aligned(handle: int, size: int) -> int:
    """Only at a multiple of their size can huge pages be mapped whole."""
    size += -size % mmap.PAGESIZE
    room = _map(-1, size + _HUGE_PAGE, mmap.MAP_PRIVATE | mmap.MAP_ANON | _MAP_NORESERVE)
    gap = -room % _HUGE_PAGE
    try:
        _map(handle, size, mmap.MAP_SHARED | _MAP_FIXED, room + gap)
    except OSError:
        _libc.munmap(room, size + _HUGE_PAGE)
        raise
    _libc.munmap(room, gap)
    _libc.munmap(room + gap + size, _HUGE_PAGE - gap)
    return room + gap


class Mapping:
    """Mapped until it is dropped. With `private`, this process's writes stay its own."""

    address = _spare = _original = 0
    can_be_private = False
    _unmap = _libc.munmap  # Globals may be gone while the interpreter shuts down.

    def __init__(self, handle: int, size: int, private: bool = False) -> None:
        self.size = size
        if private and not _CAN_COPY_ON_WRITE:
            original = Mapping(handle, size)
            self.address = _map(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANON)
            ctypes.memmove(self.address, original.address, size)
        elif not private and size >= _HUGE_PAGE and sys.platform == "linux":
            self.address = _map_aligned(handle, size)
        else:
            self.address = _map(handle, size, mmap.MAP_PRIVATE if private else mmap.MAP_SHARED)

    def prepare_private(self, handle: int) -> None:
        """Map it a second time, untouched, so that make_private() needs no descriptor."""
        if sys.platform == "linux":
            # While it is read-only, no memory is reserved for it.
            spare = _libc.mmap(None, self.size, mmap.PROT_READ, mmap.MAP_PRIVATE, handle, 0)
            if spare != -1:
                self._spare, self.can_be_private = spare, True

    def make_private(self) -> None:
        """Copy on write from now on. It is one step, so no other thread's write is lost."""
        size, writable = self.size, mmap.PROT_READ | mmap.PROT_WRITE
        # An old size of 0 asks for a second mapping of the same shared pages.
        original = _libc.mremap(self.address, 0, size, _MAY_MOVE, None)
        self._original = 0 if original == -1 else original
        if (
            _libc.mprotect(self._spare, size, writable)
            or _libc.mremap(self._spare, size, size, _MOVE_TO, self.address) == -1
        ):
            raise _last_error()
        self._spare = 0

    def leave_file(self, used: int) -> None:
        """After make_private(), copy the pages and free the shared ones, which writes would not.

        The kernel copies each page as it would for a write, so other threads may go on writing.
        """
        if not self._original:
            return
        for start in range(0, used, _HUGE_PAGE):
            if _libc.madvise(self.address + start, min(_HUGE_PAGE, used - start), _POPULATE_WRITE):
                break
            _libc.madvise(self._original + start, min(_HUGE_PAGE, self.size - start), _REMOVE)
        original, self._original = self._original, 0
        self._unmap(original, self.size)

    def free_pages(self, start: int = 0) -> None:
        """Free them in every process that maps them. Except on Linux, all have to unmap them."""
        start += -start % mmap.PAGESIZE
        if sys.platform == "linux":
            _libc.madvise(self.address + start, self.size - start, _REMOVE)

    def prefault(self, size: int, writing: bool) -> None:
        """Map the pages in one call, not a fault each. Kernels before 5.14 decline, harmlessly."""
        if sys.platform == "linux":
            _libc.madvise(self.address, size, _POPULATE_WRITE if writing else _POPULATE_READ)

    def take_huge_pages(self, size: int) -> bool:
        """Ask for huge pages, which are ten times as quick to fill, map and free as small ones.

        They are slower if the kernel must compact memory or fetch it from a hypervisor. So this
        stops and returns False at the first slow one, or when a kernel before 6.1 refuses.
        """
        if sys.platform != "linux" or size < _HUGE_PAGE:
            return False
        for address in range(self.address, self.address + size - _HUGE_PAGE + 1, _HUGE_PAGE):
            ALL_MEMORY[address] = ALL_MEMORY[address]  # The kernel needs one page to start from.
            started = time.thread_time()
            refused = _libc.madvise(address, _HUGE_PAGE, _COLLAPSE)
            if refused or time.thread_time() - started > _SLOW_HUGE_PAGE:
                return False
        return True

    def __del__(self) -> None:
        for address in (self.address, self._spare, self._original):
            if address:
                self._unmap(address, self.size)
        self.address = 0
