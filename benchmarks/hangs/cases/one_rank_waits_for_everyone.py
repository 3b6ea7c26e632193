import torch
from accelerate import Accelerator
from scene import CONTROL, play

accelerator = Accelerator(cpu=True)
model = accelerator.prepare(torch.nn.Linear(4, 1))


def main():
    for step in range(4):
        accelerator.backward(model(torch.rand(8, 4)).sum())
        if step == 2 and (CONTROL or accelerator.is_main_process):
            accelerator.wait_for_everyone()


play(main)
