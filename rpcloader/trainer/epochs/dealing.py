"""How an epoch's order is shared among the ranks, and where a rank's samples stand in it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from rpcloader.torch_compat.lengths import length_of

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
    # None means that the indices are not batched.
    batch_size: int | None
    # The sampler's `drop_last`, which cuts the order instead of padding it, and the loader's.
    drops_samples: bool = False
    drops_batch: bool = False
    # The samples, batches and places before this deal. Counting on keeps seeds from repeating.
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


@dataclass(frozen=True)
class Places:
    """Numbers a rank's samples across all ranks, for the seeds of `seeding="sample"`.

    The ranks take turns, `run` places each, so no two samples get one place. If the sampler deals
    in the same way, a sample's place is its position in the order that a single rank would read.
    """

    rank: int
    world_size: int
    run: int
    batched: bool
    # The places below this one were used before the epoch was dealt out again.
    first: int = 0

    def of(self, indices: Any, samples_before: int) -> Sequence[int]:
        """Returns the places of the batch that comes after that many of this rank's samples."""
        count = _count(indices) if self.batched else 1
        first = self._place(samples_before)
        if self.run == 1:
            return range(first, first + count * self.world_size, self.world_size)
        return [self._place(samples_before + n) for n in range(count)]

    def _place(self, sample: int) -> int:
        turn, within = divmod(sample, self.run)
        return self.first + (turn * self.world_size + self.rank) * self.run + within


def _count(indices: Any) -> int:
    if (length := length_of(indices)) is not None:
        return length
    # A dataset's `__getitems__` may take any key, such as a slice.
    return sum(1 for _ in indices) if isinstance(indices, Iterable) else 1
