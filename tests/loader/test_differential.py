"""The same program on torch's loader and on ours."""

import multiprocessing
import random
import threading

import pytest
import samples
import support
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import bits, epochs, stock
from torch.utils import data

import unstuck


class GlobalDraws(data.Sampler):
    """Draws lazily from the generator that training uses, so any other read-ahead would show."""

    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return (random.randrange(self.length) for _ in range(self.length))


class Eager(GlobalDraws):
    """Shows how often iter() is called."""

    def __iter__(self):
        return iter(torch.randperm(self.length).tolist())


class Ragged(GlobalDraws):
    def __iter__(self):
        return iter(torch.randperm(self.length).split(3) if self.length else ())


def with_worker_info(batch):
    info = data.get_worker_info()
    return batch, random.random(), info and (info.id, info.num_workers, info.seed)


def reseed(worker):
    random.seed(worker)
    data.get_worker_info().dataset.shift += worker


@st.composite
def programs(draw):
    kind = draw(st.sampled_from([samples.Noisy, samples.Batched, samples.Counting, samples.Stream]))
    length, workers = draw(st.integers(1, 70)), draw(st.sampled_from([0, 1, 2, 2, 3]))
    options = {"num_workers": workers, "batch_size": draw(st.sampled_from([None, 1, 3, 8]))}
    if options["batch_size"]:
        options["drop_last"] = draw(st.booleans())
    order = "plain"
    if kind is not samples.Stream:
        order = draw(
            st.sampled_from(["plain", "shuffle", "lazy", "eager", "batches", "distributed"])
        )
    options["collate_fn"] = draw(st.sampled_from([None, with_worker_info]))
    if workers:
        options["persistent_workers"] = draw(st.booleans())
        options["prefetch_factor"] = draw(st.sampled_from([None, None, 1, 3]))
        options["worker_init_fn"] = draw(st.sampled_from([None, reseed]))
    # torch itself does not repeat after a break that falls near the end of a persistent stream.
    may_break = not (kind is samples.Stream and options.get("persistent_workers"))
    stops = st.sampled_from([None, None, 0, 1, 4] if may_break else [None])
    return (
        kind,
        length,
        order,
        options,
        draw(st.booleans()),
        draw(st.lists(stops, min_size=1, max_size=3)),
    )


def run(loader_class, kind, length, order, options, own_generator, stops):
    samples.seed_all(length)
    dataset, options = kind(length), dict(options)
    generator = options["generator"] = torch.Generator().manual_seed(7) if own_generator else None
    if order == "batches":
        options |= {"batch_size": 1, "drop_last": False, "batch_sampler": Ragged(length)}
    elif order == "distributed":
        options["sampler"] = data.DistributedSampler(dataset, 2, 1)
    elif order in ("lazy", "eager"):
        options["sampler"] = (GlobalDraws if order == "lazy" else Eager)(length)
    loader = loader_class(dataset, shuffle=order == "shuffle" or None, **options)
    seen = []
    for stop in stops:
        for step, batch in enumerate(loader):
            seen.append((bits(batch), bits(samples.noise())))
            if step == stop:
                break
        dataset.shift += 10
        seen.append(bits(torch.rand(1, generator=generator)))
    return seen


@support.needs_fork
@settings(max_examples=50, derandomize=True)
@given(programs())
def test_any_program_gives_torchs_results(program):
    if program[3]["num_workers"]:
        program[3]["multiprocessing_context"] = "fork"
    assert run(unstuck.DataLoader, *program) == run(data.DataLoader, *program)


@pytest.mark.parametrize("method", support.METHODS)
def test_each_start_method_gives_torchs_results(method):
    kinds = [(samples.Counting, {"shuffle": True}), (samples.Stream, {})]
    count = 1 if method == "forkserver" else 2  # Each of its workers imports torch.
    for kind, extra in kinds[:count]:
        options = {"batch_size": 4, "num_workers": 2, "worker_init_fn": reseed, **extra}
        ours = unstuck.DataLoader(kind(), multiprocessing_context=method, **options)
        assert epochs(ours, count) == stock(kind(), count, **options)


def whoami(_):
    me = multiprocessing.current_process()
    return me.name.partition("-")[0], me.daemon, multiprocessing.parent_process().pid


