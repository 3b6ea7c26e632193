"""Shared memory, by each of the ways that it is mapped."""

import mmap

import psutil
import pytest
import support

from unstuck._ipc import copies
from unstuck._ipc.arena import HEADER, Block
from unstuck._os.native import memory
from unstuck._os.views import ALL_MEMORY


def bytes_of(mapping):
    return ALL_MEMORY[mapping.address : mapping.address + mapping.size]


@support.linux_only
@pytest.mark.parametrize("size", [2 << 20, (5 << 20) + 1, (8 << 20) - mmap.PAGESIZE])
def test_a_large_block_is_aligned_for_huge_pages_shared_and_wholly_unmapped(size):
    # Made in the loop, its copies could grow the heap, which would count as mapped.
    me, expected = psutil.Process(), b"\7" + bytes(size - 2) + b"\7"
    handle, before = memory.create(size), me.memory_info().vms
    for _ in range(20):
        ours, theirs = memory.Mapping(handle, size), memory.Mapping(handle, size)
        bytes_of(ours)[0] = bytes_of(ours)[-1] = 7
        ours.take_huge_pages(size)
        assert ours.address % (2 << 20) == 0
        assert bytes_of(theirs) == expected
        del ours, theirs
    memory.close(handle)
    assert me.memory_info().vms - before < 20 << 20


@pytest.mark.parametrize("as_on_macos", [False, True])
def test_writes_to_a_private_mapping_stay_its_own(monkeypatch, as_on_macos):
    if as_on_macos:
        monkeypatch.setattr(memory, "_CAN_COPY_ON_WRITE", False, raising=False)
    handle = memory.create(1 << 16)
    shared = memory.Mapping(handle, 1 << 16)
    bytes_of(shared)[:2] = b"ab"
    private = memory.Mapping(handle, 1 << 16, private=True)
    memory.close(handle)
    bytes_of(private)[0] = ord("x")
    assert (bytes_of(shared)[:2], bytes_of(private)[:2]) == (b"ab", b"xb")


@pytest.mark.parametrize("count", [1, 3000], ids=["few pieces", "more than one call takes"])
def test_a_block_holds_what_it_is_filled_with_when_new_and_when_reused(count):
    block = Block(1, 300_000, False)
    for letter in (b"a", b"b"):
        block.fill([letter * (300_000 // count)] * count)
        assert bytes_of(block.mapping)[HEADER:][:300_000] == letter * 300_000


@support.linux_only
@pytest.mark.parametrize("lacks", ["the function", "the system call too"])
def test_pools_work_and_are_found_without_memfd_create(tmp_path, lacks):
    source = """
        import os, sys, unstuck
        from multiprocessing import get_context
        from unstuck._os.native import memory

        vars(os).pop("memfd_create", None)
        memory._libc.memfd_create = None
        if "call" in sys.argv[1]:
            memory._MEMFD_SYSCALLS[os.uname().machine] = 9999  # The kernel answers ENOSYS.
        with unstuck.ProcessPoolExecutor(1, get_context("fork")) as pool:
            assert pool.submit(bytearray, 1 << 20).result() == bytes(1 << 20)
            assert memory.read_slots_of(pool.submit(os.getpid).result(), 8)
        print(os.readlink(f"/proc/self/fd/{memory.create(1)}"))
    """
    name = support.run_script(tmp_path, source, lacks).stdout.strip()
    assert name.endswith("(deleted)")
    assert name.startswith("/memfd:") == (lacks == "the function")


def test_a_large_snapshot_needs_no_name_that_condas_python_lacks(monkeypatch):
    monkeypatch.delattr(mmap, "MADV_HUGEPAGE", raising=False)
    data = bytearray(b"\7" * (17 << 20))
    copy = copies.snapshot(memoryview(data))
    data[-1] = 0
    assert bytes(copy) == b"\7" * (17 << 20)
