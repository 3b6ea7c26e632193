"""What the chaos command has found, each in its smallest form."""

import gc
import itertools
import time
import weakref

import pytest
import support
from support import Fuse

import unstuck


def test_a_pool_that_is_left_in_mid_imap_is_freed():
    with unstuck.Pool(1) as pool:
        next(pool.imap(time.sleep, itertools.repeat(0.01)))
    reference = weakref.ref(pool)
    del pool
    support.wait_until(lambda: (gc.collect(), reference() is None)[1], "the pool to be freed")


class TooLargeToPickle:
    def __reduce__(self):
        raise MemoryError


def test_a_pools_result_that_runs_out_of_memory_on_its_way_says_so():
    with unstuck.Pool(1) as pool, pytest.raises(unstuck.TransferError) as caught:
        pool.apply(TooLargeToPickle)
    assert "task 0 (TooLargeToPickle) was not sent: MemoryError" in str(caught.value)


@support.linux_only
@pytest.mark.parametrize("method", support.METHODS[:2])
def test_running_out_of_descriptors_at_any_step_leaks_none(tmp_path, method):
    script = """
        import gc, multiprocessing, os, resource, sys, time, unstuck

        def attempt():
            with unstuck.ProcessPoolExecutor(2, multiprocessing.get_context(sys.argv[1])) as pool:
                return list(pool.map(len, [bytearray(200_000)] * 3))

        if __name__ == "__main__":
            attempt()
            before = os.listdir("/proc/self/fd")
            limits = resource.getrlimit(resource.RLIMIT_NOFILE)
            for spare in range(99):
                resource.setrlimit(resource.RLIMIT_NOFILE, (len(before) - 1 + spare, limits[1]))
                try:
                    assert attempt() == [200_000] * 3
                    break
                except unstuck.WorkerError as error:
                    assert "too many open files" in str(error), error
                finally:
                    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
                gc.collect()
                assert len(os.listdir("/proc/self/fd")) == len(before), f"with {spare} to spare"
            print(spare)
    """
    assert 4 < int(support.run_script(tmp_path, script, method).stdout) < 98


@support.linux_only
def test_a_keeper_with_no_descriptor_left_says_so(tmp_path):
    script = """
        import multiprocessing, os, resource, unstuck

        fork = multiprocessing.get_context("fork")
        with unstuck.ProcessPoolExecutor(1, fork, task_timeout=60) as pool:
            keeper = pool.submit(os.getppid).result()
            resource.prlimit(keeper, resource.RLIMIT_NOFILE, (3, 3))
            assert pool.submit(os._exit, 1).exception()
            try:
                pool.submit(int).result()
            except unstuck.WorkerError as error:
                print(error)
    """
    done = support.run_script(tmp_path, script)
    assert "the keeper" in done.stdout and "Too many open files" in done.stdout
    assert "Traceback" not in done.stderr


@support.linux_only
def test_a_spawned_keeper_outlives_a_shortage_of_descriptors(tmp_path):
    pytest.importorskip("torch")
    script = """
        import torch  # It comes first, so that the keeper imports it once for all workers.
        import contextlib, math, os, resource, unstuck

        def epoch():
            loader = unstuck.DataLoader(range(2), num_workers=1, multiprocessing_context="spawn")
            assert [int(batch) for batch in loader] == [0, 1]

        if __name__ == "__main__":
            from unstuck._loader import slow_starts

            slow_starts._WORTH_A_NOTICE = math.inf  # A loaded machine is no cause for a notice.
            resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
            refusals = 0
            for spare in range(8):
                epoch()
                taken = []
                with contextlib.suppress(OSError):
                    while True:
                        taken.append(os.open(os.devnull, os.O_RDONLY))
                for _ in range(spare):
                    os.close(taken.pop())
                try:
                    epoch()
                except (unstuck.WorkerError, OSError) as error:
                    assert "oo many open files" in str(error), error
                    refusals += 1
                list(map(os.close, taken))
            print(refusals)
    """
    done = support.run_with_torch(tmp_path, script, UNSTUCK_NOTICE_AFTER="3600")
    assert int(done.stdout) >= 4
    assert not done.stderr


@support.needs_fork
def test_an_error_in_a_replay_is_not_taken_for_a_stream_that_differs(tmp_path):
    data = pytest.importorskip("torch.utils.data")
    death = Fuse(tmp_path)

    class Stream(data.IterableDataset):
        def __iter__(self):
            if death.blown:
                raise MemoryError("no room in the replacement")
            for number in range(20):
                if number == 3 and death.blow():
                    support.kill()
                yield number

    options = {"num_workers": 1, "multiprocessing_context": "fork", "retries": 2, "quiet": True}
    with pytest.raises(unstuck.NotRepeatable, match="raised MemoryError") as caught:
        list(unstuck.DataLoader(Stream(), **options))
    assert "no room in the replacement" in str(caught.value.__cause__)
    assert death.blown


@support.linux_only
@pytest.mark.parametrize(
    (
        "front_end",
        "method",
    ),  # the others start workers in the pool's thread, which Ctrl-C does not reach
    [*((name, "fork") for name in ("pool", "executor", "map", "loader")), ("pool", "spawn")],
)
def test_ctrl_c_at_the_birth_of_a_process_leaves_nothing(tmp_path, front_end, method):
    run_script = support.run_script
    if front_end == "loader":
        pytest.importorskip("torch")
        run_script = support.run_with_torch
    script = """
        import gc, multiprocessing, os, signal, sys, time, psutil, unstuck
        from multiprocessing import resource_tracker

        def run(front_end, context):
            if front_end == "pool":
                with unstuck.Pool(1, context=context) as pool:
                    pool.apply(int)
            elif front_end == "executor":
                with unstuck.ProcessPoolExecutor(1, context) as pool:
                    pool.submit(int).result()
            elif front_end == "map":
                list(unstuck.map(int, "1", workers=1, mp_context=context, retries=1))
            else:
                list(unstuck.DataLoader([1], num_workers=1, multiprocessing_context=context))

        def interrupt_at_birth(frame, event, function):
            is_birth = event == "c_return" and function.__name__ in ("fork", "fork_exec")
            if is_birth and os.getpid() == me.pid:
                sys.setprofile(None)
                os.kill(me.pid, signal.SIGINT)

        def holdings():
            gc.collect()
            return me.children(), me.num_fds()

        if __name__ == "__main__":
            me = psutil.Process()
            resource_tracker.ensure_running()
            if sys.argv[1] == "loader":
                unstuck.DataLoader  # importing torch may start programs too
            before = holdings()
            sys.setprofile(interrupt_at_birth)
            try:
                run(sys.argv[1], multiprocessing.get_context(sys.argv[2]))
            except KeyboardInterrupt:
                print("interrupted")
            for _ in range(600):
                if holdings() == before:
                    sys.exit(0)
                time.sleep(0.1)
            sys.exit(f"{before} became {holdings()}")
    """
    assert run_script(tmp_path, script, front_end, method).stdout == "interrupted\n"
