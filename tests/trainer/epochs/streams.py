"""Iterable datasets, and seeded passes over them."""

import torch

from tests.toys import Resumable, Sharded


class Counting(Sharded):
    """Each pass leaves a trace in the process that made it."""

    passes = 0

    def __iter__(self):
        self.passes += 1
        return ((index + 1000 * self.passes, draws) for index, draws in super().__iter__())


class Buffered(Resumable):
    """Its state forgets the samples in its buffer, as a shuffle buffer's often does."""

    def __iter__(self):
        buffer = []
        for sample in super().__iter__():
            buffer.append(sample)
            if len(buffer) > 3:
                yield buffer.pop(0)
        yield from buffer


class Buckets(Resumable):
    """Its state forgets the rare samples that it holds back, which only its last batches show."""

    def __iter__(self):
        rare = []
        for sample in super().__iter__():
            if sample[0] in (2, 3):
                rare.append(sample)
            else:
                yield sample
        yield from rare


def seeded(kind, dataset, *args, seed=0, **options):
    return kind(dataset, *args, generator=torch.Generator().manual_seed(seed), **options)


def epochs(loader, count=2):
    return [batch for _ in range(count) for batch in loader]
