import torch
import torch.distributed as dist
from scene import CONTROL, play

dist.init_process_group("gloo")
net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
model = torch.nn.parallel.DistributedDataParallel(net)


def validate(model):
    with torch.no_grad():
        model(torch.rand(8, 4))


def main():
    model(torch.rand(8, 4)).sum().backward()
    if dist.get_rank() == 0:
        validate(net if CONTROL else model)
    dist.barrier()


play(main)
