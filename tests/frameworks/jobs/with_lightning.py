"""Training with persistent workers, validation, and prediction, which rebuilds the loader."""

import common
import lightning
import torch


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = common.model()

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.network(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch))

    def predict_step(self, batch):
        return self.network(batch[0]).tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def train_dataloader(self):
        return common.loader(persistent_workers=True)


lightning.seed_everything(0, workers=True)
module = Module()
trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, logger=False, num_sanity_val_steps=0)
trainer.fit(module, val_dataloaders=common.loader(shuffle=False))
loss = trainer.callback_metrics["loss"].item()
common.report(module, loss, trainer.predict(module, common.loader(shuffle=False)))
