"""One epoch of training a real small model, with torch's own number of threads."""

import functools
import time

import torch
import workloads
from harness import Work
from loaders import ours, stock
from torch import nn


def perceptron():
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))


def convolutions():
    layers = [nn.Conv2d(3, 16, 4, 4), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 2))


def bag_of_tokens():
    tokens = nn.EmbeddingBag(workloads.Paragraphs.VOCABULARY, 64, padding_idx=0)
    return nn.Sequential(tokens, nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 32))


def training(make_loader, make_model, **options):
    def prepare(dataset):
        load = make_loader()
        torch.manual_seed(0)
        model = make_model()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

        def run(first_result):
            count, stepping, started = 0, 0.0, time.perf_counter()
            for inputs, labels in load(dataset, **options):
                first_result()
                began = time.perf_counter()
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(inputs), labels).backward()
                optimizer.step()
                stepping += time.perf_counter() - began
                count += len(labels)
            assert count == len(dataset)
            return {"waiting": 1 - stepping / (time.perf_counter() - started)}

        return run

    return prepare


def against_torch(title, make_dataset, make_model, **options):
    settings = {
        "torch, 0 workers": stock,
        "torch, 1 worker": functools.partial(stock, num_workers=1),
        "torch, 2 workers": functools.partial(stock, num_workers=2),
        "torch, 2 workers, prefetch_factor=8": lambda: stock(num_workers=2, prefetch_factor=8),
        "unstuck, 2 workers": functools.partial(ours, num_workers=2),
    }
    peers = {name: training(make, make_model, **options) for name, make in settings.items()}
    with_workers = [name for name in peers if name.startswith("torch") and "0 workers" not in name]
    return Work(title, make_dataset, peers, {"unstuck, 2 workers": with_workers})


WORKS = {
    "train-fashion": against_torch(
        "Training: a perceptron on Fashion-MNIST, batch 32",
        workloads.Fashion,
        perceptron,
        batch_size=32,
    ),
    "train-jpeg": against_torch(
        "Training: two convolutions on resized JPEGs, batch 32",
        lambda: workloads.ResizedJpegs(1280),
        convolutions,
        batch_size=32,
    ),
    "train-text": against_torch(
        "Training: a bag of tokens on text that SentencePiece encodes on the fly, batch 64",
        workloads.Paragraphs,
        bag_of_tokens,
        batch_size=64,
        collate_fn=workloads.padded,
    ),
}
