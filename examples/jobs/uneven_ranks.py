"""Hangs under `torchrun --nproc-per-node=2`: one rank has a batch more than the other."""

import os

import torch
from torch import distributed

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
# With INIT_METHOD=file://..., the ranks meet through a file, and need no TCP store.
distributed.init_process_group("gloo", os.environ.get("INIT_METHOD"), rank=rank, world_size=size)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
shard = torch.rand(160 + 32 * rank, 8)
for batch in torch.utils.data.DataLoader(shard, batch_size=32):
    model(batch).mean().backward()
distributed.barrier()
