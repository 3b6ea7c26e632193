"""One program, under torch's loader and under ours: deaths, interruptions and patched fetchers."""

import json

import pytest
import support

pytestmark = support.needs_fork

PROGRAM = """
    import gc, json, multiprocessing, os, random, re, signal, sys, time, warnings, weakref
    from pathlib import Path
    import psutil, support, torch
    from torch.utils import data
    from torch.utils.data._utils import fetch, worker

    if sys.argv[1] == "ours":
        import unstuck
        unstuck.install()
    multiprocessing.set_start_method("fork")
    os.chdir(sys.argv[1])

    class Items(data.Dataset):
        def __init__(self, read, length=6):
            self.read, self.length = read, length
        def __len__(self):
            return self.length
        def __getitem__(self, index):
            return self.read(index)

    def load(read, workers=1, **options):
        return data.DataLoader(Items(read), None, num_workers=workers, **options)

    def wait_for(name):
        support.wait_until(Path(name).exists)

    def write_slowly(name):
        with open(name, "wb", 0) as file:
            for _ in range(10):
                file.write(b"x")
                time.sleep(0.1)

    def a_death_reads_nothing_twice():
        tally = support.Tally(".")
        def read(index):
            tally.add(index)
            return support.kill() if index == 3 else index
        try:
            list(load(read))
        except RuntimeError as error:
            words = r"DataLoader worker \\(pid.*(exited unexpectedly|is killed by signal)"
            return tally.lines(), bool(re.match(words, str(error)))

    def workers_are_the_programs_children():
        return set(load(lambda _: os.getppid(), 2)) == {os.getpid()}

    def a_break_waits_for_the_running_item():
        for _ in load(lambda index: index == 1 and write_slowly("break")):
            wait_for("break")
            break
        return Path("break").read_text()

    def an_interrupted_loop_waits_for_the_running_item():
        def read(index):
            if index == 1:
                wait_for("waits")
                time.sleep(0.2)
                os.kill(program, signal.SIGINT)
                write_slowly("interrupt")
            return index
        program = os.getpid()
        try:
            for _ in load(read):
                Path("waits").touch()
        except KeyboardInterrupt:
            pass
        gc.collect()
        return Path("interrupt").read_text()

    def a_death_lets_the_other_worker_finish():
        def read(index):
            if index == 0:
                wait_for("other")
                support.kill()
            return index == 1 and write_slowly("other")
        try:
            list(load(read, 2))
        except RuntimeError:
            pass
        gc.collect()
        return Path("other").read_text()

    def ctrl_c_reaches_the_item():
        def read(index):
            try:
                os.kill(os.getpid(), signal.SIGINT)
                support.wait_until(bool)
            except KeyboardInterrupt:
                return "interrupted"
        return list(load(read))

    def a_handler_leaves_the_iterator_usable():
        def read(index):
            if index in (2, 4):
                wait_for(f"asks-{index}")
                time.sleep(0.2)
                status = psutil.Process(program).status  # It may have been held up on its way.
                support.wait_until(lambda: sys.platform != "linux" or status() == "sleeping")
                os.kill(program, signal.SIGUSR1)
                wait_for(f"handled-{index}")
            return index
        def handle(*_):
            raise errors.pop()
        program, errors, got = os.getpid(), [SystemExit(), TimeoutError()], []
        signal.signal(signal.SIGUSR1, handle)
        batches, wanted = iter(load(read)), 0
        while wanted < 6:
            try:
                Path(f"asks-{wanted}").touch()
                got.append(next(batches))
                wanted += 1
            except (TimeoutError, SystemExit) as error:
                got.append(type(error).__name__)
                Path(f"handled-{wanted}").touch()
        return got

    def a_worker_frees_what_its_dataset_drops():
        class Drops(data.IterableDataset):
            def __init__(self):
                self.rng = random.Random(1)
                self.table = Items(None)
            def __iter__(self):
                held = [weakref.ref(self.rng), weakref.ref(self.table)]
                del self.rng, self.table
                yield [each() is None for each in held]
        return list(data.DataLoader(Drops(), None, num_workers=1))

    def a_dropped_loader_frees_its_dataset_at_once():
        gc.disable()
        freed = []
        for read, persists in ((int, False), (int, True), (os._exit, False)):
            loader = load(read, persistent_workers=persists)
            held = weakref.ref(loader.dataset)
            try:
                next(iter(loader))
            except RuntimeError:
                pass
            del loader
            freed.append(held() is None)
        gc.enable()
        return freed

    def more_workers_than_cores_are_warned_of():
        cores = os.sched_getaffinity(0) if sys.platform == "linux" else None
        if cores:
            os.sched_setaffinity(0, {min(cores)})
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("ignore")
            warnings.filterwarnings("always", module="torch")
            loader = load(int, 2)
            list(loader), list(loader)
        if cores:
            os.sched_setaffinity(0, cores)
        return sum("will create 2 worker" in str(each.message) for each in caught)

    def a_fetcher_that_is_patched_in_the_worker_runs():
        def patch(_):
            fetch._MapDatasetFetcher.fetch = lambda self, index: -self.dataset[index]
        return list(load(int, worker_init_fn=patch))

    def a_patched_worker_loop_runs():
        def loop(*arguments):
            os.environ["WRAPPED"] = "yes"
            stock(*arguments)
        stock, worker._worker_loop = worker._worker_loop, loop
        try:
            return list(load(lambda _: os.environ.get("WRAPPED")))
        finally:
            worker._worker_loop = stock

    def an_unknown_argument_is_left_to_torch():
        def newer(self, *arguments, pool=None, **options):
            stock(self, *arguments, **options)
            self.pool = pool
        stock, data.DataLoader.__init__ = data.DataLoader.__init__, newer
        try:
            return type(iter(load(int, pool="shared"))).__module__
        finally:
            data.DataLoader.__init__ = stock

    results = {name: globals()[name]() for name in sys.argv[2:]}
    print(json.dumps([results, type(iter(load(int))).__module__.partition(".")[0]]))
"""
EXPECTED = {
    "a_death_reads_nothing_twice": [["0", "1", "2", "3"], True],
    "workers_are_the_programs_children": True,
    "a_break_waits_for_the_running_item": "x" * 10,
    "an_interrupted_loop_waits_for_the_running_item": "x" * 10,
    "a_death_lets_the_other_worker_finish": "x" * 10,
    "ctrl_c_reaches_the_item": ["interrupted"] * 6,
    "a_handler_leaves_the_iterator_usable": [0, 1, "TimeoutError", 2, 3, "SystemExit", 4, 5],
    "a_worker_frees_what_its_dataset_drops": [[True, True]],
    "a_dropped_loader_frees_its_dataset_at_once": [True] * 3,
    "a_fetcher_that_is_patched_in_the_worker_runs": [0, -1, -2, -3, -4, -5],
    "a_patched_worker_loop_runs": ["yes"] * 6,
    "an_unknown_argument_is_left_to_torch": "torch.utils.data.dataloader",
}
KINDS = [
    *EXPECTED,
    "more_workers_than_cores_are_warned_of",
]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder, found = tmp_path_factory.mktemp("manners"), {}
    for side, package in (("stock", "torch"), ("ours", "unstuck")):
        (folder / side).mkdir()
        found[side], ran = json.loads(support.run_with_torch(folder, PROGRAM, side, *KINDS).stdout)
        assert ran == package
    return found


@pytest.mark.parametrize("kind", KINDS)
def test_it_goes_as_on_stock(results, kind):
    stock = results["stock"][kind]
    assert results["ours"][kind] == stock == EXPECTED.get(kind, stock)
