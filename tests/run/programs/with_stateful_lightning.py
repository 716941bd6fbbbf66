"""Resumes from the middle of an epoch, from its last step and from its end."""

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torchdata.stateful_dataloader import StatefulDataLoader
from witness import note, record


class Table:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return note(index), torch.rand(())


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch):
        record(*batch)
        return self.layer(torch.ones(1)).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


for persistent in (False, True):
    for name in (None, "step=6", "step=8", "epoch=1"):
        torch.manual_seed(0)
        folder = f"{persistent} {name}"
        savers = [
            ModelCheckpoint(folder, "{step}", every_n_train_steps=2, save_top_k=-1),
            ModelCheckpoint(folder, "{epoch}", save_top_k=-1),
        ]
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=3,
            callbacks=savers,
            logger=False,
            enable_progress_bar=False,
        )
        loader = StatefulDataLoader(Table(), 2, True, num_workers=1, persistent_workers=persistent)
        trainer.fit(Model(), loader, ckpt_path=name and f"{persistent} None/{name}.ckpt")
        record(torch.tensor(-1))
