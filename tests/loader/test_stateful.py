"""A run that is saved at any batch, and resumed, gives the batches of one that was left alone."""

import io
import itertools
import random
from pathlib import Path

import pytest
import samples
import support
import torch
import warm
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import bits
from torch.utils import data

import unstuck

EPOCHS = 3


class Cursor(data.IterableDataset):
    """Follows torchdata's protocol."""

    def __init__(self, length=200, tally=None):
        self.length, self.tally, self.position = length, tally, 0

    def __iter__(self):
        info = data.get_worker_info()
        mine = range(info.id, self.length, info.num_workers) if info else range(self.length)
        while self.position < len(mine):
            self.position += 1
            if self.tally:
                self.tally.add(mine[self.position - 1])
            yield samples.noise(), mine[self.position - 1]
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Buffered(Cursor):
    """Its state_dict forgets its shuffle buffer, as Hugging Face's does."""

    def __iter__(self):
        buffer, rng = [], random.Random(0)
        for _, number in super().__iter__():
            buffer.append(number)
            if len(buffer) > 10:
                yield 0, buffer.pop(rng.randrange(10))
        yield from ((0, number) for number in buffer)


class Walk(data.Sampler):
    """Cannot be wound back except through its state."""

    def __init__(self, length):
        self.length, self.step, self.value = length, 0, 1

    def __iter__(self):
        while self.step < self.length:
            self.step, self.value = self.step + 1, self.value * 48271 % 2147483647
            yield self.value % self.length
        self.step = 0

    def state_dict(self):
        return {"step": self.step, "value": self.value}

    def load_state_dict(self, state):
        vars(self).update(state)


def stored(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def train(loader, first_epoch=0, save=None):
    """Training draws from torch's generator too, as dropout does."""
    seen = []
    for epoch in range(first_epoch, EPOCHS):
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        for batch in loader:
            seen.append((bits(batch), torch.rand(1).item()))
            if save:
                save(len(seen), epoch, loader.state_dict())
        if save:
            save(len(seen), epoch + 1, loader.state_dict())
    return seen


def assert_resumes(make, every, resumed=None):
    states = []
    samples.seed_all()
    expected = train(make(), save=lambda *state: states.append(state))
    ends = [n for n in range(1, len(states)) if states[n][0] == states[n - 1][0]]
    for number in sorted({*range(0, len(states), every), ends[0] - 1, ends[0], ends[1]}):
        done, epoch, state = states[number]
        samples.seed_all(number + 1)
        events = []
        loader = (resumed or make)()
        loader.on_event = events.append
        loader.load_state_dict(stored(state))
        assert train(loader, epoch) == expected[done:], f"saved after batch {done}"
        assert "not_repeatable" not in [event["kind"] for event in events]
    return expected


MAP_STYLE = {
    "shuffled": lambda: (samples.Noisy(200), {"shuffle": True}),
    "generator": lambda: (samples.Noisy(200), {"shuffle": True, "generator": torch.Generator()}),
    "distributed": lambda: (samples.Noisy(), {"sampler": data.DistributedSampler(range(96), 2, 0)}),
    "own sampler": lambda: (samples.Noisy(400), {"sampler": Walk(400)}),
    "own generator": lambda: (
        samples.OwnGenerator(200),
        {"worker_init_fn": samples.seed_own_generator},
    ),
    "stream": lambda: (Cursor(), {}),
}
MODES = [{"num_workers": 0}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]


@support.needs_fork
@pytest.mark.parametrize(
    ("case", "mode"),
    [
        *itertools.product(MAP_STYLE, [0, 2]),
        # These keep state in the workers, which fresh ones lose. A sampler has one path for both.
        *itertools.product(["shuffled", "own generator", "stream"], [1]),
    ],
)
def test_it_resumes_exactly_and_equals_stock(case, mode):
    def make(loader_class=unstuck.StatefulDataLoader):
        dataset, options = MAP_STYLE[case]()
        return loader_class(dataset, 4, **options, **MODES[mode])

    expected = assert_resumes(make, every=86)
    samples.seed_all()
    assert expected == train(make(data.DataLoader))


@support.needs_fork
@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        (samples.Counting, MODES[1]),
        (samples.Stream, MODES[1]),
        (samples.Stream, MODES[2]),
        (Buffered, MODES[0]),
        (Buffered, MODES[1]),
    ],
)
def test_state_that_cannot_be_saved_is_rebuilt_by_replay(kind, mode):
    assert_resumes(lambda: unstuck.StatefulDataLoader(kind(200), 4, **mode), every=74)


