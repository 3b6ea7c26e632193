"""A resumed run is exact, or stops; and the first state_dict() tells which."""

import collections
import functools
import inspect
import itertools
import os
import random
import shutil
import subprocess

import numpy as np
import pytest
import samples
import support
import torch
from PIL import Image
from torch.utils import data

import unstuck

pytestmark = support.needs_fork
LENGTH, EPOCHS = 60, 3
INLINE, WORKERS = {}, {"num_workers": 1}
PERSISTENT = {"num_workers": 1, "persistent_workers": True}
THREADS = {"num_workers": 2, "worker_method": "thread"}
LAZY = None
labels = None  # The loop below changes it, and a dataset has an attribute of this name.


class Jitter:
    def __init__(self):
        self.rng, self.calls = random.Random(1), 0

    def __call__(self):
        self.calls += 1
        return self.rng.random() + self.calls


class Doing(data.Dataset):
    """Each deed keeps state in another way."""

    steps = total = 0

    def __init__(self, *deeds):
        self.deeds, self.labels = deeds, list(range(LENGTH))
        self.rng = self.pid = self.jitter = None
        self.cache, self.window, self.once = {}, collections.deque(maxlen=3), 1
        self.sums, self.mean, self.pair = np.zeros(4), torch.zeros(2), (0, "a")
        self.parts = [Jitter() for _ in range(3)]
        self.part, self.unseeded = self.parts[0], random.Random()
        self.queues = [list("abcdefg"), list("hijklmn")]
        self.queue = self.queues[0]

    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        return torch.tensor([self.labels[index], *(float(d(self, index)) for d in self.deeds)])


def class_default(self, index):
    self.steps += 1
    return self.steps


def lazy_generators(self, index):
    if self.rng is None:
        self.rng = np.random.default_rng(torch.initial_seed())
        self.others = [random.Random(3), np.random.RandomState(4), torch.Generator().manual_seed(5)]
    first, second, third = self.others
    return self.rng.random() + first.random() + second.rand() + torch.rand((), generator=third)


def lazy_object(self, index):
    self.jitter = self.jitter or Jitter()
    return self.jitter()


def cached_noise(self, index):
    if index not in self.cache:
        self.cache[np.int64(index)] = {"noise": torch.rand(2), "name": str(index)}
    return self.cache[index]["noise"].sum()


def containers(self, index):
    self.window.append(index)
    self.counts = getattr(self, "counts", None) or collections.defaultdict(int)
    self.counts[index % 3] += 1
    self.pair = (self.pair[0] + 1, "b")
    return sum(self.window) + self.counts[0] + self.pair[0] + vars(self).pop("once", 0)


def arrays(self, index):
    self.sums[index % 4] += index
    self.mean = self.mean * 0.9 + index
    return self.sums.sum() + self.mean[0]


def rebound(self, index):
    self.part, self.queue = self.parts[index % 3], self.queues[index % 2]
    self.queue.append(self.queue.pop(0))
    return self.part() + sum(part.calls for part in self.parts) + ord(self.queues[0][0])


def unseeded_generator(self, index):
    return self.unseeded.random()


def noise(self, index):
    return torch.rand(()) + np.random.rand() + random.random()


def lazy_global(self, index):
    global LAZY
    LAZY = LAZY or random.Random(torch.initial_seed())
    Doing.total += 1
    return LAZY.random() + Doing.total


SAVED = [
    *(class_default, lazy_generators, lazy_object, cached_noise),
    *(containers, arrays, rebound, unseeded_generator, noise),
]


def train(loader, first_epoch=0, states=None):
    global labels
    seen = []
    for epoch in range(first_epoch, EPOCHS):
        if hasattr(loader.dataset, "set_epoch"):
            loader.dataset.set_epoch(epoch)
        for labels in loader:
            seen.append((labels.tolist(), torch.rand(1).item()))  # as dropout draws
            if states is not None:
                states[len(seen), epoch] = loader.state_dict()
        if states is not None:
            states[len(seen), epoch + 1] = loader.state_dict()
    labels = None  # A batch keeps its shared memory open.
    return seen


