"""What is received is the receiver's own: across forks, and in the memory that it keeps."""

import contextlib
import ctypes
import multiprocessing
import operator
import os
import threading
import tracemalloc

import numpy as np
import psutil
import pytest
import support
import torch
from torch.utils import data

import unstuck

pytestmark = [
    support.linux_only,
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
]
FORK = multiprocessing.get_context(support.METHODS[0])
LARGE = 500_000


@contextlib.contextmanager
def forked(work):
    """Forks now, and runs `work` in the child after the block. It must return true."""
    reader, writer = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            os.read(reader, 1)
            os._exit(int(not work()))
        finally:
            os._exit(2)
    try:
        yield
    finally:
        os.write(writer, b".")
        os.close(reader), os.close(writer)
        status = os.waitpid(pid, 0)[1]
    assert status == 0


def check_private(array, depth=2):
    def child():
        is_unchanged = (array == before).all()
        if depth > 1:
            check_private(array, depth - 1)
        array[...] = -1
        return is_unchanged

    before = array.copy()
    with forked(child):
        array += 1
    assert (array == before + 1).all()
    return True


def tensor_of(size):
    return torch.from_numpy(np.ones(size))  # torch.ones would use OpenMP, which a fork breaks


def mixed(_):
    return np.ones(LARGE), tensor_of(LARGE), np.ones(5000), tensor_of(5000)


def test_arrays_are_private_across_forks_and_tensors_stay_shared():
    with unstuck.Pool(1, context=FORK) as pool:
        large, tensor, medium, medium_tensor = pool.apply(mixed, [0])
        check_private(large), check_private(medium)
        with forked(lambda: [t.numpy().fill(7) for t in (tensor, medium_tensor)]):
            pass
        assert tensor[-1] == medium_tensor[-1] == 7
        assert pool.apply(check_private, [np.ones(LARGE)])
        assert all(pool.apply(np.zeros, [LARGE]).max() == 0 for _ in range(3))
    assert (large == 2).all()


def tensors_of(sizes, value):
    whole = tensor_of(50)
    return [tensor.mul_(value) for tensor in (*map(tensor_of, sizes), whole)], whole[10:]


def test_small_tensors_stay_shared_and_later_ones_never_take_their_place():
    def write():
        for tensor in kept:
            tensor.numpy().fill(7)
        return all((tensor == 2).all() for tensor in dropped)

    sizes = [1, 8, 9, 500, 513, 3000]
    with unstuck.Pool(1, context=FORK) as pool:
        for _ in range(3):
            kept, alias = pool.apply(tensors_of, [sizes, 1])
            dropped = pool.apply(tensors_of, [sizes, 2])[0]
        with forked(write):
            dropped.clear()
            later = [pool.apply(tensors_of, [sizes, 3])[0] for _ in range(10)]
    assert all((tensor == 7).all() for tensor in [*kept, alias])
    assert all((tensor == 3).all() for tensors in later for tensor in tensors)


def test_small_tensors_hold_no_more_than_stocks_pages_and_are_freed():
    def in_slabs():
        maps = psutil.Process().memory_maps()
        return sum(m.rss for m in maps if m.path.split()[:1] == ["/memfd:unstuck"])

    with unstuck.Pool(1, context=FORK) as pool:
        before = in_slabs()
        kept = [pool.apply(tensors_of, [[500] * 9, 1])[0][0] for _ in range(100)]
        assert 100 * 4000 <= in_slabs() - before < 130 * 4096
        kept = pool.map(tensor_of, [500] * 2000)
    assert in_slabs() - before >= 2000 * 4000
    del kept
    assert in_slabs() - before < 300 * 4096


