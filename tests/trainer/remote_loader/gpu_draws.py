"""Draws from a GPU's generator: a real one, or a simulated one that torch seeds in the same way."""

import random
import secrets

import torch
from torch.utils.data import Dataset, Sampler

from tests.toys import Resumable


class SimulatedGenerator:
    """Like CUDA's, it is a seed and an offset, and starts from a seed of the system's."""

    def __init__(self):
        self.seed()

    def seed(self):
        self.manual_seed(secrets.randbits(63))

    def manual_seed(self, seed):
        self._seed, self._offset = seed, 0

    def initial_seed(self):
        return self._seed

    def get_offset(self):
        return self._offset

    def get_state(self):
        return torch.tensor([self._seed, self._offset])

    def set_state(self, state):
        self._seed, self._offset = state.tolist()

    def draw(self):
        self._offset += 4
        return random.Random(f"{self._seed} {self._offset}").random()


def simulate(patch=setattr):
    """As in torch, the generator exists once CUDA is set up, and then gets the queued seeds."""

    def init():
        if not torch.cuda.is_initialized():
            patch(torch.cuda, "default_generators", (SimulatedGenerator(),))
            for call, _ in filter(None, torch.cuda._lazy_seed_tracker.get_calls()):
                call()
            patch(torch.cuda, "is_initialized", lambda: True)

    patch(torch.cuda, "init", init)
    patch(torch.cuda, "is_initialized", lambda: False)
    for module in (torch.cuda, torch.cuda.random):
        patch(module, "device_count", lambda: 1)


def draw():
    torch.cuda.init()
    generator = torch.cuda.default_generators[0]
    if isinstance(generator, SimulatedGenerator):
        return generator.draw()
    return torch.rand((), dtype=torch.float64, device="cuda").item()


def built_on_a_node(gpu, kind, *args):
    if gpu == "simulated":
        simulate()
    torch.manual_seed(0)  # As many programs do somewhere, and every worker inherits.
    return kind(*args)


class Samples(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return draw()


class Stream(Resumable):
    def __init__(self):
        super().__init__(8)

    def sample(self, index):
        return draw()


class Shuffle(Sampler):
    def __iter__(self):
        return iter(sorted(range(20), key=lambda _: draw()))
