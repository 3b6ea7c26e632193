"""Under a real cgroup limit."""

import contextlib
import os
import re
import sys

import pytest
import support

from unstuck._os import cgroups

pytestmark = support.linux_only


@pytest.fixture
def limited(tmp_path):
    """Runs a script in a new cgroup beneath ours."""
    folder = (
        next(iter(cgroups.folders("memory")), tmp_path / "none") / f"unstuck-test-{os.getpid()}"
    )
    try:
        folder.mkdir()
    except OSError:
        pytest.skip("needs the right to make a cgroup")

    def run(megabytes, source, *arguments, launcher=()):
        names = [
            name for name in ("memory.max", "memory.limit_in_bytes") if (folder / name).exists()
        ]
        if not names:
            pytest.skip("needs the memory controller in a new cgroup")
        (folder / names[0]).write_text(str(megabytes << 20))
        enter = ["sh", "-c", f'echo $$ > {folder}/cgroup.procs && exec "$@"', "-", *launcher]
        return support.run_script(
            tmp_path, source, *arguments, prefix=enter, check=False, GROUP=str(folder)
        )

    yield run

    def is_removed():
        with contextlib.suppress(OSError):
            folder.rmdir()
        return not folder.exists()

    support.wait_until(is_removed)


# A leak that went on while the program is held up would be over before anyone could have seen it.
IN_STEP = """
    import pathlib, time, support
    beat = pathlib.Path("beat")
    def await_program():
        beat.unlink(missing_ok=True)
        time.sleep(0.05)
        support.wait_until(beat.exists)
    def beat_until(condition):
        support.wait_until(lambda: beat.touch() or condition())
"""


def test_a_climbing_worker_is_named_before_the_kernel_kills_it(limited):
    source = f"""{IN_STEP}
    import unstuck
    def leak():
        kept = []
        while True:
            kept.append(b"x" * (2 << 20))
            await_program()
    if __name__ == "__main__":
        future = unstuck.ProcessPoolExecutor(1).submit(leak)
        beat_until(future.done)
        future.result()
    """
    notice, _, error = limited(250, source).stderr.partition("Traceback")
    assert "the memory of worker 0" in notice
    assert "on task 0 (leak)" in notice
    assert "as a growing cache or a leak does" in notice
    assert "killed for lack of memory" in error


# The limit and the kill are real. The files are those of cgroup v2 in a Kubernetes container.
POD = """
    import multiprocessing, os, pathlib, sys, time, support, unstuck
    from unstuck._os import cgroups

    real, pod = pathlib.Path(os.environ["GROUP"]), pathlib.Path("pod")
    pod.mkdir()
    (pod / "memory.oom.group").write_text("1")
    for name, old in (("max", "limit_in_bytes"), ("current", "usage_in_bytes"), ("stat", "stat")):
        name = f"memory.{name}"
        (pod / name).symlink_to(real / (name if (real / name).exists() else f"memory.{old}"))
    cgroups.folders = lambda *_, **__: [pod]
    multiprocessing.set_start_method("fork")
"""
IN_A_POD = f"""{POD}{IN_STEP}
    class Items:
        def __len__(self):
            return 40

        def __getitem__(self, index):
            kept = []
            while index == 5 and sys.argv[1] == "leak":
                kept.append(b"x" * (10 << 20))
                await_program()
            return index

    options = dict(num_workers=1, multiprocessing_context="fork")
    batches = iter(unstuck.DataLoader(Items(), 4, **options))
    worker = batches._workers[0]
    if sys.argv[1] == "leak":  # The program is busy elsewhere, and never calls the loader again.
        beat_until(lambda: worker.exitcode)
        print(worker.exitcode)
    else:
        print(len(list(batches)))
"""


def test_where_the_whole_container_would_die_the_warning_needs_no_call_of_the_loader(limited):
    done = limited(600, IN_A_POD, "leak")
    assert done.stdout.strip() == "-9" or done.returncode == -9, done.stderr
    assert re.search(r"worker 0 \(pid \d+\), on item 5, is climbing: it has grown by", done.stderr)
    assert "kills the whole container" in done.stderr


def test_a_healthy_run_in_such_a_container_prints_nothing(limited):
    done = limited(900, IN_A_POD, "healthy")
    assert (done.stdout.strip(), done.stderr) == ("10", "")


def test_workers_that_warm_up_in_a_fairly_full_container_get_no_warning(limited):
    source = f"""{POD}
    from unstuck._os import limits

    def warm_up():
        buffer = []
        for _ in range(15):
            buffer.append(b"x" * (10 << 20))
            time.sleep(0.1)

    if __name__ == "__main__":
        ballast = b"x" * (limits.memory_room().available - (400 << 20))
        unstuck.ProcessPoolExecutor(1).submit(warm_up).result()
    """
    done = limited(800, source)
    assert (done.returncode, done.stderr) == (0, "")


