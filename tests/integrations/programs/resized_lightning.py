"""Fits that save checkpoints, and fits that go on from those that other world sizes saved."""

import lightning
import torch
from torch.utils.data import DataLoader

from rpcloader import RemoteDataLoader, WorkerPool
from tests.integrations import ranks
from tests.integrations.programs.with_lightning import make_trainer
from tests.toys import Made
from tests.trainer.remote_loader.drawing import sample

LENGTH, EPOCHS = 47, 2
BATCH_SIZES = {3: 2, 1: 3, 2: 2}
# The hook and the step of its first epoch at which a run saves, and the trainer's options.
CASES = {
    "step end": ("end", 2, {}),
    "in step": ("start", 2, {}),
    "validation end": ("validation", 2, {"val_check_interval": 2}),
    "last step": ("end", -1, {}),
    "in last step": ("start", -1, {}),
    "epoch end": ("epoch", -1, {}),
    "limit of steps": ("end", 2, {"limit_train_batches": 7}),
    "limit as a share": ("end", 2, {"limit_train_batches": 0.5}),
    "max_steps": ("end", 2, {"max_steps": 99}),
    "accumulation": ("end", 2, {"accumulate_grad_batches": 2}),
    # Its model asks for the number of steps, which sets the loader up before the checkpoint loads.
    "estimate": ("end", 2, {}),
    # Saved with one step to go. The resumed run has larger batches, and can't fill one.
    "drop_last: step end": ("end", -2, {}),
    "drop_last: in step": ("start", -1, {}),
}
TWICE = ("step end", "limit of steps")


class Model(lightning.LightningModule):
    def __init__(self, hook, step, path, estimates):
        super().__init__()
        self.layer, self.saves_at, self.path = torch.nn.Linear(1, 1), (hook, step), path
        self.estimates = estimates
        self.batches, self.validated = ([[] for _ in range(EPOCHS)] for _ in range(2))

    def training_step(self, batch):
        self.batches[self.current_epoch].append(batch)
        return self.layer(torch.ones(1)).sum()

    def validation_step(self, batch):
        self.validated[self.current_epoch].append(len(self.batches[self.current_epoch]))

    def configure_optimizers(self):
        assert not self.estimates or self.trainer.estimated_stepping_batches
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    def save(self, hook):
        from_end = self.trainer.fit_loop.batch_idx - self.trainer.num_training_batches
        moments = (hook, len(self.batches[0])), (hook, from_end)
        if self.path and self.current_epoch == 0 and self.saves_at in moments:
            self.trainer.save_checkpoint(self.path)

    def on_train_batch_start(self, *_):
        self.save("start")

    def on_train_batch_end(self, *_):
        self.save("end")

    def on_validation_end(self):
        self.save("validation")

    def on_train_epoch_end(self):
        self.save("epoch")


def run(job, pool, case, worlds, checkpoint=None):
    lightning.seed_everything(5, verbose=False)
    hook, step, options = CASES[case]
    name, drop_last = f"{case}, {worlds}", case.startswith("drop_last")
    saves = not checkpoint or (case in TWICE and job.world_size == 1)
    model = Model(hook, step, job.folder / f"{name}.ckpt" if saves else None, case == "estimate")
    size = 8 if drop_last and checkpoint else BATCH_SIZES[job.world_size]
    remote = {"collate_fn": list, "seeding": "sample", "workers": pool}
    loader = RemoteDataLoader(Made(LENGTH, sample), size, True, drop_last=drop_last, **remote)
    trainer = make_trainer(job, max_epochs=EPOCHS, num_sanity_val_steps=0, **options)
    trainer.fit(model, loader, DataLoader([0]), ckpt_path=checkpoint)
    decays = trainer.lr_scheduler_configs[0].scheduler.last_epoch
    return name, {"batches": model.batches, "validated": model.validated, "decays": decays}


def runs(job):
    earlier = [path for path in job.folder.parent.glob("*/*.ckpt") if path.parent != job.folder]
    with WorkerPool(job.nodes[0]) as pool:
        for case in CASES if job.world_size != 2 else ():
            yield run(job, pool, case, job.world_size)
        for path in sorted(earlier):
            case, worlds = path.stem.split(", ")
            if job.world_size == 2 or case in TWICE:
                yield run(job, pool, case, f"{worlds} to {job.world_size}", path)


if __name__ == "__main__":
    ranks.main(runs)
