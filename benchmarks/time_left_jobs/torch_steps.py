"""A `while` loop over steps, with an endless loader and a validation now and then."""

import common
import torch
from torch.utils.data import DataLoader


def forever(loader):
    while True:
        yield from loader


def validate(model, loader):
    losses = []
    for x, y in loader:
        losses.append(torch.nn.functional.cross_entropy(model(x), y).item())
    return sum(losses) / len(losses)


def main(max_steps=4000):
    model = common.network()
    optimizer = torch.optim.AdamW(model.parameters())
    batches = forever(DataLoader(common.points(20_000), 64, shuffle=True))
    validation = DataLoader(common.points(30_000), 64)
    step = 0
    while step < max_steps:
        x, y = next(batches)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        step += 1
        if step % 800 == 0:
            print(step, validate(model, validation))


main()
