"""What the nodes import for these tests, which is quick as long as torchvision is not among it."""

import os
import secrets
import signal
import time

import numpy as np
import torch

from rpcloader.cache.function import cached

OFFSET = 0


def shifted(index):
    return index + OFFSET


@cached
def load(run, index):
    """With a mark that shows which computation this is the result of."""
    return shifted(index), time.time_ns()


class Loading:
    def __init__(self, function, length=8):
        self.function, self.length, self.run = function, length, secrets.token_hex()

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.function(self.run, index)


def plain_load(run, index):
    return shifted(index), 0


class Scaled:
    """Uses the cache in its constructor, and so in the template."""

    def __init__(self):
        self.scales = np.ones(10_000)
        self.first = self.load(0)

    @cached
    def load(self, index):
        return self.scales[index].item()

    def rescale(self, scale):
        self.scales[:] = scale

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.load(index)


class Epochs:
    def __init__(self, ignore):
        self.epoch, self.ignore, self.run = 0, ignore, secrets.token_hex()

    def read(self, index):
        return index

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return cached(self.read, ignore=self.ignore)(index)


@cached
def bulky(run, index):
    # The cache notes a look for a file, so only the call that may die takes one.
    if index == 3 and os.path.exists(f"{run}.die"):
        os.unlink(f"{run}.die")
        os.kill(os.getpid(), signal.SIGKILL)
    return torch.full((100_000,), index, dtype=torch.uint8)


WRAPPED = {
    "decorated": load,
    "wrapped": cached(plain_load),
    "lambda": cached(lambda *args: plain_load(*args)),
}