def test_workers_look_like_torchs():
    options = {"num_workers": 1, "collate_fn": whoami}
    assert list(unstuck.DataLoader([0], **options)) == list(data.DataLoader([0], **options))


def test_out_of_order_delivery_passes_a_slow_batch(tmp_path):
    gate = tmp_path / "gate"
    dataset = samples.Faulty(samples.Noisy(20), 0, WaitFor(gate))
    seen = []
    for _, index in unstuck.DataLoader(dataset, batch_size=None, num_workers=2, in_order=False):
        seen.append(index)
        if len(seen) == 10:
            gate.touch()
    assert 0 not in seen[:10]
    assert sorted(seen) == list(range(20))


class WaitFor:
    def __init__(self, path):
        self.path = path

    def __call__(self):
        support.wait_until(self.path.exists)


@support.needs_fork
def test_datapipes_are_sharded_and_shuffled_as_by_torch():
    def pipe():
        return data.datapipes.iter.IterableWrapper(range(40)).shuffle().sharding_filter()

    for persistent in (False, True):
        options = {"batch_size": 4, "num_workers": 2, "persistent_workers": persistent}
        assert epochs(unstuck.DataLoader(pipe(), **options), 2) == stock(pipe(), 2, **options)


def test_it_is_a_torch_loader_that_frameworks_can_rebuild():
    loader = unstuck.DataLoader(samples.Noisy(), batch_size=5, num_workers=1, retries=7)
    public = {name: value for name, value in vars(loader).items() if not name.startswith("_")}
    again = type(loader)(**public | {"batch_sampler": None})
    assert isinstance(again, data.DataLoader)
    assert (again.retries, len(again)) == (7, 20)


def test_batches_are_pinned_off_the_consumers_thread(monkeypatch):
    """There is no accelerator here, so the batch pins itself, as torch lets any object do."""
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    loader = unstuck.DataLoader(range(12), 2, num_workers=2, collate_fn=Pinnable, pin_memory=True)
    batches = list(loader)
    assert [n for batch in batches for n in batch.numbers] == list(range(12))
    assert all(batch.pinned_in.startswith("unstuck-pin") for batch in batches)


def test_pinning_goes_on_in_a_thread_after_the_main_one_has_returned(tmp_path):
    source = """
        import threading, torch, unstuck
        torch.accelerator.is_available = lambda: True
        torch.Tensor.pin_memory = lambda self, *_: -self

        def train(batches):
            threading.main_thread().join()
            print(sum(batch.item() for batch in batches))

        if __name__ == "__main__":
            batches = iter(unstuck.DataLoader(range(10), num_workers=1, pin_memory=True))
            threading.Thread(target=train, args=[batches]).start()
    """
    assert support.run_with_torch(tmp_path, source).stdout == "-45\n"


class Pinnable:
    def __init__(self, numbers):
        self.numbers = numbers

    def pin_memory(self):
        self.pinned_in = threading.current_thread().name
        return self


@support.needs_fork
@pytest.mark.parametrize("read_ahead", [None, True])
def test_it_reads_further_ahead_than_stock_only_if_asked(tmp_path, read_ahead):
    tally = support.Tally(tmp_path)
    dataset = samples.Tallied(samples.Noisy(400), tally, pause=0.005)
    iterator = iter(unstuck.DataLoader(dataset, num_workers=2, read_ahead=read_ahead))
    for _ in range(100):
        next(iterator)
    if not read_ahead:
        support.wait_until(lambda: len(tally.lines()) == 104)
        del iterator
        assert len(tally.lines()) == 104
    else:
        assert support.wait_until(lambda: len(tally.lines()) > 104)


class Closing(data.IterableDataset):
    def __init__(self, path):
        self.path = path

    def __iter__(self):
        with open(self.path, "w") as log:
            try:
                yield from range(1000)
            finally:
                log.write("closed")


@pytest.mark.parametrize("method", support.METHODS[:2])
def test_a_stream_that_is_left_is_closed(tmp_path, method):
    options = {"num_workers": 1, "multiprocessing_context": method, "reuse_workers": False}
    next(iter(unstuck.DataLoader(Closing(tmp_path / "log"), **options)))
    support.wait_until(lambda: (tmp_path / "log").read_text() == "closed")
