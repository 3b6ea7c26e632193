"""Workers die; with retries the epoch goes on with the very same batches, or says why it cannot."""

import functools
import os
import signal
import sys
import threading
import time

import numpy as np
import psutil
import pytest
import samples
import support
import torch
from samples import Faulty, FaultyStream, bits, epochs, stock
from torch.utils import data

import unstuck

OPTIONS = {"batch_size": 4, "num_workers": 2}


@pytest.fixture(autouse=True)
def _retries(_default_settings, monkeypatch):
    monkeypatch.setenv("UNSTUCK_RETRIES", "2")


def exit_now():
    os._exit(3)


def quit_quietly():
    sys.exit(0)


@pytest.mark.parametrize("fault", [support.kill, support.crash, exit_now, quit_quietly])
def test_a_dead_worker_is_replaced_and_one_line_says_so(tmp_path, fault, capfd):
    fuse = support.Fuse(tmp_path)
    loader = unstuck.DataLoader(Faulty(samples.Noisy(), 53, fault, fuse), shuffle=True, **OPTIONS)
    got, printed = epochs(loader, 2), capfd.readouterr()
    assert fuse.blown
    assert got == stock(samples.Noisy(), 2, shuffle=True, **OPTIONS)
    (line,) = [line for line in printed.err.splitlines() if not line.startswith("wine: ")]
    assert "on item 53" in line
    assert not printed.out


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        (samples.Counting, "spawn"),
        *((k, support.METHODS[0]) for k in (samples.OwnGenerator, samples.Stream)),
    ],
)
def test_hidden_state_is_restored_across_persistent_epochs(tmp_path, method, kind):
    fuse = support.Fuse(tmp_path, times=1)
    (tmp_path / "fuse-0").mkdir()
    options = {**OPTIONS, "persistent_workers": True, "worker_init_fn": samples.seed_own_generator}
    wrapper = FaultyStream if kind is samples.Stream else Faulty
    dataset = wrapper(kind(), 53, support.kill, fuse)
    loader = unstuck.DataLoader(dataset, multiprocessing_context=method, **options)
    samples.seed_all()
    got = [bits(batch) for _ in range(2) for batch in loader]
    (tmp_path / "fuse-0").rmdir()
    got += [bits(batch) for batch in loader]
    assert fuse.blown
    assert got == stock(wrapper(kind(), None, None), 3, **options)[0]


def test_a_worker_killed_while_idle_is_replaced(events):
    loader = unstuck.DataLoader(samples.Counting(), on_event=events.append, **OPTIONS)
    samples.seed_all()
    iterator, got = iter(loader), []
    for step, batch in enumerate(iterator):
        got.append(bits(batch))
        if step == 2:
            support.kill(pid := iterator._workers[1].pid)
    assert [event["pid"] for event in events] == [pid]
    assert got == stock(samples.Counting(), **OPTIONS)[0]


class HalfSent(data.Dataset):
    """Its large item has to go through the pipe, where it sticks until the parent reads."""

    def __init__(self, fuse):
        self.fuse = fuse

    def __len__(self):
        return 4

    def __getitem__(self, index):
        if index == 1 and self.fuse.blow():
            import resource

            resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        return bytes([index]) * (8 << 20 if index == 1 else 8)


@support.linux_only
def test_a_worker_killed_half_way_through_sending_is_replaced(tmp_path, events):
    from unstuck._diagnose.collect.published import read_status

    dataset = HalfSent(support.Fuse(tmp_path))
    iterator = iter(unstuck.DataLoader(dataset, None, num_workers=1, on_event=events.append))
    pid = iterator._workers[0].pid
    support.wait_until(lambda: dataset.fuse.blown and read_status(pid).phase == "sending")
    support.wait_until(lambda: psutil.Process(pid).status() == psutil.STATUS_SLEEPING)
    support.kill(pid)
    assert [(set(item), len(item)) for item in iterator] == [
        ({n}, 8 << 20 if n == 1 else 8) for n in range(4)
    ]
    assert "sending batch 1" in events[0]["message"]


