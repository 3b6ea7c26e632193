"""Ranks on real NCCL, which need two GPUs: `pytest tests/gpu -rs`.

UNSTUCK_TEST_DEVICE=cpu runs those that need no CUDA on gloo, to check the tests themselves.
"""

import os
import textwrap

import pytest
import support
from ranks.rank_jobs import RUN, started

torch = pytest.importorskip("torch")
ON_CPU = os.environ.get("UNSTUCK_TEST_DEVICE") == "cpu"
pytestmark = [
    support.linux_only,
    pytest.mark.skipif(not ON_CPU and torch.cuda.device_count() < 2, reason="needs two GPUs"),
]

COMMON = f"""
import os, time, torch, torch.distributed as dist

def compute(seconds=15):
    work, end = torch.eye(64, device=device), time.monotonic() + seconds
    for _ in range(10**9):
        (work @ work).sum().item()
        if time.monotonic() > end:
            break

def exchange():
    batch = [dist.P2POp(dist.isend, data, 1 - rank), dist.P2POp(dist.irecv, got, 1 - rank)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()

rank = 0 if os.fork() else 1
device = "cpu" if {ON_CPU} else f"cuda:{{rank}}"
if device != "cpu":
    torch.cuda.set_device(device)
backend = "gloo" if device == "cpu" else "nccl"
dist.init_process_group(backend, f"file://{{os.getcwd()}}/store", rank=rank, world_size=2)
data, got = torch.full([4], rank + 1.0, device=device), torch.zeros(4, device=device)
dist.barrier()
"""
END = """
dist.barrier()
dist.destroy_process_group()
print("done", flush=True)
if rank == 0:
    os.wait()
"""
HEALTHY = {
    "pipeline": """
        for _ in range(2):
            exchange()
            compute()
        assert got[0].item() == 2 - rank
    """,
    "early irecv": """
        (dist.recv if rank else dist.send)(data.clone(), 1 - rank)  # It makes their communicator.
        work = None if rank else dist.irecv(got, 1)
        compute()
        dist.send(data, 0) if rank else work.wait()
        assert rank or got[0].item() == 2
    """,
    "graph capture": """
        (dist.recv if rank else dist.send)(data.clone(), 1 - rank)
        side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        got.add_(0)
        torch.cuda.synchronize()
        # Rank 0 captures with work unfinished, and seems to wait while it does.
        work = None if rank else dist.irecv(data, 1)
        if rank == 0:
            with torch.cuda.stream(side):
                graph.capture_begin()
                got.add_(1)
                type("Slow", (), {"wait": time.sleep})().wait(10)
                graph.capture_end()
            graph.replay()
        compute()
        dist.send(data, 0) if rank else work.wait()
        assert rank or got[0].item() == 1
    """,
}


def start(tmp_path, body, *options):
    (tmp_path / "job.py").write_text(COMMON + textwrap.dedent(body) + END)
    return started(tmp_path, [*RUN, *options, "job.py"], NCCL_SOCKET_IFNAME="lo")


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_job_is_left_alone(tmp_path, name):
    if ON_CPU and name == "graph capture":
        pytest.skip("needs CUDA")
    # The capture's pause is a sleep, so only the others must also keep from being ended.
    options = ["--exit-if-stuck", "8"] * (name != "graph capture")
    with start(tmp_path, HEALTHY[name], *options) as job:
        assert job.process.wait(support.PATIENCE) == 0, job.stderr
    assert job.stdout.count("done") == 2 and "unstuck:" not in job.stderr


def test_a_late_rank_is_named(tmp_path):
    body = """
        if rank:
            os.read(os.pipe()[0], 1)
        dist.all_reduce(data)
        data.sum().item()
    """
    with start(tmp_path, body, "--notice-after", "8") as job:
        job.wait_for(lambda: "rank 0 waits in all_reduce #2" in job.stderr, "the answer")
        assert "for rank 1\n" in job.stderr
