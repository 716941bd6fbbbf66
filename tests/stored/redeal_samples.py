"""Writes mid-epoch states for another world size: `python redeal_samples.py FORMAT FILE`.

Run it with a release that writes that version of the format, and never over samples that exist.
"""

import random
import sys
from itertools import chain, islice

import numpy as np
import torch
from torch.utils.data import DistributedSampler
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from rpcloader import RemoteDataLoader, WorkerPool

LENGTH, EPOCH, SEED, STEPS = 47, 3, 5, 2
# The saved world size, its sampler's class or None for shuffle=True, and the world size after.
LOADERS = {
    "3 to 2": (3, DistributedSampler, 2),
    "3 to 2, stateful": (3, StatefulDistributedSampler, 2),
    "2 to 1": (2, DistributedSampler, 1),
    "1 to 2": (1, None, 2),
}


class Drawing:
    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        return index, torch.rand(()).item(), np.random.rand(), random.random()


def rank_zero(pool, world_size, kind, batch_size=2, **options):
    torch.manual_seed(SEED)
    sampler = kind and kind(range(LENGTH), world_size, 0, seed=SEED)
    if sampler:
        sampler.set_epoch(EPOCH)
    options |= {"collate_fn": list, "workers": pool}
    return RemoteDataLoader(Drawing(), batch_size, not sampler, sampler, **options)


def after_steps(loader, state=None):
    loader.load_state_dict(state or {})
    list(islice(loader, STEPS))
    return loader.state_dict()


def version_1(pool):
    return {
        name: {
            "state": after_steps(rank_zero(pool, world_size, kind)),
            "order": [sample[0] for sample in chain(*rank_zero(pool, 1, kind))],
        }
        for name, (world_size, kind, _) in LOADERS.items()
    }


def version_2(pool):
    """From 3 ranks with batches of 2, and then 2 ranks with batches of 3."""
    first, second, alone = (
        {"world_size": world_size, "batch_size": size, "seeding": "sample"}
        for world_size, size in [(3, 2), (2, 3), (1, 8)]
    )
    state = after_steps(rank_zero(pool, kind=DistributedSampler, **first))
    state = after_steps(rank_zero(pool, kind=DistributedSampler, **second), state)
    whole = list(chain(*rank_zero(pool, kind=DistributedSampler, **alone)))
    return {"state": state, "rest": whole[2 * STEPS * 6 :]}


if __name__ == "__main__":
    with WorkerPool("local") as pool:
        torch.save({"1": version_1, "2": version_2}[sys.argv[1]](pool), sys.argv[2])
