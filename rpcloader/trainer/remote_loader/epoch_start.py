"""Numbers and seeds a loader's epochs, drawing from the trainer's generators just as torch does."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch.utils.data import IterableDataset

from rpcloader.torch_compat import torch_internals
from rpcloader.torch_compat.lengths import length_of
from rpcloader.torch_compat.seeding import derive_seed
from rpcloader.trainer.epochs import rng_states
from rpcloader.trainer.epochs.checkpoint_format import Draws, State
from rpcloader.trainer.epochs.dealing import Deal
from rpcloader.trainer.epochs.epoch_indices import EpochIndices
from rpcloader.trainer.epochs.map_style.generator_keys import GeneratorKeys
from rpcloader.trainer.epochs.map_style.plan import MapPlan
from rpcloader.trainer.epochs.places import Places
from rpcloader.trainer.epochs.sampling import Loader, Samplers, Seeding, whole_number
from rpcloader.trainer.epochs.stream_cursor import (
    BatchFeed,
    StreamCursor,
    StreamPlan,
    StreamProgress,
)

TORCH_PREFETCH_FACTOR = 2
_DEFAULT_STREAM_DEPTH = 4


class EpochOptions(NamedTuple):
    """Those that torch's loader lacks."""

    lookahead: int | None
    skip_errors: int
    seeding: Seeding
    trust_state: bool
    # The loader whose `len()` the training loop sees.
    measured: Loader


@dataclass
class EpochSeeds:
    """With a batch's position and indices, these decide the nodes' draws."""

    next_epoch: int = 0
    # Drawn for each epoch, or just once if the workers are persistent.
    base_seed: int | None = None
    keys: GeneratorKeys = field(default_factory=GeneratorKeys)
    # A run that began under state format 2 or earlier goes on with the batches that it would have
    # had then, so it keeps that format's seeds, and its way of drawing from the sampler.
    has_old_seeding: bool = False
    # A copy of the generator as it was just before it gave the base seed.
    source_of_base_seed: torch.Generator | None = None

    def draw_base_seed(self, loader: Loader) -> bool:
        """False if the last one stays."""
        if loader.persistent_workers and self.base_seed is not None:
            return False
        generator = loader.generator or torch.default_generator
        self.source_of_base_seed = torch.Generator(generator.device).set_state(
            generator.get_state()
        )
        self.base_seed = rng_states.draw_seed(loader.generator)
        return True


def new_indices(
    loader: Loader,
    samplers: Samplers,
    seeding: Seeding,
    seeds: EpochSeeds,
    saved: Draws | None,
) -> EpochIndices:
    """A resumed epoch keeps the seeding that it began with, so that its rest is exact."""
    deal = Deal(**saved["deal"]) if saved and saved["deal"] else None
    if saved:
        seeding = saved["seeding"]
    elif seeding == "auto" and seeds.has_old_seeding:
        seeding = "batch"
    places = None
    if seeding == "sample":
        batched = loader.batch_sampler is not None
        rank, ranks, run = _share_of_order(samplers)
        if seeds.has_old_seeding:
            rank, ranks = samplers.rank()
        places = Places(
            rank, ranks, run if batched else 1, batched, deal.first_place if deal else 0
        )
    indices = EpochIndices(samplers, seeding, places, deal)
    if saved and saved["generator_keys"] is not None:
        indices.generator_keys = dict(saved["generator_keys"])
    return indices


def _share_of_order(samplers: Samplers) -> tuple[int, int, int]:
    """The sampler's rank, its number of ranks, and how many samples each takes in its turn.

    The process's own rank won't do, as ranks that share a model have one share between them.
    """
    for sampler in samplers.all:
        # Accelerate's BatchSamplerShard gives each rank a whole batch in turn, or a slice of one.
        ranks, size = whole_number(sampler, "num_processes"), whole_number(sampler, "batch_size")
        if ranks and size:
            run = size // ranks if whole_number(sampler, "split_batches") else size
            return whole_number(sampler, "process_index") or 0, ranks, run
        if ranks := whole_number(sampler, "num_replicas"):
            return whole_number(sampler, "rank") or 0, ranks, 1
    return 0, 1, 1


def start_sampler(loader: Loader, indices: EpochIndices, seeds: EpochSeeds) -> None:
    """In torch's order, which calls iter() a second time whenever it starts workers."""
    indices.start()
    has_workers = loader.num_workers and not seeds.has_old_seeding
    if seeds.draw_base_seed(loader) and (has_workers or loader.persistent_workers):
        indices.start()


