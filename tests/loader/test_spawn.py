"""Spawned workers: fast to start, free of traps, and as fresh as stock's."""

import gzip
import multiprocessing
import os
import sys
import threading

import numpy as np
import pytest
import samples
import support
import torch
from samples import epochs, stock
from torch.utils import data

import unstuck

SPAWN = {"multiprocessing_context": "spawn"}


def test_an_unpicklable_attribute_is_named():
    dataset = samples.Noisy()
    dataset.cache = {"guard": threading.Lock()}
    with pytest.raises(TypeError, match=r"dataset.cache\[<key 0>\] cannot be pickled"):
        iter(unstuck.DataLoader(dataset, num_workers=1, **SPAWN))


class Handles(data.Dataset):
    def __init__(self, fuse):
        context = multiprocessing.get_context("spawn")
        self.value, self.tensor = context.Value("i", 0), torch.zeros(100_000)
        self.array, self.fuse = np.zeros(100_000), fuse

    def __len__(self):
        return 2

    def __getitem__(self, index):
        if self.fuse.blow():
            support.kill()
        self.array[index] = 1
        return self.value.value, self.tensor[0].item(), self.array.sum()


def test_handles_reach_replacements_and_writes_to_arrays_stay_private(tmp_path):
    dataset = Handles(support.Fuse(tmp_path))
    options = {"num_workers": 2, "persistent_workers": True, "retries": 2}
    loader = unstuck.DataLoader(dataset, None, **options, **SPAWN)
    assert list(loader) == [[0, 0.0, 1.0]] * 2
    dataset.value.value, dataset.tensor[0] = 5, 7
    assert list(loader) == [[5, 7.0, 1.0]] * 2
    assert dataset.fuse.blown
    assert dataset.array.sum() == 0


def test_an_unguarded_script_runs_once_and_its_code_goes_by_value(tmp_path):
    source = """
        import collections, functools, torch, unstuck
        print("body")
        Sample = collections.namedtuple("Sample", "value")
        SCALE, OFFSET = 3, None

        @functools.cache
        def scaled(n): return n * SCALE

        def set_up(worker):
            global OFFSET
            OFFSET = 100 * worker

        class Numbers(torch.utils.data.Dataset):
            def __init__(self, transform): self.transform = transform
            def __len__(self): return 4
            def __getitem__(self, n): return Sample(self.transform(scaled(n)) + OFFSET)

        for SCALE in (3, 4):
            loader = unstuck.DataLoader(Numbers(lambda n: -n), None, num_workers=2,
                                        worker_init_fn=set_up, multiprocessing_context="spawn")
            print([sample.value for sample in loader if type(sample) is Sample])
    """
    lines = support.run_script(tmp_path, source).stdout.splitlines()
    assert lines == ["body", "[0, 97, -6, 91]", "[0, 96, -8, 88]"]


REUSE = """
    import multiprocessing, os, random, sys, uuid, torch, unstuck
    from unstuck._loader import slow_starts
    import support
    support.Tally(".").add("import")
    CALLS, DRAWN = [], (uuid.uuid4().int, torch.rand(4).tolist())
    with open("colour") as file:
        COLOUR = file.read()

    class Numbers:
        def __init__(self, dirty): self.reads, self.dirty = 0, dirty
        def __len__(self): return 2
        def __getitem__(self, n):
            self.reads += 1
            if self.dirty:
                CALLS.append(n)
            return self.reads, len(CALLS), COLOUR, os.getppid(), DRAWN, random.random()

    def epoch(dirty=False):
        rows = list(unstuck.DataLoader(Numbers(dirty), None, num_workers=2, collate_fn=tuple))
        assert [row[:2] for row in rows] == [(1, dirty)] * 2, rows
        return rows

    if __name__ == "__main__":
        multiprocessing.set_start_method("spawn")
        slow_starts._WORTH_A_NOTICE = 0
        from unstuck._loader.backends import processes
        processes.GRACE = support.PATIENCE  # A starved worker may need long to finish.
        rows = epoch()
        with open("colour", "w") as file:
            file.write("red")
        rows += epoch(dirty=True) + epoch()
        _, _, colours, parents, drawn, numbers = zip(*rows)
        assert len(set(numbers)) == 6
        if sys.platform == "linux":  # one keeper has imported torch for all
            assert len(set(parents)) == 1 and os.getpid() not in parents
        imports = len(support.Tally(".").lines()) - 1
        assert imports == len({n for n, _ in drawn}) == len({str(n) for _, n in drawn})
        print(imports, *colours[::2])
"""


