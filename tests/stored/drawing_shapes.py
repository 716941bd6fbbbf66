"""More user code for the stored states. Their batches depend on it, so it never changes."""

import random

import numpy as np
import torch
from torch.utils.data import Dataset, get_worker_info


class Augmenting(Dataset):
    """Draws from the global generators, from its own, and from the worker's seed."""

    def __init__(self, bad_index=None):
        self.seeded, self.unseeded, self.bad_index = (
            np.random.default_rng(1),
            random.Random(),
            bad_index,
        )

    def __len__(self):
        return 12

    def __getitem__(self, index):
        if index == self.bad_index:
            raise ValueError("a corrupt file")
        drawn = [torch.rand(()), np.random.rand(), random.random()]
        drawn += [self.seeded.random(), self.unseeded.random(), get_worker_info().seed % 1000]
        return index, torch.tensor(drawn, dtype=torch.float64)


def seed_by_id(worker):
    np.random.seed(worker)


class EagerBatches:
    """Each call of `iter()` shuffles at once, so the number of calls decides the order."""

    def __len__(self):
        return 6

    def __iter__(self):
        return iter(torch.randperm(12).view(6, 2).tolist())


class KeepsItsPlace:
    epoch = place = 0

    def __len__(self):
        return 12

    def __iter__(self):
        order = np.random.default_rng(self.epoch).permutation(12).tolist()
        while self.place < 12:
            self.place += 1
            yield order[self.place - 1]
        self.epoch, self.place = self.epoch + 1, 0

    def state_dict(self):
        return {"epoch": self.epoch, "place": self.place}

    def load_state_dict(self, state):
        vars(self).update(state)


class HoldsGenerators(Augmenting):
    def __getitem__(self, index):
        index, drawn = super().__getitem__(index)
        return index, drawn[:-1]


class Counting(Dataset):
    """Depends on its worker, and on what that has loaded before."""

    calls = 0

    def __len__(self):
        return 12

    def __getitem__(self, index):
        self.calls += 1
        return index, torch.tensor([torch.rand(()), get_worker_info().id, self.calls])