def test_a_long_lane_restarts_from_a_mark(tmp_path, free_checkpoints):
    tally, fuse = support.Tally(tmp_path), support.Fuse(tmp_path)
    slow = samples.Tallied(samples.OwnGenerator(400), tally, pause=0.01)
    loader = unstuck.DataLoader(Faulty(slow, 390, support.kill, fuse), 2, num_workers=1)
    assert epochs(loader) == stock(samples.OwnGenerator(400), batch_size=2, num_workers=1)
    assert fuse.blown
    assert tally.lines().count("0") == 1


class RareState(samples.Noisy):
    """Its state shows in no batch until long after the fault."""

    def __init__(self):
        super().__init__(400)
        self.seen = []

    def __getitem__(self, index):
        time.sleep(0.01)
        self.seen.append(index)
        return len(self.seen) if index == 399 else 0


def test_matching_batches_alone_do_not_justify_a_shortcut(tmp_path):
    dataset = Faulty(RareState(), 390, support.kill, support.Fuse(tmp_path))
    assert list(unstuck.DataLoader(dataset, None, num_workers=1))[-1] == 400
    assert dataset.fuse.blown


class Unseeded(samples.Noisy):
    def __getitem__(self, index):
        return np.random.default_rng().random(), index


class UnseededStream(samples.Stream):
    def __iter__(self):
        return ((np.random.default_rng().random(), n) for _, n in super().__iter__())


class Sparse(samples.Noisy):
    """Its batches differ from run to run in one number of 200,000."""

    def __getitem__(self, index):
        row = torch.zeros(50_000)
        row[1234] = np.random.default_rng().random()
        return row


@pytest.mark.parametrize("kind", [Unseeded, Sparse])
def test_a_dataset_that_does_not_repeat_raises(tmp_path, kind):
    dataset = Faulty(kind(), 53, support.kill, support.Fuse(tmp_path))
    with pytest.raises(unstuck.NotRepeatable, match=r"(?s)batch 0 differs.*seed_per_item"):
        list(unstuck.DataLoader(dataset, **OPTIONS))


def test_a_stream_that_does_not_repeat_raises(tmp_path):
    dataset = FaultyStream(UnseededStream(), 53, support.kill, support.Fuse(tmp_path))
    with pytest.raises(unstuck.NotRepeatable, match="lose some samples"):
        list(unstuck.DataLoader(dataset, **OPTIONS))


@pytest.mark.parametrize(
    ("fault", "cause", "line"),
    [
        (support.crash, support.CRASH, r"support.py:\d+ in crash"),
        (support.kill, support.KILLED, r"support.py:\d+ in kill"),
        (exit_now, "code 3", r"in exit_now:  os._exit\(3\)"),
        (quit_quietly, "code 0", r"in quit_quietly:  sys.exit\(0\)"),
    ],
)
def test_an_item_that_keeps_killing_is_named_with_its_line(fault, cause, line):
    iterator = iter(unstuck.DataLoader(Faulty(samples.Noisy(), 53, fault), **OPTIONS))
    with pytest.raises(unstuck.WorkerDied, match=rf"(?s){cause}.*three times, on item 53.*{line}"):
        list(iterator)
    with pytest.raises(RuntimeError):  # never StopIteration, which would pass for the end
        next(iterator)


@support.needs_fork
def test_a_replacement_gets_the_dataset_as_it_was_when_the_epoch_began(tmp_path):
    dataset = Faulty(samples.Noisy(), 80, support.kill, support.Fuse(tmp_path))
    samples.seed_all()
    got = []
    for batch in unstuck.DataLoader(dataset, **OPTIONS):
        got.append(bits(batch))
        dataset.inner.shift += 1
    assert dataset.fuse.blown
    assert got == stock(samples.Noisy(), **OPTIONS)[0]


@support.needs_fork
def test_a_lost_keeper_raises():
    dataset = Faulty(samples.Noisy(), 53, samples.hang)
    iterator = iter(unstuck.DataLoader(dataset, multiprocessing_context="fork", **OPTIONS))
    support.kill(psutil.Process(iterator._workers[0].pid).ppid())
    with pytest.raises(unstuck.WorkerError, match="keeper"):
        list(iterator)


LOCK = threading.Lock()


def take_lock():
    with LOCK:
        pass