@pytest.mark.parametrize("stream", [False, True])
def test_only_a_few_batches_are_recomputed_and_the_state_is_small(tmp_path, stream):
    tally = support.Tally(tmp_path)

    def make():
        dataset = Cursor(2000, tally) if stream else samples.Tallied(samples.Noisy(2000), tally)
        return unstuck.StatefulDataLoader(dataset, 2, num_workers=2, prefetch_factor=2)

    loader = make()
    batches = []
    for batch in loader:
        batches.append(bits(batch))
        if len(batches) == 950:
            state = loader.state_dict()
    loader = make()
    loader.load_state_dict(stored(state))
    assert [bits(batch) for batch in loader] == batches[950:]
    assert len(tally.lines()) - 2000 - 100 <= 2 * 2 * 20
    assert len(state["data"]) < 60_000


def test_with_seed_per_item_it_resumes_at_another_count():
    def make(workers):
        return lambda: unstuck.StatefulDataLoader(
            samples.Noisy(), 4, shuffle=True, num_workers=workers, seed_per_item=True
        )

    assert_resumes(make(0), every=31, resumed=make(2))
    assert_resumes(make(2), every=31, resumed=make(0))


@support.needs_fork
def test_with_seed_per_item_and_a_generator_it_resumes_with_persistent_workers():
    def make():
        options = {"num_workers": 4, "persistent_workers": True, "seed_per_item": True}
        return simple(400, generator=torch.Generator(), **options)

    assert_resumes(make, every=120)


@support.needs_fork
def test_a_resumed_run_can_be_saved_and_resumed_again_with_bad_items():
    def make():
        dataset = samples.Faulty(samples.Noisy(200), {3, 90}, support.crash)
        return unstuck.StatefulDataLoader(
            dataset, 4, True, num_workers=2, on_error="skip", retries=0
        )

    samples.seed_all()
    expected = [bits(batch) for batch in make()]
    samples.seed_all()
    got, state = [], make().state_dict()
    while len(got) < len(expected):
        samples.seed_all(len(got) + 1)
        loader = make()
        loader.load_state_dict(state)
        got += map(bits, itertools.islice(loader, 7))
        state = stored(loader.state_dict())
    assert got == expected


def simple(length=96, **options):
    return unstuck.StatefulDataLoader(
        samples.Noisy(length), **{"batch_size": 4, "shuffle": True} | options
    )


