"""Folds, epochs and batches, through a library's generator and a call."""

import common
import torch
from sklearn.model_selection import KFold
from torch.utils.data import DataLoader, Subset


def fit(data):
    model = common.network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _epoch in range(4):
        for x, y in DataLoader(data, 32, shuffle=True):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
    return model


data = common.points(50_000)
for fold, (train, test) in enumerate(KFold(5).split(range(len(data)))):
    x, y = data[test]
    print(fold, (fit(Subset(data, train))(x).argmax(1) == y).float().mean())