@support.linux_only
def test_a_lock_held_at_the_fork_is_raised_with_its_line_and_the_threads():
    held, release = threading.Event(), threading.Event()

    def hold():
        with LOCK:
            held.set()
            release.wait()

    holder = threading.Thread(target=hold, name="cache-filler")
    holder.start()
    held.wait()
    dataset = Faulty(samples.Noisy(), 5, take_lock)
    iterator = iter(unstuck.DataLoader(dataset, multiprocessing_context="fork", **OPTIONS))
    release.set()
    holder.join()
    with pytest.raises(unstuck.Deadlock, match=r"(?s)item 5.*take_lock:  with LOCK.*cache-filler"):
        list(iterator)


class UntilNoticed:
    def __init__(self, path):
        self.path = path

    def __call__(self):
        while not self.path.exists():
            time.sleep(0.05)


def test_a_slow_item_is_named_again_and_again_while_it_goes_on(tmp_path, events):
    def hear(event):
        if "item 53" in event["message"]:
            events.append(event)
        if len(events) == 2:
            (tmp_path / "seen").touch()

    dataset = Faulty(samples.Noisy(), 53, UntilNoticed(tmp_path / "seen"))
    loader = unstuck.DataLoader(dataset, notice_after=0.5, on_event=hear, **OPTIONS)
    assert epochs(loader) == stock(samples.Noisy(), **OPTIONS)
    assert events[0]["where"]["function"] == "__call__"
    assert "test_recovery.py:" in events[0]["message"]
    assert events[1]["seconds"] >= 1.9 * events[0]["seconds"]


@support.needs_signals
def test_a_stopped_worker_is_named_and_not_killed(tmp_path, events):
    def resume(event):
        if "stopped" in event["message"]:
            events.append(event)
            os.kill(event["pid"], signal.SIGCONT)

    stop = functools.partial(signal.raise_signal, signal.SIGSTOP)
    dataset = Faulty(samples.Noisy(), 53, stop)
    loader = unstuck.DataLoader(dataset, notice_after=0.5, on_event=resume, **OPTIONS)
    assert epochs(loader) == stock(samples.Noisy(), **OPTIONS)
    assert [event["verdict"] for event in events] == ["starved"]


def test_the_users_timeout_says_where_the_worker_is(tmp_path):
    dataset = Faulty(samples.Noisy(), 0, samples.hang, support.Fuse(tmp_path))
    iterator = iter(unstuck.DataLoader(dataset, timeout=3, **OPTIONS))
    assert iterator._workers  # This waits until they have been started.
    support.wait_until(lambda: dataset.fuse.blown)
    with pytest.raises(RuntimeError, match=r"(?s)timed out after 3 seconds.*in hang.*item 0"):
        list(iterator)


class ShardError(Exception):
    def __init__(self, shard, reason):
        super().__init__(f"{shard}: {reason}")
        self.shard, self.lock = shard, threading.Lock()


def raise_shard_error():
    raise ShardError("part-7", "bad checksum")


def test_an_exception_keeps_its_type_and_the_iterator_goes_on():
    iterator = iter(
        unstuck.DataLoader(Faulty(samples.Noisy(), 5, samples.raise_value_error), **OPTIONS)
    )
    next(iterator)
    with pytest.raises(ValueError, match=r"(?s)worker process 1.*on item 5.*bad pixel") as caught:
        next(iterator)
    assert caught.type is ValueError
    assert next(iterator)[1].tolist() == [8, 9, 10, 11]


def test_an_exception_that_pickle_refuses_still_arrives():
    with pytest.raises(ShardError, match=r"(?s)item 5.*part-7: bad checksum") as caught:
        list(unstuck.DataLoader(Faulty(samples.Noisy(), 5, raise_shard_error), **OPTIONS))
    assert isinstance(caught.value, RuntimeError)  # which is what torch raises here
    assert caught.value.shard == "part-7"


def test_an_error_in_worker_init_fn_arrives():
    loader = unstuck.DataLoader(range(8), worker_init_fn=lambda n: 1 / (n - 1), **OPTIONS)
    with pytest.raises(ZeroDivisionError, match="worker process 1"):
        list(loader)


