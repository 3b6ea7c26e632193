"""Prints what shares memory with what. It runs on stock or on ours, as its first argument says."""

import concurrent.futures
import ctypes
import functools
import io
import multiprocessing
import pickle
import sys
import threading
from multiprocessing.reduction import ForkingPickler

import numpy as np
import torch
from torch.utils import data

FORK = multiprocessing.get_context("fork")
SIZES = 6, 7000, 100_000  # in a slab, just too large for one, and far too large
torch.set_num_threads(1)


def say(*facts):
    print(*facts, flush=True)


def values(tensor):
    return np.unique(np.asarray(tensor)).tolist()


class Numbered(data.Dataset):
    def __init__(self, size, length=10_000):
        self.size, self.length = size, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.full((self.size,), float(index))


def load(dataset, batch_size=1, **options):
    return DataLoader(dataset, batch_size, num_workers=1, multiprocessing_context=FORK, **options)


def add_half(tensor):
    tensor += 0.5
    return tensor.is_shared()


def same(thing):
    return thing


def serve(inbox, outbox):
    """Keeps each tensor until the next message, which asks what it holds by then."""
    while (tensor := inbox.get()) is not None:
        outbox.put(add_half(tensor))
        inbox.get()
        outbox.put(values(tensor))


def in_fork(tensor):
    process = FORK.Process(target=add_half, args=(tensor,))
    process.start()
    process.join()
    return process.exitcode


def through_reducer(tensor):
    other = pickle.loads(ForkingPickler.dumps(tensor))
    return add_half(other), other.data_ptr() == tensor.data_ptr()


def resized(tensor):
    try:
        tensor.detach().resize_(2 * tensor.numel())
    except RuntimeError as error:
        return "not resizable" in str(error)


def replaced(tensor):
    tensor.set_(torch.ones(3))


def views_of(tensor):
    array = tensor.numpy()
    return [
        tensor[0, 1:],
        array,
        np.from_dlpack(tensor),
        torch.from_dlpack(tensor),
        memoryview(array),
        (ctypes.c_float * tensor.numel()).from_buffer(array),
        torch.from_numpy(array),
    ]


def sent_on():
    """Each view stays on the batch, whatever is done with it and however many batches follow."""
    inbox, outbox = FORK.Queue(), FORK.Queue()
    server = FORK.Process(target=serve, args=(inbox, outbox))
    server.start()
    with (
        Pool(1) as pool,
        Executor(1, FORK) as executor,
        FORK.Pool(1) as stock_pool,
        concurrent.futures.ProcessPoolExecutor(1, FORK) as stock_executor,
    ):
        executor.submit(abs, 1).result(), stock_executor.submit(abs, 1).result()
        ways = {
            "nothing": lambda tensor: None,
            "pool": lambda tensor: pool.apply(add_half, [tensor]),
            "executor": lambda tensor: executor.submit(add_half, tensor).result(),
            "map": lambda tensor: list(mapped(add_half, [tensor])),
            "stock's pool": lambda tensor: stock_pool.apply(add_half, [tensor]),
            "stock's executor": lambda tensor: stock_executor.submit(add_half, tensor).result(),
            "a slice": lambda tensor: pool.apply(add_half, [tensor[0, 2:]]),
            "there and back": lambda tensor: add_half(pool.apply(same, [tensor])),
            "back from stock": lambda tensor: add_half(stock_pool.apply(same, [tensor])),
            "an alias": lambda t: pool.apply(add_half, [torch.from_numpy(t.numpy())]),
            "reducer": through_reducer,
            "pickle": lambda tensor: add_half(pickle.loads(pickle.dumps(tensor))),
            "share_memory_": lambda tensor: add_half(tensor.share_memory_()),
            "fork": in_fork,
            "resize_": resized,
            "set_": replaced,
        }
        for size in SIZES:
            batches = iter(load(Numbered(size)))
            for name, way in ways.items():
                batch = next(batches)
                alias, address, views = batch.detach(), batch.data_ptr(), views_of(batch)
                answer = way(batch)
                facts = alias.is_shared(), alias.data_ptr() == address
                del batch, alias
                later = [values(next(batches)) for _ in range(8)]
                say(size, name, answer, *facts, list(map(values, views)), later)
            inbox.put(next(batches))
            say(size, "queue", outbox.get(), [values(next(batches)) for _ in range(20)])
            inbox.put("now")
            say(outbox.get())
            result = pool.apply(torch.zeros, [size])
            array = result.numpy()
            stock_pool.apply(add_half, [result])
            say(
                size,
                "result",
                [values(pool.apply(torch.ones, [size])) for _ in "ab"],
                values(array),
            )
    inbox.put(None)
    server.join()


