"""Deals an epoch's order out to ranks and batches as torch's samplers do, from any point in it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

# What shuffles the order: a seed, a torch generator's state, or nothing.
Shuffle = int | torch.Tensor | None


@dataclass(frozen=True)
class Deal:
    """One rank's batches of what is left of an order. It stands in for the loader's samplers.

    From `offset` on, the ranks take a sample each in turn, as with DistributedSampler. So all get
    the same number, and after any number of steps they have used up a prefix of the order.
    """

    length: int
    shuffle: Shuffle
    rank: int
    replicas: int
    # None: the indices are not batched.
    batch_size: int | None
    # The sampler's `drop_last`, which cuts the order where it would be padded, and the loader's.
    drops_samples: bool = False
    drops_batch: bool = False
    # What came before this deal. Positions and places count on, so that no seed comes twice.
    offset: int = 0
    first_position: int = 0
    first_place: int = 0

    @property
    def _samples(self) -> int:
        return _groups(self.length - self.offset, self.replicas, self.drops_samples)

    @property
    def end(self) -> int:
        """The position after the last batch."""
        return self.first_position + _groups(self._samples, self.batch_size or 1, self.drops_batch)

    def indices(self) -> list[int]:
        turns = torch.arange(self._samples, device="cpu")
        # The padding wraps around to the order's start.
        spots = (turns * self.replicas + self.offset + self.rank) % max(1, self.length)
        if self.shuffle is None:
            return spots.tolist()
        generator = torch.Generator()
        if isinstance(self.shuffle, int):
            generator.manual_seed(self.shuffle)
        else:
            generator.set_state(self.shuffle.cpu())
        return torch.randperm(self.length, generator=generator, device="cpu")[spots].tolist()

    def __iter__(self) -> Iterator[Any]:
        indices, size = self.indices(), self.batch_size
        if size is None:
            return iter(indices)
        return (indices[n * size : (n + 1) * size] for n in range(self.end - self.first_position))


def _groups(count: int, size: int, drop_last: bool) -> int:
    return count // size if drop_last else -(-count // size)
