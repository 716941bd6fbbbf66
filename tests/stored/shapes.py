"""The user's code of the stored samples. They hold its name and its source, so it never changes."""

import random

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

SETTINGS = {"scale": 1}
UNSET = object()


def adjust(value):
    return value


def draws():
    return torch.tensor([torch.rand(()), np.random.rand(), random.random()], dtype=torch.float64)


def make_offset(amount):
    return lambda value: value + amount


def jitter(dataset):
    dataset.noise = draws()


class Marked(torch.Tensor):
    pass


class Table(Dataset):
    def __init__(self, weights, labels, default=UNSET):
        self.weights, self.labels, self.has_default = weights, labels, default is not UNSET
        self.built_with, self.noise, self.epoch, self.shift, self.spare = draws(), None, 0, 0, 0

    def set_epoch(self, epoch):
        self.epoch, self.epoch_draws = epoch, draws()

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        value = adjust(self.weights[index] * SETTINGS["scale"] + self.shift)
        facts = [self.epoch, int(self.has_default), int(hasattr(self, "spare"))]
        earlier = [self.built_with, self.noise, getattr(self, "epoch_draws", None)]
        earlier = [each for each in earlier if each is not None]
        return value, int(self.labels[index]), torch.tensor(facts), torch.cat(earlier), draws()


class Passes(IterableDataset):
    """Its batches hold each kind of object whose pickle goes into a stream's checksum."""

    def __init__(self):
        self.passes = torch.zeros(1)

    def __iter__(self):
        self.passes = self.passes + 1
        info = get_worker_info()
        for index in range(info.id, 12, info.num_workers) if info else range(12):
            yield {"index": index, "pass": self.passes.clone(), "draws": draws()}


class ResumablePasses(Passes):
    done = 0

    def __iter__(self):
        for sample in list(super().__iter__())[self.done :]:
            self.done += 1
            yield sample | {"draws": draws()}
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


def collate_every_kind(samples):
    stacked = {
        key: torch.utils.data.default_collate([s[key] for s in samples]) for key in samples[0]
    }
    marked = stacked["draws"].as_subclass(Marked)
    marked.origin = "stream"
    others = [stacked["draws"].numpy(), marked, stacked["index"].to_sparse(), "text"]
    return stacked, others
