"""Training that may be killed at any moment, on data with corrupt items.

Run it, kill it, and run it again as often as you like: it ends with the same weights.
"""

import argparse
import hashlib
import os
from pathlib import Path

import torch
from torch import nn
from train import FASHION, Augmented, digits, fashion

import unstuck


class Corrupt(Augmented):
    def __getitem__(self, index):
        if index % 997 == 13:
            raise ValueError("truncated image")
        if index == 500:
            os.abort()  # as a native decoder would
        return super().__getitem__(index)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.pt"))
    parser.add_argument("--fashion", nargs="?", const=FASHION, type=Path, metavar="FOLDER")
    parser.add_argument("--epochs", type=int, default=3)
    arguments = parser.parse_args()
    dataset = Corrupt(*(fashion(arguments.fashion) if arguments.fashion else digits())[0])
    torch.set_num_threads(1)
    torch.manual_seed(0)
    pixels = dataset.images[0].numel()
    model = nn.Sequential(
        nn.Flatten(), nn.Linear(pixels, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 10)
    )
    optimizer = torch.optim.Adam(model.parameters())
    loader = unstuck.StatefulDataLoader(dataset, 32, shuffle=True, num_workers=2, on_error="skip")
    parts = {"model": model, "optimizer": optimizer, "loader": loader}

    first_epoch = step = 0
    if arguments.checkpoint.exists():
        checkpoint = torch.load(arguments.checkpoint, weights_only=True)
        first_epoch, step = checkpoint["epoch"], checkpoint["step"]
        for name, part in parts.items():
            part.load_state_dict(checkpoint[name])

    for epoch in range(first_epoch, arguments.epochs):
        for images, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            step += 1
            if step % 10 == 0:
                states = {name: part.state_dict() for name, part in parts.items()}
                partial = arguments.checkpoint.with_suffix(".partial")
                torch.save({"epoch": epoch, "step": step, **states}, partial)
                partial.replace(arguments.checkpoint)
                print(f"saved step {step}", flush=True)

    weights = b"".join(weight.detach().numpy().tobytes() for weight in model.parameters())
    print("weights", hashlib.sha256(weights).hexdigest()[:16])


if __name__ == "__main__":
    main()