def written_while_sent():
    def count(tensor):
        for _ in range(50):
            tensor += 1

    totals = []
    for batch in load(Numbered(100_000, 20)):
        thread = threading.Thread(target=count, args=(batch,))
        thread.start()
        pickle.loads(ForkingPickler.dumps(batch))
        thread.join()
        totals += values(batch)
    say("written while sent", totals)


def with_views(rows, stack):
    table = stack(rows)
    return table, table[:, -1], table.view(torch.int32)[1], table.clone(), table.numpy()


def views_in_a_batch():
    for size in SIZES:
        for stack in (torch.stack, data.default_collate):
            collate = functools.partial(with_views, stack=stack)
            if stack is torch.stack:  # Stock would read the array after its memory has moved.
                collate = lambda rows: with_views(rows, torch.stack)[:4]  # noqa: E731
            (parts,) = load(Numbered(size, 4), 4, collate_fn=collate)
            parts[0].add_(10)
            say(
                size,
                [values(part) for part in parts],
                [part.storage_offset() for part in parts[:4]],
            )
            torch.save(parts[:2], file := io.BytesIO())
            file.seek(0)
            table, column = torch.load(file)
            say(parts[1].stride(), values(table.zero_()), values(column))


class Rows(data.Dataset):
    def __init__(self, table):
        self.table = table

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return self.table[index]


class Remembering:
    last = None

    def __call__(self, rows):
        before = None if self.last is None else values(self.last)
        self.last = data.default_collate(rows)
        return self.last, before


def rows_of_a_dataset():
    for size in SIZES:
        tables = {
            "shared": torch.zeros(3, size).share_memory_(),
            "private": torch.zeros(3, size),
            "from numpy": torch.from_numpy(np.zeros((3, size))),
            "delivered": next(iter(load(Numbered(size), 3))),
            "arrays": np.zeros((3, size)),
        }
        for name, table in tables.items():
            loader, seen = load(Rows(table), None, persistent_workers=True), []
            for _ in range(2):
                for row in loader:
                    seen += values(row)
                    row += 1
            say(size, name, seen, values(table))
        loader = load(Numbered(size, 1), collate_fn=Remembering(), persistent_workers=True)
        for _ in range(3):
            ((batch, before),) = loader
            say(size, "remembered", before, add_half(batch))


def start(size, shared):
    global counts
    counts = torch.zeros(size)
    return counts.share_memory_() if shared else counts


def count():
    return add_half(counts), values(counts)


def tensors_of_a_worker():
    with Pool(1) as pool:
        for size in SIZES:
            for shared in (True, False):
                seen = pool.apply(start, [size, shared])
                seen += 1
                say(size, shared, pool.apply(count), values(seen))
            first, second = pool.map(torch.zeros, [size] * 2, 2)
            say(add_half(first), values(second))
            argument = torch.full((10 * size,), 3.0)
            say(list(map(values, pool.apply(same, [(argument.numpy()[1:], argument)]))))
            argument = torch.zeros(size)
            returned = pool.apply(same, [argument])
            say(add_half(returned), values(argument), returned.data_ptr() == argument.data_ptr())


def produce(queue):
    queue.put([next(iter(load(Numbered(size), 2))) for size in SIZES])


def outliving_the_sender():
    queue = FORK.Queue()
    process = FORK.Process(target=produce, args=(queue,))
    process.start()
    process.join()
    say("outlived", list(map(values, queue.get())))


def add_halves(tensors):
    for tensor in tensors:
        add_half(tensor)


def given_to_a_spawned_process():
    batches = [batch for size in SIZES for batch in load(Numbered(size, 2))]
    process = multiprocessing.get_context("spawn").Process(target=add_halves, args=(batches,))
    process.start()
    process.join()
    say("spawned", list(map(values, batches)))


if __name__ == "__main__":
    if sys.argv[1] == "stock":
        DataLoader, Pool = data.DataLoader, FORK.Pool
        Executor = concurrent.futures.ProcessPoolExecutor

        def mapped(function, items):
            with Pool(1) as pool:
                return pool.map(function, items)
    else:
        import unstuck

        DataLoader, Executor = unstuck.DataLoader, unstuck.ProcessPoolExecutor
        Pool = functools.partial(unstuck.Pool, context=FORK)
        mapped = functools.partial(unstuck.map, workers=1)
    torch.multiprocessing.set_sharing_strategy(sys.argv[2])
    if sys.argv[2] == "file_system":
        torch.zeros(1).share_memory_()  # This starts torch's manager, which outlives each sender.
        outliving_the_sender()
    else:
        given_to_a_spawned_process()
    sent_on()
    written_while_sent()
    views_in_a_batch()
    rows_of_a_dataset()
    tensors_of_a_worker()
