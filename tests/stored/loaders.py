"""The loaders whose states and draws are stored."""

import random

import numpy as np
import torch
from torch.utils.data import DistributedSampler

from rpcloader import RemoteDataLoader


def table(shapes):
    return shapes.Table(torch.arange(12.0), list(range(12)))


def stream_loader(shapes, workers, kind="Passes", **options):
    dataset = getattr(shapes, kind)()
    return RemoteDataLoader(
        dataset, 2, collate_fn=shapes.collate_every_kind, workers=workers, **options
    )


LOADERS = {
    "shuffled": lambda shapes, workers: RemoteDataLoader(table(shapes), 2, True, workers=workers),
    "unbatched": lambda shapes, workers: RemoteDataLoader(table(shapes), None, workers=workers),
    "persistent": lambda shapes, workers: RemoteDataLoader(
        table(shapes), 2, True, persistent_workers=True, workers=workers
    ),
    "rank 1 of 2": lambda shapes, workers: RemoteDataLoader(
        table(shapes), sampler=DistributedSampler(range(12), 2, 1), workers=workers
    ),
    "streams": lambda shapes, workers: stream_loader(shapes, workers, num_workers=2),
    "persistent streams": lambda shapes, workers: stream_loader(
        shapes, workers, num_workers=2, persistent_workers=True
    ),
    "streams with a state": lambda shapes, workers: stream_loader(
        shapes, workers, "ResumablePasses", num_workers=2
    ),
}


def seed(number):
    torch.manual_seed(number)
    np.random.seed(number)
    random.seed(number)


def epochs(loader, count):
    """Of a stream's batch only the plain part, which loads under weights_only."""
    batches = [batch for _ in range(count) for batch in loader]
    return [batch[0] if isinstance(batch[0], dict) else batch for batch in batches]