def collated(collate, count=6):
    rows = [torch.full((LARGE // 10,), float(n)) for n in range(4 * count)]
    return unstuck.DataLoader(
        rows, 4, num_workers=1, collate_fn=collate, multiprocessing_context=FORK
    )


@pytest.mark.parametrize("part", [slice(None), 1])
def test_an_array_over_a_collated_tensor_is_private(part):
    check_private(next(iter(collated(lambda rows: data.default_collate(rows).numpy()[part]))))


def test_a_worker_that_forks_does_not_share_its_next_batches_with_the_child():
    def collate(rows):
        def child():
            data.default_collate([-row - 1 for row in rows])
            return True

        with forked(child):
            return data.default_collate(rows)

    assert [batch[0, 0].item() for batch in collated(collate, 12)] == list(range(0, 48, 4))


def test_no_write_is_lost_and_no_array_is_shared_while_another_thread_forks():
    def count():
        for _ in range(40):
            array = pool.apply(np.zeros, [LARGE])
            kept.append(array)
            for _ in range(10):
                array += 1

    kept = []
    with unstuck.Pool(1, context=FORK) as pool:
        thread = threading.Thread(target=count)
        thread.start()
        while thread.is_alive():
            with forked(lambda: [array.fill(-99) for array in kept[-2:]] or True):
                pass
    assert [(array == 10).all() for array in kept] == [True] * 40


def in_blocks():
    """Bytes of the arena that this process and its workers keep in memory."""
    total = 0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            maps = process.memory_maps()
            total += sum(m.pss for m in maps if m.path.split()[:1] == ["/memfd:unstuck"])
    return total


@pytest.mark.parametrize("make", [np.ones, tensor_of])
@pytest.mark.parametrize(
    ("kept", "dropped"), [(600, [LARGE]), (600, [600] * 4), (10**5, [10**5] * 9)]
)
def test_keeping_a_part_keeps_only_that_part(make, kept, dropped):
    before = in_blocks()
    with unstuck.Pool(1, context=FORK) as pool:
        pool.map(make, [kept])
        tracemalloc.start()
        parts = [pool.map(make, [kept, *dropped], 99)[0] for _ in range(20)]
    on_heap = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert in_blocks() - before + on_heap < 1.2 * 20 * (parts[0].nbytes + 4096) + 80_000


def test_an_array_that_is_rewritten_after_a_fork_is_held_once():
    with unstuck.Pool(1, context=FORK) as pool:
        array, worker = pool.apply(np.ones, [4 * LARGE]), pool.apply(os.getpid)
        maps = psutil.Process(worker).memory_maps(grouped=False)
        region = max((m for m in maps if "memfd:unstuck" in m.path), key=lambda m: m.size).addr
        start = int(region.partition("-")[0], 16)
        assert pool.apply(resident, [start, array.nbytes]) >= array.nbytes // 4096
        with forked(lambda: (array == 1).all()):
            array *= 2
        assert pool.apply(resident, [start, array.nbytes]) < 10
    assert (array == 2).all()


def resident(address, size):
    """Counts the pages of a shared mapping's file that are in memory."""
    pages = (ctypes.c_char * (size // 4096 + 1))()
    ctypes.CDLL(None).mincore(ctypes.c_void_p(address), ctypes.c_size_t(size), pages)
    return sum(flags & 1 for flags in pages.raw)


def blocks_in_worker(item):
    maps = psutil.Process().memory_maps(grouped=False)
    return sum(m.rss > 8 * LARGE for m in maps if "memfd:unstuck" in m.path)


def test_imap_keeps_no_block_beside_the_workers_copy_of_an_item():
    with unstuck.Pool(1, context=FORK) as pool:
        before = pool.apply(blocks_in_worker, [0])
        held = pool.imap(blocks_in_worker, (bytes(10 * LARGE) for _ in range(4)))
        assert min(held) == before


@pytest.mark.parametrize("make", [bytearray, lambda size: np.zeros(size, "u1")])
def test_imap_reads_a_large_reused_buffer_before_it_draws_the_next(make):
    def items():
        for number in range(4):
            buffer[-1] = number
            yield buffer

    buffer = make(17 << 20)
    with unstuck.Pool(1, context=FORK) as pool:
        assert list(pool.imap(operator.itemgetter(-1), items())) == [0, 1, 2, 3]


def test_unused_blocks_are_freed_wherever_they_lie():
    def is_free(count):
        busy.apply(abs, [1])
        return in_blocks() < before + (count + 0.1) * 8 * LARGE

    before = in_blocks()
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": FORK}
    loader = unstuck.DataLoader([torch.ones(LARGE)] * 8, 2, **options)
    with unstuck.Pool(1, context=FORK) as idle, unstuck.Pool(1, context=FORK) as busy:
        # These are held until they have been measured, or their blocks might be free by then.
        batches = list(loader)
        results = busy.map(np.negative, [np.ones(LARGE)] * 4, 1)
        kept = idle.map(np.negative, [np.ones(LARGE)] * 2, 1)
        assert len(batches) == 4 and not is_free(2)
        del batches, results
        support.wait_until(lambda: is_free(2))
        assert all((array == -1).all() for array in kept)
        del kept
        support.wait_until(lambda: is_free(0))
        assert [batch.sum() for batch in loader] == [2 * LARGE] * 4
        assert idle.apply(np.negative, [np.ones(LARGE)]).sum() == -LARGE


def test_unused_blocks_are_freed_while_the_worker_runs_a_long_task():
    before = in_blocks()
    with unstuck.Pool(1, context=FORK) as pool:
        result = pool.apply(np.negative, [np.ones(LARGE)])
        pool.apply_async(support.wait_until, [bool])
        assert in_blocks() > before + result.nbytes / 2
        del result
        support.wait_until(lambda: in_blocks() < before + LARGE)


ORDINARY_USER = """
    import array, ctypes, os, resource, socket, time
    import numpy as np
    import unstuck
    from unstuck._os.posix import pipes

    def fill():
        "Send descriptors that nobody receives, until Linux refuses. Returns how many went."
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [0] * 10))]
        for count in range(0, 2000, 10):
            try:
                ends[0].sendmsg([b"."], rights)
            except OSError:
                return count
        print("not counted", flush=True)
        os._exit(0)

    ends = socket.socketpair()
    resource.setrlimit(resource.RLIMIT_NOFILE, (512, 512))
    ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)())
"""


def as_ordinary_user(folder, source):
    """Root's count is shared with the tests that run beside this one, so it takes another's."""
    user = "    if os.getuid() == 0: os.setresuid(50_000 + os.getpid() % 9999, 0, 0)\n"
    source = ORDINARY_USER.replace("    ends =", user + "    ends =") + source
    printed = support.run_script(folder, source).stdout
    if "not counted" in printed:
        pytest.skip("this kernel does not count descriptors in flight")
    return printed


def test_with_no_room_for_descriptors_data_takes_the_pipe_and_a_start_says_why_not(tmp_path):
    source = """
    import multiprocessing
    pipes._LONGEST_REFUSAL, fork = 0.3, multiprocessing.get_context("fork")
    with unstuck.ProcessPoolExecutor(1, fork) as pool:
        pool.submit(abs, 1).result()
        fill()
        print([int(a.sum()) for a in pool.map(np.negative, [np.ones(100_000)] * 2)])
    try:  # Only a keeper has to be sent descriptors.
        with unstuck.ProcessPoolExecutor(1, fork, retries=1) as pool:
            pool.submit(abs, 1).result()
    except Exception as error:
        print(error, error.__cause__)
    """
    printed = as_ordinary_user(tmp_path, source)
    assert "[-100000, -100000]" in printed and "ulimit -n" in printed


def test_unread_results_leave_room_to_start_workers(tmp_path):
    source = """
    from unstuck._ipc.link import Link
    from unstuck._ipc.parcel import Packed
    from unstuck._ipc.protocol import Batch

    pairs = [pipes.pair() for _ in range(8)]
    for _, far in pairs:
        link = Link(pipes.Pipe(far, blocking=True))
        while link.post_packed(Batch, 0, 0, Packed(bytes(30_000), ())) or not link._posted:
            if len(link.outbox.lent) == 70:
                break
    print(fill())
    """
    assert int(as_ordinary_user(tmp_path, source)) >= 200


def test_a_small_batch_that_was_sent_on_and_dropped_does_not_crash_the_epochs_end(tmp_path):
    source = """
    import multiprocessing, unstuck

    queue = multiprocessing.SimpleQueue()
    for batch in unstuck.DataLoader(range(8), 2, num_workers=1):
        queue.put(batch)
        print(queue.get().tolist())
        del batch
    """
    assert support.run_with_torch(tmp_path, source).stdout == "[0, 1]\n[2, 3]\n[4, 5]\n[6, 7]\n"
