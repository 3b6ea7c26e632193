"""Lightning, with validation."""

import common
import lightning
import torch
from torch.utils.data import DataLoader


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = common.network()

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.network(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


trainer = lightning.Trainer(accelerator="cpu", max_epochs=8, logger=False)
training = DataLoader(common.points(40_000), 64, shuffle=True)
trainer.fit(Module(), training, DataLoader(common.points(10_000), 64))
