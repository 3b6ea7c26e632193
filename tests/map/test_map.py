import contextlib
import functools
import itertools
import json
import os
import sys
import threading
import time

import chores
import pytest
import support

import unstuck

pytestmark = pytest.mark.usefixtures("leaves_nothing")
SQUARES = [n * n for n in range(3000)]
BOTH = pytest.mark.parametrize("kind", ["process", "thread"])


@pytest.mark.parametrize("method", support.METHODS[:2])
def test_results_come_in_order_and_nothing_is_printed(method, capfd):
    offset = 0
    results = unstuck.map(lambda n: n * n + offset, range(3000), workers=2, mp_context=method)
    assert list(results) == SQUARES
    assert list(unstuck.map(abs, [])) == []
    assert capfd.readouterr() == ("", "")


def test_unordered_results_pass_a_slow_item(tmp_path):
    square = chores.Square({0}, functools.partial(chores.wait_for, tmp_path / "gate"))
    results = unstuck.map(square, range(100), workers=2, ordered=False)
    assert sorted(itertools.islice(results, 99)) == SQUARES[1:100]
    (tmp_path / "gate").touch()
    assert list(results) == ["gate"]


def test_an_endless_input_is_read_only_a_bounded_way_ahead():
    numbers = itertools.count()
    with unstuck.map(abs, numbers, workers=2) as results:
        assert sum(itertools.islice(results, 100_000)) == 99_999 * 50_000
    assert next(numbers) < 1_300_000


@BOTH
def test_an_error_names_its_item_and_comes_after_the_results_before_it(kind):
    seen = []
    with pytest.raises(ZeroDivisionError) as caught:
        seen += unstuck.map(chores.Square({2345}, chores.divide), range(3000), worker_method=kind)
    assert seen == SQUARES[:2345]
    assert "item 2345" in caught.value.__notes__[0]


