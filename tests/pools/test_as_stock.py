"""Programs that rely on stock's order and patience print the same on stock and on the engine."""

import textwrap

import pytest
import support

pytestmark = support.needs_fork

PRELUDE = """
import gc, itertools, multiprocessing as mp, os, signal, sys, threading, time, weakref
from concurrent.futures import ProcessPoolExecutor, wait
from pathlib import Path

import support

if sys.argv[1] == "ours":
    import unstuck

    unstuck.install()
mp.set_start_method("fork", force=True)
signal.signal(signal.SIGINT, signal.default_int_handler)
"""

PROGRAMS = {}


def program(name, expected, source):
    PROGRAMS[name] = textwrap.dedent(source), expected


program(
    "tasks that take turns",
    "900",
    """
    turn, changed = mp.Value("i", 0, lock=False), mp.Condition()

    def step(number, ballast=None):
        with changed:
            changed.wait_for(lambda: turn.value == number)
            turn.value += 1
            changed.notify_all()

    with mp.Pool(3) as pool, ProcessPoolExecutor(3) as executor:
        list(pool.imap_unordered(step, range(300)))
        # Large tasks travel by another way than small ones.
        pool.starmap(step, [(n, bytes(50_000 * (n % 7 == 0))) for n in range(300, 600)], 1)
        list(executor.map(step, range(600, 900)))
    print(turn.value)
    """,
)

program(
    "imap draws a pipeful ahead, and no more while the workers are busy",
    "True",
    """
    drawn, gate = [], mp.Event()

    def held_up(_):
        gate.wait()

    with mp.Pool(1) as pool:
        pool.imap(held_up, (drawn.append(n) or n for n in itertools.count()))
        support.wait_until(lambda: len(drawn) > 1000)
        time.sleep(0.3)
        print(len(drawn) < 4000)
    """,
)

program(
    "imap runs all its input though large results are not read",
    "30",
    """
    def load(number):
        Path(f"{number}.done").touch()
        return bytes(1 << 20)

    with mp.Pool(2) as pool:
        results = pool.imap(load, range(30))
        next(results)
        support.wait_until(Path("29.done").exists)
        print(1 + len(list(results)))
    """,
)

program(
    "map makes its chunks as it sends them",
    "{'late'}",
    """
    gate, rows = mp.Event(), ["early"] * 5000

    def echo(row):
        gate.wait()
        return row

    with mp.Pool(1) as pool:
        result = pool.map_async(echo, rows, 1)
        rows[4000:] = ["late"] * 1000
        gate.set()
        print(set(result.get()[4000:]))
    """,
)

program(
    "an executor finishes its tasks after Ctrl-C, in its block and at exit",
    "['0', '1', '2', '3']\nat exit",
    """
    def export(name):
        time.sleep(0.2)
        Path("out", name).touch()

    os.mkdir("out")
    try:
        with ProcessPoolExecutor(1) as executor:
            for name in "0123":
                executor.submit(export, name)
            raise KeyboardInterrupt
    except KeyboardInterrupt:
        print(sorted(os.listdir("out")), flush=True)
    executor = ProcessPoolExecutor(1)
    executor.submit(time.sleep, 0.6)
    executor.submit(print, "at exit", flush=True)
    raise KeyboardInterrupt
    """,
)

program(
    "a Pool's handlers of SIGTERM finish when Ctrl-C ends the program",
    "saved",
    """
    def save(*_):
        time.sleep(0.6)
        print("saved", flush=True)
        os._exit(0)

    def train():
        signal.signal(signal.SIGTERM, save)
        Path("begun").touch()
        time.sleep(3600)

    pool = mp.Pool(1)
    pool.apply_async(train)
    support.wait_until(Path("begun").exists)
    raise KeyboardInterrupt
    """,
)

program(
    "an alarm that interrupts a wait leaves it usable",
    "[True, True, True, True]",
    """
    gate = mp.Semaphore(0)

    def passes(_):
        return gate.acquire()

    def ring(*_):
        raise InterruptedError

    def interrupted(wait):
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            wait()
        except InterruptedError:
            gate.release()
            return bool(wait())

    signal.signal(signal.SIGALRM, ring)
    with mp.Pool(1) as pool, ProcessPoolExecutor(1) as executor:
        print([
            interrupted(pool.imap(passes, [0]).next),
            interrupted(pool.apply_async(passes, [0]).get),
            interrupted(pool.map_async(passes, [0]).get),
            interrupted(executor.submit(passes, 0).result),
        ])
    """,
)

program(
    "each worker of maxtasksperchild is forked afresh",
    "[None, 'v2', 'v2']",
    """
    model = None

    def look(_):
        return model

    with mp.Pool(1, maxtasksperchild=1) as pool:
        model = "v2"
        print(pool.map(look, range(3), 1))
    """,
)

program(
    "default counts ignore what stock ignores",
    "True",
    """
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    with mp.Pool() as pool, ProcessPoolExecutor() as executor:
        count = getattr(os, "process_cpu_count", os.cpu_count)()
        print(pool._processes == executor._max_workers == count)
    """,
)

program(
    "cancelled tasks leave neither descriptors nor arguments",
    "0 0",
    """
    import psutil

    gate = mp.Semaphore(0)

    class Job:
        pass

    def attempt(*_):
        gate.acquire()

    def round_():
        jobs = [Job() for _ in range(12)]
        futures = [executor.submit(attempt, job) for job in jobs[:-1]]
        futures.append(executor.submit(attempt, jobs[-1], reader))
        alive.update(jobs)
        time.sleep(0.05)
        kept = [future for future in futures if not future.cancel()]
        for _ in kept:
            gate.release()
        wait(kept)
        executor.submit(repr, reader).result()

    (reader, _), alive, count = mp.Pipe(), weakref.WeakSet(), psutil.Process().num_fds
    with ProcessPoolExecutor(1) as executor:
        round_()
        before = count()
        for _ in range(8):
            round_()
        print(max(0, count() - before) // 4, len(alive))
    """,
)

program(
    "a death and a failed initializer keep the sentence that alerts match",
    "True\nTrue",
    """
    for options in ({}, {"initializer": sys.exit}):
        with ProcessPoolExecutor(1, **options) as executor:
            error = executor.submit(support.kill).exception()
        print("terminated abruptly while the future was running or pending." in str(error))
    """,
)

program(
    "submit returns when its spawned worker is a child",
    "1",
    """
    if __name__ == "__main__":
        with ProcessPoolExecutor(3, mp.get_context("spawn")) as executor:
            executor.submit(abs, 1)
            print(len(mp.active_children()))
    """,
)


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_prints_the_same(tmp_path, name):
    source, expected = PROGRAMS[name]
    codes = set()
    for side in ("stock", "ours"):
        (folder := tmp_path / side).mkdir()
        done = support.run_script(folder, PRELUDE + source, side, check=False)
        assert done.stdout.strip() == expected, (side, done.stderr)
        codes.add(done.returncode)
    assert len(codes) == 1
