"""Spends most of its time waiting for its data."""

import time

import torch


class Remote(torch.utils.data.Dataset):
    def __len__(self):
        return 256

    def __getitem__(self, index):
        time.sleep(0.02)  # a slow disk
        return torch.rand(8)


if __name__ == "__main__":
    for _ in torch.utils.data.DataLoader(Remote(), batch_size=8, num_workers=2):
        time.sleep(0.02)  # a training step