def test_an_error_of_the_input_comes_after_its_items():
    seen = []
    with pytest.raises(ZeroDivisionError):
        seen += unstuck.map(abs, (n + 0 // (500 - n) for n in range(600)), workers=2)
    assert seen == list(range(500))


def test_a_killed_workers_items_are_retried(tmp_path, capfd):
    fuse = support.Fuse(tmp_path, times=2)
    square = chores.Square({2345}, chores.die, fuse)
    assert list(unstuck.map(square, range(3000), workers=2, retries=2)) == SQUARES
    assert fuse.blown == capfd.readouterr().err.count("on item 2345") == 2


FAULTS = [
    (chores.crash, unstuck.WorkerDied),
    (chores.hang, unstuck.Timeout),
    (chores.lock, unstuck.TransferError),
    (chores.WontUnpickle, unstuck.TransferError),
    (chores.exit_quietly, unstuck.RemoteError),
    (chores.stop_iteration, unstuck.RemoteError),
]


@pytest.mark.parametrize(("fault", "error"), FAULTS)
def test_any_fault_is_pinned_to_its_item(fault, error):
    timeout = 2 if fault is chores.hang else None
    with pytest.raises(error) as caught:
        options = {"workers": 2, "timeout": timeout, "retries": 1}
        list(unstuck.map(chores.Square({2345}, fault), range(3000), **options))
    assert "item 2345" in "".join([str(caught.value), *getattr(caught.value, "__notes__", ())])


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize(("fault", "error"), FAULTS[:4])
def test_nothing_runs_twice_unless_asked(tmp_path, fault, error, on_error):
    tally, square = support.Tally(tmp_path), chores.Square({345}, fault)
    options = {"timeout": 2 if fault is chores.hang else None, "on_error": on_error, "quiet": True}
    results = unstuck.map(lambda n: tally.add(n) or square(n), range(600), workers=2, **options)
    if on_error == "skip":
        assert list(results) == SQUARES[:345] + SQUARES[346:600]
    else:
        with pytest.raises(error):
            list(results)
    assert "345" in tally.lines()
    assert len(tally.lines()) == len(set(tally.lines()))


def test_a_death_is_raised_while_an_earlier_item_still_runs():
    def work(number):
        return support.kill() if number else time.sleep(9999)

    with pytest.raises(unstuck.WorkerDied) as caught:
        list(unstuck.map(work, range(2), workers=2))
    for part in ("terminated abruptly while the future was running", "on item 1", "retries=2"):
        assert part in str(caught.value)


@pytest.mark.parametrize("fault", [chores.crash, chores.divide])
def test_skipping_reports_every_skip(fault, capfd):
    results = unstuck.map(chores.Square({7, 2345}, fault), range(3000), workers=2, on_error="skip")
    assert list(results) == [n * n for n in range(3000) if n not in (7, 2345)]
    assert sorted(skip.index for skip in results.skipped) == [7, 2345]
    assert capfd.readouterr().err.count("skipped item") == 2


def test_an_item_that_will_not_pickle_is_named():
    items = [*range(2000), threading.Lock()]
    with pytest.raises(TypeError, match="item 2000 cannot be pickled"):
        list(unstuck.map(id, items, workers=2))


def test_a_thread_that_times_out_is_replaced():
    release = threading.Event()
    square = chores.Square({5}, release.wait)
    results = unstuck.map(
        square, range(9), workers=1, worker_method="thread", timeout=1, on_error="skip"
    )
    assert list(results) == [n * n for n in range(9) if n != 5]
    release.set()


def slow_from(first, tally, number):
    """Two items outlast a chunk's time. The later ones wait until both workers have had one."""
    if number >= first:
        tally.add(os.getpid())
        if number < first + 2:
            time.sleep(0.3)
        else:
            support.wait_until(lambda: len(set(tally.lines())) == 2, "the other worker")
    return os.getpid()


def test_slow_items_after_quick_ones_are_shared_out(tmp_path):
    slow = functools.partial(slow_from, 50_000, support.Tally(tmp_path))
    pids = list(unstuck.map(slow, iter(range(50_008)), workers=2))
    assert len(set(pids[50_000:])) == 2


def test_a_log_gets_an_occasional_line_and_json(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("UNSTUCK_LOG", str(tmp_path / "log"))
    list(unstuck.map(time.sleep, [0.05] * 30, workers=1, notice_after=0.5))
    events = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    lines = [event for event in events if event["kind"] == "progress"]
    assert lines
    assert all(event["total"] == 30 for event in lines)
    assert lines[0]["message"] in capfd.readouterr().err


@support.linux_only
def test_a_terminal_gets_a_bar_and_notices_go_above_it(tmp_path):
    import pty
    import subprocess

    source = (
        "import time, unstuck\n"
        "def nap(n):\n    time.sleep(0.1)\n    return 1 / (n - 28)\n"
        "list(unstuck.map(nap, range(32), workers=1, on_error='skip'))"
    )
    ours, theirs = pty.openpty()
    environment = {**os.environ, "COLUMNS": "100", "TQDM_NCOLS": "100", "TQDM_NROWS": "20"}
    job = subprocess.Popen([sys.executable, "-c", source], stderr=theirs, env=environment)
    os.close(theirs)
    screen = b""
    # One read gives 4 KB at most, and a slow run draws more. The end comes as an error.
    with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
        while piece := terminal.read(1 << 16):
            screen += piece
    assert job.wait() == 0
    lines = [line.rstrip("\r").rpartition("\r")[2] for line in screen.decode().split("\n")]
    assert any(line.startswith("unstuck: skipped item 28") for line in lines)
    assert "32/32" in lines[-2]


class Problems(Exception):
    def __len__(self):
        return 0


def complain(number):
    if number == 1:
        raise Problems
    return number


@BOTH
def test_a_falsy_exception_is_raised_or_skipped(kind):
    with pytest.raises(Problems):
        list(unstuck.map(complain, range(3), worker_method=kind))
    results = unstuck.map(complain, range(3), worker_method=kind, on_error="skip", quiet=True)
    assert list(results) == [0, 2]


def test_a_falsy_exception_of_the_input_is_raised():
    with pytest.raises(Problems):
        list(unstuck.map(abs, map(complain, range(3)), worker_method="thread"))


def refilled(count):
    import numpy

    class Local:
        pass

    array, row, record, holder = numpy.zeros(600), [0], {}, Local()
    holder.parts = [array[::2], record, lambda: 0]
    for n in range(count):
        array[:], row[0], record["n"] = n, n, n
        yield (array, row, record, holder)[n % 4]


def number_in(item):
    if hasattr(item, "parts"):
        return (item.parts[0][0] + item.parts[1]["n"]) / 2 + item.parts[2]()
    return item["n" if isinstance(item, dict) else 0]


@pytest.mark.parametrize("method", support.METHODS[:2])
def test_an_input_may_refill_one_buffer(tmp_path, method):
    pytest.importorskip("numpy")
    fuse, tally = support.Fuse(tmp_path), support.Tally(tmp_path)

    def work(item):
        tally.add(0)
        if number_in(item) == 150 and fuse.blow():
            chores.die()
        return number_in(item)

    calls = []
    for _ in range(2):
        options = {"workers": 2, "mp_context": method, "resume": tmp_path / "job.db", "quiet": True}
        assert list(unstuck.map(work, refilled(300), **options)) == list(range(300))
        calls.append(len(tally.lines()))
    assert fuse.blown == 1
    assert calls[0] == calls[1]


def test_threads_get_the_items_themselves(tmp_path):
    tally = support.Tally(tmp_path)
    for is_resumed in (False, True):
        rows = [[n] for n in range(9)]
        options = {"worker_method": "thread", "resume": tmp_path / "job.db"}
        results = unstuck.map(lambda row: tally.add(0) or row.pop(), iter(rows), **options)
        assert list(results) == list(range(9))
        assert any(rows) == is_resumed
    assert len(tally.lines()) == 9
