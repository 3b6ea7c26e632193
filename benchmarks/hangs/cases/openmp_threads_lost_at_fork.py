import datasets
import torch
from scene import CONTROL, play

datasets.disable_progress_bars()
torch.set_num_threads(1 if CONTROL else 2)


def embed(row):
    return {"sum": torch.ones(1_000_000).exp().sum().item()}


def main():
    embed({})
    datasets.Dataset.from_dict({"id": [1, 2]}).map(embed, num_proc=2)


play(main)
