"""Distributed jobs on gloo that hang. `python scenes.py NAME...` runs them side by side.

Torch is imported once. Each job gets a launcher of its own, which forks the ranks. A line that an
answer must name says so in a comment.
"""

import datetime
import json
import os
import signal
import socket
import sys
import threading
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, IterableDataset


def job(size=2, timeout=1800, joins=True):
    def decorate(function):
        function.size, function.timeout, function.joins = size, timeout, joins
        return function

    return decorate


def reached():
    """The rank that is to blame says that the fault has happened."""
    os.write(1, json.dumps([NAME, os.getppid(), os.getpid()]).encode() + b"\n")


def model():
    return DistributedDataParallel(torch.nn.Linear(4, 2))


@job(size=8)
def one_of_eight(rank):
    dist.barrier()
    if rank == 5:
        reached()
        os.read(os.pipe()[0], 1)  # eight: late
    dist.all_reduce(torch.ones(1))  # eight: waits


@job(size=4)
def behind_a_subgroup(rank):
    pairs = [dist.new_group([0, 1]), dist.new_group([2, 3])]
    if rank == 3:
        reached()
        signal.pause()  # subgroup: late
    dist.all_reduce(torch.ones(1), group=pairs[rank // 2])  # subgroup: waits
    dist.barrier()


class Rows(Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        if index == 9 and dist.get_rank() == 1:
            os.write(1, json.dumps([NAME, LAUNCHER, os.getpid()]).encode() + b"\n")
            os.read(os.pipe()[0], 1)  # item: late
        return torch.ones(1)


@job()
def stuck_item(rank):
    for batch in DataLoader(Rows(), batch_size=2, num_workers=1):
        dist.all_reduce(batch)


@job()
def stopped(rank):
    dist.barrier()
    if rank == 1:
        reached()
        os.kill(os.getpid(), signal.SIGSTOP)
    dist.barrier()  # stopped: waits


@job(size=3)
def dead(rank):
    if rank == 2:
        # Gloo notices a death by the closed sockets, unless a child has them too. NCCL never does.
        reached()
        if os.fork():
            os.kill(os.getpid(), signal.SIGKILL)
        signal.pause()
    dist.barrier()


@job()
def finished(rank):
    if rank == 0:
        keep = dist.group.WORLD  # noqa: F841 (It keeps the sockets open, as a model would.)
        dist.destroy_process_group()
        reached()
        signal.pause()
    dist.all_reduce(torch.ones(1))


@job(joins=False)
def never_joined(rank):
    if rank == 1:
        os.execve(
            sys.executable,
            [sys.executable, "-c", "import signal; signal.pause()"],
            {**os.environ, "RANK": "1", "WORLD_SIZE": "2"},
        )
    reached()
    dist.init_process_group("gloo", rank=rank, world_size=2)  # rendezvous: waits


@job()
def different(rank):
    if rank == 0:
        reached()
        dist.barrier()  # different: stray
    dist.barrier()  # different: 0
    dist.all_gather_object([None, None], "scores")  # different: 1


@job()
def shapes(rank):
    if rank == 0:
        reached()
    # Gloo aborts on most mismatches, but not when the smaller tensor fills whole segments.
    dist.all_reduce(torch.ones(2 + 2 * rank, 2**20))  # shapes: waits
    dist.barrier()


@job()
def both_receive(rank):
    if rank == 0:
        reached()
    dist.recv(torch.ones(1), 1 - rank)  # receive: waits


@job()
def hidden_error(rank):
    net = model()
    try:
        for row in [{"x": torch.ones(4)}, {} if rank else {"x": torch.ones(4)}]:
            inputs = row["x"]  # error: raised
            net(inputs).sum().backward()
    finally:
        reached()
        dist.barrier()  # error: waits


@job()
def uneven(rank):
    net = model()
    for batch in DataLoader(torch.ones(3 + 4 * rank, 4)):
        net(batch).sum().backward()  # uneven: 1
    reached()
    dist.barrier()  # uneven: 0


class Stream(IterableDataset):
    def __iter__(self):
        return iter(torch.ones(3 + 4 * dist.get_rank(), 4))


@job()
def uneven_stream(rank):
    for batch in DataLoader(Stream(), num_workers=1):
        dist.all_reduce(batch)
    reached()
    dist.barrier()


@job()
def skipped_backward(rank):
    net = model()
    for step, batch in enumerate(DataLoader(torch.ones(6, 4))):
        loss = net(batch).sum()
        if (rank, step) != (1, 4):
            loss.backward()
    reached()
    dist.barrier()


@job(timeout=600)
def slow(rank):
    if rank == 0:
        reached()
        for _ in list(range(100_000)):
            time.sleep(0.05)
    dist.barrier()


@job()
def goes_on(rank):
    if rank == 1:
        reached()
        while not os.path.exists("go on"):
            time.sleep(0.1)
    dist.barrier()
    signal.pause()


@job()
def short_timeout(rank):
    quick = dist.new_group(timeout=datetime.timedelta(seconds=float(os.environ["SHORT_TIMEOUT"])))
    time.sleep(1)
    if rank == 1:
        reached()
        signal.pause()  # short: late
    dist.barrier(quick)  # short: waits


@job()
def in_a_thread(rank):
    def reduce():
        dist.all_reduce(torch.ones(1))  # thread: waits

    if rank == 1:
        reached()
        signal.pause()
    thread = threading.Thread(target=reduce)
    thread.start()
    thread.join()


@job()
def timed_wait(rank):
    if rank == 1:
        reached()
        start(signal.pause)
        os.wait()  # timed: late
    work = dist.all_reduce(torch.ones(1), async_op=True)
    work.wait(datetime.timedelta(minutes=30))


@job()
def own_timeout(rank):
    if rank == 1:
        reached()
        signal.pause()
    dist.monitored_barrier(timeout=datetime.timedelta(hours=10))


@job(timeout=36_000)
def beside_a_short_timeout(rank):
    dist.new_group(timeout=datetime.timedelta(seconds=100))
    if rank == 1:
        reached()
        signal.pause()
    dist.recv(torch.ones(1), 1)


def start(function, *arguments):
    if pid := os.fork():
        return pid
    try:
        function(*arguments)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(0)


def run_rank(scene, rank, holder):
    if rank == 0:
        # Torch's server would listen on every address. init_process_group finds and uses this one.
        address = holder.getsockname()
        options = {"is_master": True, "multi_tenant": True, "master_listen_fd": holder.detach()}
        server = dist.TCPStore(*address, **options)  # noqa: F841
    holder.close()
    if scene.joins:
        timeout = datetime.timedelta(seconds=scene.timeout)
        dist.init_process_group("gloo", rank=rank, world_size=scene.size, timeout=timeout)
    scene(rank)


def launch(name):
    global NAME, LAUNCHER
    NAME, LAUNCHER, scene = name, os.getpid(), globals()[name]
    holder = socket.create_server(("127.0.0.1", 0))
    port = holder.getsockname()[1]
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    for pid in [start(run_rank, scene, rank, holder) for rank in range(scene.size)]:
        os.waitpid(pid, 0)


if __name__ == "__main__":
    torch.set_num_threads(1)
    import torch._dynamo  # DDP imports it, which would take seconds in each rank.

    for pid in [start(launch, name) for name in sys.argv[1:]]:
        os.waitpid(pid, 0)