def test_later_pools_repeat_no_warning_and_leave_no_thread(limited):
    source = f"""{POD}
    import threading
    from unstuck._os import limits

    def fill():
        buffer = []
        for _ in range(24):
            buffer.append(b"x" * (10 << 20))
            time.sleep(0.08)
        time.sleep(0.5)

    if __name__ == "__main__":
        ballast = b"x" * (limits.memory_room().available - (330 << 20))
        for _ in range(2):
            with unstuck.ProcessPoolExecutor(1) as pool:
                pool.submit(fill).result()
        print(threading.active_count())
    """
    done = limited(500, source)
    assert (done.stdout, done.stderr.count("is climbing")) == ("1\n", 1), done.stderr


# A watched Pool waits for a lost task for ever, so this waits only for the worker's replacement.
OUTLIVE_A_WORKER = (
    "import support; pool = multiprocess.Pool(1); first = pool._pool[0]; pool.apply_async(leak);"
    " support.wait_until(lambda: first not in pool._pool)"
)


LEAK = """
    def leak():
        kept = []
        while True:
            kept.append(b"x" * (2 << 20))
            time.sleep(PAUSE)
"""


def test_the_program_itself_is_named_too(limited):
    source = f"""{POD}{LEAK}
    PAUSE = 0.0125
    if __name__ == "__main__":
        with unstuck.Pool(1) as pool:
            pool.apply(int), leak()
    """
    done = limited(450, source)
    assert done.returncode == -9, done.stderr
    assert re.search(r"the memory of the main process \(pid \d+\) is climbing", done.stderr)


def test_the_watchdog_names_a_watched_worker(limited):
    pytest.importorskip("multiprocess")
    source = f"""{LEAK}
    import multiprocess, time
    PAUSE = 0.05
    {OUTLIVE_A_WORKER}
    """
    error = limited(450, source, launcher=[sys.executable, "-m", "unstuck", "run"]).stderr
    assert "killed for lack of memory" in error
    assert re.search(r"memory of worker 0 \(pid \d+\), on a task \(leak\), is climbing", error)


@pytest.mark.parametrize("cap", ["auto", ""])
def test_a_forecast_lowers_the_count_of_processes_only_if_asked(limited, cap):
    source = """
        import sys, unstuck
        from unstuck._os import limits

        options = {"batch_size": 8, "num_workers": 40, "multiprocessing_context": "fork"}
        loader = unstuck.DataLoader(range(400), max_processes=sys.argv[1] or None, **options)
        ballast = b"x" * (limits.memory_room().available - (200 << 20))
        batches = iter(loader)
        print(len(batches._workers) < 40, sum(int(batch.sum()) for batch in batches))
    """
    done = limited(700, source, cap)
    if cap:
        assert done.stdout.split() == ["True", "79800"], done.stderr
    else:  # All are started, and the kernel decides.
        assert "True" not in done.stdout and "40 worker processes may not fit" in done.stderr
    assert "each process takes at least" in done.stderr


# Small pages would take seconds to fill.
HUGE_PAGES = ["env", "GLIBC_TUNABLES=glibc.malloc.hugetlb=1"]
HEAVY = """
    import sys, samples, unstuck

    class Heavy(samples.Noisy):
        def __setstate__(self, state):
            vars(self).update(state)
            Heavy.table = b"x" * (450 << 20)

    class Greedy(samples.Noisy):
        def __getitem__(self, index):
            sys.table = getattr(sys, "table", None) or b"x" * (450 << 20)  # as a library's would
            return super().__getitem__(index)

    if __name__ == "__main__":
        options = {"batch_size": 8, "shuffle": True, "num_workers": 4}
        dataset = Heavy() if sys.argv[1] == "spawn" else Greedy()
        asked = {"max_processes": "auto", "retries": 2} if sys.argv[2:] else {}
        ours = unstuck.DataLoader(dataset, multiprocessing_context=sys.argv[1], **options, **asked)
        print(samples.epochs(ours) == samples.stock(samples.Noisy(), **options))
"""


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_four_workers_give_their_batches_where_only_two_fit(limited, method):
    done = limited(1400, HEAVY, method, "auto", launcher=HUGE_PAGES)
    assert done.stdout.strip() == "True", done.stderr
    assert "running 4 workers on" in done.stderr
    assert "the cgroup's memory limit" in done.stderr


def test_a_death_from_memory_names_the_option_that_fits_the_workers(limited):
    error = limited(1400, HEAVY, "fork", launcher=HUGE_PAGES).stderr.partition("WorkerDied")[2]
    assert "killed for lack of memory" in error and 'max_processes="auto"' in error


@pytest.mark.parametrize(
    ("package", "call"),
    [
        ("joblib", "joblib.Parallel(2)([joblib.delayed(leak)()])"),
        ("multiprocess", OUTLIVE_A_WORKER),
    ],
)
def test_another_packages_worker_gets_the_memory_verdict(limited, package, call):
    pytest.importorskip(package)
    source = f"""
        import {package}, unstuck
        unstuck.install()
        def leak():
            return [b"x" * (size << 20) for size in range(1000)]
        {call}
    """
    error = limited(250, source).stderr
    assert "killed for lack of memory" in error and "in leak, defined at job.py:4" in error
