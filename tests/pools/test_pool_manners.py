"""When tasks are pickled, what is told of faults, and how a pool ends."""

import array
import multiprocessing
import os
import signal
import sys
import threading
import time

import chores
import pytest
import support

import unstuck
from unstuck._diagnose.collect.published import read_status

pytestmark = pytest.mark.usefixtures("leaves_nothing")


class Frames:
    """Fills one buffer again for each item."""

    def __init__(self, buffer, count, claimed=None):
        self.buffer, self.count, self.claimed = buffer, count, claimed or count

    def __len__(self):
        return self.claimed

    def __iter__(self):
        for number in range(self.count):
            self.buffer[0] = number
            yield self.buffer


def first(frame):
    if frame[0] == 50:
        time.sleep(0.1)  # The input is drawn further meanwhile.
    return int(frame[0])


@pytest.mark.parametrize("length", [1, 20_000])
def test_an_item_is_pickled_before_the_next_is_drawn(length):
    frames, numbers = Frames(pytest.importorskip("numpy").zeros(length), 200), list(range(200))
    with unstuck.Pool(2) as pool:
        assert list(pool.imap(first, frames)) == numbers
        assert sorted(pool.imap_unordered(first, frames)) == numbers
        assert pool.map(first, frames, 1) == numbers


def test_a_sized_input_may_end_early_or_raise():
    class Raises(Frames):
        def __iter__(self):
            yield from super().__iter__()
            raise KeyError("input")

    with unstuck.Pool(2) as pool:
        assert pool.map(len, Frames([0], 5, claimed=11), 2) == [1] * 5
        with pytest.raises(KeyError, match="input"):
            pool.map(len, Raises([0], 5, claimed=11), 2)


class Noted:
    def __init__(self):
        self.pickled = threading.Event()

    def __reduce__(self):
        self.pickled.set()
        return int, ()


@pytest.mark.parametrize("kind", [unstuck.Pool, unstuck.ProcessPoolExecutor])
def test_tasks_are_pickled_while_the_workers_are_busy(tmp_path, kind):
    arguments = [Noted(), Noted()]
    with kind(1) as pool:
        submit = getattr(pool, "submit", None) or (lambda f, x: pool.apply_async(f, [x]))
        submit(support.wait_until, (tmp_path / "go").exists)
        for argument in arguments:
            submit(abs, argument)
        support.wait_until(arguments[-1].pickled.is_set)
        (tmp_path / "go").touch()


class DiesOnce:
    def __init__(self, fuse):
        self.fuse = fuse

    def __call__(self, frame):
        if frame[0] == 3 and self.fuse.blow():
            support.kill()
        return int(frame[0])


def test_a_retry_sends_the_same_bytes(tmp_path):
    fuse, frames = support.Fuse(tmp_path), Frames(array.array("q", range(9000)), 20)
    with unstuck.Pool(2, retries=1, quiet=True) as pool:
        assert list(pool.imap(DiesOnce(fuse), frames)) == list(range(20))
    assert fuse.blown


@support.needs_fork
def test_a_retry_hands_a_descriptor_over_again(tmp_path):
    source = """
        import multiprocessing, support, unstuck

        def work(connection):
            return support.kill() if support.Fuse(".").blow() else connection.recv()

        if __name__ == "__main__":
            reader, writer = multiprocessing.Pipe()
            writer.send(3)
            with unstuck.Pool(1, retries=1) as pool:
                print(list(pool.imap(work, [reader])))
    """
    assert support.run_script(tmp_path, source).stdout == "[3]\n"
    assert support.Fuse(tmp_path).blown


def own_item(_):
    return read_status(os.getpid()).item


def die_at_seven(number):
    return support.kill() if number == 7 else number


def test_an_item_goes_by_its_place_in_the_input():
    with unstuck.Pool(2) as pool, unstuck.ProcessPoolExecutor(2) as executor:
        pool.apply(abs, [0])
        for run in (
            lambda f: pool.map(f, range(10), 3),
            lambda f: pool.starmap(f, {(n,): n for n in range(10)}, 3),
            lambda f: pool.imap(f, range(10)),
            lambda f: pool.imap(f, range(10), 3),
            lambda f: executor.map(f, range(10), chunksize=3),
        ):
            if sys.platform == "linux":
                assert list(run(own_item)) == list(range(10))
            with pytest.raises(unstuck.WorkerDied, match=r"on item 7 \(die_at_seven\)"):
                list(run(die_at_seven))


def die_or_wait(path):
    return support.wait_until(path.exists) if path else support.kill()