@pytest.mark.parametrize(("reuse", "expected"), [("0", "6 blue red red"), ("1", "4 blue blue red")])
def test_each_worker_imports_the_users_modules_unless_it_may_be_reused(tmp_path, reuse, expected):
    (tmp_path / "colour").write_text("blue")
    done = support.run_with_torch(tmp_path, REUSE, UNSTUCK_REUSE_WORKERS=reuse)
    assert done.stdout.strip() == expected
    assert done.stderr.count("reuse_workers=True") == (reuse == "0")


@support.linux_only
def test_workers_import_for_themselves_from_the_first_library_that_is_not_shared(tmp_path):
    source = """
        import gzip, os, threading, torch, yaml, h5py, unlisted, support, unstuck

        def look(_):
            global log
            log = gzip.open('log.gz', 'at')  # only the interpreter's end closes it
            log.write('.')
            return h5py.thread.is_alive(), os.environ.get("COLOUR")

        if __name__ == "__main__":
            from unstuck._loader.backends import processes
            processes.GRACE = support.PATIENCE  # A starved worker may need long to finish.
            for colour in ("red", "red", "blue"):
                os.environ["COLOUR"] = colour
                options = {"collate_fn": look, "multiprocessing_context": "spawn"}
                assert list(unstuck.DataLoader([0], num_workers=1, **options)) == [(True, colour)]
    """
    folder = tmp_path / "site-packages"
    folder.mkdir()
    for name in ("yaml", "unlisted"):  # The first stands in for the listed library of that name.
        (folder / f"{name}.py").write_text(f"print({name!r})")
    (folder / "h5py.py").write_text(
        "import threading\n"
        "thread = threading.Thread(target=threading.Event().wait, daemon=True)\n"
        "thread.start()"
    )
    path = os.pathsep.join([str(folder), support.script_environment()["PYTHONPATH"]])
    done = support.run_script(tmp_path, source, PYTHONPATH=path, PYTHONDEVMODE="1")
    # The program imports both. One keeper gives up, one serves each environment, and there are
    # three workers.
    assert (done.stdout.count("yaml"), done.stdout.count("unlisted")) == (4, 4)
    assert "Popen" not in done.stderr and "subprocess" not in done.stderr
    assert gzip.decompress((tmp_path / "log.gz").read_bytes()) == b"..."


SHORT_OF_MEMORY = """
    import sys, torch, support
    if __name__ != "__main__":
        if not support.Fuse(".", int(sys.argv[1])).blow():
            raise OSError("[WinError 1455] The paging file is too small")
    import samples, unstuck

    if __name__ == "__main__":
        options = {"batch_size": 4, "shuffle": True, "num_workers": 4}
        loader = unstuck.DataLoader(samples.Counting(), multiprocessing_context="spawn", **options)
        print(samples.epochs(loader, 2))
"""


def test_workers_that_do_not_fit_share_processes_and_give_the_same_batches(tmp_path):
    variables = {"UNSTUCK_REUSE_WORKERS": "1", "UNSTUCK_MAX_WORKERS": "auto"}
    done = support.run_with_torch(tmp_path, SHORT_OF_MEMORY, 2, **variables)
    expected = stock(samples.Counting(), 2, batch_size=4, shuffle=True, num_workers=4)
    assert done.stdout.strip() == str(expected)
    assert done.stderr.count("running 4 workers on") == 1
    assert "paging file is too small" in done.stderr
    assert "page file" in done.stderr


def test_if_no_worker_fits_it_raises_with_the_childs_error(tmp_path):
    done = support.run_with_torch(tmp_path, SHORT_OF_MEMORY, 0, check=False)
    assert "StartError" in done.stderr
    assert "could not start: it raised OSError: [WinError 1455]" in done.stderr


def test_a_worker_that_exits_while_importing_is_explained(tmp_path):
    source = """
        import multiprocessing, os, unstuck
        if __name__ == "__main__":
            unstuck.Pool(1, initializer=len, initargs=[bytes(9 << 20)],
                         context=multiprocessing.get_context("spawn")).apply(int)
        else:
            os.write(2, b"libfoo: unsupported processor\\n")
            os._exit(7)
    """
    stderr = support.run_script(tmp_path, source, check=False).stderr
    printed, _, error = stderr.partition("StartError")
    assert "libfoo: unsupported processor" in printed
    assert "code 7" in error and "job.py:8" in error