def resumes(make, options, stops, events):
    """For each stop, whether the rest of the run is the same."""
    states, options = {}, {"batch_size": 2, "on_event": events.append, **options}
    samples.seed_all()
    expected = train(make(**options), states=states)
    for done, epoch in stops:
        samples.seed_all(done + 1)
        loader = make(**options)
        loader.load_state_dict(states[done, epoch])
        yield train(loader, epoch) == expected[done:]


def doing(*deeds):
    return lambda **options: unstuck.StatefulDataLoader(Doing(*deeds), shuffle=True, **options)


def told(events):
    return [event for event in events if event["kind"] in ("not_resumable", "not_repeatable")]


STOPS = [(1, 0), (20, 0), (30, 0), (30, 1), (31, 1), (55, 1), (60, 2)]


@pytest.mark.parametrize("options", [INLINE, PERSISTENT], ids=str)
def test_state_that_outlives_an_epoch_comes_back(options, events):
    assert list(resumes(doing(*SAVED), options, STOPS, events)) == [True] * len(STOPS)
    assert told(events) == []


def test_a_persistent_workers_globals_and_classes_come_back(events):
    assert all(resumes(doing(lazy_global), PERSISTENT, STOPS[3:], events))
    assert told(events) == []


def test_a_generator_with_no_seed_comes_back_before_the_first_shortcut(events):
    assert all(
        resumes(
            doing(unseeded_generator), WORKERS | {"persistent_workers": True}, STOPS[:1], events
        )
    )


class Bare(data.Dataset):
    """It has no attribute until it is read."""

    steps = 0
    __getitem__ = class_default

    def __len__(self):
        return LENGTH


class Resuming(data.IterableDataset):
    """As Hugging Face's streams do, it begins every epoch at the position that it was given."""

    def __init__(self):
        self.position, self.start = 0, None
        self.names = np.array(list(map(str, range(LENGTH))), object)

    def __iter__(self):
        self.position = self.start["position"] if self.start else 0
        while self.position < LENGTH:
            self.position += 1
            yield int(self.names[self.position - 1])

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.start = state


@pytest.mark.parametrize("options", [INLINE, PERSISTENT], ids=str)
@pytest.mark.parametrize("kind", [Bare, Resuming])
def test_later_epochs_are_those_of_the_saved_run(kind, options, events):
    def make(**options):
        return unstuck.StatefulDataLoader(kind(), **options)

    assert list(resumes(make, options, STOPS, events)) == [True] * len(STOPS)
    assert told(events) == []


class Staged(Doing):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return super().__getitem__(index) + self.epoch


def test_what_the_program_sets_for_the_next_epoch_is_not_undone(events):
    def make(**options):
        return unstuck.StatefulDataLoader(Staged(class_default), **options)

    assert all(resumes(make, INLINE, [*STOPS, (60, 1)], events))


class Reshuffling(data.Sampler):
    def __init__(self):
        self.order, self.epochs = list(range(LENGTH)), 0

    def __len__(self):
        return LENGTH

    def __iter__(self):
        random.Random(self.epochs).shuffle(self.order)
        yield from self.order
        self.epochs += 1


@pytest.mark.parametrize("options", [INLINE, WORKERS, PERSISTENT], ids=str)
def test_a_sampler_that_carries_state_over_comes_back(options, events):
    def make(**options):
        return unstuck.StatefulDataLoader(Doing(), sampler=Reshuffling(), **options)

    assert list(resumes(make, options, STOPS[1:], events)) == [True] * 6
    assert told(events) == []


def native(self, index):
    self.source = getattr(self, "source", None) or np.random.PCG64(0)
    return self.source.random_raw() % 100


def large_cache(self, index):
    return self.cache.setdefault(f"token-{index}", np.random.rand(1 << 13))[0]


