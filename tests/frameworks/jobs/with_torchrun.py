import os

import common
import torch
from torch import distributed

rank = int(os.environ["RANK"])
# A file, since torch's TCP store listens on every address.
store = distributed.FileStore(f"store-{os.getppid()}", 2)
distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
common.seed()
network = torch.nn.parallel.DistributedDataParallel(common.model())
sampler = torch.utils.data.DistributedSampler(common.Points())
batches = common.loader(sampler=sampler, shuffle=None)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for x, y in batches:
        common.step(network, x, y)
common.report(network)
distributed.barrier()
distributed.destroy_process_group()