CALLS = [0]


def remember_worker(worker):
    global WORKER
    WORKER = worker


class UsesGlobals(samples.Counting):
    total = 0

    def __getitem__(self, index):
        CALLS[0] += 1
        UsesGlobals.total += index
        return *super().__getitem__(index), CALLS[0], WORKER, self.total, data.get_worker_info().id


@pytest.mark.parametrize("method", support.METHODS[:2])
def test_under_a_cap_each_lane_keeps_its_own_dataset_globals_and_streams(
    tmp_path, monkeypatch, method
):
    options = {"batch_size": 4, "num_workers": 3, "worker_init_fn": remember_worker}
    expected = stock(UsesGlobals(), **options)
    monkeypatch.setenv("UNSTUCK_MAX_WORKERS", "1")
    monkeypatch.setenv("UNSTUCK_RETRIES", "2")
    tally, fuse = support.Tally(tmp_path), support.Fuse(tmp_path)
    dataset = samples.Faulty(samples.Tallied(UsesGlobals(), tally), 53, support.kill, fuse)
    assert (
        epochs(unstuck.DataLoader(dataset, multiprocessing_context=method, **options)) == expected
    )
    assert fuse.blown
    assert len(os.listdir(tally.folder)) == 2  # the one process, and its replacement


def test_workers_that_meet_at_a_barrier_cannot_share_a_process(monkeypatch):
    monkeypatch.setenv("UNSTUCK_MAX_WORKERS", "1")
    dataset = samples.Noisy()
    dataset.barrier = multiprocessing.Barrier(2)
    with pytest.raises(unstuck.NotRepeatable, match=r"dataset\.barrier is a barrier"):
        list(unstuck.DataLoader(dataset, num_workers=2))


@pytest.mark.parametrize("reuse", "01" if sys.platform == "linux" else "1")
def test_idle_interpreters_leave_by_themselves_and_the_next_epoch_starts_anew(tmp_path, reuse):
    source = """
        import os, sys, torch, support, unstuck
        from unstuck._worker import spawned
        from unstuck._supervisor import idle

        # In place of a minute. Workers import this script too.
        idle._USABLE_FOR, spawned.IDLE_LIFE = 0.5, 1.0

        def whose(_):
            return os.getpid() if sys.argv[1] == "1" else os.getppid()

        def epoch():
            options = {"collate_fn": whose, "multiprocessing_context": "spawn"}
            return next(iter(list(unstuck.DataLoader([0], num_workers=1, **options))))

        if __name__ == "__main__":
            from unstuck._loader.backends import processes
            processes.GRACE = support.PATIENCE  # A starved worker may need long to finish.
            first = epoch()
            assert first != os.getpid()
            support.wait_until(lambda: idle.keeper_count() or idle.worker_count())
            support.wait_until(lambda: not support.is_running(first))
            assert epoch() != first
    """
    if reuse == "0":  # a keeper does not import the script, but it does import a listed library
        folder = tmp_path / "site-packages"
        folder.mkdir()
        (folder / "yaml.py").write_text("from unstuck._worker import keeper; keeper.IDLE_LIFE = 1")
        source = source.replace("import os,", "import yaml, os,")
    paths = [str(tmp_path / "site-packages"), support.script_environment()["PYTHONPATH"]]
    variables = {"PYTHONPATH": os.pathsep.join(paths), "UNSTUCK_REUSE_WORKERS": reuse}
    support.run_script(tmp_path, source, reuse, **variables)


def test_a_worker_that_is_killed_as_it_offers_to_stay_is_not_kept(monkeypatch):
    from unstuck._os.native import processes
    from unstuck._supervisor import idle
    from unstuck._supervisor.worker import Worker

    def kill_late(worker):
        killed.append(worker.link.pipe.wait(support.PATIENCE))
        kill(worker)

    kill, killed = Worker.kill, []
    monkeypatch.setattr(processes, "CAN_SHARE_IMPORTS", False)
    monkeypatch.setattr(Worker, "kill", kill_late)
    monkeypatch.setenv("UNSTUCK_REUSE_WORKERS", "1")
    idle.end_all()
    batches = iter(unstuck.DataLoader([0], num_workers=1, multiprocessing_context="spawn"))
    next(batches)
    batches.shut_down(at_once=True)
    assert killed[0]
    assert idle.worker_count() == 0
