"""The least that a loader with worker processes can do: indices out, and bytes back.

It is a bound to compare with. It notices no death or error, and its tensors are not shared.
"""

import itertools
import multiprocessing
import pickle
import socket

import numpy as np
import torch


def serve(dataset, pipe):
    while indices := pickle.loads(pipe.recv(1 << 16)):
        batch = torch.utils.data.default_collate([dataset[index] for index in indices])
        arrays = [part.numpy() for part in (batch.values() if type(batch) is dict else batch)]
        pipe.send(
            pickle.dumps([(array.shape, array.dtype.str, bytearray(array)) for array in arrays])
        )


def batches(dataset, orders, workers):
    pairs = [socket.socketpair(type=socket.SOCK_SEQPACKET) for _ in range(workers)]
    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=serve, args=(dataset, far), daemon=True) for _, far in pairs]
    for process in processes:
        process.start()
    pipes, orders, on_order = [near for near, _ in pairs], iter(orders), 0
    for pipe, indices in zip(pipes * 2, orders, strict=False):
        on_order += bool(pipe.send(pickle.dumps(indices)))
    for pipe in itertools.cycle(pipes):
        if not on_order:
            break
        answer = pipe.recv(120_000)
        if indices := next(orders, None):
            pipe.send(pickle.dumps(indices))
        else:
            on_order -= 1
        yield [torch.from_numpy(np.ndarray(*array)) for array in pickle.loads(answer)]
    for pipe in pipes:
        pipe.send(pickle.dumps(None))
    for process in processes:
        process.join()


def shuffled(dataset, batch_size, num_workers=2):
    sampler = torch.utils.data.RandomSampler(dataset)
    return batches(dataset, torch.utils.data.BatchSampler(sampler, batch_size, False), num_workers)
