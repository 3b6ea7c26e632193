"""A worker dies while a lock that processes share is taken."""

import concurrent.futures

import pytest
import support

PROGRAM = """
    import multiprocessing, os, sys, time
    import support, unstuck

    class Logger:
        def __init__(self):
            self.queue = multiprocessing.SimpleQueue()

    def keep(*shared):
        global lock, logger
        lock, logger = shared

    def die_with_lock(number):
        with lock:
            return support.kill() if number == 3 and support.Fuse(".").blow() else number

    def die_with_queue(number):
        if number > 3:  # Otherwise these could all be done first, and none would need the lock.
            support.wait_until(lambda: support.Fuse(".").blown)
        with logger.queue._wlock:
            return support.kill() if number == 3 and support.Fuse(".").blow() else number

    def die_beside_holder(number):
        if number == 1 and support.Fuse(".").blow():
            support.wait_until(lambda: os.path.exists("held"))
            support.kill()
        with lock:
            open("held", "w").close()
            time.sleep(3 * (number == 0))
        return number

    def die_while_main_waits(number):
        if number == 1 and support.Fuse(".").blow():
            with lock:
                open("held", "w").close()
                support.wait_until(lambda: os.path.exists("waits"))
                support.kill()
        return number

    def log(row):
        support.wait_until(lambda: os.path.exists("held"))
        open("waits", "w").close()
        with lock:
            return row

    def pool(work, **options):
        with unstuck.ProcessPoolExecutor(2, None, keep, (lock, logger), **options) as executor:
            futures = [executor.submit(work, number) for number in range(8)]
        print([future.exception() or future.result() for future in futures])

    if __name__ == "__main__":
        lock, logger = multiprocessing.RLock(), Logger()
        {}
        print('free:', lock.acquire(timeout=1) and logger.queue._wlock.acquire(timeout=1))
"""
BYSTANDERS = """
        flag, event, mine = (getattr(multiprocessing, n)() for n in ("Semaphore", "Event", "Lock"))
        flag.acquire(), mine.acquire()
        queue = multiprocessing.Queue()
        multiprocessing.Process(target=queue.get, daemon=True).start()
        pool(die_beside_holder, retries=1)
"""
LOADER = """
        class Rows:
            __len__ = lambda self: 8
            __getitem__ = staticmethod(WORK)
        try:
            print([int(row) for row in unstuck.DataLoader(Rows(), num_workers=2)])
        except unstuck.WorkerDied as error:
            print(error)
"""
LOST = "was killed by SIGKILL, and the shared lock `{}` has been taken ever since"


def check_all(tmp_path, cases, retries="0", run_script=support.run_script):
    def check(number):
        (folder := tmp_path / str(number)).mkdir()
        main, printed = cases[number]
        done = run_script(folder, PROGRAM.format(main), UNSTUCK_RETRIES=retries)
        is_lost = "taken ever since" in printed
        assert printed in done.stdout and (printed in done.stderr) == is_lost
        assert f"free: {not is_lost}" in done.stdout  # Only its holder may release a lock.
        assert support.Fuse(folder).blown

    with concurrent.futures.ThreadPoolExecutor(len(cases)) as threads:
        list(threads.map(check, range(len(cases))))


@support.linux_only
def test_a_pool_names_a_lost_lock_and_waits_for_a_busy_one(tmp_path):
    cases = [
        ("pool(die_with_lock, retries=1)", LOST.format("lock")),
        ("pool(die_with_queue)", LOST.format("logger.queue._wlock")),
        (BYSTANDERS, str(list(range(8)))),
    ]
    check_all(tmp_path, cases)


@support.linux_only
def test_a_loader_names_a_lost_lock_and_waits_for_a_busy_one(tmp_path):
    pytest.importorskip("torch")
    loader = "multiprocessing.set_start_method('fork', force=True)" + LOADER
    cases = [
        (loader.replace("WORK", "die_with_lock"), LOST.format("lock")),
        (
            loader.replace("WORK", "die_while_main_waits").replace("[int(", "[log("),
            LOST.format("lock"),
        ),
        (loader.replace("WORK", "die_beside_holder"), str(list(range(8)))),
    ]
    check_all(tmp_path, cases, "2", support.run_with_torch)


def test_looking_for_locks_keeps_none_of_the_programs_objects_alive(tmp_path):
    source = """
        import gc, multiprocessing, weakref
        import support, unstuck

        class Database:
            pass

        if __name__ == "__main__":
            gc.disable()
            lock, database = multiprocessing.Lock(), Database()
            with unstuck.ProcessPoolExecutor(1) as pool:
                print(type(pool.submit(support.kill).exception()).__name__)
            reference = weakref.ref(database)
            del database
            print(reference())
    """
    assert support.run_script(tmp_path, source).stdout.split() == ["WorkerDied", "None"]
