"""Under plain `unstuck run`, torch's loader runs its own code, and its faults are named."""

import json
import re

import pytest
import support

pytest.importorskip("torch")
pytestmark = support.needs_fork

DATA = """\
import ctypes, multiprocessing, os, random, sys, threading, time, traceback
import torch, support
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

class Items(Dataset):
    def __init__(self, fault=None):
        self.fault = fault

    def __len__(self):
        return 400

    def __getitem__(self, index):
        if index == 237 and self.fault:
            self.fault()
        return index

def crash(*_):
    ctypes.string_at(0)

def logged():
    return open("log").read() if os.path.exists("log") else ""

def error_of(dataset, *args, pause=0, **options):
    try:
        for _ in DataLoader(dataset, *args, **{"num_workers": 2, "collate_fn": repr, **options}):
            time.sleep(pause)
    except Exception as error:
        return error
    raise AssertionError("nothing was raised")

def notes_of(error):
    return "\\n".join(getattr(error, "__notes__", []))

if __name__ != "__mp_main__":
    multiprocessing.set_start_method("fork")
"""


def test_a_death_is_a_note_on_torchs_own_error(run):
    done = run(
        DATA,
        """
        class Whole(Items):
            def __getitems__(self, indices):
                assert type(indices) is list
                return [self[index] for index in indices]

        class Stream(IterableDataset):
            def __iter__(self):
                yield from range(10)
                crash()

        class Remote(Dataset):
            __getitem__ = crash

        errors = [
            error_of(Items(crash), 8),
            error_of(Items(support.kill), None),
            error_of(Subset(Items(lambda: os._exit(3)), range(200, 300)), 8, pause=0.2),
            error_of(Whole(crash), 4),
            error_of(Items(), 2, collate_fn=crash, num_workers=1),
            error_of(Stream(), 4, num_workers=1),
            error_of(Remote(), sampler=["https://host/?secret"], num_workers=1),
            error_of(Items(), worker_init_fn=crash, num_workers=1),
        ]
        for error in errors:
            assert type(error) is RuntimeError and "unstuck" not in str(error)
            assert str(error).startswith("DataLoader worker (pid"), error
            shown = "".join(traceback.format_exception(error))
            assert shown.count("unstuck:") == (sys.version_info >= (3, 11)), shown
            print(notes_of(error), end="\\0")
        """,
    )
    expected = [
        r"SIGSEGV on item 237\n  at job.py:18 in crash:  ctypes.string_at\(0\)",
        r"SIGKILL on item 237\n  something outside sent it",
        r"code 3 through os._exit\(3\) on item 37\n  at job.py:\d+ in <lambda>",
        r"SIGSEGV on batch 59 \(items 236, 237, 238, 239\)\n  at job.py:18",
        r"SIGSEGV collating batch 0 \(items 0, 1\)",
        r"SIGSEGV on item 2 of batch 2\n",
        r"SIGSEGV on item 0 of batch 0\n",
        r"SIGSEGV in its set-up\n  at job.py:18",
    ]
    for note, pattern in zip(done.stdout.split("\0")[:-1], expected, strict=True):
        assert re.search(pattern, note), note
        assert re.findall("help: .*?`(.*?)`", note) == ["unstuck run --retries 2"]
    assert "secret" not in done.stdout + done.stderr + json.dumps(done.events)
    assert [event["kind"] for event in done.events] == ["death"] * len(expected)
    assert done.stderr.count("Unexpected segmentation fault") == 6  # Torch's handler still runs.


def test_batches_errors_and_the_random_state_are_torchs(run):
    program = """
        class Noisy(Items):
            def __getitem__(self, index):
                return torch.rand(2) + random.random(), super().__getitem__(index)

        class Wrapper:
            def __getattr__(self, name):
                if name == "__getitems__":
                    return lambda indices: [type(indices).__name__]
                raise AttributeError(name)

        class Stream(IterableDataset):
            def __iter__(self):
                return iter(range(torch.utils.data.get_worker_info().id, 21, 2))

        def fail(*_):
            raise KeyError("no such row")

        def fetch(self, indices):
            return type(indices).__name__

        if __name__ == "__main__":
            if "_UNSTUCK_RUN" in os.environ:  # A loaded machine is no cause for a notice.
                from unstuck._loader import slow_starts
                slow_starts._WORTH_A_NOTICE = float("inf")
            torch.manual_seed(0)
            for options in ({}, {"persistent_workers": True}, {"multiprocessing_context": "spawn"}):
                loader = DataLoader(Noisy(), 100, shuffle=True, num_workers=1, **options)
                epochs = range(1 + ("multiprocessing_context" not in options))
                print([float(x.sum()) for _ in epochs for x, _ in loader], torch.rand(1))
            print(list(DataLoader(Stream(), 4, num_workers=2, drop_last=True)))
            print(list(DataLoader(Wrapper(), 2, sampler=range(2), num_workers=1)))
            # With more workers, torch raises from another line if the batch has come early.
            one = {"num_workers": 1}
            errors = error_of(Items(fail), 8, **one), error_of(Items(), worker_init_fn=fail, **one)
            for error in errors if sys.version_info >= (3, 11) else ():
                print("".join(traceback.format_exception(error)).replace(os.getcwd(), ""))
            torch.utils.data._utils.fetch._MapDatasetFetcher.fetch = fetch
            print(list(DataLoader(Items(), 200, num_workers=1)))
    """
    stock, ours = run(DATA, program, stock=True), run(DATA, program)
    assert (ours.stdout, ours.stderr) == (stock.stdout, stock.stderr)
    assert ours.events == []


