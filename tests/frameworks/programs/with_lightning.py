import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from rpcloader import RemoteDataLoader, RemoteDataset
from tests.frameworks import ranks
from tests.frameworks.page import run_snippet
from tests.frameworks.samples import BATCH, SIZE, Numbers, SizedStream, Stream

MID_EPOCH = 3


class Model(lightning.LightningModule):
    def __init__(self, trace):
        super().__init__()
        self.layer, self.trace = torch.nn.Linear(1, 1), trace

    def training_step(self, batch):
        self.trace.step(batch)
        return self.layer(batch["x"]).sum()

    def validation_step(self, batch):
        self.trace.step(batch)

    def predict_step(self, batch):
        self.trace.step(batch)
        return batch["index"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def make_trainer(job, save_in=None, **options):
    callbacks = []
    if save_in:
        every = {"every_n_train_steps": MID_EPOCH, "save_top_k": -1}
        callbacks.append(ModelCheckpoint(job.folder / save_in, "{step}", **every))
    return lightning.Trainer(
        accelerator="cpu",
        devices=job.world_size,
        strategy="ddp" if job.world_size > 1 else "auto",
        default_root_dir=job.folder,
        callbacks=callbacks,
        enable_checkpointing=bool(save_in),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )


def fit(job):
    def run(checkpoint, save_in=None):
        trace = job.trace()
        run_snippet(
            "Lightning",
            nodes=job.nodes,
            train_set=Numbers(trace.witness),
            trainer=make_trainer(job, save_in, max_epochs=2, limit_val_batches=0),
            model=Model(trace),
            checkpoint=checkpoint,
        )
        return trace

    torch.manual_seed(0)
    yield "fit", run(None, save_in="fit")
    steps = SIZE // BATCH // job.world_size
    for name, step in {"mid": MID_EPOCH, "last": steps, "second": steps + MID_EPOCH}.items():
        torch.manual_seed(0)
        yield f"resumed {name}", (step, run(job.folder / "fit" / f"step={step}.ckpt"))


def evaluate(job):
    class Data(lightning.LightningDataModule):
        """Lightning rebuilds a loader made in a hook in another way: from its arguments."""

        def val_dataloader(self):
            dataset = RemoteDataset(job.nodes, Numbers, trace.witness)
            return RemoteDataLoader(dataset, BATCH, timeout=60, prefetch_factor=3)

    trace, trainer = job.trace(), make_trainer(job, max_epochs=1)
    trainer.validate(Model(trace), Data(), verbose=False)
    yield "validate", trace
    used = trainer.val_dataloaders
    yield "options", (type(used), used.timeout, used.prefetch_factor, used.num_workers)

    trace = job.trace()
    loader = RemoteDataLoader(Numbers(trace.witness), BATCH, workers=job.nodes)
    predictions = make_trainer(job, max_epochs=1).predict(Model(trace), loader)
    yield "predict", trace
    yield "predictions", torch.cat(predictions).tolist()


def streams(job):
    def run(kind, checkpoint=None, save_in=None):
        trace = job.trace()
        loader = RemoteDataLoader(kind(trace.witness), BATCH, num_workers=2, workers=job.nodes)
        trainer = make_trainer(job, save_in, max_epochs=1, limit_val_batches=0)
        trainer.fit(Model(trace), loader, ckpt_path=checkpoint)
        return trace

    for kind in (SizedStream, Stream) if job.world_size == 1 else ():
        whole = run(kind, save_in=kind.__name__)
        checkpoint = job.folder / kind.__name__ / f"step={MID_EPOCH}.ckpt"
        yield kind.__name__, (MID_EPOCH, whole, run(kind, checkpoint))


def seeded_workers(job):
    """Lightning assigns a worker_init_fn of its own, for which the node imports it."""
    if job.world_size == 1:
        lightning.seed_everything(0, workers=True)
        trace = job.trace()
        loader = RemoteDataLoader(Numbers(trace.witness), BATCH, workers=job.nodes[0])
        make_trainer(job, max_epochs=1).validate(Model(trace), loader, verbose=False)
        yield "seeded workers", (trace, loader.worker_init_fn is not None)


if __name__ == "__main__":
    ranks.main(fit, evaluate, streams, seeded_workers)