@pytest.mark.parametrize("options", [INLINE, PERSISTENT], ids=str)
@pytest.mark.parametrize(("deed", "name"), [(native, "source"), (large_cache, "cache")])
def test_what_cannot_be_saved_is_told_at_once_replayed_and_later_refused(
    deed, name, options, events
):
    loader = doing(deed)(batch_size=2, on_event=events.append, **options)
    next(batches := iter(loader))
    loader.state_dict()
    (notice,) = told(events)
    assert f"dataset.{name}" in notice["message"] and "exact=False" in notice["message"]
    del batches, loader

    outcomes = resumes(doing(deed), options, [(20, 0), (55, 1)], events)
    assert next(outcomes)
    with pytest.raises(unstuck.NotRepeatable, match=rf"(?s)dataset\.{name}.*exact=False") as caught:
        next(outcomes)
    assert "token" not in str(caught.value) + str(events)

    events.clear()
    assert list(resumes(doing(deed), options | {"exact": False}, [(55, 1)], events)) == [False]
    assert [event["kind"] for event in told(events)] == ["not_repeatable"]


def guarded_by_pid(self, index):
    if self.pid != os.getpid():
        self.pid, self.rng = os.getpid(), random.Random(0)
    return self.rng.random()


def test_a_restored_worker_does_not_pass_for_a_new_one(events):
    assert all(resumes(doing(guarded_by_pid), PERSISTENT, STOPS[3:], events))
    assert told(events) == []


def generator_for_each_pid(self, index):
    return self.cache.setdefault(os.getpid(), random.Random(0)).random()


def named_after_the_pid(self, index):
    if self.pid != f"worker-{os.getpid()}":
        self.pid, self.rng = f"worker-{os.getpid()}", random.Random(0)
    return self.rng.random()


@pytest.mark.parametrize(
    ("deed", "name"), [(generator_for_each_pid, "cache"), (named_after_the_pid, "pid")]
)
def test_a_pid_that_cannot_be_renewed_is_told_replayed_and_later_refused(deed, name, events):
    outcomes = resumes(doing(deed), PERSISTENT, [(20, 0), (55, 1)], events)
    assert next(outcomes)
    assert f"dataset.{name}" in told(events)[0]["message"]
    with pytest.raises(unstuck.NotRepeatable, match="may hold the pid"):
        next(outcomes)


GUARDED_BY_PID = """
    import multiprocessing, os, random, unstuck
    from os import getpid as own_id

    def this_process():
        return multiprocessing.current_process().pid

    class Source:
        def draw(self):
            now = os.getpid()
            if getattr(self, "owner", None) != now:
                self.owner = now
                self.rng = random.Random(0)
            return self.rng.random()

    class Guarded:
        pid = opener = user = None

        def __len__(self):
            return 8

        def __getitem__(self, index):
            if self.pid != os.getpid():
                self.pid, self.source = os.getpid(), Source()
            if self.opener != this_process():
                self.opener = this_process()
                self.reads = 0
            if self.user != own_id():
                self.user, self.rng = own_id(), random.Random(1)
            self.reads += 1000
            return self.source.draw() + self.reads + self.rng.random()

    def make():
        return unstuck.StatefulDataLoader(
            Guarded(), num_workers=1, persistent_workers=True, multiprocessing_context="fork"
        )

    first, second = make(), make()
    list(first)
    next(rest := iter(first))
    second.load_state_dict(first.state_dict())
    print([*map(float, rest)] == [*map(float, second)], second._iterator._workers[0].pid)
"""