def test_a_lack_of_memory_at_start_up_names_the_cap(run):
    done = run(
        """
        if __name__ == "__mp_main__":
            raise OSError("[WinError 1455] The paging file is too small")
        """,
        DATA,
        """
        print(notes_of(error_of(Items(), num_workers=1, multiprocessing_context="spawn")))
        """,
    )
    assert "could not start: it raised OSError: [WinError 1455]" in done.stdout
    assert "help: `unstuck run --max-workers auto`" in done.stdout


@support.linux_only
def test_a_lock_that_was_held_at_the_fork_is_told_and_a_timeout_names_the_item(run):
    done = run(
        DATA,
        """
        lock, taken, told = threading.Lock(), threading.Event(), threading.Event()

        def hold():
            with lock:
                taken.set()
                told.wait()

        def use():
            with lock:
                pass

        threading.Thread(target=hold, name="saver").start()
        taken.wait()
        batches = iter(DataLoader(Items(use), sampler=[237], num_workers=1, timeout=0.1))
        support.wait_until(lambda: "deadlocked" in logged() and "saver" in logged())
        told.set()
        try:
            next(batches)
        except RuntimeError as error:
            print(error, notes_of(error))
        assert batches._workers[0].is_alive()
        batches._workers[0].terminate()
        """,
        flags=["--notice-after", "2"],
    )
    assert re.search(r"worker 0 \(pid \d+\), .* on item 237, is deadlocked", done.stderr)
    assert "with lock:" in done.stderr and "saver" in done.stderr
    assert re.search(r"timed out .* worker 0 \(pid \d+\) is on item 237", done.stdout)


def test_wrong_data_gets_the_engines_warnings(run):
    done = run(
        DATA,
        """
        import numpy as np

        class Augmented(Items):
            rng = np.random.default_rng(0)

            def __getitem__(self, index):
                return self.rng.normal()

        class Unsharded(IterableDataset):
            def __iter__(self):
                return ((torch.rand(2), torch.tensor(n)) for n in range(40))

        class Rows(Items):
            def __getitem__(self, index):
                self.file.seek(index)
                return len(self.file.read(1))

        class Curriculum(Items):
            def __getitem__(self, index):
                return self.level

        def epochs(count, dataset, before=lambda epoch: None, **options):
            loader = DataLoader(dataset, 8, **{"num_workers": 2, **options})
            for epoch in range(count):
                before(epoch)
                for _ in loader:
                    pass

        rows, curriculum = Rows(), Curriculum()
        rows.file = open(__file__, "rb", 0)
        epochs(1, Augmented())
        epochs(1, Unsharded())
        epochs(1, rows)
        epochs(2, curriculum, lambda n: setattr(curriculum, "level", n), persistent_workers=True)
        sampler = torch.utils.data.DistributedSampler(Items(), 2, 0)
        epochs(2, Items(), sampler=sampler, num_workers=0)
        epochs(1, Items(lambda: next(iter(()))))
        """,
    )
    assert [event["kind"] for event in done.events] == [
        *("repeated_generator", "not_sharded", "shared_offset", "stale_attribute"),
        *("same_order", "stop_iteration"),
    ], done.stderr


def test_stats_name_the_line_and_the_engine_and_the_timeline_has_each_batch(run):
    done = run(
        DATA,
        """
        class Slow(Items):
            def __getitem__(self, index):
                # At any pace, the last item outweighs all that two workers have done before it.
                if index == 399:
                    has_the_rest.wait()
                    for seconds in [0.02 + (time.monotonic() - began) / 8] * 20:
                        time.sleep(seconds)
                return index

        for workers in (2, 0):
            began, has_the_rest = time.monotonic(), multiprocessing.Event()
            for count, _ in enumerate(DataLoader(Slow(), 10, num_workers=workers), 1):
                if count == 39:
                    has_the_rest.set()
            assert count == 40
        for _ in DataLoader(Slow(), 10, num_workers=1):
            break
        """,
        flags=["--stats", "--trace", "trace.json"],
    )
    assert [event["batches"] for event in done.events] == [40, 40, 1], done.stderr
    for event in done.events[:2]:
        assert event["hot_lines"][0]["line"] == 43 and event["slowest"][0][0] == "399"
        del event["account"]["pause"]  # The workers' exit comes later, and may take any time.
        assert max(event["account"], key=event["account"].get) == "reading"
    assert done.stderr.count("help: `unstuck run --engine`") == 2
    assert "worker_method" not in done.stderr and "read_ahead" not in done.stderr
    events = json.loads((done.folder / "trace.json").read_text())["traceEvents"]
    read = [index for e in events if e["name"] == "batch" for index in e["args"]["indices"]]
    assert read.count(399) == 2 and sum(event["name"] == "wait" for event in events) == 81


def test_profile_alone_prints_nothing_and_slow_starts_name_the_engine(run):
    done = run(
        DATA,
        """
        if __name__ == "__main__":
            from unstuck._loader import slow_starts
            slow_starts._WORTH_A_NOTICE = slow_starts._spent = 1e6
            list(DataLoader(Items(), 200, num_workers=1))
            assert "slow_start" not in logged()
            list(DataLoader(Items(), 200, num_workers=1, multiprocessing_context="spawn"))
        """,
        flags=["--profile"],
    )
    assert sorted(event["kind"] for event in done.events) == ["slow_start", "stats", "stats"]
    assert re.fullmatch(r"unstuck: starting .*\n  help: `unstuck run --engine` .*\n", done.stderr)
