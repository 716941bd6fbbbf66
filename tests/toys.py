"""Datasets for tests. They reach the nodes as source, like any user's."""

import io
import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import Dataset, DistributedSampler, IterableDataset, get_worker_info

# Floats in a sample that make a batch too large to travel inside a control message.
BULKY = 32 << 10


def draws():
    return torch.tensor([torch.rand(()), np.random.rand(), random.random()], dtype=torch.float64)


def first_time(marker):
    """True for just one caller, in any process."""
    try:
        Path(marker).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def log_line(path, *words):
    with open(path, "a") as log:
        print(*words, file=log)


def read_log(path):
    return [line.split() for line in Path(path).read_text().splitlines()] if path.exists() else []


def await_file(path):
    while not os.path.exists(path):
        time.sleep(0.01)


def die(number=signal.SIGKILL):
    os.kill(os.getpid(), number)


class Numbers(Dataset):
    """Sample i is (i, `width` floats equal to i), after `hook(i)`."""

    classes = ("even", "odd")

    def __init__(self, length=40, width=2, hook=None):
        self.length, self.width, self.hook = length, width, hook

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        index = range(self.length)[index]
        if self.hook:
            self.hook(index)
        return index, torch.full((self.width,), float(index))


class Augmented(Numbers):
    def __getitem__(self, index):
        return *super().__getitem__(index), draws()


class Made(Dataset):
    """Sample i is `make(i)`."""

    def __init__(self, length, make):
        self.length, self.make = length, make

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


class Sharded(IterableDataset):
    """Yields (i, random draws) for its worker's share of range(length), after `hook(i)`."""

    def __init__(self, length=50, hook=None):
        self.length, self.hook = length, hook

    def indices(self):
        info = get_worker_info()
        return range(info.id, self.length, info.num_workers) if info else range(self.length)

    def sample(self, index):
        if self.hook:
            self.hook(index)
        return index, draws()

    def __iter__(self):
        return map(self.sample, self.indices())


class Resumable(Sharded):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.done = 0

    def __iter__(self):
        for index in self.indices()[self.done :]:
            self.done += 1
            yield self.sample(index)
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class CountsEpochs(DistributedSampler):
    def __iter__(self):
        yield from super().__iter__()
        self.epoch += 1


def through_a_file(state, map_location=None):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), map_location, weights_only=True)


def indices_of(batches):
    return [index for batch in batches for index in batch[0].tolist()]


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