@pytest.fixture
def container():
    """What makes a command pid 1 of a namespace."""
    prefix = ["unshare", "--map-root-user", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("needs the right to make a pid namespace")
    return prefix


def test_a_noted_pid_is_renewed_though_it_is_small(tmp_path, container):
    is_same, pid = support.run_script(tmp_path, GUARDED_BY_PID, prefix=container).stdout.split()
    assert int(pid) < 1000
    assert is_same == "True"


SAVED_BY_PID_1 = """
    import os, pickle, random, unstuck

    class Logged:
        reads = 0

        def __len__(self):
            return 4

        def __getitem__(self, index):
            self.reads += 1
            assert index < 4, f"{os.getpid()} failed after {self.reads} reads"
            return self.reads

    class Tagged(Logged):
        tag = None

        def __getitem__(self, index):
            if self.tag != str(os.getpid()):
                self.tag, self.rng = str(os.getpid()), random.Random(0)
            return self.rng.random()

    print(os.getpid() == 1)
    for kind in Logged, Tagged:
        loader = unstuck.StatefulDataLoader(kind(), quiet=True)
        if os.getpid() == 1:
            next(batches := iter(loader))
            with open(kind.__name__, "wb") as file:
                pickle.dump((loader.state_dict(), [*map(float, batches)]), file)
            continue
        with open(kind.__name__, "rb") as file:
            state, rest = pickle.load(file)
        try:
            loader.load_state_dict(state)
            print("same" if [*map(float, loader)] == rest else "differs")
        except unstuck.NotRepeatable:
            print("refused")
"""


def test_with_no_workers_a_number_that_may_be_the_pid_is_never_guessed(tmp_path, container):
    assert support.run_script(tmp_path, SAVED_BY_PID_1, prefix=container).stdout == "True\n"
    assert support.run_script(tmp_path, SAVED_BY_PID_1).stdout == "False\nsame\nrefused\n"


class Last:
    """Each item is the index that was asked for before it."""

    index = 0

    def __getitem__(self, index):
        before, self.index = self.index, index
        return before


def test_a_number_that_only_equals_the_pid_stays_as_it_is():
    order = [0] * 3
    first, second = (unstuck.StatefulDataLoader(Last(), sampler=order, **PERSISTENT) for _ in "12")
    list(first)
    order[-1] = pid = first._iterator._workers[0].pid
    list(first)
    assert next(rest := iter(first)) == pid
    second.load_state_dict(first.state_dict())
    assert [*map(int, second)] == [*map(int, rest)] == [0, 0]


class Tabled(Doing):
    def __init__(self, *deeds):
        super().__init__(*deeds)
        pandas, datasets = pytest.importorskip("pandas"), pytest.importorskip("datasets")
        columns = {"n": list(range(LENGTH)), "name": [f"{n}.jpg" for n in range(LENGTH)]}
        frame = pandas.DataFrame(columns).astype({"n": "Int64"})
        frame["day"] = pandas.date_range("2020", periods=LENGTH)
        self.frame = frame.set_index("name", drop=False)
        self.rows = datasets.Dataset.from_dict(columns).shuffle(0).with_transform(Jittering())
        self.images = [Image.new("L", (2, 2), n) for n in range(LENGTH)]


class Jittering(Jitter):
    def __call__(self, rows):
        return {"n": [n + Jitter.__call__(self) for n in rows["n"]]}


def read_tables(self, index):
    name = self.frame.iloc[index]["name"]
    pixel = self.images[index].getpixel((0, 0))
    return self.frame.loc[name, "n"] + self.rows[index]["n"] + pixel


@pytest.mark.parametrize("options", [INLINE, PERSISTENT], ids=str)
def test_tables_that_are_only_read_resume_with_the_state_of_their_transforms(options, events):
    def make(**options):
        return unstuck.StatefulDataLoader(Tabled(read_tables, noise), shuffle=True, **options)

    assert list(resumes(make, options, [(20, 0), (55, 1), (60, 2)], events)) == [True] * 3
    assert told(events) == []


def write_table(self, index):
    self.frame.iloc[index, 0] += 1
    return self.frame.iloc[index, 0]


@pytest.mark.parametrize("options", [INLINE, PERSISTENT], ids=str)
def test_a_table_that_is_written_is_replayed_and_later_refused(options, events):
    def make(**options):
        return unstuck.StatefulDataLoader(Tabled(write_table), **options)

    outcomes = resumes(make, options, [(20, 0), (55, 1)], events)
    assert next(outcomes)
    with pytest.raises(unstuck.NotRepeatable, match=r"dataset\.frame"):
        next(outcomes)


def fresh_entropy(self, index):
    return np.random.default_rng().random()


@pytest.mark.parametrize("options", [INLINE, WORKERS], ids=str)
def test_a_dataset_that_does_not_repeat_is_refused(options, events):
    with pytest.raises(unstuck.NotRepeatable, match="exact=False"):
        list(resumes(doing(fresh_entropy), options, [(20, 0)], events))
    loose = options | {"exact": False}
    assert list(resumes(doing(fresh_entropy), loose, [(20, 0)], events)) == [False]
    assert [event["kind"] for event in told(events)] == ["not_repeatable"]


class Shuffled(data.IterableDataset):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        rest = list(range(self.length))
        while rest:
            yield rest.pop(torch.randint(len(rest), ()))


def test_a_stream_beside_dropout_is_exact_as_far_as_its_record_reaches(events):
    def make(**options):
        return unstuck.StatefulDataLoader(Shuffled(600), **options)

    outcomes = resumes(make, INLINE, [(200, 0), (300, 1), (350, 1), (290, 0)], events)
    assert list(itertools.islice(outcomes, 3)) == [True] * 3
    with pytest.raises(unstuck.NotRepeatable, match="training draws from too"):
        next(outcomes)
    assert [event["kind"] for event in told(events)] == ["not_resumable"]


def rare_noise(self, index):
    return random.random() if index == 30 else 0


def seeded_by_index(self, index):
    return np.random.default_rng(index).random()


def test_on_threads_a_draw_in_a_later_batch_is_refused_and_a_generator_per_item_is_not(events):
    assert all(resumes(doing(seeded_by_index), THREADS, [(20, 0), (55, 1)], events))

    def make(**options):
        return unstuck.StatefulDataLoader(Doing(rare_noise), **options)

    with pytest.raises(unstuck.NotRepeatable, match=r"on threads.*random generator"):
        list(resumes(make, THREADS, [(20, 0)], events))


@pytest.mark.parametrize(("deed", "named"), [(noise, "random generator"), (class_default, "steps")])
def test_on_threads_a_dataset_with_any_state_is_refused(deed, named, events):
    assert all(resumes(doing(), THREADS, [(20, 0), (55, 1)], events))
    assert told(events) == []
    with pytest.raises(unstuck.NotRepeatable, match=rf"on threads.*{named}"):
        list(resumes(doing(deed), THREADS, [(20, 0)], events))
    assert [event["kind"] for event in told(events)] == ["not_resumable"]


def test_a_large_dataset_that_is_saved_at_every_batch_resumes(events):
    def make(**options):
        dataset = Doing(noise, class_default)
        dataset.rows = [(str(n), n) for n in range(150_000)]
        return unstuck.StatefulDataLoader(dataset, **options)

    assert all(resumes(make, INLINE, [(20, 0), (55, 1)], events))
    assert told(events) == []


def test_a_resumed_run_with_no_workers_can_be_saved_again_and_again():
    make = functools.partial(doing(*SAVED[:-2], noise), batch_size=2)
    samples.seed_all()
    expected, got, state = train(make()), [], {}
    samples.seed_all()
    while len(got) < len(expected):
        loader = make()
        loader.load_state_dict(state)
        for batch in itertools.islice(loader, 7):
            got.append((batch.tolist(), torch.rand(1).item()))
        state = loader.state_dict()
    assert got == expected


def test_a_framework_that_rebuilds_the_loader_keeps_exact():
    loader = unstuck.StatefulDataLoader(range(4), exact=False, quiet=True)
    names = inspect.signature(loader.__init__).parameters.keys() - {"sampler", "batch_sampler"}
    rebuilt = type(loader)(**{name: vars(loader)[name] for name in names & vars(loader).keys()})
    assert (rebuilt.exact, rebuilt.quiet) == (False, True)
    with pytest.raises(unstuck.OptionError, match="True or False"):
        unstuck.StatefulDataLoader(range(4), exact="no")
