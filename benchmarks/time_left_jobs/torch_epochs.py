"""Plain torch: epochs of training and validation, with a loader's worker."""

import common
import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader


def train(model, loader, optimizer):
    model.train()
    for x, y in loader:
        optimizer.zero_grad()
        cross_entropy(model(x), y).backward()
        optimizer.step()


@torch.no_grad()
def validate(model, loader):
    model.eval()
    right = 0
    for x, y in loader:
        right += (model(x).argmax(1) == y).sum().item()
    return right / len(loader.dataset)


if __name__ == "__main__":
    model = common.network()
    optimizer = torch.optim.Adam(model.parameters())
    training = DataLoader(common.points(25_000), 64, shuffle=True, num_workers=1)
    validation = DataLoader(common.points(8_000), 64)
    for epoch in range(12):
        train(model, training, optimizer)
        print(epoch, validate(model, validation))
