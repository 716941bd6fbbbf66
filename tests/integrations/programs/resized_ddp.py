"""A run that saves rank 0's state, and runs that go on from those that other world sizes saved."""

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler

from rpcloader import RemoteDataLoader, WorkerPool
from tests.integrations import ranks
from tests.toys import Made
from tests.trainer.remote_loader.drawing import sample

LENGTH, EPOCHS, SAVED_AT = 47, 2, 2
BATCH_SIZES = {3: 2, 1: 5, 2: 3}


def run(job, pool, name, checkpoint=None):
    torch.manual_seed(0)
    dataset, model = Made(LENGTH, sample), torch.nn.Linear(1, 1)
    if job.world_size > 1:
        model = DistributedDataParallel(model)
    sampler = DistributedSampler(dataset, job.world_size, job.rank)
    options = {"collate_fn": list, "seeding": "sample", "workers": pool}
    loader = RemoteDataLoader(dataset, BATCH_SIZES[job.world_size], sampler=sampler, **options)
    if checkpoint:
        loader.load_state_dict(torch.load(checkpoint, weights_only=True))
    epochs = [[] for _ in range(EPOCHS)]
    for epoch, batches in enumerate(epochs):
        sampler.set_epoch(epoch)
        for batch in loader:
            batches.append(batch)
            model(torch.ones(1)).sum().backward()  # Hangs if another rank has no such step.
            if (job.rank, epoch, len(batches)) == (0, 0, SAVED_AT):
                torch.save(loader.state_dict(), job.folder / f"{name}.pt")
    return name, epochs


def runs(job):
    earlier = [path for path in job.folder.parent.glob("*/*.pt") if path.parent != job.folder]
    with WorkerPool(job.nodes[0]) as pool:
        yield run(job, pool, str(job.world_size))
        for path in sorted(earlier):
            yield run(job, pool, f"{path.stem} to {job.world_size}", path)


if __name__ == "__main__":
    ranks.main(runs)
