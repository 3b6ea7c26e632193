"""Transforms that own their generators, and tensors that carry metadata."""

import common
import torch
from monai import data, transforms, utils


def load(row):
    x, y = common.point(row["index"])
    return {"image": data.MetaTensor(x[None], meta={"origin": row["index"]}), "label": y}


common.seed()
utils.set_determinism(0)
steps = [load, transforms.RandGaussianNoised("image", 0.5), transforms.RandFlipd("image", 0.5)]
dataset = data.Dataset([{"index": i} for i in range(common.SIZE)], transforms.Compose(steps))
batches = common.loader(dataset, kind=data.DataLoader)
network, notes = common.model(), []
for _ in range(2):
    for batch in batches:
        image = batch["image"]
        common.step(network, image.as_tensor()[:, 0], batch["label"])
        notes.append((image.meta["origin"].tolist(), [len(o) for o in image.applied_operations]))
threaded = common.loader(list(range(8)), data.ThreadDataLoader, use_thread_workers=True)
with torch.random.fork_rng([]):  # Its threads race to seed torch's global generator.
    numbers = sorted(int(n) for batch in threaded for n in batch)
common.report(network, notes, numbers)
