"""StatefulDataLoader in Lightning's checkpoints. `run`, beside this file, starts it."""

import pytest
import samples
import support
import torch

import unstuck

pytestmark = support.needs_fork


class Subclass(unstuck.StatefulDataLoader):
    """Its own frame stands between Lightning's and ours."""

    def load_state_dict(self, state):
        super().load_state_dict(state)


def fit(folder, options, seed, resume_from=None):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network, self.seen = (
                torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Dropout()),
                [],
            )

        def training_step(self, batch):
            self.seen.append(samples.bits(batch))
            return self.network(batch[0]).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    samples.seed_all(seed)
    keep = {"dirpath": folder, "save_top_k": -1}
    savers = [
        lightning.pytorch.callbacks.ModelCheckpoint(
            every_n_train_steps=4, filename="{step}", **keep
        ),
        lightning.pytorch.callbacks.ModelCheckpoint(every_n_epochs=1, filename="{epoch}", **keep),
    ]
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=3, logger=False, callbacks=savers, enable_progress_bar=False
    )
    module, dataset = Module(), samples.Noisy(48)
    if options.get("sampler"):
        options = {**options, "sampler": torch.utils.data.DistributedSampler(dataset, 1, 0)}
    trainer.fit(module, Subclass(dataset, 4, **options), ckpt_path=resume_from)
    return module.seen, samples.bits(module.state_dict())


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True},
        {"shuffle": True, "num_workers": 2},
        {"shuffle": True, "num_workers": 2, "persistent_workers": True},
        {"sampler": "distributed", "num_workers": 2},
    ],
    ids=str,
)
def test_lightning_resumes_mid_epoch(tmp_path, options):
    seen, weights = fit(tmp_path / "whole", options, seed=0)
    assert len(seen) == 36
    for step in (8, 20, 24):  # 24 is an epoch's last batch
        checkpoint = tmp_path / "whole" / f"step={step}.ckpt"
        assert fit(tmp_path / str(step), options, step, checkpoint) == (seen[step:], weights), step
    # Lightning does not hand back the state that it saved at an epoch's end: new epochs begin.
    assert len(fit(tmp_path / "12", options, 12, tmp_path / "whole" / "epoch=0.ckpt")[0]) == 24


def test_a_loop_of_ones_own_under_fabric_finds_a_finished_epoch_empty(tmp_path):
    import lightning

    fabric = lightning.Fabric(accelerator="cpu")
    first, resumed = (unstuck.StatefulDataLoader(samples.Noisy(8), 4) for _ in range(2))
    for _ in first:
        fabric.save(tmp_path / "last.ckpt", {"loader": first})
    fabric.load(tmp_path / "last.ckpt", {"loader": resumed})
    assert [len(list(resumed)) for _ in range(2)] == [0, 2]
