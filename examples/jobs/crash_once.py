"""Loses a worker of torch's DataLoader to a segfault, which happens only once."""

import ctypes
import tempfile
from pathlib import Path

import torch


class Images(torch.utils.data.Dataset):
    def __init__(self, folder):
        self.has_crashed = Path(folder, "has crashed")

    def __len__(self):
        return 512

    def __getitem__(self, index):
        if index == 37 and not self.has_crashed.exists():
            self.has_crashed.touch()
            ctypes.string_at(0)  # as a native decoder might
        return torch.rand(8)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        loader = torch.utils.data.DataLoader(Images(folder), batch_size=32, num_workers=2)
        print("trained on", sum(len(batch) for batch in loader), "images")
