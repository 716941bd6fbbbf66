"""`seeding="sample"`: where a rank's samples stand in the epoch's order over all ranks."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from rpcloader.torch_compat.lengths import length_of


@dataclass(frozen=True)
class Places:
    """The ranks take turns, `run` places each, so no two get one place whatever they sample.

    DistributedSampler deals in runs of 1, and Accelerate in runs of a batch. For those, a place is
    the position in the order that a single rank would go through.
    """

    rank: int
    world_size: int
    run: int
    batched: bool
    # The places below it were used before the epoch was dealt out again.
    first: int = 0

    def of(self, indices: Any, samples_before: int) -> Sequence[int]:
        """For the batch that comes after that many of this rank's samples."""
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
