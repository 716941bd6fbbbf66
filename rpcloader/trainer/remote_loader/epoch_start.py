"""Numbers and seeds a loader's epochs, drawing from the trainer's generators just as torch does."""

from dataclasses import dataclass, field, replace

import torch
from torch.utils.data import IterableDataset

from rpcloader.torch_compat import torch_internals
from rpcloader.torch_compat.lengths import length_of
from rpcloader.torch_compat.seeding import derive_seed
from rpcloader.trainer.epochs import rng_states
from rpcloader.trainer.epochs.checkpoint_format import Draws, State
from rpcloader.trainer.epochs.dealing import Deal, Places
from rpcloader.trainer.epochs.epoch_indices import EpochIndices
from rpcloader.trainer.epochs.loader_options import LoaderFields
from rpcloader.trainer.epochs.map_style.generator_keys import GeneratorKeys
from rpcloader.trainer.epochs.map_style.plan import MapPlan
from rpcloader.trainer.epochs.sampling import Loader, Samplers, Seeding
from rpcloader.trainer.epochs.stream_cursor import (
    BatchFeed,
    StreamCursor,
    StreamPlan,
    StreamProgress,
)

TORCH_PREFETCH_FACTOR = 2
_DEFAULT_STREAM_DEPTH = 4


@dataclass
class EpochSeeds:
    """The values that decide the nodes' random draws, with a batch's position and indices."""

    next_epoch: int = 0
    # The base seed is drawn for each epoch, or just once if the workers are persistent.
    base_seed: int | None = None
    keys: GeneratorKeys = field(default_factory=GeneratorKeys)
    # A run that began under state format 2 or earlier goes on with the batches that it would have
    # had then, so it keeps that format's seeds, and its way of drawing from the sampler.
    has_old_seeding: bool = False
    # A copy of the generator as it was just before it gave the base seed.
    source_of_base_seed: torch.Generator | None = None

    def draw_base_seed(self, loader: Loader) -> bool:
        """Returns False if the workers are persistent and keep the last epoch's seed."""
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
    """Sets up an epoch's indices. A resumed epoch keeps the seeding that it began with."""
    deal = Deal(**saved["deal"]) if saved and saved["deal"] else None
    if saved:
        seeding = saved["seeding"]
    elif seeding == "auto" and seeds.has_old_seeding:
        seeding = "batch"
    places = None
    if seeding == "sample":
        batched = loader.batch_sampler is not None
        rank, ranks, run = samplers.share()
        if seeds.has_old_seeding:
            rank, ranks = samplers.rank()
        places = Places(
            rank, ranks, run if batched else 1, batched, deal.first_place if deal else 0
        )
    indices = EpochIndices(samplers, seeding, places, deal)
    if saved and saved["generator_keys"] is not None:
        indices.generator_keys = dict(saved["generator_keys"])
    return indices


def start_sampler(loader: Loader, indices: EpochIndices, seeds: EpochSeeds) -> None:
    """Starts the sampler as torch does, which calls iter() again whenever it starts workers."""
    indices.start()
    has_workers = loader.num_workers and not seeds.has_old_seeding
    if seeds.draw_base_seed(loader) and (has_workers or loader.persistent_workers):
        indices.start()


def epoch_length(loader: Loader, samplers: Samplers) -> int | None:
    """Returns `len(loader)`. torch doesn't call that, so it must not move the generators."""
    before = samplers.generators.states()
    length = length_of(loader)
    samplers.generators.set_states(before)
    return length


def map_plan(
    loader: Loader, samplers: Samplers, seeds: EpochSeeds, options: LoaderFields, length: int | None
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
    options: LoaderFields,
    last_epoch: StreamProgress | None,
    loaded: State | None,
) -> StreamProgress:
    """Places each stream at a checkpoint's position, or at the beginning of a new pass.

    A map-style dataset's streams are torch's own workers, and its base seed is already drawn.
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
    if saved:
        last_plan = replace(plan, number=plan.number - 1, shared_seed=saved["shared_seed"])
        last_epoch = StreamProgress(last_plan, cursors)
    if not (plan.continued and last_epoch and len(last_epoch.cursors) == plan.count):
        return StreamProgress(plan, [StreamCursor()] * plan.count, feed=feed)
    cursors = []
    for index, last in enumerate(last_epoch.cursors):
        # Without workers, torch's draws would follow the trainer's generators in each epoch.
        reseeds = not loader.persistent_workers or (seeds.has_old_seeding and not last.ended)
        cursor = StreamCursor(
            persistent_state=last.persistent_state,
            reseed=derive_seed(plan.base_seed, seeds.next_epoch, index) if reseeds else None,
            abandoned=last_epoch.abandoned_passes(index),
            is_loaded=last.is_loaded,
        )
        cursors.append(cursor)
    return StreamProgress(plan, cursors, feed=feed)


def _draw_stream_seeds(loader: Loader, seeds: EpochSeeds) -> int | None:
    """Returns the seed that all streams of a DataPipe share."""
    is_datapipe = torch_internals.is_datapipe(loader.dataset)
    shared_seed = torch_internals.draw_datapipe_seed(loader.generator) if is_datapipe else None
    if seeds.draw_base_seed(loader) and is_datapipe and loader.num_workers:
        torch_internals.draw_datapipe_seed(loader.generator)  # torch draws one more, and drops it.
    return shared_seed


def _stream_plan(
    loader: Loader, seeds: EpochSeeds, options: LoaderFields, shared_seed: int | None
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
