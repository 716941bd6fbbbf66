"""Training programs with the usual ways to seed, and the usual state in their workers."""

import os
import random
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torch.utils.data import Dataset, DistributedSampler, get_worker_info

from tests.toys import draws

LENGTH = 18


def rank():
    return int(os.environ["RANK"])


def own_generator(seed):
    get_worker_info().dataset.held = np.random.default_rng(seed)


WORKER_INIT_FNS = {
    "none": None,
    "fixed": lambda _: torch.manual_seed(42),
    "by id": np.random.seed,
    "by rank": lambda worker: random.seed(f"{torch.initial_seed()} {rank()} {worker}"),
    "own, from the worker's seed": lambda _: own_generator(get_worker_info().seed),
    "own, fixed": own_generator,
}
HELD_SEEDS = {
    "fixed": lambda epoch: 0,
    "by rank": lambda epoch: rank(),
    "by epoch": lambda epoch: epoch,
}
# Each is given the loader's generator and the epoch, before each pass.
RESEEDINGS = {
    "never": lambda generator, epoch: None,
    "alike": lambda generator, epoch: (generator or torch).manual_seed(5),
    "by epoch": lambda generator, epoch: (generator or torch).manual_seed(epoch // 2),
}
ORDERS = {
    "in order": dict,
    "shuffled": lambda: {"shuffle": True},
    "data parallel": lambda: {"sampler": DistributedSampler(range(LENGTH), 2, rank())},
    "model parallel": lambda: {"sampler": DistributedSampler(range(LENGTH), 1, 0)},
    "its own, eager": lambda: {"sampler": Eager()},
}
STATES = ["none", "counter", "late generator", "own shard", "in collate_fn"]


class Eager:
    def __len__(self):
        return LENGTH

    def __iter__(self):
        return iter(torch.randperm(LENGTH).tolist())


class Samples(Dataset):
    def __init__(self, state):
        self.state, self.held, self.count, self.late = state, None, 0, None

    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        info, from_state = get_worker_info(), 0
        if self.state == "counter":
            from_state = self.count = self.count + 1
        elif self.state == "late generator":
            self.late = self.late or random.Random(info.id)
            from_state = self.late.random()
        elif self.state == "own shard":
            from_state, self.count = info.id + self.count * info.num_workers, self.count + 1
        return [index, *draws().tolist(), self.held.random(), from_state]


class Counting:
    calls = 0

    def __call__(self, samples):
        self.calls += 1
        return [[*sample[:-1], self.calls] for sample in samples]


@dataclass
class Program:
    num_workers: int = 2
    batch_size: int = 2
    order: str = "in order"
    reseeding: str = "never"
    init: str = "none"
    held: str = "fixed"
    state: str = "none"
    persistent: bool = False
    has_generator: bool = False
    seeds_by_rank: bool = False
    # How many batches of the first pass the loop takes. None: all.
    first_pass: int | None = None

    def loader(self, kind, **options):
        torch.manual_seed(rank() if self.seeds_by_rank else 0)
        dataset = Samples(self.state)
        dataset.held = np.random.default_rng(HELD_SEEDS[self.held](0))
        return kind(
            dataset,
            self.batch_size,
            num_workers=self.num_workers,
            collate_fn=Counting() if self.state == "in collate_fn" else list,
            worker_init_fn=WORKER_INIT_FNS[self.init],
            generator=torch.Generator().manual_seed(torch.initial_seed())
            if self.has_generator
            else None,
            persistent_workers=self.persistent,
            **ORDERS[self.order](),
            **options,
        )

    def passes(self, loader, epochs=range(3)):
        """The samples of each."""
        seen = []
        for epoch in epochs:
            RESEEDINGS[self.reseeding](loader.generator, epoch)
            if not self.persistent:  # torch's persistent workers would not hear of it.
                loader.dataset.held = np.random.default_rng(HELD_SEEDS[self.held](epoch))
            iterator = iter(loader)
            torch.rand(1)  # As a model's set-up may, between iter() and the first batch.
            batches = islice(iterator, None if epoch else self.first_pass)
            seen.append([sample for batch in batches for sample in batch])
        return seen