def state_after(loader, count):
    samples.seed_all()
    list(itertools.islice(loader, count))
    return loader.state_dict()


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"length": 97}, "length was 96 and is now 97"),
        ({"batch_size": 8}, "batch_size was 4 and is now 8"),
        ({"num_workers": 3}, "num_workers was 0 and is now 3"),
        ({"shuffle": False}, "RandomSampler and is now SequentialSampler"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_with_the_difference(options, named):
    with pytest.raises(unstuck.ResumeError, match=named):
        simple(**options).load_state_dict(state_after(simple(), 3))


def test_another_prefetch_factor_is_refused_only_where_it_would_move_the_sampler():
    def resume(**options):
        state = state_after(simple(num_workers=1, **options), 21)
        simple(num_workers=1, prefetch_factor=4, **options).load_state_dict(state)

    resume()
    with pytest.raises(unstuck.ResumeError, match="prefetch_factor was 2 and is now 4"):
        resume(generator=torch.Generator())


def test_a_peek_through_another_iterator_does_not_move_the_saved_place():
    loader = simple(num_workers=1)
    batches = iter(loader)
    list(itertools.islice(batches, 10))
    next(iter(loader))
    next(batches)
    resumed = simple(num_workers=1)
    resumed.load_state_dict(loader.state_dict())
    assert list(map(bits, resumed)) == list(map(bits, batches))


def test_a_newer_or_foreign_state_is_refused():
    with pytest.raises(unstuck.ResumeError, match="newer format 3"):
        simple().load_state_dict(state_after(simple(), 3) | {"version": 3})
    with pytest.raises(unstuck.ResumeError, match="not the state"):
        simple().load_state_dict({"_num_yielded": 3})


def test_another_sampler_seed_is_refused():
    def make(seed):
        return simple(shuffle=None, sampler=data.DistributedSampler(range(96), 2, 0, seed=seed))

    loader = make(1)
    loader.load_state_dict(state_after(make(0), 3))
    with pytest.raises(unstuck.ResumeError, match="other indices"):
        list(loader)


@pytest.fixture(scope="module")
def state():
    return state_after(simple(), 3)


@settings(derandomize=True)
@given(st.data())
def test_a_damaged_state_is_refused(state, choose):
    key = choose.draw(st.sampled_from(sorted(state)))
    place = choose.draw(st.integers(0, len(state["data"]) - 1))
    flipped = bytearray(state["data"])
    flipped[place] ^= choose.draw(st.integers(1, 255))
    damaged = [
        {name: value for name, value in state.items() if name != key},
        state | {key: choose.draw(st.none() | st.text() | st.binary())},
        state | {"data": state["data"][:place]},
        state | {"data": bytes(flipped)},
    ]
    for candidate in damaged:
        with pytest.raises(unstuck.ResumeError):
            simple().load_state_dict(candidate)


def test_loading_after_iter_ends_that_iterator_and_takes_effect_in_the_next():
    loader = simple(num_workers=1, persistent_workers=True)
    state = state_after(loader, 20)
    iterator = iter(loader)
    loader.load_state_dict(state)
    with pytest.raises(unstuck.ResumeError, match="iter"):
        next(iterator)
    assert len(list(loader)) == 4
    loader.load_state_dict({})
    assert len(list(loader)) == 24


def test_the_stored_sample_of_format_1_resumes():
    """It is state_after(simple(num_workers=2), 21)."""
    loader = simple(num_workers=2)
    loader.load_state_dict(torch.load(Path(__file__).with_name("state-1.pt"), weights_only=True))
    rest = [bits(batch) for _ in range(2) for batch in loader]
    assert rest == samples.epochs(simple(num_workers=2), 2)[0][21:]


KILLED_AT_A_STEP = """
    import itertools, runpy, sys, support
    from torch.optim.optimizer import register_optimizer_step_post_hook

    steps, last = itertools.count(1), int(sys.argv.pop())
    register_optimizer_step_post_hook(lambda *_: next(steps) == last and support.kill() or None)
    sys.path.insert(0, sys.argv.pop())
    runpy.run_path(f"{sys.path[0]}/resume.py", run_name="__main__")
"""


@support.needs_fork
def test_a_training_killed_again_and_again_ends_with_the_same_weights(tmp_path):
    pytest.importorskip("sklearn")

    def train(name, killed_at=0):
        words = "--checkpoint", name, "--epochs", 3, Path(__file__).parents[2] / "examples"
        python = warm.python("torch._dynamo", "sklearn.datasets")
        done = support.run_script(
            tmp_path, KILLED_AT_A_STEP, *words, killed_at, python=python, check=False
        )
        assert done.returncode == (-9 if killed_at else 0), done.stderr
        return done.stdout.splitlines()

    # An epoch has between 40 and 60 steps, and every tenth is saved.
    saved = [train("killed.pt", step)[-1] for step in (13, 21, 39, 11)]
    assert saved == [f"saved step {step}" for step in (10, 30, 60, 70)]
    resumed, alone = train("killed.pt"), train("alone.pt")
    assert resumed[-1].startswith("weights") and resumed == alone[7:]
