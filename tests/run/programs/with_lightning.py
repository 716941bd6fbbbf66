import lightning
import torch
from witness import Rows, record


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        record(batch["x"])
        return self.layer(batch["x"]).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


lightning.seed_everything(0, workers=True)
options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, **options)
loader = torch.utils.data.DataLoader(Rows(), 2, True, num_workers=2, persistent_workers=True)
trainer.fit(Model(), loader)
