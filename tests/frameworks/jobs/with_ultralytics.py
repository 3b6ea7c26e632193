"""An endless sampler, and a reset after which new workers must see the edited dataset."""

import common
from ultralytics.data.build import build_dataloader


class Points(common.Points):
    shift = 0

    def __getitem__(self, index):
        x, y = common.point(index)
        return x + self.shift, y


common.seed()
batches = build_dataloader(Points(), common.BATCH, common.WORKERS, device="cpu")
network = common.train(batches)
batches.dataset.shift = 5
batches.reset()
for x, y in batches:
    assert x.min() > 3
    common.step(network, x, y)
del batches
common.report(network)
