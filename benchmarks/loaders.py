"""One shuffled epoch under each loader. The consumer reads every byte of every batch."""

import functools
import itertools
import multiprocessing
import warnings

import bare
import numpy as np
import torch
import workloads
from harness import Work

warnings.filterwarnings("ignore", category=UserWarning, module="torch")
_ROW = {"unstuck": ["torch"]}


def stock(**options):
    return functools.partial(torch.utils.data.DataLoader, shuffle=True, **options)


def ours(**options):
    import unstuck

    return functools.partial(unstuck.DataLoader, shuffle=True, **options)


def torchdata(num_workers):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return functools.partial(StatefulDataLoader, shuffle=True, num_workers=num_workers)


def spdl(num_workers):
    """Its native way: a pipeline on threads."""
    from spdl.pipeline import PipelineBuilder

    def load(dataset, batch_size):
        def fetch(indices):
            return torch.utils.data.default_collate([dataset[index] for index in indices])

        sampler = torch.utils.data.RandomSampler(dataset)
        builder = PipelineBuilder().add_source(
            torch.utils.data.BatchSampler(sampler, batch_size, False)
        )
        builder.pipe(fetch, concurrency=num_workers, output_order="input")
        pipeline = builder.add_sink(2 * num_workers).build(num_threads=num_workers)
        with pipeline.auto_stop():
            yield from pipeline.get_iterator()

    return load


def grain(num_workers, waits):
    """Threads for reads that wait; processes, and no threads, for work that holds the GIL."""
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()

    def load(dataset, batch_size):
        source = grain.MapDataset.source(dataset).shuffle(seed=0)
        reading = grain.ReadOptions(num_workers) if waits else grain.ReadOptions(0, 0)
        batches = source.to_iter_dataset(reading).batch(batch_size, batch_fn=stack_arrays)
        return (
            batches if waits else batches.mp_prefetch(grain.MultiprocessingOptions(num_workers, 2))
        )

    return load


def stack_arrays(samples):
    columns = zip(*(s.values() if isinstance(s, dict) else s for s in samples), strict=True)
    return [np.stack(column) for column in columns]


def epoch(make_loader, batch_size, epochs=1, consume=torch.sum):
    """Given the dataset, does the imports, and returns what is timed."""

    def prepare(dataset):
        load = make_loader()
        torch.set_num_threads(1)

        def run(first_result):
            count, loader = 0, load(dataset, batch_size=batch_size)
            for batch in itertools.chain.from_iterable([loader] * epochs):
                first_result()
                for part in batch.values() if isinstance(batch, dict) else batch:
                    consume(torch.as_tensor(part))
                count += len(part)
            assert count == epochs * len(dataset)

        return run

    return prepare


def reading_alone(dataset):
    """The bound for two workers: each reads half of the items, and drops them."""

    def read(first):
        for index in range(first, len(dataset), 2):
            dataset[index]

    def run(first_result):
        torch.set_num_threads(1)
        readers = [multiprocessing.Process(target=read, args=(first,)) for first in (0, 1)]
        for reader in readers:
            reader.start()
        first_result()
        for reader in readers:
            reader.join()

    return run


def against_peers(title, dataset, batch_size, workers=2, waits=False):
    peers = {
        "torch": lambda: stock(num_workers=workers),
        "unstuck": lambda: ours(num_workers=workers),
        "unstuck, read_ahead=True": lambda: ours(num_workers=workers, read_ahead=True),
        "torch, 0 workers": stock,
        "torch, prefetch_factor=8, in_order=False": lambda: stock(
            num_workers=workers, prefetch_factor=8, in_order=False
        ),
        "torchdata": lambda: torchdata(workers),
        "SPDL": lambda: spdl(workers),
        "grain": lambda: grain(workers, waits),
    }
    peers = {name: epoch(make, batch_size) for name, make in peers.items()}
    return Work(title, dataset, peers, _ROW)


def auto_against_fixed(work, batch_size, counts):
    def fixed(count):
        return epoch(lambda: ours(num_workers=count, seed_per_item=True), batch_size, epochs=5)

    peers = {f"num_workers={count}": fixed(count) for count in ("auto", *counts)}
    return Work(work.title, work.make_input, peers)


WORKS = {
    "fashion": against_peers("Fashion-MNIST in memory, batch 32", workloads.Fashion, 32),
    "nine": against_peers("Nine small tensors a sample, batch 2", workloads.NineTensors, 2),
    "nine-long": against_peers(
        "Nine tensors of 100 to 1,100 integers a sample, batch 2",
        lambda: workloads.NineTensors(shortest=100, step=125),
        2,
    ),
    "frames": against_peers("3x224x224 floats, batch 64", workloads.Frames, 64),
    "in-place": Work(
        "3x224x224 floats, batch 64, changed in place",
        workloads.Frames,
        {
            "torch": epoch(lambda: stock(num_workers=2), 64, consume=torch.neg_),
            "unstuck": epoch(lambda: ours(num_workers=2), 64, consume=torch.neg_),
        },
        _ROW,
    ),
    "jpeg": against_peers("JPEG decode and augment, batch 32", workloads.Jpegs, 32),
    "jpeg-resized": against_peers(
        "448x336 JPEG, cropped, resized to 224, permuted to float, batch 32",
        lambda: workloads.ResizedJpegs(1920),
        32,
    ),
    "uneven": against_peers(
        "1 ms reads, one in 150 of 150 ms; 4 workers, batch 8",
        lambda: workloads.Reads(3600, 0.001, 1 / 150),
        8,
        workers=4,
        waits=True,
    ),
    "short-epochs": Work(
        "30 epochs of two batches of nine small tensors",
        lambda: workloads.NineTensors(4),
        {
            "torch": epoch(lambda: stock(num_workers=2), 2, epochs=30),
            "unstuck": epoch(lambda: ours(num_workers=2), 2, epochs=30),
        },
        _ROW,
    ),
    "threads": Work(
        "20 ms reads, batch 4",
        lambda: workloads.Reads(384, 0.02),
        {
            "torch": epoch(lambda: stock(num_workers=2), 4),
            "unstuck, 32 threads": epoch(lambda: ours(num_workers=32, worker_method="thread"), 4),
            "SPDL, 32 threads": epoch(lambda: spdl(32), 4),
            "grain, 32 threads": epoch(lambda: grain(32, waits=True), 4),
        },
        {"unstuck, 32 threads": ["torch"]},
    ),
}
for name in ("jpeg", "jpeg-resized"):
    WORKS[name].peers["bound: `__getitem__` alone"] = reading_alone
for name, size in {"fashion": 32, "nine": 2}.items():
    WORKS[name].peers["bound: a bare loader"] = epoch(lambda: bare.shuffled, size)
for name, size in {"fashion": 32, "nine": 2, "frames": 64, "jpeg": 32, "uneven": 8}.items():
    counts = (8, 16, 32) if name == "uneven" else (0, 1, 2)
    WORKS[f"auto-{name}"] = auto_against_fixed(WORKS[name], size, counts)