def test_a_death_is_told_while_other_chunks_run(tmp_path, capsys):
    with unstuck.Pool(2) as pool:
        result = pool.map_async(die_or_wait, [None, tmp_path / "go"], 1)
        # readouterr() would lose what the pool's thread prints while it empties the buffer.
        support.wait_until(lambda: "on item 0" in sys.stderr.getvalue())
        assert not result.ready()
        (tmp_path / "go").touch()
        with pytest.raises(unstuck.WorkerDied):
            result.get()


class Falsy(Exception):
    def __len__(self):
        return 0


def raise_falsy(*_):
    raise Falsy


def test_a_falsy_exception_is_raised():
    with unstuck.ProcessPoolExecutor(1) as executor, pytest.raises(Falsy):
        executor.submit(raise_falsy).result()
    with unstuck.Pool(1) as pool, pytest.raises(Falsy):
        pool.map(len, type("Sized", (Frames,), {"__iter__": raise_falsy})([], 1))
    with unstuck.Pool(1, raise_falsy) as pool, pytest.raises(Falsy):
        list(pool.imap(abs, [1]))


def test_system_exit_in_a_callback_strands_nothing(tmp_path, caplog):
    called = []
    with unstuck.ProcessPoolExecutor(1) as executor:
        future = executor.submit(support.wait_until, (tmp_path / "go").exists)
        future.add_done_callback(sys.exit)
        future.add_done_callback(called.append)
        others = [executor.submit(chores.square, n) for n in range(4)]
        (tmp_path / "go").touch()
        assert [other.result() for other in others] == [0, 1, 4, 9]
    assert called == [future] and "SystemExit" in caplog.text


def handle_sigterm(tally, seconds):
    def save(*_):
        time.sleep(seconds)
        tally.add("saved")
        os._exit(0)

    signal.signal(signal.SIGTERM, save)
    tally.add("ready")


def note_and_hang(tally):
    tally.add("ready")
    time.sleep(3600)


@support.needs_signals
@pytest.mark.parametrize("method", support.METHODS[:2])
def test_terminate_lets_handlers_finish_in_busy_and_idle_workers(tmp_path, method):
    tally, context = support.Tally(tmp_path), multiprocessing.get_context(method)
    with unstuck.Pool(2, handle_sigterm, (tally, 1.2), context=context) as pool:
        pool.apply_async(note_and_hang, [tally])
        support.wait_until(lambda: len(tally.lines()) == 3)
    assert tally.lines().count("saved") == 2


@support.needs_signals
def test_a_handler_that_never_ends_is_named(tmp_path):
    tally, told = support.Tally(tmp_path), []

    def hear(event):
        if "SIGTERM" in event["message"]:
            told.append(event)
            support.kill(event["pid"])

    with unstuck.Pool(1, handle_sigterm, (tally, 3600), notice_after=0.5, on_event=hear) as pool:
        pool.apply(abs, [0])
    assert told


def test_what_outlives_our_modules_at_exit_prints_nothing(tmp_path):
    pytest.importorskip("torch")
    source = """
        import numpy, os, sys, torch, unstuck

        if __name__ == "__main__":
            loader = unstuck.DataLoader(range(99), num_workers=1)
            large = unstuck.DataLoader(torch.ones(9, 100_000), num_workers=1)
            os.kept = iter(loader), iter(large), unstuck.map(numpy.ones, [1 << 20] * 9)
            os.results = [next(iterator) for iterator in os.kept]
            os.modules = list(sys.modules.values())  # Python empties them before it comes to os
    """
    assert support.run_script(tmp_path, source).stderr == ""


@support.needs_fork
def test_workers_forked_on_a_thread_pool_exit_in_silence(tmp_path):
    source = """
        import concurrent.futures, multiprocessing, unstuck

        def work():
            with unstuck.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                return pool.submit(abs, -1).result()

        print(concurrent.futures.ThreadPoolExecutor(1).submit(work).result())
    """
    done = support.run_script(tmp_path, source, PYTHONWARNINGS="ignore")
    assert (done.stdout, done.stderr) == ("1\n", "")


@pytest.mark.skipif(sys.version_info[:2] == (3, 12), reason="early 3.12 starts no thread then")
def test_the_first_pool_may_start_after_the_main_thread_has_ended(tmp_path):
    source = """
        import threading, unstuck

        def work():
            threading.main_thread().join()
            with unstuck.Pool(1) as pool:
                print(pool.apply(abs, [-1]))

        if __name__ == "__main__":
            threading.Thread(target=work).start()
    """
    assert support.run_script(tmp_path, source).stdout == "1\n"
