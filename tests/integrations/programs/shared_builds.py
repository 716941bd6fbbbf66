"""Ranks that build equal datasets. Each constructor and unpickling leaves a line in a file."""

import multiprocessing
import os
import subprocess
import uuid

import torch
import torch.distributed as dist

from rpcloader import RemoteDataLoader, RemoteDataset, WorkerPool
from tests.integrations.ranks import main
from tests.toys import await_file

WAYS = {
    "nothing": lambda: None,
    "our own import": lambda: __import__("rpcloader").RemoteDataLoader.__name__,
    "WORLD_SIZE": lambda: os.environ["WORLD_SIZE"],
    "RANK": lambda: int(os.getenv("RANK")),
    "a copy of the environment": lambda: int(dict(os.environ)["LOCAL_RANK"]),
    "SLURM_PROCID": lambda: int(os.environ["SLURM_PROCID"]),
    "get_rank": lambda: dist.get_rank(),
    "a program": lambda: int(subprocess.check_output("echo $RANK", shell=True)),
}


class Built:
    """Of this script, so it travels by value."""

    suffixes = frozenset([".jpg", ".png", ".gif", ".bmp", ".tif", ".webp"])  # In any order.

    def __init__(self, read=None):
        self.build, self.epoch, self.read = uuid.uuid4().hex, 0, read and read()

    def __len__(self):
        return 2

    def __getitem__(self, _):
        return self.build, self.read, self.epoch, int(os.environ["RANK"]), dist.get_rank(), self


class Plain(Built):
    def __reduce__(self):
        return Plain, ()


class Sharded:
    def __init__(self):
        self.shard = multiprocessing.Value("i", 0)

    def set_shard(self, shard):
        self.shard.value = shard

    def __getitem__(self, _):
        return self.shard.value


def first_sample(dataset, pool):
    loader = RemoteDataLoader(dataset, None, collate_fn=lambda sample: sample, workers=pool)
    *sample, itself = next(iter(loader))
    assert isinstance(itself, Built)
    dist.barrier()  # So that each rank's replica is there until the other has its own.
    return sample


def meet(folder):
    (folder / f"building {dist.get_rank()}").touch()
    for rank in range(dist.get_world_size()):
        await_file(folder / f"building {rank}")


def scenarios(job):
    os.environ["SLURM_PROCID"] = str(job.rank)
    with WorkerPool(job.nodes[0], verify=False) as pool:
        for name, read in WAYS.items():
            yield name, first_sample(RemoteDataset(pool, Built, read), pool)
        for name, seed in ("seeded alike", 7), ("seeded by rank", job.rank):
            torch.manual_seed(seed)
            drawing = RemoteDataset(pool, Built, lambda: torch.rand(()).item())
            yield name, first_sample(drawing, pool)
        yield "plain", first_sample(Plain(), pool)
        yield (
            "waiting",
            first_sample(RemoteDataset(pool, Built, lambda f=job.folder: meet(f)), pool),
        )

        first, second = RemoteDataset(pool, Built), RemoteDataset(pool, Built)
        yield "again", [first_sample(each, pool)[0] for each in (first, second)]
        first.epoch = 10 + job.rank
        yield "changed", first_sample(first, pool)

        shards = RemoteDataset(pool, Sharded)
        dist.barrier()
        shards.set_shard(job.rank)
        dist.barrier()
        yield "shared memory", shards[0]

        labels = job.folder / "labels"
        if job.rank == 0:
            labels.write_text("old")
            first = RemoteDataset(pool, Built, labels.read_text)
            labels.write_text("new")
        dist.barrier()
        yield "prepared", first_sample(RemoteDataset(pool, Built, labels.read_text), pool)

        if job.rank == 1:
            await_file(job.folder / "built")
        survivor = RemoteDataset(pool, Built)
        (job.folder / "built").touch()
        dist.barrier()
        built = survivor.build
        if job.rank == 0:
            pool.close()
        dist.barrier()
        yield "survivor", (built, job.rank and next(iter(RemoteDataLoader(survivor, None)))[0])


if __name__ == "__main__":
    main(scenarios)