STUCK = """
    import subprocess, sys, time, unstuck

    class Stuck:
        def __len__(self): return 100
        def __getitem__(self, index):
            if index == 3:
                child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(3600)"],
                                         stderr=subprocess.DEVNULL)
                print("stuck", flush=True)
                sum(range(10**15))  # holds the GIL, so no handler can run
            return index

    if __name__ == "__main__":
        loader = unstuck.DataLoader(Stuck(), num_workers=2, multiprocessing_context=sys.argv[1])
        for batch in loader:
            if sys.argv[2] == "training" and batch == 1:
                print("training", flush=True)
                while True:  # Python misses a signal that comes just as a sleep begins
                    time.sleep(0.01)
"""


@pytest.mark.parametrize("method", support.METHODS[:2])
def test_nothing_outlives_a_killed_parent(tmp_path, method):
    process = support.start_script(tmp_path, STUCK, method, "waiting")
    assert process.stdout.readline() == "stuck\n"
    family = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    support.finish(process)
    support.wait_until(lambda: not any(support.is_running(member.pid) for member in family))


@support.needs_signals
@pytest.mark.parametrize(
    ("method", "moment"), [(support.METHODS[0], "training"), ("spawn", "waiting")]
)
def test_ctrl_c_gives_one_traceback(tmp_path, method, moment):
    process = support.start_script(tmp_path, STUCK, method, moment)
    for _ in range(1 + (moment == "training")):
        assert process.stdout.readline()
    os.killpg(process.pid, signal.SIGINT)
    done = support.finish(process)
    assert done.returncode == -signal.SIGINT
    assert done.stderr.count("Traceback") == 1


def test_dropping_an_iterator_ends_its_workers_though_their_handles_are_kept():
    iterator = iter(unstuck.DataLoader(samples.Noisy(), **OPTIONS))
    next(iterator)
    workers = iterator._workers
    assert all(worker.is_alive() for worker in workers)
    del iterator
    for worker in workers:
        worker.join(support.PATIENCE)
    assert not any(support.is_running(worker.pid) for worker in workers)


def test_an_answer_that_comes_as_its_worker_is_killed_is_not_blamed_on_the_next_item(
    tmp_path, monkeypatch
):
    from unstuck._supervisor.worker import Worker

    def kill_late(worker, *arguments):
        if not (tmp_path / "seen").exists():
            (tmp_path / "seen").touch()
            support.wait_until(lambda: "1" in tally.lines())
        kill(worker, *arguments)

    kill, tally = Worker.kill, support.Tally(tmp_path)
    monkeypatch.setattr(Worker, "kill", kill_late)
    slow = Faulty(samples.Tallied(range(4), tally), 0, UntilNoticed(tmp_path / "seen"))
    dataset = Faulty(slow, 1, samples.hang, support.Fuse(tmp_path))
    with pytest.raises(unstuck.Timeout, match="on item 0"):
        list(unstuck.DataLoader(dataset, num_workers=1, item_timeout=1))


class Falsy(Exception):
    def __len__(self):
        return 0


class RefusesToStart(data.IterableDataset):
    def __iter__(self):
        raise Falsy


@pytest.mark.parametrize("workers", [0, 1])
def test_a_falsy_exception_is_raised_like_any_other(workers):
    with pytest.raises(Falsy):
        list(unstuck.DataLoader(RefusesToStart(), num_workers=workers))


@support.needs_fork
def test_a_worker_dies_while_the_loop_waits_for_another(tmp_path):
    fuse, has_both, is_reported = support.Fuse(tmp_path), tmp_path / "both", tmp_path / "reported"

    class Staged(data.Dataset):
        def __len__(self):
            return 6

        def __getitem__(self, index):
            if index == 2:
                support.wait_until(is_reported.exists)
            if index == 3 and fuse.blow():
                support.wait_until(has_both.exists)
                support.kill()
            return index

    options = {"multiprocessing_context": "fork", "on_event": lambda _: is_reported.touch()}
    numbers = []
    for batch in unstuck.DataLoader(Staged(), num_workers=2, **options):
        numbers.append(int(batch))
        if len(numbers) == 2:
            has_both.touch()
    assert fuse.blown and numbers == list(range(6))
