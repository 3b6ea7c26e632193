"""Distributed jobs on gloo that hang. `python scenes.py NAME...` runs them side by side.

Torch is imported once. Each job gets a launcher of its own, which forks the ranks. A line that an
answer must name says so in a comment.
"""

import datetime
import json
import os
import queue
import signal
import socket
import sys
import threading
import time
import types

import torch
import torch.distributed as dist
from ranks.nccl import Nccl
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


@job()
def queued_on_a_gpu(rank):
    """As on NCCL, the collective returns at once, and the rank stands in a later line."""
    recorder = Nccl(rank).install()
    dist.barrier()
    if rank == 1:
        reached()
        os.read(os.pipe()[0], 1)  # queued: late
    recorder.transfer("irecv", 1)
    recorder.collectives = 1
    recorder.collective("all_reduce", line=88)
    gpu = types.SimpleNamespace(synchronize=signal.pause)
    gpu.synchronize()


@job()
def pipeline(rank):
    """Healthy. Its batches' members never end, and its irecv is posted long before it is needed."""
    recorder = Nccl(rank).install()
    recorder.end(recorder.batch(("isend", 1 - rank), ("irecv", 1 - rank)))
    recorder.transfer("irecv", 1 - rank)
    gpu = types.SimpleNamespace(synchronize=time.sleep)
    reached()
    for _ in range(100_000):
        gpu.synchronize(0.1)


@job(size=3)
def gather_and_leave(rank):
    """Healthy. Rank 1 has done its part and is gone, while rank 2 still works."""
    for _ in range(4000 * (rank == 2)):
        time.sleep(0.1)
    if rank == 0:
        reached()
    dist.gather(torch.ones(1), None if rank else [torch.ones(1) for _ in range(3)])
    dist.destroy_process_group()
    print("gathered", flush=True)


@job()
def validates_alone(rank):
    net = DistributedDataParallel(torch.nn.BatchNorm1d(4))
    if rank == 0:
        reached()
        with torch.no_grad():
            net.eval()(torch.ones(2, 4))  # validates: 0
    dist.barrier()


@job()
def not_to_be_read(rank):
    """Says how often the recorder was read in each kind of pause. Only the last is worth it."""
    if rank == 1:
        signal.pause()
    recorder, helper = Nccl(rank).install(), sys.modules["unstuck._watchdog.ranks.helper"]
    helper.LONGEST_PATIENCE = 0
    readings, posts, post = {}, queue.SimpleQueue(), helper.notes.post
    helper.notes.post = lambda *note: (post(*note), posts.put(1))
    gpu = types.SimpleNamespace(synchronize=posts.get)

    def stand(name):
        work = recorder.collective("all_reduce")
        if name == "ended":
            recorder.end(work)
        for _ in range(6):  # Each is a note of the helper's.
            if name == "elsewhere":
                posts.get()
            else:
                gpu.synchronize()
        readings[name] = recorder.readings
        recorder.end(work)

    stand("ended")
    stand("elsewhere")
    compiler = compile("stand('compile')", torch._dynamo.convert_frame.__file__, "exec")
    exec(compiler, {"stand": stand})
    graph = type("Graph", (), {"capture_begin": id, "capture_end": id})
    helper._watch_captures(graph)
    graph.capture_begin(graph)
    stand("capture")
    graph.capture_end(graph)
    stand("waits")
    print(json.dumps(readings), flush=True)


class Numbers(IterableDataset):
    def __init__(self, first=0):
        self.first = first

    def __iter__(self):
        return iter(torch.arange(self.first, self.first + 48.0).reshape(12, 4))


def train(net, rows, **options):
    for batch in DataLoader(rows, **options):  # rows: loop
        net(batch).sum().backward()


@job()
def same_rows(rank):
    net = model()
    net.training = False  # Lightning leaves the wrapper so after its first validation.
    next(iter(DataLoader(Numbers())))
    for _ in range(2):
        train(net, Numbers(), num_workers=1)
    reached()
    signal.pause()


@job()
def same_rows_under_fsdp(rank):
    from torch.distributed.fsdp import fully_shard

    train(fully_shard(torch.nn.Linear(4, 2)), Numbers())
    reached()
    signal.pause()


@job(size=4)
def rows_shared_on_purpose(rank):
    """A split layer, a pass to count, an evaluation, and then pairs with rows of their own."""
    across = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][rank % 2]
    for batch in DataLoader(Numbers()):
        dist.all_reduce(torch.nn.Linear(4, 2)(batch).detach())
    net = DistributedDataParallel(torch.nn.Linear(4, 2), process_group=across)
    sum(1 for _ in DataLoader(Numbers()))
    for batch in DataLoader(Numbers()):
        with torch.no_grad():
            dist.all_reduce(net(batch))
    step = torch.no_grad()(lambda batch: dist.all_reduce(net(batch)))
    list(map(step, DataLoader(Numbers())))
    train(net, Numbers(first=100 * (rank // 2)))
    reached()
    signal.pause()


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
    if {*sys.argv[1:]} - {"pipeline", "gather_and_leave", "timed_wait", "short_timeout"}:
        import torch._dynamo  # DDP imports it, which would take seconds in each rank.

    for pid in [start(launch, name) for name in sys.argv[1:]]:
        os.waitpid(pid, 0)
