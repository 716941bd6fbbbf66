import warnings

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, DistributedSampler
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from rpcloader import RemoteDataLoader, RemoteDataset, RpcLoaderWarning, WorkerPool
from tests.integrations import ranks
from tests.integrations.page import run_snippet
from tests.integrations.samples import BATCH, SIZE, Numbers, SizedStream, Stream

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


def make_trainer(job, save_in=None, callbacks=(), **options):
    callbacks = list(callbacks)
    if save_in:
        every = {"every_n_train_steps": MID_EPOCH, "save_top_k": -1}
        callbacks.append(ModelCheckpoint(job.folder / save_in, "{step}", **every))
        callbacks.append(ModelCheckpoint(job.folder / save_in, "{epoch}", save_top_k=-1))
    return lightning.Trainer(
        accelerator="cuda" if torch.cuda.is_available() else "cpu",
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
    torch.manual_seed(0)
    yield "resumed epoch end", (steps, run(job.folder / "fit" / "epoch=0.ckpt"))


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


class SaveEverywhere(lightning.Callback):
    """Keeps the last checkpoint of each hook in the second epoch."""

    def __init__(self, folder):
        self.folder, self.steps = folder, {}

    def save(self, trainer, hook):
        if trainer.current_epoch == 1:
            trainer.save_checkpoint(self.folder / f"{hook}.ckpt")
            self.steps[hook] = trainer.global_step

    def on_train_batch_start(self, trainer, module, batch, index):
        if trainer.is_last_batch:
            self.save(trainer, "in step")

    def on_train_batch_end(self, trainer, *_):
        self.save(trainer, "last step")

    def on_validation_end(self, trainer, _):
        self.save(trainer, "validation end")

    def on_train_epoch_end(self, trainer, _):
        self.save(trainer, "epoch end")


class Recording(Model):
    def training_step(self, batch):
        for part in batch if isinstance(batch, list) else [batch]:
            self.trace.step(part)
        return self.layer(torch.rand(1).to(self.device)).sum()  # Draws, as dropout would.

    def validation_step(self, batch):
        pass


def boundaries(job):
    """Whether each resume at an epoch's boundary was exact, and what it warned of."""
    if job.world_size > 1:
        return
    witness, pool = job.trace().witness, WorkerPool(job.nodes[0])

    def make(kind=Numbers, sampler=None, batch_size=SIZE // 3, **options):
        sampler = sampler and sampler(range(SIZE), 1, 0)
        return RemoteDataLoader(kind(witness), batch_size, sampler=sampler, workers=pool, **options)

    def run(loaders, options, checkpoint=None, callbacks=()):
        torch.manual_seed(bool(checkpoint))
        trace, options = job.trace(loads=False), {"max_epochs": 4} | options
        validation = DataLoader([0, 1], **options.pop("validation", {"shuffle": True}))
        trainer = make_trainer(job, callbacks=callbacks, **options)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", RpcLoaderWarning)
            trainer.fit(Recording(trace), loaders(), validation, ckpt_path=checkpoint)
        warned = " ".join(str(w.message) for w in caught if w.category is RpcLoaderWarning)
        return list(zip(trace.indices, trace.draws, strict=True)), trainer.global_step, warned

    limit, steps = {"limit_train_batches": 2}, {"max_epochs": -1, "max_steps": 12}
    persistent = {"validation": {"num_workers": 1, "persistent_workers": True}}
    ends = ["last step", "validation end", "epoch end"]
    for name, loaders, options, hooks in [
        ("shuffle", lambda: make(shuffle=True), {}, ["in step", *ends]),
        ("combined", lambda: [make(shuffle=True), make(shuffle=True)], {}, ["epoch end"]),
        ("limit", lambda: make(sampler=DistributedSampler), limit, ends),
        (
            "stateful limit",
            lambda: make(sampler=StatefulDistributedSampler, batch_size=2, lookahead=3),
            limit,
            ["last step"],
        ),
        ("stream", lambda: make(Stream, num_workers=1), {}, ends),
        ("stream limit", lambda: make(Stream, num_workers=1), limit, ["last step"]),
        ("max_steps", lambda: make(shuffle=True), steps, ["epoch end"]),
        ("renumbered", lambda: make(sampler=DistributedSampler), steps, ["epoch end"]),
        ("persistent validation", lambda: make(shuffle=True), persistent, ["validation end"]),
        (
            "persistent stream",
            lambda: make(Stream, num_workers=1, persistent_workers=True),
            limit,
            ["epoch end"],
        ),
    ]:
        saver = SaveEverywhere(job.folder / name)
        whole, total, _ = run(loaders, options, callbacks=[saver])
        for hook in hooks:
            rest, _, warned = run(loaders, options, saver.folder / f"{hook}.ckpt")
            done = saver.steps[hook] * len(whole) // total
            yield f"{name}: {hook}", (rest == whole[done:], warned)
    other = run(lambda: make(Stream, num_workers=1), {}, job.folder / "shuffle" / "epoch end.ckpt")
    yield "another loader: epoch end", (False, other[2])
    pool.close()


def seeded_workers(job):
    """Lightning assigns a worker_init_fn of its own, for which the node imports it."""
    if job.world_size == 1:
        lightning.seed_everything(0, workers=True)
        trace = job.trace()
        loader = RemoteDataLoader(Numbers(trace.witness), BATCH, workers=job.nodes[0])
        make_trainer(job, max_epochs=1).validate(Model(trace), loader, verbose=False)
        yield "seeded workers", (trace, loader.worker_init_fn is not None)


if __name__ == "__main__":
    ranks.main(fit, evaluate, streams, boundaries, seeded_workers)
