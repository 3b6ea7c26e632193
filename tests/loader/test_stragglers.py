"""Under --stats, a distributed job names the rank that the others wait for."""

import json
import sys

import pytest
import support
import warm

JOB = """
import os, sys, time, torch, torch.distributed as dist, unstuck

def fall_behind(name):
    began = time.monotonic()  # However late the other rank is, this one is later.
    while not os.path.exists(f"../{name}"): time.sleep(0.005)
    time.sleep(0.15 + time.monotonic() - began)

class Rows:
    def __init__(self, seconds, is_slow=False): self.seconds, self.is_slow = seconds, is_slow
    def __len__(self): return 8
    def __getitem__(self, index):
        time.sleep(self.seconds)
        if self.is_slow: fall_behind(f"data-{index}")
        return torch.ones(4)

def train(part="", slow_rank=None, reading=0.0):
    is_slow = rank == slow_rank
    for step, batch in enumerate(unstuck.DataLoader(Rows(reading, is_slow and part == "data"))):
        loss = model(batch).sum()
        if is_slow and part == "step": fall_behind(f"step-{step}")
        open(f"../{part}-{step}", "w").close()
        loss.backward()

rank = int(sys.argv[1])
store = dist.FileStore(sys.argv[2], 2)
dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
train()
keys = store.num_keys()
train(reading=0.01)
assert store.num_keys() == keys
dist.barrier()
os.environ["UNSTUCK_STATS"] = "1"
train("data", slow_rank=1)
dist.barrier()
if rank == 0:
    list(unstuck.DataLoader(Rows(0)))
train("step", slow_rank=0)
dist.barrier()
dist.destroy_process_group()
"""


@pytest.mark.skipif(support.WINDOWS, reason="gloo cannot be given the loopback interface")
def test_the_slow_rank_is_named_with_its_cause(tmp_path):
    log = tmp_path / "log"
    options = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    options["python"] = warm.python("torch._dynamo")  # DDP imports it.
    ranks = []
    for rank in range(2):
        (folder := tmp_path / str(rank)).mkdir()
        arguments = folder, JOB, rank, tmp_path / "store"
        ranks.append(support.start_script(*arguments, UNSTUCK_LOG=str(log), **options))
    try:
        done = [support.finish(rank) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [each.returncode for each in done] == [0, 0], done
    events = map(json.loads, log.read_text().splitlines())
    found = [event for event in events if event["kind"] == "straggler"]
    assert [(event["straggler"], event["cause"]) for event in found] == [(1, "data"), (0, "step")]
    assert "job.py:7" in found[0]["message"]
