"""Hangs under a real launcher. A line that an answer must name says so in a comment."""

import os
import signal
import sys

import torch
from torch import distributed
from torch.utils.data import DataLoader


def reached():
    print(f'["hang", {os.getpid()}]', flush=True)


def plain():
    distributed.init_process_group("gloo")
    distributed.barrier()
    if distributed.get_rank() == 3:
        reached()
        signal.pause()  # plain: late
    distributed.all_reduce(torch.ones(1))  # plain: waits


def spawned(index):
    rank = 1 - index  # Only torch knows the rank: no variable says it, and the index is another.
    distributed.init_process_group("gloo", "tcp://127.0.0.1:29500", rank=rank, world_size=2)
    if rank == 1:
        reached()
        signal.pause()  # spawn: late
    distributed.barrier()  # spawn: waits


def spawn():
    torch.multiprocessing.spawn(spawned, nprocs=2)


def accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    if accelerator.is_main_process:
        reached()
        accelerator.gather(torch.ones(1))  # accelerate: 0
    accelerator.wait_for_everyone()  # accelerate: 1


def lightning():
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch, index):
            loss = self.layer(batch).sum()
            if index == 3 and self.global_rank == 1:
                reached()
                self.trainer.save_checkpoint("last.ckpt")  # lightning: 1
            self.log("loss", loss, sync_dist=True)  # lightning: 0
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, **quiet)
    trainer.fit(Model(), DataLoader(torch.ones(16, 4)))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
