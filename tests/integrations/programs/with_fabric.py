"""Saves through `fabric.save` at several steps, and resumes from each in new objects."""

import os
import signal

import torch
from lightning.fabric import Fabric
from torchdata.stateful_dataloader import StatefulDataLoader

import rpcloader
from rpcloader import RemoteDataLoader
from tests.integrations import ranks
from tests.integrations.page import run_snippet
from tests.integrations.samples import Numbers

BATCH, EPOCHS = 12, 3
# The epoch and the number of its steps that are done. 4 is its last step, and 5 is after its loop.
CHECKPOINTS = [(0, 4), (1, 2), (1, 5)]


def rows(batch):
    return list(zip(batch["index"].tolist(), batch["x"].flatten().tolist(), strict=True))


def unbroken(job, fabric, loader, name):
    steps = []
    for epoch in range(EPOCHS):
        for done, batch in enumerate(loader, 1):
            steps.append(rows(batch))
            if (name, job.rank, epoch, done) == ("remote", 0, 1, 1):
                os.kill(int((job.folder / "doomed").read_text()), signal.SIGKILL)
            if (epoch, done) in CHECKPOINTS:
                fabric.save(job.folder / f"{name} {epoch} {done}", {"loader": loader})
        if (epoch, 5) in CHECKPOINTS:
            fabric.save(job.folder / f"{name} {epoch} 5", {"loader": loader})
    return steps


def resumes(job):
    fabric = Fabric(accelerator="cpu", devices=job.world_size, strategy="ddp")
    fabric.launch()
    trace = job.trace()

    def new(kind, **options):
        torch.manual_seed(0)
        return kind(Numbers(trace.witness), BATCH, shuffle=True, **options)

    for name, kind in (("remote", torch.utils.data.DataLoader), ("stateful", StatefulDataLoader)):
        local = fabric.setup_dataloaders(new(kind, num_workers=1))
        yield f"{name} order", [batch["index"].tolist() for _ in range(EPOCHS) for batch in local]
    trace = job.trace()
    loader = fabric.setup_dataloaders(new(RemoteDataLoader, workers=job.nodes))
    yield "remote", unbroken(job, fabric, loader, "remote")
    yield "batches", loader.stats()["batches"]
    for epoch, done in CHECKPOINTS:
        torch.manual_seed(0)
        steps = []
        scope = run_snippet(
            "Lightning Fabric",
            fabric=fabric,
            train_set=Numbers(trace.witness),
            batch_size=BATCH,
            nodes=job.nodes[0],
            checkpoint=job.folder / f"remote {epoch} {done}",
        )
        for _ in range(epoch + (done >= 4), EPOCHS):
            for batch in scope["loader"]:
                steps.append(rows(batch))
        yield f"remote {epoch} {done}", steps

    yield "places", trace.witness.read()[1]

    with rpcloader.install(job.nodes[0]):
        loader = fabric.setup_dataloaders(new(StatefulDataLoader, num_workers=1))
        yield "stateful", unbroken(job, fabric, loader, "stateful")
        for epoch, done in CHECKPOINTS:
            loader = fabric.setup_dataloaders(new(StatefulDataLoader, num_workers=1))
            fabric.load(job.folder / f"stateful {epoch} {done}", {"loader": loader})
            passes = range(epoch + (done == 5), EPOCHS)
            yield f"stateful {epoch} {done}", [rows(batch) for _ in passes for batch in loader]


if __name__ == "__main__":
    ranks.main(resumes)