def epoch_length(loader: Loader, samplers: Samplers) -> int | None:
    """torch doesn't ask, so a `__len__` that shuffles must not move the generators."""
    before = samplers.generators.states()
    length = length_of(loader)
    samplers.generators.set_states(before)
    return length


def map_plan(
    loader: Loader, samplers: Samplers, seeds: EpochSeeds, options: EpochOptions, length: int | None
) -> MapPlan:
    assert seeds.base_seed is not None
    return MapPlan(
        seeds.base_seed,
        seeds.next_epoch,
        samplers.rank()[0],
        batched=loader.batch_sampler is not None,
        persistent=loader.persistent_workers,
        has_old_seeding=seeds.has_old_seeding,
        lookahead=options.lookahead,
        prefetch_factor=loader.prefetch_factor,
        in_order=loader.in_order,
        timeout_s=loader.timeout,
        skip_errors=options.skip_errors,
        length=length,
        torch_lookahead=(loader.prefetch_factor or TORCH_PREFETCH_FACTOR) * loader.num_workers,
    )


def start_streams(
    loader: Loader,
    seeds: EpochSeeds,
    options: EpochOptions,
    last_epoch: StreamProgress | None,
    loaded: State | None,
) -> StreamProgress:
    """Where each stream starts: at a checkpoint's position, or at the beginning of a new pass.

    For a map-style dataset they are torch's own workers, and the base seed has been drawn already.
    """
    is_iterable = isinstance(loader.dataset, IterableDataset)
    saved = loaded["streams"] if loaded else None
    feed = None if is_iterable else BatchFeed()
    cursors = [StreamCursor.load(cursor) for cursor in saved["cursors"]] if saved else []
    if saved and saved["under_way"]:
        plan = _stream_plan(loader, seeds, options, saved["shared_seed"])
        return StreamProgress(plan, cursors, saved["turn"], feed=feed)
    shared_seed = _draw_stream_seeds(loader, seeds) if is_iterable else None
    plan = _stream_plan(loader, seeds, options, shared_seed)
    progress = StreamProgress(plan, [StreamCursor() for _ in range(plan.count)], feed=feed)
    if saved:
        last_plan = replace(plan, number=plan.number - 1, shared_seed=saved["shared_seed"])
        last_epoch = StreamProgress(last_plan, cursors)
    if plan.continued and last_epoch and len(last_epoch.cursors) == plan.count:
        for index, (cursor, last) in enumerate(
            zip(progress.cursors, last_epoch.cursors, strict=True)
        ):
            cursor.persistent_state, cursor.is_loaded = last.persistent_state, last.is_loaded
            cursor.abandoned = last_epoch.abandoned_passes(index)
            # Without workers, torch's draws would follow the trainer's generators in each epoch.
            if not loader.persistent_workers or (seeds.has_old_seeding and not last.ended):
                cursor.reseed = derive_seed(plan.base_seed, seeds.next_epoch, index)
    return progress


def _draw_stream_seeds(loader: Loader, seeds: EpochSeeds) -> int | None:
    """Returns the seed that all streams of a DataPipe share."""
    is_datapipe = torch_internals.is_datapipe(loader.dataset)
    shared_seed = torch_internals.draw_datapipe_seed(loader.generator) if is_datapipe else None
    if seeds.draw_base_seed(loader) and is_datapipe and loader.num_workers:
        torch_internals.draw_datapipe_seed(loader.generator)  # As torch does, unused.
    return shared_seed


def _stream_plan(
    loader: Loader, seeds: EpochSeeds, options: EpochOptions, shared_seed: int | None
) -> StreamPlan:
    assert seeds.base_seed is not None
    is_iterable, persists = isinstance(loader.dataset, IterableDataset), loader.persistent_workers
    # What a persistent worker has prefetched of an abandoned epoch bears on its next one.
    follows_torch = persists and not seeds.has_old_seeding
    usual_depth = TORCH_PREFETCH_FACTOR if follows_torch else _DEFAULT_STREAM_DEPTH
    return StreamPlan(
        streams=loader.num_workers if is_iterable else max(1, loader.num_workers),
        base_seed=seeds.base_seed,
        depth=loader.prefetch_factor or usual_depth,
        shared_seed=shared_seed,
        continued=persists or (is_iterable and not loader.num_workers),
        in_order=loader.in_order or not is_iterable,
        timeout_s=loader.timeout,
        number=seeds.next_epoch,
        trusts_state=options.trust_state,
        torch_depth=loader.prefetch_factor or TORCH_PREFETCH_FACTOR,
    )
