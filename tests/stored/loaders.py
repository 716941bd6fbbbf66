"""The loaders whose states and draws are stored."""

import importlib
import random

import numpy as np
import torch
from torch.utils.data import DistributedSampler, WeightedRandomSampler

from rpcloader import RemoteDataLoader, RemoteDataset


def table(shapes):
    return shapes.Table(torch.arange(12.0), list(range(12)))


def stream_loader(shapes, workers, kind="Passes", **options):
    dataset = getattr(shapes, kind)()
    return RemoteDataLoader(
        dataset, 2, collate_fn=shapes.collate_every_kind, workers=workers, **options
    )


def augmenting(options=lambda more: {}, dataset=lambda more, workers: more.Augmenting()):
    """Both functions are given the module `drawing_shapes`."""

    def make(shapes, workers):
        more = importlib.import_module("drawing_shapes")
        chosen = options(more)
        if "batch_sampler" not in chosen:
            chosen = {"batch_size": 2, "shuffle": "sampler" not in chosen} | chosen
        return RemoteDataLoader(dataset(more, workers), workers=workers, **chosen)

    return make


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
    "one stream": lambda shapes, workers: stream_loader(shapes, workers),
    "persistent streams with a state": lambda shapes, workers: stream_loader(
        shapes, workers, "ResumablePasses", num_workers=2, persistent_workers=True
    ),
    "held generators, on the pool": augmenting(dataset=lambda more, _: more.HoldsGenerators()),
    "held generators, skipping": augmenting(
        lambda _: {"skip_errors": 1}, lambda more, _: more.HoldsGenerators(5)
    ),
    "torch's workers": augmenting(lambda _: {"num_workers": 2}, lambda more, _: more.Counting()),
}

# A new run of these does not repeat, so they have samples only up to version 2 of the state.
EARLIER_LOADERS = {
    "held generators": augmenting(),
    "worker_init_fn": augmenting(
        lambda more: {"num_workers": 2, "worker_init_fn": more.seed_by_id}
    ),
    "own generator": augmenting(lambda _: {"generator": torch.Generator().manual_seed(3)}),
    "by sample": augmenting(lambda _: {"seeding": "sample"}),
    "by sample, rank 1 of 2": augmenting(
        lambda _: {
            "seeding": "sample",
            "batch_size": 1,
            "sampler": DistributedSampler(range(12), 2, 1),
        }
    ),
    "weighted": augmenting(lambda _: {"sampler": WeightedRandomSampler([1] * 12, 12)}),
    "eager batch sampler": augmenting(
        lambda more: {"num_workers": 2, "batch_sampler": more.EagerBatches()}
    ),
    "stateful sampler": augmenting(lambda more: {"sampler": more.KeepsItsPlace()}),
    "skipping": augmenting(lambda _: {"skip_errors": 1}, lambda more, _: more.Augmenting(5)),
    "handle": augmenting(dataset=lambda more, workers: RemoteDataset(workers, more.Augmenting)),
    "handle whose constructor draws": lambda shapes, workers: RemoteDataLoader(
        RemoteDataset(workers, shapes.Table, torch.arange(12.0), list(range(12))), 2, True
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
